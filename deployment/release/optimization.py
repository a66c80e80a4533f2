"""The profile-guided build: an instrumented binary runs the benchmark, and its counts guide rustc."""

import hashlib
import os
import shutil
import tempfile
from pathlib import Path

from .errors import ReleaseError, capture_output
from .workspace import NAME, ROOT, build_executable, read_cargo_metadata

# rustc optimizes for speed the code that has most of the counts, and for size the code that has
# none. So small calls get the most weight, and the other work runs only briefly.
SMALL_CALL_SCENARIOS = [
    "small",
    "legacy",
    "jwt",
    "sse",
    "single",
    "threads",
    "list",
    "tls",
    "http2",
    "keyed",
    "protected",
]
SMALL_CALL_WEIGHT = 20
OTHER_SCENARIOS = [
    "large",
    "large-sse",
    "large-filter",
    "stdio-client",
    "stdio-upstream",
    "condition",
    "exchange",
    "openapi",
    "replay",
    "tools",
    "search-model",
]
OFFLINE_COMMANDS = [
    ["validate", "policy.yaml"],
    ["test", "policy.yaml"],
    ["who-can", "policy.yaml", "--all"],
    ["diff", "policy.yaml", "policy.yaml"],
]


def build_optimized_binary() -> Path:
    profdata_path = find_llvm_profdata()
    benchmark_path = build_executable("mcpizer-bench")
    instrumented_path = build_with_flag(f"-Cprofile-generate={get_counts_directory()}")
    profile_path = record_profile(instrumented_path, benchmark_path, profdata_path)
    return build_with_flag(f"-Cprofile-use={profile_path}")


def get_counts_directory() -> Path:
    """Returns the directory to which each instrumented process adds its counts when it exits."""
    return Path(read_cargo_metadata("--no-deps")["target_directory"], "profile-counts")


def find_llvm_profdata() -> Path:
    """Returns the toolchain's own program, since the format of profiles depends on LLVM's version."""
    library_directory = capture_output("rustc", "--print=target-libdir", cwd=ROOT).strip()
    program = Path(library_directory).with_name("bin") / "llvm-profdata"
    if not program.exists():
        raise ReleaseError(
            f"{program} does not exist; run `rustup component add llvm-tools`, or pass --no-pgo"
        )
    return program


def build_with_flag(flag: str) -> Path:
    # With an explicit --target, the flag does not apply to build scripts and procedural macros.
    host = capture_output("rustc", "--print=host-tuple", cwd=ROOT).strip()
    encoded_flags = os.environ.get("CARGO_ENCODED_RUSTFLAGS")
    flags = (
        encoded_flags.split("\x1f") if encoded_flags else os.environ.get("RUSTFLAGS", "").split()
    )
    environment = os.environ | {"CARGO_ENCODED_RUSTFLAGS": "\x1f".join([*flags, flag])}
    return build_executable(NAME, "--release", f"--target={host}", env=environment)


def record_profile(instrumented_path: Path, benchmark_path: Path, profdata_path: Path) -> Path:
    """Returns the merged profile. Its name has its digest, so that Cargo rebuilds for a new one."""
    benchmark_command = [
        str(benchmark_path),
        f"--gateway={instrumented_path}",
        "--only=mcpizer",
        "--rounds=1",
    ]
    small_call_commands = [[*benchmark_command, "--seconds=2", *SMALL_CALL_SCENARIOS]]
    other_commands = [[*benchmark_command, "--seconds=0.2", *OTHER_SCENARIOS]] + [
        [str(instrumented_path), *arguments, "--catalog=catalog.yaml"]
        for arguments in OFFLINE_COMMANDS
    ]
    with tempfile.TemporaryDirectory() as directory:
        small_counts = collect_counts(small_call_commands, Path(directory, "small-calls"))
        other_counts = collect_counts(other_commands, Path(directory, "other-work"))
        merged_path = Path(directory, "merged")
        weighted_input = f"--weighted-input={SMALL_CALL_WEIGHT},{small_counts}"
        capture_output(
            profdata_path, "merge", f"--output={merged_path}", weighted_input, other_counts
        )
        contents = merged_path.read_bytes()
    digest = hashlib.sha256(contents).hexdigest()[:16]
    profile_path = get_counts_directory().with_name(f"{digest}.profdata")
    profile_path.write_bytes(contents)
    return profile_path


def collect_counts(commands: list[list[str]], output_directory: Path) -> Path:
    counts_directory = get_counts_directory()
    shutil.rmtree(counts_directory, ignore_errors=True)
    for command in commands:
        capture_output(*command, cwd=ROOT / "examples")
    shutil.move(counts_directory, output_directory)
    return output_directory
