//! Evaluates a simulated call with the same decision as a real one.

use std::collections::BTreeMap;
use std::fmt;

use jiff::Timestamp;
use mcpizer_access::{self as access, Capability, Grant, Id, QuotedIfNeeded, contains_labels};
use mcpizer_policy::{self as document, NameSuggester, Quoted};
use serde::ser::SerializeStruct as _;
use serde::{Serialize, Serializer};
use serde_json::value::RawValue;

use super::Approval;
use crate::arguments::JsonArguments;
use crate::compiled_policy::{Account, CompiledPolicy};
use crate::decision::{CandidateDecision, DecisionIntent, GrantedCall, LimitUsage};
use crate::delegation::CallerHeaders;
use crate::limit::Limit;
use crate::mapping::{Mapping, MappingKind, format_fixed_value};
use crate::principal::Principal;
use crate::reason::{DecisionReason, PolicyLocation, ReasonCode};

/// The target of a query. Tools and prompts are identified by their exposed names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum QueryTarget<'a> {
    Capability(&'a str),
    Tool(&'a str),
    Prompt(&'a str),
    Resource(&'a str),
}

impl<'a> QueryTarget<'a> {
    pub fn get_name(self) -> &'a str {
        let (Self::Capability(name) | Self::Tool(name) | Self::Prompt(name) | Self::Resource(name)) =
            self;
        name
    }

    /// Returns the kind of target, which is also the name of its command-line flag.
    pub fn get_kind_name(self) -> &'static str {
        match self {
            Self::Capability(_) => "capability",
            Self::Tool(_) => "tool",
            Self::Prompt(_) => "prompt",
            Self::Resource(_) => "resource",
        }
    }
}

impl fmt::Display for QueryTarget<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.get_kind_name(), Quoted(self.get_name()))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct AccessQuery<'a, 'j> {
    pub target: QueryTarget<'a>,
    /// JSON text. If `None`, the conditions of grants are assumed to hold, and the exceptions of
    /// flow rules are tested on a call without arguments. For a capability, its keys are parameters.
    pub arguments: Option<&'j str>,
    pub at: Timestamp,
    pub usage: document::SimulatedUsage,
    /// The labels that the caller's context holds before the call.
    pub labels: &'j [String],
    /// Whether to treat the call as approved, if it requires approval.
    pub approved: bool,
    /// Whether to treat the call as confirmed, if it requires confirmation.
    pub confirmed: bool,
}

impl<'a> AccessQuery<'a, '_> {
    /// Creates a query without arguments, usage, labels, approval or confirmation.
    pub fn new(target: QueryTarget<'a>, at: Timestamp) -> Self {
        let usage = document::SimulatedUsage::None;
        Self { target, arguments: None, at, usage, labels: &[], approved: false, confirmed: false }
    }
}

/// A final decision, after flow rules, confirmation, approvals and rate limits.
#[derive(Clone, Debug)]
pub struct QueryResult<'a> {
    pub reason: DecisionReason<'a>,
    /// `Some` only if the call is allowed.
    pub account: Option<&'a Account>,
    /// The account that the grants select, even if a flow rule, a confirmation, an approval or a
    /// rate limit blocks the call.
    pub granted_account: Option<&'a Account>,
    /// The applicable rate limits, including any that denies the call.
    pub limits: Vec<Limit<'a>>,
    /// The required approvals, even if the query is treated as approved. One principal must satisfy
    /// all of them.
    pub approvals: Vec<Approval<'a>>,
    /// The location of each `confirm` that applies, even if the query is treated as confirmed.
    pub confirmations: Vec<&'a PolicyLocation>,
    /// The labels that the call adds to the caller's context. Empty if no grant allows it.
    pub added_labels: &'a [String],
    /// The pattern through which the deciding grant covers the capability.
    pub pattern: Option<&'a str>,
    /// The upstream that the decision is for, if the query names a capability whose account depends
    /// on the upstream.
    pub upstream: Option<&'a str>,
    /// Empty unless the call is allowed or requires a review.
    pub caller_headers: Vec<CallerHeaders<'a>>,
    /// The partition of the capability that was decided.
    pub(super) partition: Option<Id<Capability>>,
    pub(super) grants: Vec<Id<Grant>>,
    /// The flow rules that apply, sorted.
    pub(super) flow_rules: Vec<Id<access::FlowRule>>,
}

impl<'a> QueryResult<'a> {
    pub fn is_allow(&self) -> bool {
        self.account.is_some()
    }

    /// Returns whether the call requires a confirmation or an approval, even if the query is
    /// treated as having it.
    pub fn requires_review(&self) -> bool {
        !self.confirmations.is_empty() || !self.approvals.is_empty()
    }

    /// Returns the account that the call uses, if it is allowed or requires a review.
    pub fn get_effective_account(&self) -> Option<&'a Account> {
        self.granted_account.filter(|_| self.is_allow() || self.requires_review())
    }

    /// Iterates over a noun phrase for each way in which the call tells an upstream who calls.
    pub fn describe_delegation(&self) -> impl Iterator<Item = String> {
        let credential = self.get_effective_account().and_then(Account::describe_delegation);
        credential.into_iter().chain(self.caller_headers.iter().map(ToString::to_string))
    }

    pub fn get_outcome(&self) -> document::DecisionOutcome {
        if self.is_allow() {
            document::DecisionOutcome::Allow
        } else {
            document::DecisionOutcome::Deny
        }
    }

    fn from_denial(reason: DecisionReason<'a>) -> Self {
        let grants = reason.grants.into_iter().flatten().collect();
        Self {
            reason,
            account: None,
            granted_account: None,
            limits: Vec::new(),
            approvals: Vec::new(),
            confirmations: Vec::new(),
            added_labels: &[],
            flow_rules: Vec::new(),
            pattern: None,
            upstream: None,
            caller_headers: Vec::new(),
            partition: None,
            grants,
        }
    }

    fn from_candidate(
        policy: &'a CompiledPolicy,
        candidate: &CandidateDecision<'a>,
        capability: Id<Capability>,
        query: AccessQuery<'_, '_>,
    ) -> Self {
        let outcome = complete_decision(candidate.clone(), query);
        let rules: Vec<_> = (candidate.iter_flow_rules())
            .filter(|rule| contains_labels(query.labels, &rule.after))
            .collect();
        let rule_approvals = rules.iter().copied().filter_map(|rule| {
            let by =
                policy.describe_audiences(policy.rules.flow_rules[rule.handle].get_approvers()?);
            Some(Approval { by, account: candidate.account, location: &rule.effect_location })
        });
        let rule_confirmations = (rules.iter().copied())
            .filter(|rule| rule.code == ReasonCode::ConfirmationRequired)
            .map(|rule| &rule.effect_location);
        Self {
            reason: outcome.map_or_else(|reason| reason, |granted| granted.reason),
            account: outcome.ok().map(|granted| granted.account),
            granted_account: Some(candidate.account),
            limits: candidate.limits().to_vec(),
            approvals: (candidate.grants.iter())
                .filter_map(|id| policy.describe_approval(*id, capability))
                .chain(rule_approvals)
                .collect(),
            confirmations: (candidate.grants.iter())
                .filter_map(|id| policy.grants[*id].details.confirm_location.as_deref())
                .chain(rule_confirmations)
                .collect(),
            added_labels: &policy.capabilities[capability].added_labels,
            pattern: candidate
                .grants
                .first()
                .and_then(|id| policy.grants[*id].find_pattern(capability)),
            upstream: None,
            caller_headers: Vec::new(),
            partition: None,
            grants: candidate.grants.to_vec(),
            flow_rules: rules.iter().map(|rule| rule.handle).collect(),
        }
    }

    /// Returns what the call waits for, such as `confirmation and approval by group leads`.
    fn format_pending_steps(&self) -> String {
        let approvers: Vec<_> =
            self.approvals.iter().map(|approval| approval.by.to_string()).collect();
        let steps = [
            (self.reason.code == ReasonCode::ConfirmationRequired)
                .then(|| "confirmation".to_owned()),
            (!approvers.is_empty())
                .then(|| format!("approval by {}", approvers.join(" who is also "))),
        ];
        steps.into_iter().flatten().collect::<Vec<_>>().join(" and ")
    }
}

/// Applies the labels, confirmation, approval and usage that `query` simulates.
fn complete_decision<'a>(
    candidate: CandidateDecision<'a>,
    query: AccessQuery<'_, '_>,
) -> Result<GrantedCall<'a>, DecisionReason<'a>> {
    let candidate = candidate.apply_labels(query.labels)?;
    let candidate = if query.confirmed { candidate.to_confirmed() } else { candidate };
    let candidate = if query.approved { candidate.to_approved() } else { candidate };
    let get_usage = |calls| {
        let exhausted_index = candidate.limits().iter().position(|limit| calls >= limit.calls);
        exhausted_index.map_or(LimitUsage::Acquired, LimitUsage::Exhausted)
    };
    candidate.apply_usage(match query.usage {
        document::SimulatedUsage::Unknown => LimitUsage::Unknown,
        document::SimulatedUsage::None => get_usage(0),
        document::SimulatedUsage::Calls(calls) => get_usage(calls),
    })
}

/// Formats the result on one line, without its location.
impl fmt::Display for QueryResult<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let limits = format_limits(&self.limits);
        match (self.reason.code, self.granted_account) {
            (ReasonCode::Granted, Some(account)) => write!(f, "allow as {}, {limits}", account.id),
            (ReasonCode::ConfirmationRequired | ReasonCode::ApprovalRequired, Some(account)) => {
                let steps = self.format_pending_steps();
                write!(f, "hold for {steps}, then as {}, {limits}", account.id)
            }
            (code, _) => write!(f, "deny, {code}"),
        }?;
        if !self.added_labels.is_empty() && self.reason.code != ReasonCode::FlowDenied {
            write!(f, ", adding {}", self.added_labels.join(" and "))?;
        }
        self.reason.flow_rule.iter().try_for_each(|rule| write!(f, ", by rule {}", rule.id))?;
        self.describe_delegation().try_for_each(|phrase| write!(f, ", with {phrase}"))?;
        self.upstream.iter().try_for_each(|upstream| write!(f, ", on upstream {upstream}"))?;
        self.pattern.iter().try_for_each(|pattern| write!(f, ", through the pattern {pattern}"))
    }
}

/// Formats `limits` as `5 calls per 1m and 60 calls per 1h`.
pub fn format_limits(limits: &[Limit<'_>]) -> String {
    if limits.is_empty() {
        return "no limit".to_owned();
    }
    limits.iter().map(ToString::to_string).collect::<Vec<_>>().join(" and ")
}

impl Serialize for QueryResult<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut result = serializer.serialize_struct("QueryResult", 4)?;
        result.serialize_field("outcome", self.get_outcome().as_str())?;
        result.serialize_field("reason", &self.reason)?;
        result.serialize_field("account", &self.account)?;
        result.serialize_field("limits", &self.limits)?;
        if !self.approvals.is_empty() {
            result.serialize_field("approvals", &self.approvals)?;
        }
        if !self.confirmations.is_empty() {
            result.serialize_field("confirmations", &self.confirmations)?;
        }
        if !self.added_labels.is_empty() {
            result.serialize_field("addsLabels", self.added_labels)?;
        }
        if !self.caller_headers.is_empty() {
            result.serialize_field("callerHeaders", &self.caller_headers)?;
        }
        for (key, value) in [("pattern", self.pattern), ("upstream", self.upstream)] {
            if let Some(value) = value {
                result.serialize_field(key, value)?;
            }
        }
        result.end()
    }
}

/// Serializes only the id and the kind of delegation, so that a report never contains a secret reference.
impl Serialize for Account {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let kind = self.get_delegation_kind();
        let delegation = kind.as_deref().map(|kind| ("delegation", kind));
        serializer.collect_map([("id", self.id.as_str())].into_iter().chain(delegation))
    }
}

/// Tools, prompts and resources.
#[derive(Debug, Default, Serialize)]
pub struct ExposedItems<'a> {
    tools: Vec<ExposedItem<'a>>,
    prompts: Vec<ExposedItem<'a>>,
    resources: Vec<ExposedItem<'a>>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
struct ExposedItem<'a> {
    upstream_id: &'a str,
    name: &'a str,
    exposed_name: &'a str,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    prefix: bool,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    fixed: BTreeMap<&'a str, &'a RawValue>,
}

impl<'a> ExposedItems<'a> {
    /// Iterates over each non-empty kind with its exposed names. A URI prefix ends in `…`.
    pub fn iter_names(&self) -> impl Iterator<Item = (&'static str, Vec<String>)> {
        let name = |entry: &ExposedItem<'_>| {
            format!("{}{}", entry.exposed_name, if entry.prefix { "…" } else { "" })
        };
        [("tools", &self.tools), ("prompts", &self.prompts), ("resources", &self.resources)]
            .into_iter()
            .filter(|(_, entries)| !entries.is_empty())
            .map(move |(kind, entries)| (kind, entries.iter().map(name).collect()))
    }

    /// Iterates over the fixed arguments of the tools, as `owner="acme" in forge__get_issue`.
    pub fn iter_fixed_arguments(&self) -> impl Iterator<Item = String> {
        self.tools.iter().flat_map(|tool| {
            tool.fixed.iter().map(|(name, value)| {
                format!("{}={value} in {}", QuotedIfNeeded(name), tool.exposed_name)
            })
        })
    }

    pub(super) fn from_mappings(
        policy: &'a CompiledPolicy,
        mappings: impl IntoIterator<Item = &'a Mapping>,
    ) -> Self {
        let mut exposed = Self::default();
        for mapping in mappings {
            let entries = match mapping.kind {
                MappingKind::Tool => &mut exposed.tools,
                MappingKind::Prompt => &mut exposed.prompts,
                MappingKind::Resource | MappingKind::ResourcePrefix => &mut exposed.resources,
            };
            entries.push(ExposedItem {
                upstream_id: &policy.get_upstream(mapping.upstream).id,
                name: &mapping.name,
                exposed_name: &mapping.exposed_name,
                prefix: mapping.kind == MappingKind::ResourcePrefix,
                fixed: (mapping.overrides.fixed.iter())
                    .filter_map(|(name, value)| {
                        Some((name.as_str(), serde_json::from_str(format_fixed_value(value)).ok()?))
                    })
                    .collect(),
            });
        }
        exposed
    }
}

impl CompiledPolicy {
    /// Decides `query`. If it names a capability whose account depends on the upstream, the result
    /// is that of the first upstream that allows the call, so a denial applies to all of them.
    pub fn evaluate_query<'a>(
        &'a self,
        principal: &Principal,
        query: AccessQuery<'a, '_>,
    ) -> QueryResult<'a> {
        let Some((capability, mapping)) = self.find_target(query.target) else {
            let (code, name) = (ReasonCode::CapabilityNotDeclared, query.target.get_name());
            return QueryResult::from_denial(DecisionReason::new(
                code,
                &self.capabilities_location,
                name,
            ));
        };
        let mut result = self.evaluate_partition(principal, capability, mapping, query);
        let partitions = self.capabilities[capability].partitions.iter().skip(1);
        for &partition in partitions.filter(|_| mapping.is_none()) {
            let other = self.evaluate_partition(principal, partition, None, query);
            if (other.is_allow(), other.is_listed()) > (result.is_allow(), result.is_listed()) {
                result = other;
            }
        }
        result
    }

    pub(super) fn evaluate_partition<'a>(
        &'a self,
        principal: &Principal,
        capability: Id<Capability>,
        mapping: Option<&Mapping>,
        query: AccessQuery<'a, '_>,
    ) -> QueryResult<'a> {
        let bindings = mapping.map_or(&self.capabilities[capability].bindings, |m| &m.bindings);
        let intent =
            query.arguments.map_or(DecisionIntent::List, |text| DecisionIntent::Call(Some(text)));
        let result = self
            .decide_capability(principal, capability, bindings, intent, query.at)
            .map_or_else(QueryResult::from_denial, |mut candidate| {
                // Listing ignores flow rules, and a query must not.
                if let (None, Some(caller)) = (query.arguments, principal.get_caller(self)) {
                    let arguments = JsonArguments::new("{}", bindings);
                    self.attach_flow_rules(&mut candidate, caller, capability, &arguments);
                }
                QueryResult::from_candidate(self, &candidate, capability, query)
            });
        let upstream = self.get_partition_upstream(capability).filter(|_| mapping.is_none());
        let caller_headers = (result.get_effective_account())
            .map_or_default(|_| self.list_caller_headers(capability, mapping));
        QueryResult { upstream, caller_headers, partition: Some(capability), ..result }
    }

    /// Returns the capability of `target`, and its mapping unless `target` is a capability.
    pub(super) fn find_target(
        &self,
        target: QueryTarget<'_>,
    ) -> Option<(Id<Capability>, Option<&Mapping>)> {
        let mapping = match target {
            QueryTarget::Capability(id) => return Some((*self.names.capabilities.get(id)?, None)),
            QueryTarget::Tool(name) => self.find_tool(name),
            QueryTarget::Prompt(name) => self.find_prompt(name),
            QueryTarget::Resource(uri) => self.find_resource(uri),
        }?;
        Some((mapping.capability_id, Some(mapping)))
    }

    /// Returns the message for an unknown `target`, with a spelling suggestion.
    pub fn describe_missing_target(&self, target: QueryTarget<'_>) -> String {
        let verb = if matches!(target, QueryTarget::Capability(_)) { "declares" } else { "maps" };
        let suggestion =
            self.suggest_name(target).map(|name| format!("; did you mean {}?", Quoted(name)));
        format!("the policy {verb} no {target}{}", suggestion.unwrap_or_default())
    }

    /// Returns the closest declared name for an unknown `target`.
    pub fn suggest_name(&self, target: QueryTarget<'_>) -> Option<&str> {
        let mappings: Vec<_> = match target {
            _ if self.find_target(target).is_some() => return None,
            QueryTarget::Capability(id) => {
                return NameSuggester::default().find_closest(id, self.iter_capability_ids());
            }
            QueryTarget::Tool(_) => self.iter_tools().collect(),
            QueryTarget::Prompt(_) => self.iter_prompts().collect(),
            QueryTarget::Resource(_) => return None,
        };
        let unprefixed = mappings.iter().find(|mapping| mapping.local_name == target.get_name());
        let names = mappings.iter().map(|mapping| mapping.exposed_name.as_str());
        unprefixed
            .map(|m| m.exposed_name.as_str())
            .or_else(|| NameSuggester::default().find_closest(target.get_name(), names))
    }
}
