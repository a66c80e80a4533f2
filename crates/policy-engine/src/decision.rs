//! The authorization decision, expressed as the policy's accounts, rate limits and locations.

use jiff::Timestamp;
use mcpizer_access::{
    self as access, AccessOperation, AllowDecision, Caller, DenialReason, GrantIds, Id,
};
use smallvec::SmallVec;

use crate::arguments::{JsonArguments, ParameterBindings};
use crate::compiled_policy::{Account, CompiledPolicy, Issuer};
use crate::flow::FlowRule;
use crate::limit::Limit;
use crate::mapping::Mapping;
use crate::principal::Principal;
use crate::reason::{DecisionReason, PolicyLocation, ReasonCode};

#[derive(Clone, Copy, Debug)]
pub enum DecisionIntent<'a> {
    /// Listing: conditions are assumed to hold, and flow rules are ignored.
    List,
    /// A call, with the JSON text of its arguments, if any.
    Call(Option<&'a str>),
}

/// An allow decision that is still subject to flow rules, confirmation, approval and rate limits.
#[derive(Clone, Debug)]
pub struct CandidateDecision<'a> {
    pub account: &'a Account,
    /// The reason to report if the call is granted.
    pub reason: DecisionReason<'a>,
    /// The location of the first pending `approval`.
    pending_approval: Option<&'a PolicyLocation>,
    /// The location of the first pending `confirm`.
    pending_confirmation: Option<&'a PolicyLocation>,
    /// `None` if no flow rule can apply to the call.
    flows: Option<Box<MatchedFlowRules<'a>>>,
    limits: SmallVec<Limit<'a>, 4>,
    pub(crate) grants: GrantIds,
}

/// The flow rules that select a call's principal and capability, and whose exceptions do not hold.
#[derive(Clone, Debug)]
struct MatchedFlowRules<'a> {
    rules: Vec<&'a FlowRule>,
    /// Whether `rules` has been reduced to those whose labels the context holds.
    are_labels_applied: bool,
}

/// The grants and flow rules of a [`CandidateDecision`], which determine its approvers. It can
/// outlive the decision, and is valid only for the same compiled policy.
#[derive(Clone, Debug)]
pub struct ApprovalRequirement {
    grants: GrantIds,
    /// `None` if the context's labels were not applied. No principal can then approve.
    flow_rules: Option<Vec<Id<access::FlowRule>>>,
}

/// The result of atomically acquiring one unit from all of a candidate's limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LimitUsage {
    Acquired,
    /// Contains the index of the exhausted limit in [`CandidateDecision::limits`].
    Exhausted(usize),
    Unknown,
}

/// An allow decision whose limits have been applied. Only [`CandidateDecision::apply_usage`]
/// creates one.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct GrantedCall<'a> {
    pub account: &'a Account,
    pub reason: DecisionReason<'a>,
}

impl<'a> CandidateDecision<'a> {
    /// Returns every limit that applies, each with a separate counter.
    pub fn limits(&self) -> &[Limit<'a>] {
        &self.limits
    }

    /// Returns the `labels_unknown` reason, if the outcome depends on labels that
    /// [`Self::apply_labels`] has not supplied.
    pub fn get_labels_reason(&self) -> Option<DecisionReason<'a>> {
        let flows = self.flows.as_deref().filter(|flows| !flows.are_labels_applied)?;
        let rule = *flows.rules.first()?;
        Some(self.build_rule_reason(ReasonCode::LabelsUnknown, &rule.location, Some(rule)))
    }

    /// Applies the labels that the caller's context holds before this call. Fails with
    /// `flow_denied`, or adds the confirmation and the approval that the applying rules require.
    pub fn apply_labels(mut self, labels: &[impl AsRef<str>]) -> Result<Self, DecisionReason<'a>> {
        let Some(flows) = self.flows.as_deref_mut().filter(|flows| !flows.are_labels_applied)
        else {
            return Ok(self);
        };
        flows.rules.retain(|rule| access::contains_labels(labels, &rule.after));
        flows.are_labels_applied = true;
        let find_rule = |code| flows.rules.iter().copied().find(|rule| rule.code == code);
        let find_location = |code| find_rule(code).map(|rule| &rule.effect_location);
        let (confirmation, approval) = (
            find_location(ReasonCode::ConfirmationRequired),
            find_location(ReasonCode::ApprovalRequired),
        );
        if let Some(rule) = find_rule(ReasonCode::FlowDenied) {
            return Err(self.build_rule_reason(rule.code, &rule.location, Some(rule)));
        }
        self.pending_confirmation = self.pending_confirmation.or(confirmation);
        self.pending_approval = self.pending_approval.or(approval);
        Ok(self)
    }

    /// Iterates over the flow rules that apply. Before [`Self::apply_labels`], these are all rules
    /// that could apply.
    pub fn iter_flow_rules(&self) -> impl Iterator<Item = &'a FlowRule> {
        self.flows.iter().flat_map(|flows| flows.rules.iter().copied())
    }

    /// Returns the `confirmation_required` reason, if a confirmation is pending.
    pub fn get_confirmation_reason(&self) -> Option<DecisionReason<'a>> {
        let location = self.pending_confirmation?;
        Some(self.build_pending_reason(ReasonCode::ConfirmationRequired, location))
    }

    /// Returns the `approval_required` reason, if an approval is pending.
    pub fn get_approval_reason(&self) -> Option<DecisionReason<'a>> {
        Some(self.build_pending_reason(ReasonCode::ApprovalRequired, self.pending_approval?))
    }

    /// Returns the first reason that denies the call whatever its usage.
    pub(crate) fn find_pending_reason(&self) -> Option<DecisionReason<'a>> {
        (self.get_labels_reason())
            .or_else(|| self.get_confirmation_reason())
            .or_else(|| self.get_approval_reason())
    }

    fn build_pending_reason(
        &self,
        code: ReasonCode,
        location: &'a PolicyLocation,
    ) -> DecisionReason<'a> {
        let rule = self.iter_flow_rules().find(|rule| rule.effect_location.path == location.path);
        self.build_rule_reason(code, location, rule)
    }

    fn build_rule_reason(
        &self,
        code: ReasonCode,
        location: &'a PolicyLocation,
        flow_rule: Option<&'a FlowRule>,
    ) -> DecisionReason<'a> {
        DecisionReason { flow_rule, ..DecisionReason::new(code, location, self.reason.subject) }
    }

    pub fn to_approval_requirement(&self) -> ApprovalRequirement {
        let flow_rules = (self.get_labels_reason().is_none())
            .then(|| self.iter_flow_rules().map(|rule| rule.handle).collect());
        ApprovalRequirement { grants: self.grants.clone(), flow_rules }
    }

    /// Returns this candidate as confirmed by the caller's own user.
    #[must_use]
    pub fn to_confirmed(&self) -> Self {
        Self { pending_confirmation: None, ..self.clone() }
    }

    /// Returns this candidate as approved. The approver must pass [`CompiledPolicy::may_approve`].
    #[must_use]
    pub fn to_approved(&self) -> Self {
        Self { pending_approval: None, ..self.clone() }
    }

    /// Returns this decision on a tool as the decision on reading its MCP Apps view. The approval,
    /// the confirmation and the rate limits apply to the tool's calls only.
    #[must_use]
    pub fn into_view_read(self) -> Self {
        Self { pending_approval: None, pending_confirmation: None, limits: SmallVec::new(), ..self }
    }

    pub fn apply_usage(&self, usage: LimitUsage) -> Result<GrantedCall<'a>, DecisionReason<'a>> {
        if let Some(reason) = self.find_pending_reason() {
            return Err(reason);
        }
        let build_denial = |code, limit_index: usize| {
            let location =
                self.limits.get(limit_index).map_or(self.reason.location, |limit| limit.location);
            Err(DecisionReason::new(code, location, self.reason.subject))
        };
        match usage {
            LimitUsage::Exhausted(limit_index) => {
                build_denial(ReasonCode::LimitExhausted, limit_index)
            }
            LimitUsage::Unknown if !self.limits.is_empty() => {
                build_denial(ReasonCode::UsageUnknown, 0)
            }
            LimitUsage::Acquired | LimitUsage::Unknown => {
                Ok(GrantedCall { account: self.account, reason: self.reason })
            }
        }
    }
}

impl CompiledPolicy {
    /// Decides whether `principal` may use `mapping`, which must belong to this compiled policy.
    pub fn decide_access(
        &self,
        principal: &Principal,
        mapping: &Mapping,
        intent: DecisionIntent<'_>,
        now: Timestamp,
    ) -> Result<CandidateDecision<'_>, DecisionReason<'_>> {
        self.decide_capability(principal, mapping.capability_id, &mapping.bindings, intent, now)
    }

    /// Returns whether `approver` differs from `caller` and is accepted by every grant and flow
    /// rule that requires approval. `candidate` must belong to this compiled policy.
    pub fn may_approve(
        &self,
        approver: &Principal,
        caller: &Principal,
        candidate: &CandidateDecision<'_>,
    ) -> bool {
        self.satisfies_approval(approver, caller.id(), &candidate.to_approval_requirement())
    }

    /// Implements [`Self::may_approve`] for a `requirement` of this compiled policy.
    pub fn satisfies_approval(
        &self,
        approver: &Principal,
        caller_id: &str,
        requirement: &ApprovalRequirement,
    ) -> bool {
        let Some(flow_rules) = &requirement.flow_rules else { return false };
        let mut approver_lists =
            self.rules.iter_approvers(&requirement.grants, flow_rules).peekable();
        **approver.id() != *caller_id
            && approver_lists.peek().is_some()
            && approver.get_caller(self).is_some_and(|approver_caller| {
                approver_lists.all(|approvers| approver_caller.can_act_for(approvers))
            })
    }

    /// Returns whether a grant, an approval, `publishers` or `administrators` names this issuer.
    pub fn is_issuer_selected(&self, issuer: &Issuer) -> bool {
        let mut selectors = self.rules.audiences.as_slice().iter().flat_map(|audience| &audience.0);
        selectors.any(|selector| self.issuers[selector.issuer()].id == issuer.id)
    }

    pub fn has_publishers(&self) -> bool {
        !self.rules.publishers.is_empty()
    }

    /// Returns whether the `by` of any grant or flow rule selects `principal`.
    pub fn is_approver(&self, principal: &Principal) -> bool {
        principal.get_caller(self).is_some_and(|caller| {
            self.iter_approvals().any(|(_, approvers)| caller.can_act_for(approvers))
        })
    }

    /// Returns the first time after `now` at which a grant starts or ends.
    pub fn find_next_grant_change(&self, now: Timestamp) -> Option<Timestamp> {
        let grants = self.rules.grants.as_slice().iter();
        let times = grants.flat_map(|grant| [grant.period.from, grant.period.until]).flatten();
        times.filter(|time| *time > now).min()
    }

    /// Returns whether any grant or flow rule requires approval.
    pub fn has_approvals(&self) -> bool {
        self.iter_approvals().next().is_some()
    }

    pub fn may_publish(&self, principal: &Principal) -> bool {
        principal.get_caller(self).is_some_and(|caller| caller.can_act_for(&self.rules.publishers))
    }

    pub fn has_administrators(&self) -> bool {
        !self.rules.administrators.is_empty()
    }

    /// Returns whether `administrators` selects `principal`, who must be neither suspended nor
    /// scoped.
    pub fn may_administer(&self, principal: &Principal) -> bool {
        let caller = principal.get_caller(self);
        caller.is_some_and(|caller| caller.can_act_for(&self.rules.administrators))
    }

    pub(crate) fn decide_capability(
        &self,
        principal: &Principal,
        capability: Id<access::Capability>,
        bindings: &ParameterBindings,
        intent: DecisionIntent<'_>,
        now: Timestamp,
    ) -> Result<CandidateDecision<'_>, DecisionReason<'_>> {
        let Some(caller) = principal.get_caller(self) else {
            return self.describe_decision(Err(DenialReason::NoGrant), capability);
        };
        let DecisionIntent::Call(text) = intent else {
            let decision = self.rules.decide_access(caller, capability, AccessOperation::List, now);
            return self.describe_decision(decision, capability);
        };
        let arguments = JsonArguments::new(text.unwrap_or("{}"), bindings);
        let decision =
            self.rules.decide_access(caller, capability, AccessOperation::Call(&arguments), now);
        let mut result = self.describe_decision(decision, capability);
        if let Ok(candidate) = &mut result {
            self.attach_flow_rules(candidate, caller, capability, &arguments);
        }
        result
    }

    /// Makes `candidate` subject to the flow rules that match its call.
    pub(crate) fn attach_flow_rules<'a>(
        &'a self,
        candidate: &mut CandidateDecision<'a>,
        caller: &Caller,
        capability: Id<access::Capability>,
        arguments: &JsonArguments<'_>,
    ) {
        let ids = self.rules.match_flow_rules(caller, capability, arguments);
        let rules: Vec<_> = ids.map(|id| &self.flow_rules[id]).collect();
        candidate.flows = (!rules.is_empty())
            .then(|| Box::new(MatchedFlowRules { rules, are_labels_applied: false }));
    }

    /// Converts a decision's handles to the policy's accounts, limits and source locations.
    pub(crate) fn describe_decision(
        &self,
        decision: Result<AllowDecision, DenialReason>,
        capability: Id<access::Capability>,
    ) -> Result<CandidateDecision<'_>, DecisionReason<'_>> {
        match decision {
            Ok(allowance) => Ok(self.build_candidate(allowance, capability)),
            Err(denial) => Err(DecisionReason {
                grants: denial.get_grants(),
                ..self.describe_denial(denial, capability)
            }),
        }
    }

    pub(crate) fn build_candidate(
        &self,
        allowance: AllowDecision,
        capability: Id<access::Capability>,
    ) -> CandidateDecision<'_> {
        let AllowDecision { account, grant, grants } = allowance;
        let subject = &self.capabilities[capability].id;
        CandidateDecision {
            account: &self.accounts[account],
            reason: DecisionReason::new(ReasonCode::Granted, &self.grants[grant].location, subject),
            pending_approval: grants
                .iter()
                .find_map(|id| self.grants[*id].details.approval_location.as_deref()),
            pending_confirmation: grants
                .iter()
                .find_map(|id| self.grants[*id].details.confirm_location.as_deref()),
            flows: None,
            limits: self.collect_limits(&grants, account, capability),
            grants,
        }
    }

    pub(crate) fn collect_limits(
        &self,
        grants: &[Id<access::Grant>],
        account: Id<access::Account>,
        capability: Id<access::Capability>,
    ) -> SmallVec<Limit<'_>, 4> {
        let (account, key) = (&self.accounts[account], self.capabilities[capability].key);
        let mut limits = SmallVec::<Limit<'_>, 4>::new();
        for grant in grants.iter().map(|id| &self.grants[*id]) {
            limits.extend(
                grant
                    .declared_limits
                    .iter()
                    .map(|declaration| declaration.to_limit(&grant.location, Some(key))),
            );
        }
        if grants.len() > 1 {
            // Grants without ids share a counter if their conditions are equal. Count the call
            // once.
            limits.sort_unstable_by_key(|limit| (limit.key, limit.calls));
            limits.dedup_by_key(|limit| limit.key);
            limits
                .sort_unstable_by_key(|limit| (limit.location.get_position(), limit.get_window()));
        }
        limits.extend(
            account
                .declared_limits
                .iter()
                .map(|declaration| declaration.to_limit(&account.location, None)),
        );
        limits
    }

    fn describe_denial(
        &self,
        denial: DenialReason,
        capability_id: Id<access::Capability>,
    ) -> DecisionReason<'_> {
        let capability = &self.capabilities[capability_id];
        let build_reason = |code, location| DecisionReason::new(code, location, &capability.id);
        match denial {
            DenialReason::NotRealized => {
                build_reason(ReasonCode::CapabilityNotRealized, &capability.location)
            }
            DenialReason::Suspended(issuer, suspension_index) => {
                let issuer = &self.issuers[issuer];
                let location =
                    issuer.suspended_locations.get(suspension_index).unwrap_or(&issuer.location);
                let subject =
                    issuer.suspended.get(suspension_index).map_or("", |subject| subject.as_str());
                DecisionReason::new(ReasonCode::PrincipalSuspended, location, subject)
            }
            DenialReason::NoGrant => {
                build_reason(ReasonCode::NoGrantMatches, &self.grants_location)
            }
            DenialReason::NotYetActive(id) | DenialReason::NoLongerActive(id) => {
                let grant = &self.grants[id];
                let starts_later = matches!(denial, DenialReason::NotYetActive(_));
                let date = if starts_later {
                    &grant.details.from_location
                } else {
                    &grant.details.until_location
                };
                build_reason(ReasonCode::GrantNotActive, date.as_deref().unwrap_or(&grant.location))
            }
            DenialReason::ConditionFails(id, index)
            | DenialReason::ConditionIndeterminate(id, index) => {
                let location = self.grants[id].condition_locations.get(index);
                let condition = self.rules.grants[id].conditions.get(index);
                DecisionReason::new(
                    ReasonCode::ArgumentNotAllowed,
                    location.unwrap_or(&self.grants[id].location),
                    condition.map_or("", |condition| &condition.parameter),
                )
            }
            DenialReason::Ambiguous(first, second) => DecisionReason {
                conflicts_with: Some(&self.grants[second].location),
                ..build_reason(ReasonCode::AmbiguousGrant, &self.grants[first].location)
            },
            DenialReason::OutOfScope(id) => {
                build_reason(ReasonCode::ScopeInsufficient, &self.grants[id].location)
            }
            DenialReason::AccountDisabled(id) => {
                let account = &self.accounts[self.rules.grants[id].get_account(capability_id)];
                DecisionReason::new(
                    ReasonCode::AccountDisabled,
                    &account.disabled_location,
                    &account.id,
                )
            }
        }
    }
}
