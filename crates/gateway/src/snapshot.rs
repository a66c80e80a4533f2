//! One version of the served configuration. Each request uses the one that authenticated it.

use std::any::Any;
use std::sync::{Arc, OnceLock, Weak};

use arc_swap::{ArcSwap, Guard};
use mcpizer_identity::Authenticator;
use mcpizer_mcp_client::{Upstreams, copy_checked_definitions};
use mcpizer_policy_engine::document::FilterDirection;
use mcpizer_policy_engine::{Catalog, CompiledPolicy};
use tokio::sync::watch;

use crate::builtin::BuiltinUpstream;
use crate::catalog::{CatalogOrigin, ExposedCatalog};
use crate::session_catalogs::SessionCatalogs;

pub(crate) struct Snapshot {
    pub(crate) compiled_policy: Arc<CompiledPolicy>,
    pub(crate) authenticator: Arc<dyn Authenticator>,
    pub(crate) extensions: SnapshotExtensions,
    pub(crate) upstreams: Arc<Upstreams>,
    pub(crate) catalog: ExposedCatalog,
    pub(crate) session_catalogs: SessionCatalogs,
    /// The definitions that upstreams are checked against for drift, if the catalog is pinned.
    pub(crate) pinned_catalog: Option<Arc<Catalog>>,
    /// The most copies of its request that a call holds at once under this policy.
    pub(crate) request_copy_count: usize,
}

impl Snapshot {
    pub(crate) fn new(
        upstreams: Arc<Upstreams>,
        authenticator: Arc<dyn Authenticator>,
        extensions: SnapshotExtensions,
        catalog: &Catalog,
        origin: CatalogOrigin,
        builtin: Option<&Arc<dyn BuiltinUpstream>>,
    ) -> Self {
        let compiled_policy = Arc::clone(upstreams.compiled_policy());
        let pinned_catalog = (origin == CatalogOrigin::Pinned)
            .then(|| copy_checked_definitions(catalog, &compiled_policy));
        let expose_catalog =
            |catalog: &_| ExposedCatalog::new(&compiled_policy, catalog, origin, builtin);
        let session_catalogs = match origin {
            CatalogOrigin::Pinned => SessionCatalogs::default(),
            CatalogOrigin::Discovered => {
                SessionCatalogs::new(catalog, upstreams.list_session_definitions(), expose_catalog)
            }
        };
        let catalog = expose_catalog(catalog);
        Self {
            request_copy_count: count_request_copies(&compiled_policy),
            compiled_policy,
            authenticator,
            extensions,
            upstreams,
            catalog,
            session_catalogs,
            pinned_catalog,
        }
    }
}

/// Counts for the whole policy, because a request is admitted before its target is known.
fn count_request_copies(compiled_policy: &CompiledPolicy) -> usize {
    let mappings = compiled_policy.list_mappings();
    let has_fixed_arguments =
        mappings.iter().any(|mapping| mapping.get_fixed_arguments().is_some());
    let has_argument_filter = mappings.iter().any(|mapping| {
        compiled_policy.find_filter_chain(mapping, FilterDirection::Arguments).is_some()
    });
    let has_reviews = compiled_policy.has_approvals() || compiled_policy.has_confirmations();
    // The received text and the upstream's request; the merged arguments; and either the filtered
    // arguments with a hook's request, or an approval's sealed record with its write.
    2 + usize::from(has_fixed_arguments) + 2 * usize::from(has_argument_filter || has_reviews)
}

/// The snapshot that new requests use.
pub(crate) struct ActiveSnapshot {
    snapshot: ArcSwap<Snapshot>,
    change_sender: watch::Sender<()>,
}

impl ActiveSnapshot {
    pub(crate) fn new(snapshot: Snapshot) -> Self {
        Self { snapshot: ArcSwap::from_pointee(snapshot), change_sender: watch::Sender::new(()) }
    }

    /// Borrows the snapshot. To hold it across an `await`, use [`Self::load_full`].
    pub(crate) fn load(&self) -> Guard<Arc<Snapshot>> {
        self.snapshot.load()
    }

    pub(crate) fn load_full(&self) -> Arc<Snapshot> {
        self.snapshot.load_full()
    }

    /// Replaces the snapshot, and notifies the receivers of [`Self::watch_changes`].
    pub(crate) fn store(&self, snapshot: Snapshot) {
        self.snapshot.store(Arc::new(snapshot));
        self.change_sender.send_replace(());
    }

    pub(crate) fn watch_changes(&self) -> watch::Receiver<()> {
        self.change_sender.subscribe()
    }
}

/// The state that other crates derive from a policy, by type. It is swapped with that policy.
#[derive(Clone, Default)]
pub struct SnapshotExtensions(Vec<Arc<dyn Any + Send + Sync>>);

impl SnapshotExtensions {
    /// Adds `value`, and replaces any other value of its type.
    pub fn insert<T: Any + Send + Sync>(&mut self, value: Arc<T>) {
        self.0.retain(|existing| !existing.is::<T>());
        self.0.push(value);
    }

    pub(crate) fn get<T: Any + Send + Sync>(&self) -> Option<Arc<T>> {
        self.0.iter().find_map(|value| Arc::clone(value).downcast().ok())
    }
}

/// Reads the extensions of a gateway's active snapshot.
///
/// It can be created before the gateway, for the components that the gateway itself depends on.
#[derive(Clone, Default)]
pub struct SnapshotReader(Arc<OnceLock<Weak<ActiveSnapshot>>>);

impl SnapshotReader {
    /// Returns the active extension of type `T`, or `None` if there is none or no gateway.
    pub fn get_extension<T: Any + Send + Sync>(&self) -> Option<Arc<T>> {
        self.0.get()?.upgrade()?.load().extensions.get()
    }

    /// The reference is weak, because the snapshot owns components that hold this reader.
    pub(crate) fn bind_snapshot(&self, active_snapshot: &Arc<ActiveSnapshot>) {
        self.0.get_or_init(|| Arc::downgrade(active_snapshot));
    }
}
