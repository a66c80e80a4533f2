//! Finds a principal who can read untrusted and private data, and then send it out unguarded.
//!
//! More attributes select more flow rules, so testing the minimal principals of each triple of
//! grants is sufficient. Dates, conditions and superseders are ignored, which can only add paths.

use foldhash::HashSet;

use crate::budget::{BudgetExceeded, WorkBudget};
use crate::difference::profile::PrincipalProfile;
use crate::selector::to_sorted_set;
use crate::{
    AccessRules, Attributes, Caller, Capability, FlowRule, Grant, Id, Issuer, PrincipalIdentity,
    ValidityPeriod,
};

pub const UNTRUSTED_LABEL: &str = "untrusted";
pub const PRIVATE_LABEL: &str = "private";

/// The budget in steps: for the whole policy, and for each principal that a grant selects.
const STEPS_BASE: usize = 20_000_000;
const STEPS_PER_PRINCIPAL: usize = 2_000;

/// One empty set of labels.
const NO_LABELS: &[&[String]] = &[&[]];

/// A principal who can use all three capabilities.
#[derive(Debug)]
pub struct UnguardedFlow {
    pub issuer: Id<Issuer>,
    /// `None` for any subject that the policy does not name.
    pub subject: Option<String>,
    pub attributes: Attributes,
    pub untrusted: Id<Capability>,
    pub private: Id<Capability>,
}

/// The work budget was exceeded before a flow was found or ruled out.
#[derive(Debug)]
pub struct FlowBudgetExceeded;

/// A minimal principal that a grant of `capability` selects.
struct GrantedPrincipal<'a> {
    profile: PrincipalProfile<'a>,
    caller: Caller,
    capability: Id<Capability>,
    labels: &'a [String],
}

/// The principals who can add one label to their context.
struct LabelSources<'a> {
    /// Sorted by issuer and subject.
    principals: Vec<GrantedPrincipal<'a>>,
    /// The distinct `labels` of `principals`.
    label_sets: Vec<&'a [String]>,
}

pub struct FlowAnalysis<'a> {
    rules: &'a AccessRules,
    untrusted: LabelSources<'a>,
    private: LabelSources<'a>,
    budget: WorkBudget,
}

impl<'a> FlowAnalysis<'a> {
    /// `get_labels` returns the labels that a capability adds.
    pub fn new(
        rules: &'a AccessRules,
        get_labels: impl Fn(Id<Capability>) -> &'a [String],
    ) -> Result<Self, FlowBudgetExceeded> {
        let mut budget = WorkBudget::new(STEPS_BASE);
        let mut collect_sources = |label| {
            let (mut principals, mut seen) =
                (Vec::<GrantedPrincipal<'_>>::new(), HashSet::default());
            for (capability, _) in rules.capabilities.iter_entries() {
                let labels = get_labels(capability);
                if has_label(labels, label) {
                    let granted = list_granted(rules, capability, labels, |_| true, &mut budget);
                    let granted = granted.map_err(|BudgetExceeded| FlowBudgetExceeded)?.into_iter();
                    principals.extend(granted.filter(|p| seen.insert((p.profile.clone(), labels))));
                }
            }
            principals.sort_by_key(|source| (source.profile.issuer, source.profile.subject));
            let label_sets = to_sorted_set(principals.iter().map(|source| source.labels));
            Ok::<_, FlowBudgetExceeded>(LabelSources { principals, label_sets })
        };
        let (untrusted, private) =
            (collect_sources(UNTRUSTED_LABEL)?, collect_sources(PRIVATE_LABEL)?);
        Ok(Self { rules, untrusted, private, budget })
    }

    /// Returns an unguarded flow that ends in a call of `egress`, which adds `labels`.
    pub fn find_unguarded_flow(
        &mut self,
        egress: Id<Capability>,
        labels: &'a [String],
    ) -> Result<Option<UnguardedFlow>, FlowBudgetExceeded> {
        self.search_egress(egress, labels).map_err(|BudgetExceeded| FlowBudgetExceeded)
    }

    fn search_egress(
        &mut self,
        egress: Id<Capability>,
        labels: &'a [String],
    ) -> Result<Option<UnguardedFlow>, BudgetExceeded> {
        let Self { rules, untrusted, private, budget } = self;
        let (rules, capability) = (*rules, &rules.capabilities[egress]);
        let senders = list_granted(rules, egress, labels, |grant| !requires_review(grant), budget)?;
        let grants = rules.get_grants(egress).iter();
        let superseded: HashSet<_> =
            grants.flat_map(|id| &rules.grants[*id].supersedes).copied().collect();
        for unbound in std::iter::once(&Vec::new()).chain(&capability.unbound) {
            let flow_rules = capability.flow_rules.iter().map(|id| &rules.flow_rules[*id]);
            let search = EgressSearch {
                rules,
                egress,
                flow_rules: flow_rules.filter(|rule| !rule.exempts_every_call(unbound)).collect(),
                superseded: &superseded,
                untrusted,
                // A call's own labels do not count for its decision.
                private: (!has_label(labels, PRIVATE_LABEL)).then_some(&*private),
            };
            for sender in &senders {
                if let Some(flow) = search.search_from(sender, budget)? {
                    return Ok(Some(flow));
                }
            }
        }
        Ok(None)
    }
}

/// The search for flows into one capability, through tools with the same unbound parameters.
struct EgressSearch<'s, 'a> {
    rules: &'a AccessRules,
    egress: Id<Capability>,
    flow_rules: Vec<&'a FlowRule>,
    /// The grants of `egress` that another one can supersede.
    superseded: &'s HashSet<Id<Grant>>,
    untrusted: &'s LabelSources<'a>,
    /// `None` if `egress` reads private data itself.
    private: Option<&'s LabelSources<'a>>,
}

impl<'a> EgressSearch<'_, 'a> {
    fn search_from(
        &self,
        sender: &GrantedPrincipal<'a>,
        budget: &mut WorkBudget,
    ) -> Result<Option<UnguardedFlow>, BudgetExceeded> {
        let private_sets = self.private.map_or(NO_LABELS, |sources| sources.label_sets.as_slice());
        let is_always_guarded = |caller: &Caller,
                                 untrusted_sets: &[&[String]],
                                 budget: &mut WorkBudget| {
            let pair_count = untrusted_sets.len() * private_sets.len();
            budget.consume_steps(5 + pair_count * self.flow_rules.len())?;
            Ok::<_, BudgetExceeded>(untrusted_sets.iter().all(|untrusted| {
                private_sets.iter().all(|private| self.is_guarded(caller, [*untrusted, *private]))
            }))
        };
        if is_always_guarded(&sender.caller, &self.untrusted.label_sets, budget)? {
            return Ok(None);
        }
        for untrusted in self.untrusted.iter_compatible(&sender.profile) {
            if is_always_guarded(&untrusted.caller, &[untrusted.labels], budget)? {
                continue;
            }
            let profile = sender.profile.merge_with(&untrusted.profile);
            let readers: Vec<_> = match self.private {
                Some(sources) => sources.iter_compatible(&profile).collect(),
                None => vec![sender],
            };
            budget.consume_steps(readers.len() / 8)?;
            for private in readers {
                budget.consume_steps(100 + self.flow_rules.len())?;
                let (issuer, profile) =
                    (sender.caller.issuer(), profile.merge_with(&private.profile));
                let labels = [untrusted.labels, self.private.map_or_default(|_| private.labels)];
                if admit_profile(self.rules, issuer, &profile)
                    .is_some_and(|caller| !self.is_guarded(&caller, labels))
                {
                    return Ok(Some(UnguardedFlow {
                        issuer,
                        subject: profile.subject.map(str::to_owned),
                        attributes: profile.attributes,
                        untrusted: untrusted.capability,
                        private: private.capability,
                    }));
                }
            }
        }
        Ok(None)
    }

    /// Returns whether a rule or a grant guards `caller`, once its context holds both `label_sets`.
    fn is_guarded(&self, caller: &Caller, label_sets: [&[String]; 2]) -> bool {
        let is_in_context = |label| label_sets.iter().any(|labels| labels.contains(label));
        let guards_every_call = |id: &Id<Grant>| {
            let grant = &self.rules.grants[*id];
            requires_review(grant)
                && grant.conditions.is_empty()
                && grant.period == ValidityPeriod::default()
                && !self.superseded.contains(id)
        };
        (self.flow_rules.iter())
            .any(|rule| rule.selects_caller(caller) && rule.labels.iter().all(is_in_context))
            || self.rules.select_grants(caller, self.egress).iter().any(guards_every_call)
    }
}

impl<'a> LabelSources<'a> {
    /// Iterates over the principals that are compatible with `profile`.
    fn iter_compatible<'s>(
        &'s self,
        profile: &PrincipalProfile<'a>,
    ) -> impl Iterator<Item = &'s GrantedPrincipal<'a>> + use<'s, 'a> {
        let (issuer, subject) = (profile.issuer, profile.subject);
        let iter_from = move |subject| {
            let start = (self.principals)
                .partition_point(|p| (p.profile.issuer, p.profile.subject) < (issuer, subject));
            self.principals.iter().skip(start).take_while(move |p| p.profile.issuer == issuer)
        };
        let same_subject = iter_from(subject)
            .take_while(move |p| subject.is_none() || p.profile.subject == subject);
        let any_subject =
            iter_from(None).take_while(move |p| subject.is_some() && p.profile.subject.is_none());
        same_subject.chain(any_subject)
    }
}

/// Returns the minimal principals of each grant of `capability` that `is_included` accepts.
fn list_granted<'a>(
    rules: &'a AccessRules,
    capability: Id<Capability>,
    labels: &'a [String],
    is_included: fn(&Grant) -> bool,
    budget: &mut WorkBudget,
) -> Result<Vec<GrantedPrincipal<'a>>, BudgetExceeded> {
    let grants = rules.get_grants(capability).iter().map(|id| &rules.grants[*id]).filter(|grant| {
        rules.capabilities[capability].is_realized
            && is_included(grant)
            && !rules.accounts[grant.get_account(capability)].disabled
            && rules.find_unreachable_reason(grant).is_none()
    });
    let audiences = to_sorted_set(grants.flat_map(|grant| grant.audiences.iter().copied()));
    let selectors = audiences.into_iter().flat_map(|id| &rules.audiences[id].0);
    let mut principals = Vec::new();
    for selector in selectors.filter(|selector| rules.is_satisfiable(selector)) {
        let issuer = &rules.issuers[selector.issuer()];
        budget.allowed += STEPS_PER_PRINCIPAL * selector.subjects().map_or(1, <[_]>::len);
        let selected = match &issuer.fixed_principal {
            Some(principal) => {
                vec![PrincipalProfile::from_fixed_principal(&issuer.name, principal)]
            }
            None => {
                PrincipalProfile::from_issuer(&issuer.name).expand_for_selector(selector, budget)?
            }
        };
        for profile in selected {
            let admitted = profile.expand_for_requirements(&issuer.require, budget)?.into_iter();
            principals.extend(admitted.filter_map(|profile| {
                let caller = admit_profile(rules, selector.issuer(), &profile)?;
                Some(GrantedPrincipal { profile, caller, capability, labels })
            }));
        }
    }
    Ok(principals)
}

/// Returns `profile` as a caller, unless it is suspended.
fn admit_profile(
    rules: &AccessRules,
    issuer: Id<Issuer>,
    profile: &PrincipalProfile<'_>,
) -> Option<Caller> {
    // A policy cannot name the empty subject.
    let subject = profile.subject.unwrap_or_default().to_owned();
    let principal = PrincipalIdentity { subject, attributes: profile.attributes.clone() };
    rules.admit_caller(issuer, principal).filter(|caller| !caller.is_suspended())
}

/// Returns whether each call under `grant` requires a confirmation or an approval.
fn requires_review(grant: &Grant) -> bool {
    grant.requires_confirmation || grant.requires_approval()
}

fn has_label(labels: &[String], label: &str) -> bool {
    labels.iter().any(|other| other == label)
}
