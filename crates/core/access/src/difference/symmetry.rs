//! Symmetry reduction: groups equivalent principal properties, so that one represents its class.

use std::num::NonZeroU128;
use std::rc::Rc;

use foldhash::{HashMap, HashSet};

use super::interner::{GrantInterner, KeyInterner, TermsId};
use super::side::{GrantMember, PolicySide};
use super::{BeforeAfter, PolicyVersion};
use crate::selector::to_sorted_set;
use crate::{Condition, Grant, Id, RateLimit};

/// An issuer, an attribute name (`None` for the subject), and a value.
type PrincipalProperty<'t> = (&'t str, Option<&'t str>, &'t str);

/// The equivalence class of a member. Members of one class extend a principal equivalently.
pub(super) struct MemberClass {
    property: Rc<PropertyClass>,
    /// Distinguishes the grants that one property selects.
    pub(super) effect_index: usize,
}

/// The class of a property, and the coarser classes that suffice for one kind of difference.
struct PropertyClass {
    id: usize,
    /// The class without limits and approvers.
    access_id: usize,
    /// The class without limits.
    approvals_id: usize,
    /// The class without approvers and without the `calls` of each limit.
    counters_id: usize,
    /// The limits of all grants, in an order that is the same for equal `counters_id`.
    limits: Box<[RateLimit]>,
}

/// The classes with which one step has extended one search state.
#[derive(Default)]
pub(super) struct ExploredClasses {
    access: HashSet<usize>,
    approvals: HashSet<usize>,
    /// `counters_id`, and whether each of the class's limits implies each of the anchor's.
    limits: HashSet<(usize, Vec<bool>)>,
}

impl ExploredClasses {
    /// Inserts `class`, and returns whether it differs from every earlier one in access, in how it
    /// preserves `anchor_limits`, or, if `compares_approvals`, in approvers.
    pub(super) fn insert_class(
        &mut self,
        MemberClass { property, .. }: &MemberClass,
        anchor_limits: Option<&[RateLimit]>,
        compares_approvals: bool,
    ) -> bool {
        let has_new_access = self.access.insert(property.access_id);
        let has_new_approvers = compares_approvals && self.approvals.insert(property.approvals_id);
        let has_new_limits = anchor_limits.is_some_and(|anchor_limits| {
            let implications = property.limits.iter().flat_map(|limit| {
                anchor_limits.iter().map(|anchor_limit| limit.implies_limit(*anchor_limit))
            });
            self.limits.insert((property.counters_id, implications.collect()))
        });
        has_new_access || has_new_approvers || has_new_limits
    }
}

/// Returns the side, index and equivalence class of each classified member.
///
/// A property has a class if it alone selects its grants and neither policy references it
/// elsewhere. Properties with equivalent grants share a class.
pub(super) fn compute_classes(
    interner: &GrantInterner<'_>,
    sides: &BeforeAfter<PolicySide<'_>>,
) -> Vec<(PolicyVersion, usize, MemberClass)> {
    let members = PolicyVersion::BOTH
        .into_iter()
        .flat_map(|version| sides[version].members.iter().enumerate());
    let mut referenced_attributes = HashSet::default();
    let mut by_property = HashMap::<_, Vec<_>>::default();
    let mut property_order = Vec::new();
    for (member_index, member) in members {
        referenced_attributes
            .extend(member.grant.conditions.iter().flat_map(Condition::iter_attribute_names));
        for property in iter_properties(member) {
            by_property
                .entry(property)
                .or_insert_with(|| {
                    property_order.push(property);
                    Vec::new()
                })
                .push((member_index, member));
        }
    }
    let issuers =
        PolicyVersion::BOTH.into_iter().flat_map(|version| sides[version].rules.issuers.as_slice());
    referenced_attributes.extend(
        issuers.clone().flat_map(|issuer| issuer.require.iter_sets().map(|(name, _)| name)),
    );
    let suspended: HashSet<_> =
        issuers.flat_map(|issuer| issuer.suspended.keys().map(String::as_str)).collect();

    let (mut classifier, mut classes) = (PropertyClassifier::new(sides), Vec::new());
    for property @ (issuer, name, value) in property_order {
        let members = by_property.remove(&property).unwrap_or_default();
        let has_single_property = |member: &GrantMember<'_>| {
            !member.is_fixed_principal && iter_properties(member).count() == 1
        };
        let is_referenced = name
            .map_or_else(|| suspended.contains(value), |name| referenced_attributes.contains(name));
        if !is_referenced && members.iter().all(|(_, member)| has_single_property(member)) {
            let effects: Vec<_> = (members.iter())
                .map(|(_, member)| {
                    classifier.compute_effect(interner, member, issuer, name.is_some())
                })
                .collect();
            let effect_set = to_sorted_set(effects.iter().copied());
            let property = classifier.classify_property(&effect_set);
            classes.extend(members.iter().zip(effects).map(|((member_index, member), effect)| {
                let effect_index = effect_set.partition_point(|other| *other < effect);
                let class = MemberClass { property: Rc::clone(&property), effect_index };
                (member.version, *member_index, class)
            }));
        }
    }
    classes
}

/// What a member's grant contributes to a decision. The ids are interned.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct MemberEffect<'t> {
    counter_id: usize,
    limits: &'t [RateLimit],
    approvers_id: usize,
    access_id: usize,
}

#[derive(PartialEq, Eq, Hash)]
struct AccessKey<'t> {
    issuer: &'t str,
    is_attribute: bool,
    version: PolicyVersion,
    terms: TermsId,
    supersedes: &'t [Id<Grant>],
    supersedable_id: Option<Id<Grant>>,
    requires_confirmation: bool,
}

#[derive(PartialEq, Eq, Hash)]
struct CounterKey {
    access_id: usize,
    windows_id: usize,
    usage: CounterUsage,
    predecessor: Option<NonZeroU128>,
}

#[derive(PartialEq, Eq, Hash)]
enum CounterUsage {
    /// The terms and windows of the other side's grant with this key, if one exists. The key itself
    /// is omitted, or every grant with an `id` and a limit would have a separate class.
    Private(Option<(TermsId, usize)>),
    Shared(u128),
}

/// For each private counter key, a member of the grant that has it on each side.
type PrivateCounters<'t> = HashMap<u128, BeforeAfter<Option<&'t GrantMember<'t>>>>;

struct PropertyClassifier<'t> {
    sides: &'t BeforeAfter<PolicySide<'t>>,
    private_counters: PrivateCounters<'t>,
    access_ids: KeyInterner<AccessKey<'t>>,
    window_ids: KeyInterner<Vec<u64>>,
    counter_ids: KeyInterner<CounterKey>,
    list_ids: KeyInterner<Vec<usize>>,
    classes: HashMap<Vec<MemberEffect<'t>>, Rc<PropertyClass>>,
}

impl<'t> PropertyClassifier<'t> {
    fn new(sides: &'t BeforeAfter<PolicySide<'t>>) -> Self {
        Self {
            sides,
            private_counters: find_private_counters(sides),
            access_ids: KeyInterner::default(),
            window_ids: KeyInterner::default(),
            counter_ids: KeyInterner::default(),
            list_ids: KeyInterner::default(),
            classes: HashMap::default(),
        }
    }

    fn compute_effect(
        &mut self,
        interner: &GrantInterner<'_>,
        member: &'t GrantMember<'t>,
        issuer: &'t str,
        is_attribute: bool,
    ) -> MemberEffect<'t> {
        let GrantMember { version, id, grant, .. } = *member;
        let access_id = self.access_ids.intern_key(AccessKey {
            issuer,
            is_attribute,
            version,
            terms: member.fingerprint.terms,
            supersedes: &grant.supersedes,
            supersedable_id: self.sides[version].is_supersedable(id).then_some(id),
            requires_confirmation: grant.requires_confirmation,
        });
        let mut intern_windows = |grant: &Grant| {
            self.window_ids.intern_key(grant.limits.iter().map(|limit| limit.seconds).collect())
        };
        let usage = match self.private_counters.get(&grant.counter.key) {
            Some(owners) => CounterUsage::Private(
                owners[!version]
                    .map(|other| (other.fingerprint.terms, intern_windows(other.grant))),
            ),
            None => CounterUsage::Shared(grant.counter.key),
        };
        let (windows_id, predecessor) = (intern_windows(grant), grant.counter.predecessor);
        MemberEffect {
            counter_id: self.counter_ids.intern_key(CounterKey {
                access_id,
                windows_id,
                usage,
                predecessor,
            }),
            limits: &grant.limits,
            approvers_id: self.list_ids.intern_key(interner.get_approver_ids(version, grant)),
            access_id,
        }
    }

    /// Returns the class of a property whose members have the sorted `effects`.
    fn classify_property(&mut self, effects: &[MemberEffect<'t>]) -> Rc<PropertyClass> {
        if let Some(class) = self.classes.get(effects) {
            return Rc::clone(class);
        }
        let access = to_sorted_set(effects.iter().map(|effect| effect.access_id));
        let approvals =
            to_sorted_set(effects.iter().map(|effect| [effect.access_id, effect.approvers_id]));
        let counters = effects.iter().map(|effect| effect.counter_id).collect();
        let class = Rc::new(PropertyClass {
            id: self.classes.len(),
            access_id: self.list_ids.intern_key(access),
            approvals_id: self.list_ids.intern_key(approvals.into_flattened()),
            counters_id: self.list_ids.intern_key(counters),
            limits: effects.iter().flat_map(|effect| effect.limits).copied().collect(),
        });
        self.classes.insert(effects.to_vec(), Rc::clone(&class));
        class
    }
}

/// Returns the private counter keys. At most one grant of each side has such a key, both select the
/// same principals, and no other grant continues its count. Its value therefore affects no finding.
fn find_private_counters<'t>(sides: &'t BeforeAfter<PolicySide<'t>>) -> PrivateCounters<'t> {
    let (mut counters, mut shared_keys) = (PrivateCounters::default(), HashSet::default());
    for member in sides.before.members.iter().chain(&sides.after.members) {
        let counter = member.grant.counter;
        let owners = counters.entry(counter.key).or_default();
        if owners.get_mut(member.version).get_or_insert(member).id != member.id {
            shared_keys.insert(counter.key);
        }
        shared_keys.extend(counter.predecessor.map(NonZeroU128::get));
    }
    let iter_principals = |owner: &'t GrantMember<'t>| {
        let members = sides[owner.version].iter_members(owner.id);
        members.map(|member| (&member.profile, member.is_fixed_principal))
    };
    counters.retain(|key, owners| {
        !shared_keys.contains(key)
            && (owners.before.zip(owners.after))
                .is_none_or(|(before, after)| iter_principals(before).eq(iter_principals(after)))
    });
    counters
}

/// Yields one member for each class and `get_key` value, and every member without a class.
pub(super) fn select_representatives<'s, 'a: 's, K: Eq + std::hash::Hash>(
    members: impl Iterator<Item = &'s GrantMember<'a>>,
    get_key: impl Fn(&GrantMember<'a>, &MemberClass) -> K,
) -> impl Iterator<Item = &'s GrantMember<'a>> {
    let mut seen = HashSet::default();
    members.filter(move |member| {
        (member.class.as_ref())
            .is_none_or(|class| seen.insert((class.property.id, get_key(member, class))))
    })
}

fn iter_properties<'t>(member: &'t GrantMember<'_>) -> impl Iterator<Item = PrincipalProperty<'t>> {
    let issuer = member.profile.issuer;
    let values = member.profile.attributes.iter_sets().flat_map(move |(name, values)| {
        values.iter().map(move |value| (issuer, Some(name), value.as_str()))
    });
    member.profile.subject.map(|subject| (issuer, None, subject)).into_iter().chain(values)
}
