//! The policy's `tests`: calls with expected decisions.

use jiff::Timestamp;
use serde_json::{Value as Json, json};

use super::{Label, Name};
use crate::location::Spanned;
use crate::read::{
    FromYaml, List, Map, OneOrMany, ReadContext, SchemaDefinitions, keywords, record,
};
use crate::yaml::{ScalarType, YamlValue};

record! {
    /// One call, and the decision expected for it.
    pub struct PolicyTest as "Test" {
        /// The test's name.
        name: Spanned<Name>,
        /// The calling principal.
        caller as "as": Spanned<TestCaller>,
        /// The requested capability.
        capability: Option<Spanned<Name>>,
        /// The tool called, as `upstream__name`.
        tool: Option<Spanned<Name>>,
        /// The call's arguments. If omitted, conditions are assumed to hold.
        arguments: Option<Spanned<TestArguments>>,
        /// The time of the call. By default, the current time.
        at: Option<Spanned<Timestamp>>,
        /// The calls already counted: a number, `unknown` or `none` (the default).
        usage: SimulatedUsage = SimulatedUsage::None,
        /// The labels that the caller's context holds before the call. By default, none.
        labels: List<Label> = Vec::new(),
        /// Whether to treat the call as approved, if a grant or a flow rule requires approval.
        approved: bool = false,
        /// Whether to treat the call as confirmed, if a grant or a flow rule requires confirmation.
        confirmed: bool = false,
        /// The expected decision.
        expect: Spanned<TestExpectation>,
    }
    where
        KeyRule::AtLeastOne(&["capability", "tool"]),
        KeyRule::AtMostOne(&["capability", "tool"]),
}

record! {
    /// A simulated principal.
    pub struct TestCaller as "Caller" {
        /// The issuer's id.
        issuer: Spanned<Name>,
        /// The subject. By default, the one that a `static-key` or `local` issuer declares.
        subject: Option<Spanned<Name>>,
        /// The principal's attributes, each with one value or several.
        attributes: Spanned<Map<OneOrMany<String>>> = Map::default(),
    }
}

record! {
    /// The expected decision.
    pub struct TestExpectation as "Expectation" {
        /// Whether the call is allowed.
        outcome: DecisionOutcome,
        /// The expected reason code, such as `no_grant_matches`.
        code: Option<Spanned<Name>>,
        /// The account that an allowed call runs as.
        account: Option<Spanned<Name>>,
    }
    where KeyRule::Where { tag: "outcome", values: &["deny"], requires: &[], forbids: &["account"] },
}

keywords! {
    pub enum DecisionOutcome {
        Allow = "allow",
        Deny = "deny",
    }
}

/// A JSON object as compact text, with its numbers as written.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TestArguments(String);

impl TestArguments {
    pub fn as_json(&self) -> &str {
        &self.0
    }
}

impl FromYaml for TestArguments {
    fn read(input: ReadContext<'_>) -> Self {
        if !matches!(input.node.value, YamlValue::Map(_)) {
            return input.report_mismatch("a mapping");
        }
        Self(input.read_json())
    }

    fn build_schema(_: &mut SchemaDefinitions) -> Json {
        json!({ "type": "object" })
    }
}

/// The simulated value of every applicable rate-limit counter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SimulatedUsage {
    #[default]
    None,
    Unknown,
    Calls(u64),
}

impl FromYaml for SimulatedUsage {
    fn read(input: ReadContext<'_>) -> Self {
        match &input.node.value {
            YamlValue::Scalar(ScalarType::Number, _) => Self::Calls(u64::read(input)),
            YamlValue::Scalar(_, "none") => Self::None,
            YamlValue::Scalar(_, "unknown") => Self::Unknown,
            _ => input.report_mismatch("a number of calls, `unknown` or `none`"),
        }
    }

    fn build_schema(definitions: &mut SchemaDefinitions) -> Json {
        json!({ "anyOf": [u64::build_schema(definitions), { "enum": ["unknown", "none"] }] })
    }
}
