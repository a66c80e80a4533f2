//! Partitions by upstream the capabilities whose account depends on the upstream.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;
use mcpizer_access::{self as access, Id, IdTable};
use mcpizer_policy::{self as document, GrantAccounts, MemoryError, Name, Spanned};

use super::PolicyLinker;
use super::estimates::{BYTES_PER_COVERED_CAPABILITY, estimate_declaration};
use super::mappings::iter_mapped_capabilities;
use crate::compiled_policy::{Capability, Upstream, UpstreamId};

/// An upstream that maps a capability.
pub(super) struct CapabilityRoute {
    upstream: UpstreamId,
    pub(super) upstream_name: Arc<str>,
    /// The capability's partition for this upstream, or the capability if it is not partitioned.
    pub(super) partition: Id<access::Capability>,
}

/// The routes of each declared capability, sorted by upstream. Empty if no `using` is a mapping.
#[derive(Default)]
pub(super) struct CapabilityRoutes(HashMap<Id<access::Capability>, Vec<CapabilityRoute>>);

impl CapabilityRoutes {
    pub(super) fn get_routes(&self, capability: Id<access::Capability>) -> &[CapabilityRoute] {
        self.0.get(&capability).map_or(&[], Vec::as_slice)
    }

    /// Returns the handle under which calls of `capability` to `upstream` are decided.
    pub(super) fn find_partition(
        &self,
        capability: Id<access::Capability>,
        upstream: UpstreamId,
    ) -> Id<access::Capability> {
        let routes = self.get_routes(capability);
        let index = routes.binary_search_by_key(&upstream, |route| route.upstream).ok();
        index.and_then(|index| routes.get(index)).map_or(capability, |route| route.partition)
    }
}

impl PolicyLinker<'_> {
    /// Builds the routes, and appends the additional partitions to `capabilities`.
    pub(super) fn partition_capabilities(
        &mut self,
        grants: &[Spanned<Box<document::Grant>>],
        upstreams: &IdTable<Upstream>,
        capabilities: &mut IdTable<access::Capability, Capability>,
    ) -> Result<(), MemoryError> {
        let account_maps = grants.iter().filter_map(|grant| match &grant.using.value {
            GrantAccounts::Single(_) => None,
            GrantAccounts::ByUpstream(accounts) => Some((grant, accounts)),
        });
        if account_maps.clone().next().is_none() {
            return Ok(());
        }
        self.routes = self.collect_routes(upstreams);

        let mut partitioned_ids = BTreeSet::new();
        for (grant, accounts) in account_maps {
            let has_several_accounts = |id: &Id<access::Capability>| {
                let routes = self.routes.get_routes(*id).iter();
                let mut accounts = routes.map(|route| accounts.get(&route.upstream_name));
                accounts.next().is_some_and(|first| accounts.any(|account| account != first))
            };
            let ids = grant.capabilities.iter().filter_map(|name| self.find_capability(name));
            partitioned_ids.extend(ids.filter(has_several_accounts));
        }

        for id in partitioned_ids {
            let Some([first_route, other_routes @ ..]) =
                self.routes.0.get_mut(&id).map(Vec::as_mut_slice)
            else {
                continue;
            };
            let copy_bytes =
                size_of::<Capability>() + estimate_declaration(&capabilities[id].location.source);
            self.budget.reserve_retained(copy_bytes * other_routes.len())?;
            let mut partitions = vec![id];
            for route in other_routes {
                self.declared.capabilities.push(access::Capability::default());

                let partition = Capability {
                    upstream: Some(route.upstream),
                    partitions: Vec::new(),
                    ..capabilities[id].clone()
                };
                route.partition = capabilities.push(partition);
                partitions.push(route.partition);
            }
            if let Some(capability) = capabilities.get_mut(id) {
                capability.upstream = Some(first_route.upstream);
                capability.partitions = partitions;
            }
        }
        Ok(())
    }

    /// Reserves the memory of `names` in a grant or a flow rule, with an entry for each route.
    pub(super) fn reserve_covered_capabilities(
        &mut self,
        names: &[Spanned<Name>],
    ) -> Result<(), MemoryError> {
        let ids = names.iter().filter_map(|name| self.find_capability(name));
        let count: usize = ids.map(|id| 1 + self.routes.get_routes(id).len()).sum();
        self.budget.reserve_retained(BYTES_PER_COVERED_CAPABILITY * count)
    }

    /// Returns the handle of the capability that a grant names, unless the reference is invalid.
    pub(super) fn find_capability(&self, name: &Spanned<Name>) -> Option<Id<access::Capability>> {
        self.names.capabilities.get(name.as_str()).copied().filter(|_| name.is_valid())
    }

    fn collect_routes(&self, upstreams: &IdTable<Upstream>) -> CapabilityRoutes {
        let mut routes_by_capability = HashMap::<_, Vec<CapabilityRoute>>::default();
        for upstream in upstreams.as_slice() {
            let upstream_name = Arc::<str>::from(upstream.id.as_str());
            let names = iter_mapped_capabilities(upstream);
            for &id in names.filter_map(|name| self.names.capabilities.get(name)) {
                let routes = routes_by_capability.entry(id).or_default();
                if routes.last().is_none_or(|route| route.upstream != upstream.handle) {
                    routes.push(CapabilityRoute {
                        upstream: upstream.handle,
                        upstream_name: Arc::clone(&upstream_name),
                        partition: id,
                    });
                }
            }
        }
        CapabilityRoutes(routes_by_capability)
    }
}
