//! Parsing of policy text into typed values.

use std::time::Duration;

use mcpizer_policy::{
    AttributeSource, ClientFeature, ConditionLiteral, Grantee, Isolation, ParameterBinding, Policy,
    PolicyDuration, SimulatedUsage, Transport, TransportSetting, compute_version, is_likely_secret,
    parse_instant,
};
use serde_json::json;

use crate::{COMPLETE_POLICY, apply_edits, parse_valid_policy};

#[test]
fn parse_applies_upstream_defaults() {
    let policy = parse_valid_policy(COMPLETE_POLICY);
    let [hub, disk, ..] = policy.upstreams.as_slice() else { panic!() };

    let Transport::Http(http) = &hub.transport.value else { panic!() };
    assert_eq!(http.url.as_str(), "http://hub.example/mcp");
    assert!(
        matches!(&http.headers.get("X-Token").unwrap().value, TransportSetting::Secret { prefix, .. } if prefix == "Token ")
    );
    let injected_secrets: Vec<_> =
        hub.transport.iter_injected_secrets().map(|name| name.as_str()).collect();
    assert_eq!(injected_secrets, ["user", "token", "token"]);
    assert_eq!(hub.format_exposed_name(hub.tools[1].get_local_name()), "hub__put");
    assert_eq!(hub.tools[1].parameters.get("size").unwrap().value, ParameterBinding::None);
    assert_eq!((hub.isolation.value, hub.max_processes.is_none()), (Isolation::Caller, true));
    assert_eq!(hub.idle.to_duration(), Duration::from_mins(10));

    let Transport::Stdio(stdio) = &disk.transport.value else { panic!() };
    assert_eq!(stdio.args[1].value, TransportSetting::Literal("8080".into()));
    assert_eq!(disk.timeout.to_duration(), Duration::from_mins(5));
    assert_eq!(disk.client.value, [ClientFeature::Elicitation.into()]);
}

#[test]
fn parse_reads_accounts_issuers_grants_and_tests() {
    let policy = parse_valid_policy(COMPLETE_POLICY);
    let (name, reference) = policy.accounts[1].iter_secret_references().next().unwrap();
    assert_eq!((name, reference.as_str()), ("main", "env://L"));

    let corp = &policy.principals.issuers[0];
    assert_eq!(corp.get_subject_claim(), "oid");
    assert_eq!(
        corp.iter_attribute_sources().collect::<Vec<_>>(),
        [("team", AttributeSource::Claim("groups"))]
    );

    let grant = &policy.grants[1];
    assert!(matches!(&grant.to[0].value, Grantee::Group(group) if group.as_str() == "oncall"));
    assert_eq!(grant.from.as_ref().unwrap().to_string(), "2030-01-01T00:00:00Z");
    assert_eq!(grant.until.as_ref().unwrap().to_string(), "2030-06-30T00:00:00Z");
    assert_eq!(
        (policy.tests[0].usage, policy.tests[1].usage),
        (SimulatedUsage::Calls(3), SimulatedUsage::None)
    );
}

#[test]
fn parse_preserves_number_precision() {
    let with_number = |literal: &str| {
        let source = COMPLETE_POLICY
            .replace(r#""max": 1.5"#, &format!(r#""max": {literal}, "in": [{literal}]"#))
            .replace(r#"["eng"]"#, literal)
            .replace(r#""arguments": {}"#, &format!(r#""arguments": {{ n: {literal} }}"#));
        parse_valid_policy(&source)
    };
    for (literal, json) in [
        ("123456789012345678901234567890", "123456789012345678901234567890"),
        ("0.10000000000000000001", "0.10000000000000000001"),
        ("1.50E+400", "1.50E+400"),
        ("+.5", "0.5"),
        ("-007.", "-7"),
        ("0x1F", "31"),
        ("0o17", "15"),
    ] {
        let policy = with_number(literal);
        let size = policy.grants[1].when.get("size").unwrap();
        let max = size.max.as_ref().unwrap();
        assert_eq!(max.as_str(), json);
        assert_eq!(
            size.one_of.as_ref().unwrap()[0].value,
            ConditionLiteral::Number(max.value.clone())
        );
        assert_eq!(
            policy.tests[1].arguments.as_ref().unwrap().as_json(),
            format!(r#"{{"n":{json}}}"#)
        );
        let Grantee::Selector(selector) = &policy.grants[0].to[0].value else { panic!() };
        assert_eq!(selector.attributes.get("team").unwrap()[0].value, literal);
    }
    for not_a_number in [".inf", ".nan", "1_000", "1e", ".", "0x", "1.2.3", "--1"] {
        assert!(
            Policy::parse(COMPLETE_POLICY.replace("1.5", not_a_number)).has_errors(),
            "{not_a_number}"
        );
    }
}

#[test]
fn period_and_instant_parsers_reject_ambiguous_input() {
    assert_eq!(PolicyDuration::parse("60m"), PolicyDuration::parse("1h"));
    assert_eq!(PolicyDuration::parse("24h").unwrap().to_string(), "24h");
    for invalid in
        ["0s", "1", "h", "+1h", "-1h", "1.5h", "1H", "1 h", "1w", "36501d", "18446744073709551615d"]
    {
        assert_eq!(PolicyDuration::parse(invalid), None, "{invalid}");
    }
    assert_eq!(parse_instant("2030-01-31 10:00:00+01:00"), parse_instant("2030-01-31T09:00:00Z"));
    for invalid in
        ["2030-02-30", "01/02/2030", "2030-01-31T09:00:00", "20300131T00Z", "2030-1-31", "ñññññ"]
    {
        assert_eq!(parse_instant(invalid), None, "{invalid}");
    }
}

#[test]
fn parse_marks_only_erroneous_values_invalid() {
    let parse =
        |pointer, value| Policy::parse(apply_edits(&[(pointer, Some(value))]).to_string()).document;

    let policy = parse("/grants/1/limits", json!(null));
    assert!(!policy.grants[1].is_valid() && policy.grants[1].is_comparable());
    assert!(policy.grants[0].is_valid() && policy.accounts.is_valid());

    for (pointer, value) in [
        ("/grants/1/until", json!("soon")),
        ("/grants/1/using", json!("nobody")),
        ("/grants/1/when/size/max", json!("big")),
        ("/grants/1/supersedes/0", json!("gone")),
        ("/principals/groups/0/members/0/subjects", json!([])),
        ("/capabilities/1/parameters/size", json!("integer")),
    ] {
        let policy = parse(pointer, value);
        assert!(!policy.grants[1].is_comparable() && policy.grants[0].is_comparable(), "{pointer}");
    }
}

#[test]
fn is_likely_secret_distinguishes_credentials_from_settings() {
    for (name, value, is_secret) in [
        ("GITHUB_TOKEN", "0123456789", true),
        ("X-Api-Key", "0123456789", true),
        ("--password", "hunter2", true),
        ("ANYTHING", "ghp_0123456789abcdef", true),
        ("", "postgres://app:hunter2@db/app", true),
        ("TOKEN_URL", "https://id.example/token", false),
        ("MAX_TOKENS", "100000", false),
        ("USE_AUTH", "false", false),
        ("SSH_KEY", "/home/app/.ssh/id", false),
        ("MONKEY", "capuchin", false),
    ] {
        assert_eq!(is_likely_secret(name, value), is_secret, "{name}");
    }
}

#[test]
fn compute_version_returns_sha256_prefix() {
    assert_eq!(compute_version("abc"), "ba7816bf8f01");
}
