//! Indexes the grant members that may extend a principal, so that irrelevant ones are skipped.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::side::{GrantMember, PolicySide};
use super::symmetry::select_representatives;

/// Members by account. The key is `None` if the grant can deny a call regardless of its account.
pub(super) type AccountBuckets<'s, 'a> = Vec<(Option<&'a str>, Vec<&'s GrantMember<'a>>)>;

/// One side's members whose terms changed, keyed by the account that they pin the other side to.
#[derive(Clone, Default)]
pub(super) struct ChangedMembers<'s, 'a>(HashMap<Option<&'a str>, AccountBuckets<'s, 'a>>);

impl<'s, 'a> ChangedMembers<'s, 'a> {
    pub(super) fn new(side: &'s PolicySide<'a>) -> Self {
        let mut members_by_key = BTreeMap::<_, Vec<_>>::new();
        for member in select_representatives(
            side.members.iter().filter(|member| member.has_changed_terms()),
            |member, _| member.id,
        ) {
            let account = (!member.grant.may_deny_call()).then_some(member.account);
            members_by_key.entry((member.pinned_account, account)).or_default().push(member);
        }
        let mut index = Self::default();
        for ((pinned_key, account), members) in members_by_key {
            index.0.entry(pinned_key).or_default().push((account, members));
        }
        index
    }

    /// Removes and returns a bucket. The caller restores it with the members that remain relevant.
    pub(super) fn take_bucket(&mut self, pinned_key: Option<&'a str>) -> AccountBuckets<'s, 'a> {
        self.0.remove(&pinned_key).unwrap_or_default()
    }

    pub(super) fn restore_bucket(
        &mut self,
        pinned_key: Option<&'a str>,
        mut remaining_buckets: AccountBuckets<'s, 'a>,
    ) {
        remaining_buckets.retain(|(_, members)| !members.is_empty());
        self.0.insert(pinned_key, remaining_buckets);
    }
}

/// Groups one side's members by account, if the other side could also allow that account.
pub(super) fn group_by_account<'s, 'a>(
    side: &'s PolicySide<'a>,
) -> HashMap<&'a str, Vec<&'s GrantMember<'a>>> {
    let mut members_by_key = HashMap::<_, Vec<_>>::default();
    for member in select_representatives(
        side.members.iter().filter(|member| member.permits_account(member.account)),
        |_, class| class.effect_index,
    ) {
        members_by_key.entry(member.account).or_default().push(member);
    }
    members_by_key
}
