//! Searches for principals for whom the two sides decide differently.

mod approval;
mod case;
mod evaluation;

use std::collections::VecDeque;

use std::rc::Rc;

use foldhash::{HashMap, HashSet};

use super::candidates::{ChangedMembers, group_by_account};
use super::interner::GrantInterner;
use super::overlap_index::{GrantKey, OverlapIndex};
use super::profile::PrincipalProfile;
use super::side::{GrantMember, PolicySide};
use super::symmetry::ExploredClasses;
use super::{
    AccessDifference, BeforeAfter, BudgetExceeded, DifferenceEffect, PolicyVersion, WorkBudget,
};
use approval::ApproverCache;
use case::{DifferenceCause, SearchCase, SearchStep};

pub(super) struct DifferenceSearch<'s, 'a> {
    interner: &'s GrantInterner<'a>,
    sides: &'s BeforeAfter<PolicySide<'a>>,
    unbound: &'s [String],
    budget: &'s mut WorkBudget,
    found: &'s mut Vec<AccessDifference>,
    overlap_index: OverlapIndex,
    /// A cache of the members that supersede each grant.
    superseders: HashMap<GrantKey, Rc<[&'s GrantMember<'a>]>>,
    reported: HashSet<(DifferenceEffect, DifferenceCause<'a>)>,
    approver_cache: ApproverCache<'a>,
    accounts_differ: bool,
    visited: HashSet<(GrantKey, PrincipalProfile<'a>, Vec<SearchStep<'a>>)>,
    pending: VecDeque<(SearchCase<'s, 'a>, Vec<SearchStep<'a>>, Vec<PrincipalProfile<'a>>)>,
    denial_candidates: BeforeAfter<ChangedMembers<'s, 'a>>,
    account_candidates: BeforeAfter<ChangedMembers<'s, 'a>>,
    by_account: BeforeAfter<HashMap<&'a str, Vec<&'s GrantMember<'a>>>>,
}

impl<'s, 'a> DifferenceSearch<'s, 'a> {
    pub(super) fn new(
        interner: &'s GrantInterner<'a>,
        sides: &'s BeforeAfter<PolicySide<'a>>,
        unbound: &'s [String],
        budget: &'s mut WorkBudget,
        found: &'s mut Vec<AccessDifference>,
    ) -> Self {
        let denial_candidates =
            BeforeAfter::from_fn(|version| ChangedMembers::new(&sides[version]));
        Self {
            interner,
            sides,
            unbound,
            budget,
            found,
            overlap_index: OverlapIndex::new(sides, unbound),
            superseders: HashMap::default(),
            reported: HashSet::default(),
            approver_cache: HashMap::default(),
            accounts_differ: false,
            visited: HashSet::default(),
            pending: VecDeque::new(),
            account_candidates: denial_candidates.clone(),
            denial_candidates,
            by_account: BeforeAfter::from_fn(|version| group_by_account(&sides[version])),
        }
    }

    /// Runs the search breadth first, so that each example has a minimal principal.
    pub(super) fn run_search(mut self) -> Result<(), BudgetExceeded> {
        let members = self.sides.after.members.iter().chain(&self.sides.before.members);
        let (changed, unchanged): (Vec<_>, Vec<_>) =
            members.partition(|member| member.is_changed());
        for anchor in &changed {
            self.start_from_anchor(anchor)?;
        }
        let members = changed.iter().map(|member| (member.version, member.id)).collect();
        for anchor in unchanged {
            if self.is_affected(anchor, &changed, &members)? {
                self.start_from_anchor(anchor)?;
            }
        }
        while let Some((case, steps, extended_profiles)) = self.pending.pop_front() {
            for profile in extended_profiles {
                self.extend_case(&case, profile, case.root_cause.clone())?;
            }
            for step in steps {
                let path = [&case.path[..], &[step]].concat();
                self.apply_step(&SearchCase { path, ..case.clone() }, step)?;
            }
        }
        Ok(())
    }

    /// Returns whether any change can affect a call that the unchanged `member` matches.
    fn is_affected(
        &mut self,
        member: &GrantMember<'_>,
        changed_members: &[&GrantMember<'_>],
        changed_keys: &HashSet<GrantKey>,
    ) -> Result<bool, BudgetExceeded> {
        if self.interner.is_issuer_changed(member.profile.issuer) {
            return Ok(true);
        }
        if let Some(neighbours) = self.overlap_index.find_neighbours((member.version, member.id)) {
            return Ok(neighbours.iter().any(|neighbour| changed_keys.contains(neighbour)));
        }
        let incompatible_count = changed_members
            .iter()
            .take_while(|other| !member.profile.is_compatible(&other.profile))
            .count();
        self.budget.consume_steps(incompatible_count)?;
        Ok(incompatible_count < changed_members.len())
    }

    fn start_from_anchor(&mut self, anchor: &'s GrantMember<'a>) -> Result<(), BudgetExceeded> {
        for profile in self.expand_for_admission(&anchor.profile, anchor.version)? {
            self.evaluate_case(SearchCase { anchor, profile, root_cause: None, path: Vec::new() })?;
        }
        Ok(())
    }

    fn expand_for_admission(
        &mut self,
        profile: &PrincipalProfile<'a>,
        version: PolicyVersion,
    ) -> Result<Vec<PrincipalProfile<'a>>, BudgetExceeded> {
        match self.interner.find_issuer(profile.issuer, version) {
            Some((_, issuer)) => profile.expand_for_requirements(&issuer.require, self.budget),
            None => Ok(Vec::new()),
        }
    }

    fn apply_step(
        &mut self,
        case: &SearchCase<'s, 'a>,
        step: SearchStep<'a>,
    ) -> Result<(), BudgetExceeded> {
        let other_version = !case.anchor.version;
        match step {
            SearchStep::Supersede(version, id) => {
                let cache_entry = self.superseders.entry((version, id));
                let members = cache_entry
                    .or_insert_with(|| self.sides[version].find_superseders(id).into())
                    .clone();
                let mut explored = ExploredClasses::default();
                members
                    .iter()
                    .try_for_each(|member| self.add_member(case, member, Some(&mut explored)))
            }
            SearchStep::Admit => {
                let mut profiles =
                    self.expand_for_admission(&case.profile, other_version)?.into_iter();
                profiles.try_for_each(|profile| {
                    self.extend_case(case, profile, case.root_cause.clone())
                })
            }
            SearchStep::ForceDenial(account) => self.explore_denials(case, account),
            SearchStep::AllowDifferentAccount => {
                let has_account_difference =
                    |search: &Self, _: &GrantMember<'_>| search.accounts_differ;
                self.add_changed_members(
                    case,
                    case.anchor.account,
                    |s| &mut s.account_candidates,
                    has_account_difference,
                )
            }
            SearchStep::AllowUnconstrained => {
                let limits = self.list_unreported_limits(case.anchor);
                self.add_same_account_members(case, |search, member| {
                    let is_preserved = |limit| {
                        search.preserves_limit(case.anchor, &[case.anchor.id], member.grant, limit)
                    };
                    let is_less_constrained = !limits.iter().all(|(limit, _)| is_preserved(*limit))
                        || (search.is_approval_unreported(case.anchor)
                            && !search.has_same_approvers(case.anchor, member))
                        || (search.is_confirmation_unreported(case.anchor)
                            && !member.grant.requires_confirmation);
                    is_less_constrained.then(|| search.has_unreported_constraint(case.anchor))
                })
            }
        }
    }

    /// Explores every extension that could make the other side deny a call that it now allows as
    /// `account`.
    fn explore_denials(
        &mut self,
        case: &SearchCase<'s, 'a>,
        account: &'a str,
    ) -> Result<(), BudgetExceeded> {
        let SearchCase { anchor, profile, .. } = case;
        let effect = DifferenceEffect::AllowedOnly(anchor.version);
        let is_reported = |search: &Self, member: &GrantMember<'_>| {
            search.reported.contains(&(effect, DifferenceCause::Grant(member.version, member.id)))
        };
        self.add_changed_members(
            case,
            account,
            |search| &mut search.denial_candidates,
            is_reported,
        )?;
        if account != anchor.account {
            self.add_same_account_members(case, |search, _| Some(!is_reported(search, anchor)))?;
        }
        if profile.subject.is_none() && self.interner.is_issuer_changed(profile.issuer) {
            let issuer = self.interner.find_issuer(profile.issuer, !anchor.version);
            for subject in
                crate::selector::to_sorted_set(issuer.iter().flat_map(|(_, i)| i.suspended.keys()))
            {
                self.budget.consume_steps(5)?;
                let root_cause = DifferenceCause::Suspension(profile.issuer, subject);
                if !self.reported.contains(&(effect, root_cause.clone())) {
                    self.extend_case(
                        case,
                        PrincipalProfile { subject: Some(subject), ..profile.clone() },
                        Some(root_cause),
                    )?;
                }
            }
        }
        Ok(())
    }

    /// Extends `case` with each changed member of the other side that does not unconditionally use
    /// `account`.
    fn add_changed_members(
        &mut self,
        case: &SearchCase<'s, 'a>,
        account: &str,
        get_candidates: for<'p> fn(&'p mut Self) -> &'p mut BeforeAfter<ChangedMembers<'s, 'a>>,
        is_resolved: impl Fn(&Self, &GrantMember<'_>) -> bool,
    ) -> Result<(), BudgetExceeded> {
        let other_version = !case.anchor.version;
        for pinned_account in [None, Some(case.anchor.account)] {
            let mut buckets =
                get_candidates(self).get_mut(other_version).take_bucket(pinned_account);
            for (_, members) in
                buckets.iter_mut().filter(|(bucket_account, _)| *bucket_account != Some(account))
            {
                for member in &*members {
                    if !is_resolved(self, member) {
                        self.add_member(case, member, None)?;
                    }
                }
                members.retain(|member| !is_resolved(self, member));
            }
            get_candidates(self).get_mut(other_version).restore_bucket(pinned_account, buckets);
        }
        Ok(())
    }

    /// Extends `case` with each member of the other side that has the anchor's account.
    /// `should_continue` returns `None` to skip a member, and `Some(false)` to stop.
    fn add_same_account_members(
        &mut self,
        case: &SearchCase<'s, 'a>,
        should_continue: impl Fn(&Self, &GrantMember<'_>) -> Option<bool>,
    ) -> Result<(), BudgetExceeded> {
        let GrantMember { version, account, .. } = *case.anchor;
        let members = self.by_account.get_mut(!version).remove(account).unwrap_or_default();
        let mut explored = ExploredClasses::default();
        for member in &members {
            match should_continue(self, member) {
                None => self.budget.consume_steps(1)?,
                Some(true) => self.add_member(case, member, Some(&mut explored))?,
                Some(false) => break,
            }
        }
        self.by_account.get_mut(!version).insert(account, members);
        Ok(())
    }

    /// Extends `case` with `member`. With `explored`, it skips a member that is equivalent to an
    /// earlier one for every effect that the anchor can still report.
    fn add_member(
        &mut self,
        case: &SearchCase<'s, 'a>,
        member: &GrantMember<'a>,
        explored: Option<&mut ExploredClasses>,
    ) -> Result<(), BudgetExceeded> {
        self.budget.consume_steps(1)?;
        let anchor = case.anchor;
        if !case.profile.is_compatible(&member.profile)
            || (member.version != anchor.version && !member.permits_account(anchor.account))
            || self
                .overlap_index
                .is_disjoint((anchor.version, anchor.id), (member.version, member.id))
        {
            return Ok(());
        }
        if let Some((explored, class)) = explored.zip(member.class.as_ref()) {
            let has_unreported_limit = !self.list_unreported_limits(anchor).is_empty();
            let limits = has_unreported_limit.then_some(&*anchor.grant.limits);
            if !explored.insert_class(class, limits, self.is_approval_unreported(anchor)) {
                return self.budget.consume_steps(10);
            }
        }
        let root_cause =
            member.has_changed_terms().then_some(DifferenceCause::Grant(member.version, member.id));
        self.extend_case(
            case,
            case.profile.merge_with(&member.profile),
            root_cause.or_else(|| case.root_cause.clone()),
        )
    }

    fn extend_case(
        &mut self,
        case: &SearchCase<'s, 'a>,
        profile: PrincipalProfile<'a>,
        root_cause: Option<DifferenceCause<'a>>,
    ) -> Result<(), BudgetExceeded> {
        let anchor = case.anchor;
        self.budget.consume_steps(30)?;
        if profile == case.profile
            || !self.visited.insert((
                (anchor.version, anchor.id),
                profile.clone(),
                case.path.clone(),
            ))
        {
            return Ok(());
        }
        let root_cause = root_cause.unwrap_or(DifferenceCause::Grant(anchor.version, anchor.id));
        self.evaluate_case(SearchCase {
            anchor,
            profile,
            root_cause: Some(root_cause),
            path: case.path.clone(),
        })
    }
}
