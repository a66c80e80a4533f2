//! Flow rules, labels and confirmation on one handwritten policy.

use mcpizer_policy_engine::report::{QueryTarget, ShadowedCall};
use mcpizer_policy_engine::{
    Catalog, DecisionIntent, LimitUsage, PathCall, ReasonCode, ResolvedPath, ResolvedPaths,
    compile_source,
};

use crate::diff::summarize_changes;
use crate::{build_team_member, compile_valid_policy, parse_date};

const POLICY: &str = r#"
version: 1
capabilities:
  - { id: mail.read, labels: [untrusted] }
  - { id: crm.read, labels: [private] }
  - { id: mail.send, egress: true, parameters: { to: string } }
upstreams:
  - id: up
    transport: { kind: mcp-stdio, command: server }
    tools:
      - { name: inbox, capability: mail.read }
      - { name: customer, capability: crm.read }
      - { name: send, capability: mail.send }
accounts: [{ id: one }]
principals:
  issuers:
    - id: corp
      kind: oidc
      discovery: https://id.example.com/.well-known/openid-configuration
      audience: mcpizer
      attributes: { team: "claim:groups" }
grants:
  - { to: { issuer: corp }, capabilities: ["*.read"], using: one }
  - { to: { issuer: corp }, capabilities: [mail.send], using: one }
flows:
  - { id: inside, after: [untrusted], capabilities: [mail.send], unless: [{ to: { domain: [acme.example] } }], confirm: true }
"#;
const EXCEPTION: &str = "unless: [{ to: { domain: [acme.example] } }]";

#[track_caller]
fn edit_policy(old: &str, new: &str) -> String {
    assert!(POLICY.contains(old), "{old}");
    POLICY.replace(old, new)
}

fn list_diagnostics(policy: &str, catalog: Option<&Catalog>) -> Vec<String> {
    let diagnostics = compile_source(policy, "p", catalog).diagnostics;
    diagnostics.iter().map(|d| format!("{} {}", d.code, d.location.to_pointer())).collect()
}

#[test]
fn guarded_call_passes_only_with_labels_and_confirmation() {
    let policy = compile_valid_policy(POLICY);
    let (ana, mapping) = (build_team_member(&policy, &[]), policy.find_tool("up__send").unwrap());
    let decide =
        |intent| policy.decide_access(&ana, mapping, intent, parse_date("2030-01-01")).unwrap();
    for intent in [DecisionIntent::List, DecisionIntent::Call(Some(r#"{"to":"a@acme.example"}"#))] {
        assert!(decide(intent).apply_usage(LimitUsage::Acquired).is_ok());
    }
    for arguments in [
        r#"{"to":"a@evil.example"}"#,
        r#"{"to":["a@acme.example","b@evil.example"]}"#,
        r#"{"to":"a@acme.example","To":"b@evil.example"}"#,
        r#"{"to":7}"#,
        "{}",
    ] {
        let candidate = decide(DecisionIntent::Call(Some(arguments)));
        let reason = candidate.to_confirmed().apply_usage(LimitUsage::Acquired).unwrap_err();
        assert_eq!((reason.code, &*reason.location.path), (ReasonCode::LabelsUnknown, "/flows/0"));

        let unaffected = candidate.clone().apply_labels(&["private"]).unwrap();
        assert!(unaffected.apply_usage(LimitUsage::Acquired).is_ok());

        let guarded = candidate.apply_labels(&["private", "untrusted"]).unwrap();
        let reason = guarded.to_approved().apply_usage(LimitUsage::Acquired).unwrap_err();
        assert_eq!(
            (reason.code, &*reason.location.path, &*reason.flow_rule.unwrap().id),
            (ReasonCode::ConfirmationRequired, "/flows/0/confirm", "inside")
        );
        assert!(guarded.to_confirmed().apply_usage(LimitUsage::Acquired).is_ok());
    }
}

#[test]
fn exception_with_under_does_not_hold_through_a_symbolic_link() {
    let policy = compile_valid_policy(&edit_policy(EXCEPTION, "unless: [{ to: { under: /out } }]"));
    let (ana, mapping) = (build_team_member(&policy, &[]), policy.find_tool("up__send").unwrap());
    let call =
        PathCall { principal: &ana, name: "up__send", arguments: Some(r#"{"to":"/out/a"}"#) };
    assert!(mapping.resolves_paths);
    assert_eq!(Vec::from_iter(policy.list_paths(mapping, call)), ["/out", "/out/a"]);
    for (target, is_guarded) in [("/out/a", false), ("/public/a", true)] {
        let mut resolved = ResolvedPaths::default();
        resolved.add_lookup([("/out", "/out"), ("/out/a", target)].map(|(path, target)| {
            (path.to_owned(), ResolvedPath { entry: path.into(), target: target.into() })
        }));
        let candidate = policy.decide_resolved(mapping, call, &resolved, parse_date("2030-01-01"));
        assert_eq!(candidate.unwrap().get_labels_reason().is_some(), is_guarded);
    }
}

#[test]
fn shadow_policy_reports_rules_and_is_unknown_without_their_labels() {
    let active = compile_valid_policy(POLICY);
    let (ana, untrusted) = (build_team_member(&active, &[]), ["untrusted".to_owned()]);
    let (with_label, no_labels) = (Some(&untrusted[..]), Some(&untrusted[..0]));
    for (shadow, labels, expected) in [
        (edit_policy("id: inside", "id: renamed"), with_label, None),
        (edit_policy(", confirm: true", ""), with_label, Some(("deny", "flow_denied"))),
        (edit_policy(", confirm: true", ""), no_labels, None),
        (
            edit_policy("after: [untrusted]", "after: [private]"),
            with_label,
            Some(("allow", "granted")),
        ),
        (
            edit_policy("confirm: true", "approval: { by: [{ issuer: corp }] }"),
            with_label,
            Some(("deny", "approval_required")),
        ),
        (edit_policy("untrusted", "web"), no_labels, Some(("unknown", "labels_unknown"))),
    ] {
        let call = ShadowedCall {
            principal: &ana,
            scope: None,
            target: QueryTarget::Tool("up__send"),
            intent: DecisionIntent::Call(None),
            labels,
            at: parse_date("2030-01-01"),
        };
        let difference = compile_valid_policy(&shadow).find_shadow_difference(&active, call);
        assert_eq!(difference.map(|entry| (entry.outcome, entry.code)), expected, "{shadow}");
    }
}

#[test]
fn diff_reports_each_relaxed_rule_as_widening_and_its_reverse_as_narrowing() {
    const FLOW: &str = "Flow: anyone of corp, after untrusted";
    let rule = POLICY.split_once("flows:").unwrap().1;
    for (old, new, expected) in [
        (rule, " []", FLOW),
        ("[acme.example]", "[acme.example, partner.example]", FLOW),
        ("[acme.example]", "[acme.example], optional: true", FLOW),
        ("after: [untrusted]", "after: [untrusted, private]", FLOW),
        ("id: inside,", "id: inside, to: { issuer: corp, subjects: [ana] },", FLOW),
        ("crm.read, labels: [private]", "crm.read", "Label: anyone of corp"),
        (
            "flows:",
            "labelTtl: 1h\nflows:",
            "Label: labelTtl, after which a context's labels expire",
        ),
    ] {
        let edited = edit_policy(old, new);
        assert_eq!(summarize_changes(POLICY, &edited), [format!("Widens {expected}")], "{new}");
        assert_eq!(summarize_changes(&edited, POLICY), [format!("Narrows {expected}")], "{new}");
    }
    assert_eq!(
        summarize_changes(&edit_policy(", confirm: true", ""), POLICY),
        [format!("Widens {FLOW}")]
    );
    assert_eq!(
        summarize_changes(POLICY, &edit_policy("egress: true, ", "")),
        ["Changes Label: egress"]
    );

    let confirmed =
        edit_policy("[mail.send], using: one", "[mail.send], using: one, confirm: true");
    assert_eq!(summarize_changes(&confirmed, POLICY), ["Widens Confirmation: anyone of corp"]);
    // The grant still requires what the rule did.
    assert_eq!(
        summarize_changes(&confirmed, &confirmed.replace(rule, " []")),
        Vec::<String>::new()
    );
    assert_eq!(
        summarize_changes(POLICY, &edit_policy("id: inside", "id: renamed")),
        Vec::<String>::new()
    );
}

#[test]
fn diff_reports_a_tool_that_escapes_its_rule_as_widening() {
    for tool in ["capability: mail.send, parameters: { to: none } }", "capability: crm.read }"] {
        let changes = summarize_changes(POLICY, &edit_policy("capability: mail.send }", tool));
        assert!(
            changes.contains(&"Widens Flow: anyone of corp, after untrusted".to_owned()),
            "{changes:?}"
        );
    }
}

#[test]
fn validate_reports_each_mistake_in_a_rule_once() {
    assert_eq!(list_diagnostics(POLICY, None), Vec::<String>::new());
    for (old, new, expected) in [
        ("after: [untrusted]", "after: [untrustd]", "unknown_label /flows/0/after/0"),
        ("after: [untrusted]", "after: []", "schema_violation /flows/0/after"),
        ("[mail.send], unless", "[mail.sned], unless", "unknown_reference /flows/0/capabilities/0"),
        ("{ to: { domain", "{ cc: { domain", "parameter_not_declared /flows/0/unless/0/cc"),
        ("domain: [acme.example]", "max: 1", "condition_type_mismatch /flows/0/unless/0/to/max"),
        (
            "domain: [acme.example]",
            "attribute: tem",
            "attribute_not_declared /flows/0/unless/0/to/attribute",
        ),
        (EXCEPTION, "unless: [{}]", "schema_violation /flows/0/unless/0"),
        ("confirm: true", "to: { group: nobody }", "unknown_group /flows/0/to/group"),
        (
            "confirm: true",
            "approval: { by: [{ issuer: corp }] }",
            "nobody_can_approve /flows/0/approval",
        ),
        (
            "confirm: true",
            "to: { issuer: corp, subjects: [ana] }",
            "unguarded_flow /capabilities/2/egress",
        ),
        (
            "capability: mail.send }",
            "capability: mail.send, parameters: { to: none } }",
            "unguarded_flow /capabilities/2/egress",
        ),
        (
            "flows:",
            "flows:\n  - { id: inside, after: [private], capabilities: [crm.read] }",
            "duplicate_id /flows/1/id",
        ),
    ] {
        assert_eq!(list_diagnostics(&edit_policy(old, new), None), [expected], "{new}");
    }
    let both = edit_policy("confirm: true", "confirm: true, approval: { by: [{ issuer: corp }] }");
    assert!(
        list_diagnostics(&both, None).contains(&"schema_violation /flows/0/approval".to_owned())
    );
}

#[test]
fn rule_may_select_every_user_of_a_public_provider() {
    let policy = edit_policy("https://id.example.com/", "https://accounts.google.com/")
        .replace("to: { issuer: corp }", "to: { issuer: corp, subjects: [ana] }");
    let rule_for_all = policy.replace("id: inside,", "id: inside, to: { issuer: corp },");
    assert_eq!(list_diagnostics(&rule_for_all, None), Vec::<String>::new());
    let grant_for_all = policy.replacen(", subjects: [ana]", "", 1);
    assert_eq!(
        list_diagnostics(&grant_for_all, None),
        ["public_issuer_unrestricted /grants/0/to/issuer"]
    );
}

#[test]
fn validate_names_the_destination_arguments_that_an_exception_omits() {
    let catalog = Catalog::parse(
        "version: 1
tools:
  - { upstream: up, name: inbox, inputSchema: { type: object } }
  - { upstream: up, name: customer, inputSchema: { type: object } }
  - upstream: up
    name: send
    inputSchema:
      type: object
      properties:
        { to: {}, bcc: {}, body: {}, date_to: {}, send_email: { type: boolean }, options: { properties: { callbackUrl: {} } } }",
    )
    .document;
    let list_messages = |policy: &str| -> Vec<String> {
        compile_source(policy, "p", Some(&catalog))
            .diagnostics
            .into_iter()
            .map(|d| d.message)
            .collect()
    };
    assert_eq!(
        list_messages(POLICY),
        [
            "this exception does not test `bcc`, `options.callbackUrl` of tool `up__send`, which may name a destination"
        ]
    );
    let tool = "capability: mail.send, parameters: { to: [/to, /bcc] }, fixed: { options: {} } }";
    assert_eq!(list_messages(&edit_policy("capability: mail.send }", tool)), Vec::<String>::new());
}
