//! The compiled policy and its linked entities.

use std::collections::BTreeSet;
use std::num::NonZeroU128;
use std::ops::{Deref, Range};
use std::sync::Arc;

use foldhash::HashMap;
use jiff::Timestamp;
use mcpizer_access::{self as access, AccessRules, Id, IdTable};
use mcpizer_accounts::{SecretRef, SecretRefMap};
use mcpizer_policy::{self as document, SourceLocation, SourcePosition, Spanned};

use crate::arguments::ParameterBindings;
use crate::audit::AuditedNames;
use crate::filter::FilterIndex;
use crate::flow::FlowRule;
use crate::limit::{CounterKey, Limit};
use crate::mapping::MappingIndex;
use crate::reason::PolicyLocation;
use crate::webhook::Webhook;

/// The index of an upstream in [`CompiledPolicy::upstreams`].
pub type UpstreamId = Id<Upstream>;
/// The index of an account in [`CompiledPolicy::accounts`].
pub type AccountId = Id<access::Account>;

/// An immutable, validated and indexed version of a policy.
#[derive(Debug)]
pub struct CompiledPolicy {
    pub(crate) version: Box<str>,
    pub(crate) name: Option<Box<str>>,
    /// The memory that compiling it reserved from its budget.
    pub(crate) reserved_bytes: usize,
    /// False only during validation of a policy whose `upstreams` could not be parsed.
    pub(crate) has_readable_upstreams: bool,
    /// The positions of values that appear to be literal secrets.
    pub(crate) literal_secret_positions: BTreeSet<SourcePosition>,
    /// The byte ranges of those values.
    pub(crate) literal_secret_ranges: Vec<Range<usize>>,
    pub(crate) rules: AccessRules,
    pub(crate) mappings: MappingIndex,
    pub(crate) upstreams: IdTable<Upstream>,
    pub(crate) issuers: IdTable<access::Issuer, Issuer>,
    pub(crate) accounts: IdTable<access::Account, Account>,
    pub(crate) capabilities: IdTable<access::Capability, Capability>,
    pub(crate) grants: IdTable<access::Grant, Grant>,
    pub(crate) flow_rules: IdTable<access::FlowRule, FlowRule>,
    /// The labels that any capability adds.
    pub(crate) labels: BTreeSet<String>,
    pub(crate) label_ttl: document::PolicyDuration,
    /// The id of each audience that is a group.
    pub(crate) groups: HashMap<Id<access::Audience>, String>,
    pub(crate) names: NameIndex,
    pub(crate) capabilities_location: PolicyLocation,
    pub(crate) grants_location: PolicyLocation,
    pub(crate) publishers_location: PolicyLocation,
    pub(crate) audited: AuditedNames,
    pub(crate) filters: FilterIndex,
    pub(crate) webhooks: Vec<Webhook>,
    pub(crate) tests: Vec<Spanned<document::PolicyTest>>,
}

impl CompiledPolicy {
    /// Returns a short digest of the policy's text.
    pub fn version(&self) -> &str {
        &self.version
    }

    /// Returns the policy's top-level `name`.
    pub fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    /// Returns the memory that compiling it reserved, which is an estimate that depends only on its
    /// text.
    pub fn reserved_bytes(&self) -> usize {
        self.reserved_bytes
    }

    pub fn issuers(&self) -> &[Issuer] {
        self.issuers.as_slice()
    }

    pub fn find_issuer(&self, id: &str) -> Option<&Issuer> {
        self.names.issuers.get(id).map(|id| &self.issuers[*id])
    }

    /// Iterates over the capability ids in declaration order.
    pub fn iter_capability_ids(&self) -> impl Iterator<Item = &str> {
        self.iter_declared_capabilities().map(|capability| capability.id.as_str())
    }

    /// Iterates over the first partition of each capability, in declaration order.
    pub(crate) fn iter_declared_capabilities(&self) -> impl Iterator<Item = &Capability> {
        self.capabilities.as_slice().iter().filter(|capability| !capability.partitions.is_empty())
    }

    /// Returns the id of the upstream that `capability` is restricted to, if it is partitioned.
    pub(crate) fn get_partition_upstream(
        &self,
        capability: Id<access::Capability>,
    ) -> Option<&str> {
        Some(self.upstreams[self.capabilities[capability].upstream?].id.as_str())
    }

    pub fn get_description(&self, capability: &str) -> Option<&str> {
        self.capabilities[*self.names.capabilities.get(capability)?].description.as_deref()
    }

    pub fn upstreams(&self) -> &[Upstream] {
        self.upstreams.as_slice()
    }

    /// Returns the upstream with the index `id`, which must come from this compiled policy.
    pub fn get_upstream(&self, id: UpstreamId) -> &Upstream {
        &self.upstreams[id]
    }

    pub fn find_upstream(&self, id: &str) -> Option<&Upstream> {
        self.names.upstreams.get(id).map(|id| &self.upstreams[*id])
    }

    pub fn accounts(&self) -> &[Account] {
        self.accounts.as_slice()
    }

    /// Returns the account with the index `id`, which must come from this compiled policy.
    pub fn get_account(&self, id: AccountId) -> &Account {
        &self.accounts[id]
    }

    pub fn find_account(&self, id: &str) -> Option<&Account> {
        self.names.accounts.get(id).map(|id| &self.accounts[*id])
    }

    /// Returns every reference to a secret: those of accounts, static keys, OAuth clients, webhooks and hooks.
    pub fn iter_secret_references(&self) -> impl Iterator<Item = &SecretRef> {
        let accounts = self.accounts().iter().flat_map(|account| {
            account.references.iter().map(|(_, reference)| reference).chain(&account.client_secret)
        });
        let issuers = self.issuers().iter();
        accounts
            .chain(issuers.flat_map(|issuer| issuer.key.iter().chain(&issuer.login_secret)))
            .chain(self.webhooks.iter().flat_map(Webhook::iter_secret_references))
            .chain(self.filters().iter().flat_map(|filter| filter.iter_secret_references()))
    }

    /// Returns whether the line of `location` appears to contain a literal secret, and so must not
    /// be displayed.
    pub fn is_on_secret_line(&self, location: &SourceLocation) -> bool {
        let line = location.get_position().line;
        self.literal_secret_positions
            .range(SourcePosition { line, column: 0 }..)
            .next()
            .is_some_and(|next| next.line == line)
    }

    /// Returns the first instant after `now` at which a grant starts or ends, and so a list may
    /// change.
    pub fn find_next_change(&self, now: Timestamp) -> Option<Timestamp> {
        self.rules.find_next_date(now)
    }
}

/// The handle of each named entity, by id.
#[derive(Debug)]
pub(crate) struct NameIndex {
    pub(crate) issuers: HashMap<String, Id<access::Issuer>>,
    pub(crate) upstreams: HashMap<String, UpstreamId>,
    pub(crate) accounts: HashMap<String, AccountId>,
    pub(crate) capabilities: HashMap<String, Id<access::Capability>>,
}

/// A linked upstream, which dereferences to its declaration.
#[derive(Debug)]
pub struct Upstream {
    pub handle: UpstreamId,
    /// The account of `discoverAs`.
    pub discovery_account: Option<AccountId>,
    pub location: PolicyLocation,
    pub(crate) declared: document::Upstream,
}

/// A linked issuer, which dereferences to its declaration.
#[derive(Debug)]
pub struct Issuer {
    /// The reference to the static key.
    pub key: Option<SecretRef>,
    /// The reference to the client secret of `login`.
    pub login_secret: Option<SecretRef>,
    pub location: PolicyLocation,
    pub(crate) handle: Id<access::Issuer>,
    pub(crate) identities: mcpizer_principals::Issuer,
    pub(crate) suspended_locations: Vec<PolicyLocation>,
    /// The public providers at which one of the issuer's selectors would match external users.
    pub(crate) unrestricted_providers: Vec<document::KnownProvider>,
    pub(crate) declared: document::Issuer,
}

impl Issuer {
    /// Returns the fixed subject of a static-key or local issuer.
    pub fn get_fixed_subject(&self) -> Option<&str> {
        self.identities.subject.as_deref()
    }
}

/// A linked account, which dereferences to its declaration.
#[derive(Debug)]
pub struct Account {
    pub handle: AccountId,
    /// The references to the account's secrets, by name. `secret` is named `main`.
    pub references: SecretRefMap,
    /// The reference to the OAuth client secret of a personal account, or of `exchange`.
    pub client_secret: Option<SecretRef>,
    pub location: PolicyLocation,
    pub(crate) disabled_location: PolicyLocation,
    pub(crate) declared_limits: Box<[DeclaredLimit]>,
    pub(crate) declared: document::Account,
}

/// A capability, or one partition of it.
///
/// If a grant assigns different accounts to the upstreams of one capability, the capability has a
/// partition for each upstream, and the decision treats each partition as a separate capability.
/// Partitions share their id and their counters.
#[derive(Clone, Debug)]
pub(crate) struct Capability {
    /// The handles of all partitions, starting with this one. Empty except in the first partition.
    pub(crate) partitions: Vec<Id<access::Capability>>,
    /// The upstream of this partition. `None` if the capability is not partitioned.
    pub(crate) upstream: Option<UpstreamId>,
    pub(crate) location: PolicyLocation,
    pub(crate) key: CounterKey,
    /// The default bindings, for queries that name no tool.
    pub(crate) bindings: ParameterBindings,
    /// The declared `labels`, sorted and unique.
    pub(crate) added_labels: Box<[String]>,
    pub(crate) declared: document::Capability,
}

#[derive(Debug)]
pub(crate) struct Grant {
    pub(crate) id: Option<Box<str>>,
    /// False only for a grant with an error, during validation.
    pub(crate) is_valid: bool,
    pub(crate) location: PolicyLocation,
    pub(crate) condition_locations: Box<[PolicyLocation]>,
    pub(crate) declared_limits: Box<[DeclaredLimit]>,
    /// All grants that have none of these share one value.
    pub(crate) details: Arc<GrantDetails>,
}

/// The parts that most grants lack.
#[derive(Debug, Default)]
pub(crate) struct GrantDetails {
    pub(crate) from_location: Option<Box<PolicyLocation>>,
    pub(crate) until_location: Option<Box<PolicyLocation>>,
    pub(crate) approval_location: Option<Box<PolicyLocation>>,
    pub(crate) confirm_location: Option<Box<PolicyLocation>>,
    /// The capabilities that only a pattern grants, sorted, each with that pattern.
    pub(crate) patterns: Box<[(Id<access::Capability>, Arc<str>)]>,
}

impl GrantDetails {
    pub(crate) fn iter_locations(&self) -> impl Iterator<Item = &PolicyLocation> {
        [&self.from_location, &self.until_location, &self.approval_location, &self.confirm_location]
            .into_iter()
            .filter_map(Option::as_deref)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.patterns.is_empty() && self.iter_locations().next().is_none()
    }
}

impl Grant {
    /// Returns the pattern through which the grant covers `capability`, if it does not list the id.
    pub(crate) fn find_pattern(&self, capability: Id<access::Capability>) -> Option<&str> {
        let index = self.details.patterns.binary_search_by_key(&capability, |(id, _)| *id).ok()?;
        self.details.patterns.get(index).map(|(_, pattern)| &**pattern)
    }

    /// Returns the grant's name for a diagnostic at its location.
    pub(crate) fn format_label(&self) -> String {
        self.id.as_ref().map_or_else(|| "this grant".to_owned(), |id| format!("grant `{id}`"))
    }
}

/// A declared rate limit, with the call-independent part of its counter key.
#[derive(Debug)]
pub(crate) struct DeclaredLimit {
    pub(crate) calls: u64,
    pub(crate) per: document::PolicyDuration,
    pub(crate) key: CounterKey,
    /// The values of the `PredecessorKeys`, in half their size.
    pub(crate) predecessors: [Option<NonZeroU128>; 2],
}

impl DeclaredLimit {
    /// Returns a grant's limit for `capability`, or an account's limit if that is `None`.
    pub(crate) fn to_limit<'a>(
        &'a self,
        location: &'a PolicyLocation,
        capability: Option<CounterKey>,
    ) -> Limit<'a> {
        let key = capability.map_or(self.key, |capability| self.key.combine_with(capability));
        Limit {
            calls: self.calls,
            per: self.per,
            key,
            per_principal: capability.is_some(),
            location,
            declaration: self,
        }
    }
}

macro_rules! deref_to_declared {
    ($($linked:ident),*) => {$(
        impl Deref for $linked {
            type Target = document::$linked;

            fn deref(&self) -> &Self::Target {
                &self.declared
            }
        }
    )*};
}

deref_to_declared!(Upstream, Issuer, Account, Capability);
