//! `mcpizer validate`

use insta::assert_snapshot;

use crate::test_directory::{CommandOutput, TestDirectory, read_repository_file};

/// Returns a directory with the example policy, in which each first occurrence is replaced.
fn create_edited_example(replacements: &[(&str, &str)]) -> TestDirectory {
    let mut policy = read_repository_file("examples/policy.yaml");
    for (old, new) in replacements {
        assert!(policy.contains(old), "{old}");
        policy = policy.replacen(old, new, 1);
    }
    TestDirectory::new().with_file("policy.yaml", policy)
}

#[test]
fn example_policy_has_no_warnings() {
    assert_snapshot!(TestDirectory::new().run_mcpizer("validate policy.yaml --catalog catalog.yaml --strict"), @r"
    exit 0
    ----- stdout
    policy.yaml is valid
    ");
}

#[test]
fn one_run_reports_errors_of_every_kind() {
    let test_directory = create_edited_example(&[
        ("name: list_orders", "name: list_order"),
        ("env://DEMO_CASHIER_TOKEN", "a-pasted-token"),
        ("per: 1h", "per: 1 hour"),
        ("limits: { calls: 60", "limit: { calls: 60"),
        ("[handbook.read, orders.read]", "[handbook.read, orders.read, orders.refund]"),
    ]);
    assert_snapshot!(test_directory.run_mcpizer("validate policy.yaml --catalog catalog.yaml"));
}

#[test]
fn json_gives_pointers_and_positions() {
    let policy = "{version: 1, capabilities: [], grants: [], principals: {issuers: []},
accounts: [{id: a}, {id: a}]}";
    assert_snapshot!(
        TestDirectory::new().with_file("p.json", policy).run_mcpizer("validate p.json --json")
    );
}

#[test]
fn warnings_fail_only_when_strict() {
    let test_directory = create_edited_example(&[("accounts:\n", "accounts:\n  - id: spare\n")]);
    for (flags, code, expected_status) in [("", 0, "is valid"), ("--strict", 1, "fails --strict")] {
        let output = test_directory.run_mcpizer(&format!("validate policy.yaml {flags}"));
        assert!(
            output.code == code
                && output.stdout.ends_with(&format!("{expected_status}: 1 warning\n")),
            "{output}"
        );
    }
}

#[test]
fn invalid_catalog_and_policy_errors_are_both_reported() {
    let test_directory = create_edited_example(&[("using: reader", "using: raeder")])
        .with_file("catalog.yaml", "tools: [");
    let report = test_directory
        .run_mcpizer("validate policy.yaml --catalog catalog.yaml --json")
        .parse_json();
    let diagnostics = report["diagnostics"].as_array().unwrap().iter();
    let actual: Vec<_> = diagnostics
        .map(|diagnostic| format!("{} {}", diagnostic["file"], diagnostic["code"]))
        .collect();
    assert_eq!(
        actual,
        [r#""policy.yaml" "unknown_account_in_grant""#, r#""catalog.yaml" "yaml_syntax""#]
    );
}

#[test]
fn github_annotations_cannot_be_forged() {
    let policy = read_repository_file("examples/policy.yaml").replacen(
        "using: reader",
        r#"using: "100%\n::error::x""#,
        1,
    );
    let test_directory = TestDirectory::new()
        .with_file("a,b.yaml", policy.replace("name: get_order", "name: list_orders"));
    assert_snapshot!(test_directory.run_mcpizer("validate ./a,b.yaml --format github"));
}

#[test]
fn escape_sequences_in_a_policy_are_escaped() {
    let test_directory = create_edited_example(&[
        ("using: reader", r#"using: "\e]0;x\a\u202e""#),
        ("per: 1h", "per: \"\u{202e}\""),
    ]);
    let plain = test_directory.run_mcpizer("validate policy.yaml");
    let coloured = CommandOutput::from_command(
        test_directory.build_command().args(["validate", "policy.yaml"]).env("CLICOLOR_FORCE", "1"),
    );
    assert!(!plain.stdout.contains('\u{1b}') && coloured.stdout.contains("\u{1b}[1m"));
    assert!(coloured.stdout.contains(r"`\u{1b}]0;x\u{7}\u{202e}`"), "{coloured}");
    assert!(!coloured.stdout.contains("\u{1b}]") && !coloured.stdout.contains('\u{202e}'));
}

#[test]
fn diagnostics_omit_inline_secrets() {
    const SECRET: &str = "hunter2-hunter2";
    let reference = r#"{ ref: "env://DEMO_READER_TOKEN" }"#;
    for (old, new) in [
        (reference, SECRET.to_owned()),
        (reference, format!("{{ ref: {SECRET} }}")),
        ("command: mcpizer,", format!("command: mcpizer, env: {{ API_KEY: {SECRET} }}, typo: 1,")),
        ("command: mcpizer,", format!("command: mcpizer, env: [API_KEY={SECRET}],")),
        ("kind: mcp-stdio,", format!("kind: mcp-http, url: 'https://me:{SECRET}@localhost',")),
    ] {
        for flags in ["", "--json", "--format github"] {
            let output = create_edited_example(&[(old, &new)])
                .run_mcpizer(&format!("validate policy.yaml {flags}"));
            assert!(output.code == 1 && !output.to_string().contains(SECRET), "{output}");
        }
    }
}

#[test]
fn errors_of_other_commands_omit_inline_secrets() {
    let edit = "command: mcpizer, env: { API_KEY: hunter2-hunter2 }, typo: 1,";
    let output =
        create_edited_example(&[("command: mcpizer,", edit)]).run_mcpizer("test policy.yaml");
    let text = output.to_string();
    assert!(text.contains("typo") && !text.contains("hunter2"), "{output}");
}

#[test]
fn excerpt_ignores_bom_and_crlf() {
    let policy = "version: 2\ngrants: [ñ]\ncapabilities: [";
    let validate_text = |text: String| {
        TestDirectory::new()
            .with_file("policy.yaml", text)
            .run_mcpizer("validate policy.yaml")
            .stdout
    };
    for text in [policy.to_owned(), format!("{policy}]")] {
        assert_eq!(
            validate_text(format!("\u{feff}{}", text.replace('\n', "\r\n"))),
            validate_text(text)
        );
    }
}

#[test]
fn output_size_is_linear_in_the_error_count() {
    let policy = format!("{{version: 1, grants: [{}]}}", "7,".repeat(900));
    let output =
        TestDirectory::new().with_file("policy.yaml", policy).run_mcpizer("validate policy.yaml");
    assert_eq!(output.stdout.matches("error[schema_violation]").count(), 903);
    assert!(output.stdout.len() < 903 * 200, "{}", output.stdout.len());
}

#[cfg(target_os = "linux")]
#[test]
fn oversized_inputs_are_rejected_within_256_mib() {
    let build_level = |n| format!("a{n}: &a{n} [{}]\n", format!("*a{}, ", n - 1).repeat(9));
    let bomb = format!("a0: &a0 x\n{}", (1..12).map(build_level).collect::<String>());
    let test_directory =
        TestDirectory::new().with_file("bomb", bomb).with_file("deep", "[".repeat(100_000));
    std::fs::File::create(test_directory.get_path("huge")).unwrap().set_len(100 << 20).unwrap();

    for (file, cause) in [("bomb", "aliases"), ("deep", "64 levels"), ("huge", "32 MiB")] {
        let mut limited_shell = std::process::Command::new("sh");
        limited_shell.args(["-c", r#"ulimit -v 262144 && exec "$0" validate "$1""#]);
        let output = CommandOutput::from_command(
            limited_shell.arg(env!("CARGO_BIN_EXE_mcpizer")).arg(test_directory.get_path(file)),
        );
        assert!(output.code == 1 && output.stdout.contains(cause), "{output}");
    }
}
