//! `mcpizer add`, and the personal account that it and `init` create for an OAuth server.

use std::os::unix::fs::PermissionsExt as _;

use super::init::{build_read_only_tool, list_field_values, start_filterable_upstream};
use super::*;

const BLOCK_POLICY: &str = "# The team's gateway.
version: 1
capabilities:
- &first { id: other.read } # an anchor
accounts:
    - id: api # the id that `add` would choose
      secret: { ref: \"env://API_AUTHORIZATION\" }
      # The end of the account.

principals: { issuers: [{ id: local, kind: local, subject: me }] }
grants: [{ to: { issuer: local }, capabilities: [other.read], using: api }]";

fn create_home(policy: &str) -> HomeDirectory {
    HomeDirectory::new()
        .with_file("policy.yaml", policy)
        .with_file("catalog.yaml", "version: 1\n\ntools: []\n")
}

#[test]
fn add_preserves_policy_layout_and_grants_nothing() {
    let upstream = start_filterable_upstream();
    let json_policy = json!({
        "version": 1, "capabilities": [], "accounts": [{"id": "api"}], "upstreams": [], "grants": [],
        "principals": {"issuers": [{"id": "local", "kind": "local", "subject": "me"}]},
    });
    let crlf_policy = format!("\u{feff}{}", BLOCK_POLICY.replace('\n', "\r\n"));
    for policy in [
        BLOCK_POLICY,
        &crlf_policy,
        &format!("{json_policy:#}"),
        &format!("# Flow style.\n{json_policy}"),
    ] {
        let home = create_home(policy);
        let report = home
            .run_command(&format!("add policy.yaml api --json --url {}", upstream.get_url()), &[])
            .parse_json(0);
        assert_eq!(report["account"], "api-2");
        let edited = home.read_file("policy.yaml");
        assert_only_insertions(policy, &edited);
        assert_eq!(
            edited.matches("\r\n").count() == edited.matches('\n').count(),
            policy.contains('\r'),
            "{edited}"
        );
        assert_eq!(
            serde_json::from_str::<Value>(&edited).is_ok(),
            policy.starts_with('{'),
            "{edited}"
        );
        home.assert_valid_documents();
        assert!(!home.allows_tool("api__list"));

        let grant =
            r#"{"to": {"issuer": "local"}, "capabilities": ["api.read"], "using": "api-2"}"#;
        let granted = (edited.replace("grants: [", &format!("grants: [{grant},")))
            .replace("\"grants\": []", &format!("\"grants\": [{grant}]"))
            .replace("\"grants\":[]", &format!("\"grants\":[{grant}]"));
        let home = home.with_file("policy.yaml", granted);
        assert!(home.allows_tool("api__list") && !home.allows_tool("api__wipe"), "{edited}");
    }
}

#[test]
fn add_suggests_granting_only_the_capabilities_that_it_declares() {
    let upstream = start_filterable_upstream();
    let assert_suggestion = |expected: &str| {
        let command = format!("add policy.yaml api --url {}", upstream.get_url());
        let output = create_home(BLOCK_POLICY).run_command(&command, &[]);
        assert!(output.stdout.contains(expected), "{output:?}");
    };
    assert_suggestion("grant `api.read` or `api.write` with `using: api-2`");
    upstream.edit_profile(|profile| profile.tools = vec![build_read_only_tool("list")]);
    assert_suggestion("grant `api.read` with `using: api-2`");
}

#[test]
fn add_writes_mappings_as_comments_if_existing_grant_covers_them() {
    let upstream = start_filterable_upstream();
    for (policy, pattern) in [
        (BLOCK_POLICY.replace("other.read", "new.read"), "new.read"),
        (BLOCK_POLICY.replace("[other.read]", "['*.read']"), "*.read"),
    ] {
        let home = create_home(&policy);
        let report = home
            .run_command(&format!("add policy.yaml new --json --url {}", upstream.get_url()), &[])
            .parse_json(0);
        assert_eq!(report["coveringPattern"], pattern);
        assert!(
            home.read_file("policy.yaml").contains("#   - { name: list, capability: new.read }")
        );
        home.assert_valid_documents();
        assert!(!home.allows_tool("new__list"));
    }
}

#[test]
fn add_replaces_secrets_with_unused_variables() {
    let upstream = Upstream::start_default();
    upstream.edit_profile(|profile| profile.token = Some("header-hush".into()));
    let home = create_home(BLOCK_POLICY);
    let mut command = home.build_command(
        &find_binary(),
        &format!("add policy.yaml api --json --url {}", upstream.get_url()),
    );
    let remote = Process::spawn(command.args(["--header", "Authorization: Bearer header-hush"]))
        .wait_for_exit();
    assert!(remote.stdout.contains("\"API_AUTHORIZATION_2\""), "{remote:?}");

    let line = format!(
        "add policy.yaml shop --json --env MY_TOKEN --env LOG_LEVEL=warn -- {} sample shop",
        find_binary().display()
    );
    let report = home.run_command(&line, &[("MY_TOKEN", "env-hush")]).parse_json(0);
    assert_eq!(list_field_values(&report, "variables", "name"), json!(["MY_TOKEN"]));
    let open = Upstream::start_default();
    let line = format!("add policy.yaml keyed --json --url {}?key=query-hush", open.get_url());
    let keyed = home.run_command(&line, &[]).parse_json(0);
    assert_eq!(list_field_values(&keyed, "variables", "name"), json!(["KEYED_KEY"]));
    let [policy, catalog] = home.read_documents();
    assert!(policy.contains("key: { secret: key }"), "{policy}");
    assert!(policy.contains("LOG_LEVEL: warn") && catalog.contains("list_orders"), "{policy}");
    assert!(!format!("{policy}{catalog}{report}{remote:?}").contains("hush"));
}

#[test]
fn add_changes_neither_file_on_failure() {
    let (locked, unresponsive) = (Upstream::start_default(), Upstream::start(Legacy, Stdio));
    locked.edit_profile(|profile| profile.token = Some("api-key".into()));
    unresponsive.edit_profile(|profile| profile.fault_mode = Some(FaultMode::Unresponsive));
    let home = create_home(BLOCK_POLICY);
    let shop = format!("-- {} sample shop", find_binary().display());
    home.run_command(&format!("add policy.yaml shop --json {shop}"), &[]).parse_json(0);
    let original = home.read_documents();
    for (arguments, code, expected) in [
        (format!("shop {shop}"), 2, "already has an upstream"),
        (format!("My_Shop {shop}"), 2, "lower-case"),
        (format!("new --catalog absent.yaml {shop}"), 2, "catalog is not an existing file"),
        (format!("new --timeout soon {shop}"), 3, "`timeout`"),
        (
            format!("new --timeout 1s -- {FIXTURE} {}", unresponsive.build_args().join(" ")),
            3,
            "timed out after 1s",
        ),
        // A 401 without OAuth metadata requests an API key.
        (format!("new --url {}", locked.get_url()), 3, "HTTP 401"),
    ] {
        let error =
            home.run_command(&format!("add policy.yaml --json {arguments}"), &[]).parse_json(code);
        assert!(error["error"]["message"].to_string().contains(expected), "{error}");
        assert_eq!(home.read_documents(), original);
    }
}

#[test]
fn oauth_challenge_creates_personal_account_that_connects_and_syncs() {
    let server = MockProtectedServer::start();
    let url = server.service.format_url("/mcp");
    let config = json!({"mcpServers": {"tracker": {"url": url}}});
    for (home, line) in [
        (create_home(BLOCK_POLICY), format!("add policy.yaml tracker --url {url}")),
        (HomeDirectory::new().with_file("config.json", config), "init --from config.json".into()),
    ] {
        let output = home.run_command(&line, &[]);
        assert!(
            output.code == Some(0)
                && output.stdout.contains("policy.yaml tracker --issuer local\n"),
            "{output:?}"
        );
        assert!(home.read_file("policy.yaml").contains("personal: { kind: oauth }"));
        home.assert_valid_documents();
        let sync_command =
            "sync policy.yaml --catalog catalog.yaml --upstream tracker --json --write";
        assert!(
            home.run_command(sync_command, &[]).parse_json(3)["error"]["hint"]
                .to_string()
                .contains("--as")
        );

        let connect = Process::spawn(
            &mut home.build_command(&find_binary(), "connect policy.yaml tracker --issuer local"),
        );
        let callback_url = MockProtectedServer::build_consent_redirect(
            connect.wait_for_stderr("/authorize?").trim(),
            "ana",
        );
        let port = url::Url::parse(&callback_url).unwrap().port().unwrap();
        assert_eq!(BrowserClient::from_port(port).get_page(&callback_url).status, 200);
        assert_eq!(connect.wait_for_exit().code, Some(0));
        home.run_command(&format!("{sync_command} --as local:me"), &[]).parse_json(0);
        let policy = home.read_file("policy.yaml");
        assert!(
            policy.contains("# tools:\n    #   - { name: echo, capability: tracker.write }"),
            "{policy}"
        );
        home.with_file("policy.yaml", policy.replace("\n    # ", "\n    "))
            .assert_valid_documents();
    }
}

#[test]
fn registry_package_becomes_launcher_command_with_inputs() {
    let package = json!({
        "version": "1.2.3", "transport": {"type": "stdio"},
        "environmentVariables": [
            {"name": "PROJECT", "isSecret": true, "isRequired": true},
            {"name": "LOG_LEVEL", "default": "info"},
            {"name": "UNSET"},
        ],
        "packageArguments": [
            {"type": "positional", "value": "${HOME}"},
            {"type": "named", "name": "--port", "format": "number"},
            {"type": "named", "name": "--mode", "value": "fast-{level}", "variables": {"level": {"default": "1"}}},
            {"type": "positional", "valueHint": "directory", "isRequired": true, "isRepeated": true},
        ],
    });
    for (registry_type, identifier, launcher, expected) in [
        ("npm", "@acme/shop", "npx", "-y @acme/shop@1.2.3"),
        ("pypi", "shop", "uvx", "shop@1.2.3"),
        ("nuget", "Acme.Shop", "dnx", "--yes Acme.Shop@1.2.3 --"),
        ("oci", "acme/shop:2", "docker", "run -i --rm -e PROJECT -e LOG_LEVEL acme/shop:2"),
    ] {
        let mut package = package.clone();
        (package["registryType"], package["identifier"]) =
            (json!(registry_type), json!(identifier));
        let script = format!(
            "#!/bin/sh\necho \"$* $PROJECT\" >\"$HOME/output/args\"\nexec {} sample shop",
            find_binary().display()
        );
        let home = create_home(BLOCK_POLICY)
            .with_file("server.json", json!({"packages": [{"registryType": "mcpb"}, package]}))
            .with_file("output/args", "")
            .with_file(&format!("bin/{launcher}"), script);
        fs::set_permissions(
            home.get_path(&format!("bin/{launcher}")),
            fs::Permissions::from_mode(0o755),
        )
        .unwrap();
        let path = home.get_path("bin");
        let env = [("PATH", path.to_str().unwrap()), ("PROJECT", "hush")];
        let line = "add policy.yaml shop --json --registry server.json";
        let error = home.run_command(line, &env).parse_json(2);
        assert!(
            error["error"]["message"].to_string().contains("`PROJECT`, `directory`"),
            "{error}"
        );

        home.run_command(
            &format!("{line} --input PROJECT --input directory=/a --input directory=/b"),
            &env,
        )
        .parse_json(0);
        assert_eq!(
            home.read_file("output/args"),
            format!("{expected} ${{HOME}} --mode fast-1 /a /b hush\n")
        );
        assert!(!home.read_file("policy.yaml").contains("hush"));
    }
}

#[test]
fn registry_remote_gets_only_inputs_from_command_line() {
    let upstream = Upstream::start_default();
    upstream.edit_profile(|profile| profile.token = Some("input-hush".into()));
    let remote = json!({
        "type": "streamable-http", "url": "{base}", "variables": {"base": {"default": upstream.get_url()}},
        "headers": [
            {"name": "Authorization", "value": "Bearer {key}", "isRequired": true, "variables": {"key": {"isSecret": true}}},
            {"name": "X-Region", "value": "${PRIVATE}"},
            {"name": "PRIVATE"},
        ],
    });
    let home = create_home(BLOCK_POLICY)
        .with_file("server.json", json!({"server": {"remotes": [remote]}}));
    let line = "add policy.yaml remote --json --registry server.json --input key=input-hush";
    home.run_command(&format!("{line} --input typo=1"), &[]).parse_json(2);
    let report = home.run_command(line, &[("PRIVATE", "private-hush")]).parse_json(0);
    assert_eq!(list_field_values(&report, "variables", "name"), json!(["REMOTE_KEY"]));
    assert!(
        !upstream.read_journal().contains("private-hush")
            && !home.read_file("policy.yaml").contains("hush")
    );
}

#[test]
fn registry_file_without_usable_package_is_rejected() {
    for (package, expected) in [
        (json!({"registryType": "mcpb", "identifier": "a"}), "has no remote"),
        (
            json!({"registryType": "npm", "identifier": "a", "transport": {"type": "sse"}}),
            "has no remote",
        ),
        (json!({"registryType": "npm", "identifier": "--call=a"}), "not a package name"),
        (
            json!({"registryType": "npm", "identifier": "a", "registryBaseUrl": "https://npm.example"}),
            "default registry",
        ),
        (json!({"registry_type": "npm"}), "server.json:1:14: this entry requires `registryType`"),
    ] {
        let home =
            create_home(BLOCK_POLICY).with_file("server.json", json!({"packages": [package]}));
        let error = home
            .run_command("add policy.yaml a --json --registry server.json", &[("PATH", "/absent")])
            .parse_json(3);
        assert!(error["error"]["message"].to_string().contains(expected), "{error}");
    }
}
