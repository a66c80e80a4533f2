//! Grants, with their conditions, rate limits and approvals.

use std::fmt;

use jiff::Timestamp;
use serde_json::{Value as Json, json};

use super::{CapabilityList, Grantee, Id, Name, ParameterType, PolicyDuration};
use crate::location::Spanned;
use crate::read::{
    FromYaml, List, Map, NonEmpty, OneOrMany, ReadContext, SchemaDefinitions, record, text,
};
use crate::yaml::{ScalarType, YamlValue, to_json_number};

record! {
    /// Assigns capabilities to principals.
    pub struct Grant {
        /// A name for `supersedes`, reports and counters.
        id: Option<Spanned<Id>>,
        /// A description for reviewers.
        description: Option<Box<Spanned<String>>>,
        /// The principals that receive the grant: a selector or a group, or a list of them.
        to: Spanned<OneOrMany<Grantee>>,
        /// The ids of the granted capabilities, or patterns such as `git.*` and `*.read`.
        capabilities: Spanned<CapabilityList>,
        /// The id of the account that calls run as, or a mapping from upstream id to account id.
        using: Spanned<GrantAccounts>,
        /// Rate limits for each principal and capability. All limits apply.
        limits: Spanned<OneOrMany<Limit>> = OneOrMany::default(),
        /// Conditions on the capabilities' parameters. All must hold.
        when: Spanned<Map<Condition>> = Map::default(),
        /// Requires another principal's approval for each call.
        approval: Option<Box<Spanned<Approval>>>,
        /// Requires the caller's own user to confirm each call.
        confirm: Spanned<bool> = false,
        /// The start of the validity period, inclusive. A date without a time is midnight UTC.
        from: Option<Box<Spanned<Timestamp>>>,
        /// The end of the validity period, exclusive. A date without a time is midnight UTC.
        until: Option<Box<Spanned<Timestamp>>>,
        /// The ids of grants that this grant overrides where it matches.
        supersedes: List<Name> = Vec::new(),
    }
    where KeyRule::AtMostOne(&["confirm", "approval"]),
}

impl Grant {
    /// Returns whether every key that determines the grant's matches and account is
    /// [valid](Spanned::is_valid), so that conflict detection reports no false positives.
    ///
    /// The validity of each capability is checked separately.
    pub fn is_comparable(&self) -> bool {
        self.to.is_valid()
            && self.using.is_valid()
            && self.when.is_valid()
            && self.supersedes.is_valid()
            && self.id.iter().all(Spanned::is_valid)
            && self.from.iter().chain(&self.until).all(|date| date.is_valid())
    }
}

/// The value of a grant's `using`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GrantAccounts {
    /// One account id for every upstream.
    Single(Spanned<Name>),
    /// An account id for each upstream id.
    ByUpstream(Map<Name>),
}

impl Default for GrantAccounts {
    fn default() -> Self {
        Self::Single(Spanned::default())
    }
}

impl FromYaml for GrantAccounts {
    fn read(input: ReadContext<'_>) -> Self {
        match &input.node.value {
            YamlValue::Map(entries) if entries.is_empty() => {
                let message = "`using` must map at least one upstream to an account".to_owned();
                input.report.add_violation(&input.location, message);
                Self::default()
            }
            YamlValue::Map(_) => Self::ByUpstream(Map::read(input)),
            YamlValue::List(_) => {
                input.report_mismatch("an account id, or a mapping from upstream id to account id")
            }
            _ => Self::Single(Spanned::read(input)),
        }
    }

    fn build_schema(definitions: &mut SchemaDefinitions) -> Json {
        let name = Name::build_schema(definitions);
        let by_upstream =
            json!({ "type": "object", "additionalProperties": name, "minProperties": 1 });
        json!({ "anyOf": [name, by_upstream] })
    }
}

record! {
    /// The approval that a call requires before it is sent upstream.
    pub struct Approval {
        /// The selectors of approvers. One matching principal other than the caller must approve.
        by: Spanned<NonEmpty<Grantee>>,
    }
}

record! {
    /// A rate limit with a fixed window, which starts at the first call.
    pub struct Limit {
        /// The maximum number of calls in a window. 0 allows none.
        calls: u64,
        /// The length of the window, such as `1h`.
        per: PolicyDuration,
    }
}

record! {
    /// A condition on a parameter. Every specified operator must hold.
    pub struct Condition {
        /// The allowed values.
        one_of as "in": Option<Box<Spanned<NonEmpty<ConditionLiteral>>>>,
        /// The excluded values. Any other value of the parameter's type is allowed.
        not_in as "notIn": Option<Box<Spanned<NonEmpty<ConditionLiteral>>>>,
        /// The required prefix of the string.
        prefix: Option<Box<Spanned<Name>>>,
        /// The required suffix of the string.
        suffix: Option<Box<Spanned<Name>>>,
        /// The allowed domains. The string must be exactly one e-mail address in one of them.
        domain: Option<Box<Spanned<OneOrMany<Name>>>>,
        /// The allowed hosts. `*.` matches subdomains. The string must be an HTTP URL at one of them.
        host: Option<Box<Spanned<OneOrMany<Name>>>>,
        /// The allowed directories. The path must equal one of them or be inside one.
        under: Option<Box<Spanned<OneOrMany<DirectoryPath>>>>,
        /// The minimum of the number, inclusive.
        min: Option<Box<Spanned<NumberLiteral>>>,
        /// The maximum of the number, inclusive.
        max: Option<Box<Spanned<NumberLiteral>>>,
        /// The lower bound of the number, exclusive.
        above: Option<Box<Spanned<NumberLiteral>>>,
        /// The upper bound of the number, exclusive.
        below: Option<Box<Spanned<NumberLiteral>>>,
        /// The name of a caller attribute. The string must equal one of the attribute's values.
        attribute: Option<Box<Spanned<Name>>>,
        /// Whether a missing, null or empty argument satisfies the condition.
        optional: bool = false,
    }
    where KeyRule::AtLeastOne(&[
        "in", "notIn", "prefix", "suffix", "domain", "host", "under", "min", "max", "above",
        "below", "attribute",
    ]),
}

text! {
    /// An absolute path without `..`.
    DirectoryPath as "Folder",
    "an absolute path without `..`",
    |path| path.starts_with('/') && path.split('/').all(|segment| segment != ".."),
    { "type": "string", "pattern": "^/", "not": { "pattern": "/\\.\\.(/|$)" } }
}

/// A number in JSON syntax, with full precision.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NumberLiteral(String);

impl NumberLiteral {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Default for NumberLiteral {
    fn default() -> Self {
        Self("0".to_owned())
    }
}

impl fmt::Display for NumberLiteral {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromYaml for NumberLiteral {
    fn read(input: ReadContext<'_>) -> Self {
        match &input.node.value {
            YamlValue::Scalar(ScalarType::Number, text) => {
                to_json_number(text).map_or_default(Self)
            }
            _ => input.report_scalar_mismatch("a number"),
        }
    }

    fn build_schema(_: &mut SchemaDefinitions) -> Json {
        json!({ "type": "number" })
    }
}

/// A value of `in` or `notIn`. In a valid condition it has its parameter's type.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ConditionLiteral {
    String(String),
    Number(NumberLiteral),
    Boolean(bool),
}

impl ConditionLiteral {
    pub fn get_parameter_type(&self) -> ParameterType {
        match self {
            Self::String(_) => ParameterType::String,
            Self::Number(_) => ParameterType::Number,
            Self::Boolean(_) => ParameterType::Boolean,
        }
    }
}

impl Default for ConditionLiteral {
    fn default() -> Self {
        Self::String(String::new())
    }
}

impl FromYaml for ConditionLiteral {
    fn read(input: ReadContext<'_>) -> Self {
        match input.node.value {
            YamlValue::Scalar(ScalarType::String, text) => Self::String(text.to_owned()),
            YamlValue::Scalar(ScalarType::Number, _) => Self::Number(NumberLiteral::read(input)),
            YamlValue::Scalar(ScalarType::Boolean(boolean), _) => Self::Boolean(boolean),
            _ => input.report_mismatch("a string, a number or a boolean"),
        }
    }

    fn build_schema(definitions: &mut SchemaDefinitions) -> Json {
        String::build_schema(definitions)
    }
}
