//! Fuzzes the target that `FUZZ_TARGET` names.

#![no_main]

use std::sync::LazyLock;

static TARGET: LazyLock<mcpizer_fuzz::Target> = LazyLock::new(|| {
    let name = std::env::var("FUZZ_TARGET").unwrap_or_default();
    mcpizer_fuzz::find_target(&name).expect("FUZZ_TARGET names a directory of seeds")
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| TARGET(input));
