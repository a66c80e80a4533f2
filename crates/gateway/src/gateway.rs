//! Assembles the components, and is the front ends' entry point to them.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use mcpizer_audit::{AuditEvent, ReloadEvent};
use mcpizer_identity::{AuthenticationError, Authenticator, Credential};
use mcpizer_mcp_client::{
    DiscoveryError, DriftStatus, UpstreamCounters, UpstreamStatus, Upstreams,
};
use mcpizer_policy_engine::document::CatalogDefinition;
use mcpizer_policy_engine::{Catalog, CompiledPolicy, Entitlement};
use mcpizer_store::Storage;
use parking_lot::Mutex;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::approvals::{self, ApprovalService};
use crate::audit::AuditLog;
use crate::call::Call;
use crate::caller::{Caller, CallerResolver};
use crate::catalog::CatalogOrigin;
use crate::claim::ClaimManager;
use crate::entitlements::EntitlementSummary;
use crate::error::CallError;
use crate::labels::LabelStore;
use crate::list_watcher::ListChangeWatcher;
use crate::notification_relay::NotificationRelay;
use crate::paused_calls::{INPUT_RESPONSE_TIMEOUT, PausedCall, PausedCalls};
use crate::pipeline::{
    CallAuthorizer, CallExecutor, CallPipeline, CallResponse, DenialVerbosity, FlowEnforcer,
};
use crate::ports::GatewayPorts;
use crate::principal_limits::{LimitedResource, PrincipalLimiters, ResourceLimits};
use crate::public_url::PublicUrl;
use crate::rate_limit::RateLimitEnforcer;
use crate::reload_status::ReloadStatus;
use crate::snapshot::{ActiveSnapshot, Snapshot, SnapshotExtensions, SnapshotReader};
use crate::snapshot_publisher::SnapshotPublisher;
use crate::storage_quota::StorageQuotaWriter;
use crate::store_health::StoreHealthCheck;
use crate::subscriptions::SubscriptionService;
use crate::webhook_events::report_refused_reload;

const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(1);

/// Serves a policy, which can be replaced while it runs.
pub struct Gateway {
    active_snapshot: Arc<ActiveSnapshot>,
    snapshot_publisher: Arc<SnapshotPublisher>,
    caller_resolver: Arc<CallerResolver>,
    principal_limiters: Arc<PrincipalLimiters>,
    pipeline: Arc<CallPipeline>,
    rate_limits: Arc<RateLimitEnforcer>,
    approvals: Arc<ApprovalService>,
    quota_writer: Arc<StorageQuotaWriter>,
    paused_calls: PausedCalls,
    subscriptions: SubscriptionService,
    store_health: StoreHealthCheck,
    last_reload: Mutex<Option<ReloadStatus>>,
    audit_log: Arc<AuditLog>,
    public_url: Option<PublicUrl>,
    shutdown: CancellationToken,
}

impl Gateway {
    /// Starts a gateway that exposes nothing until a catalog is [pinned](Self::pin_catalog) or
    /// [discovered](Self::discover_catalog).
    pub fn start(
        upstreams: Upstreams,
        ports: GatewayPorts,
        limits: ResourceLimits,
        denial_verbosity: DenialVerbosity,
        public_url: Option<PublicUrl>,
    ) -> Arc<Self> {
        let (storage, shutdown) = (ports.storage, CancellationToken::new());
        let active_snapshot = Arc::new(ActiveSnapshot::new(Snapshot::new(
            Arc::new(upstreams),
            ports.authenticator.into(),
            ports.extensions,
            &Catalog::default(),
            CatalogOrigin::Discovered,
            None,
        )));
        let principal_limiters = Arc::new(PrincipalLimiters::new(limits));
        let caller_resolver =
            Arc::new(CallerResolver::new(active_snapshot.clone(), principal_limiters.clone()));
        let audit_log = Arc::new(AuditLog::new(ports.audit_sink));
        let rate_limits = Arc::new(RateLimitEnforcer::new(ports.rate_limiter));
        let quota_writer = StorageQuotaWriter::new(storage.clone(), limits.max_stored_bytes);
        let approvals = Arc::new(ApprovalService::new(
            quota_writer.clone(),
            audit_log.clone(),
            public_url.clone(),
        ));
        let claims = Arc::new(ClaimManager::new(
            approvals.clone(),
            quota_writer.clone(),
            limits.result_retention,
        ));
        let label_store = LabelStore::start(storage.clone(), audit_log.get_sink());
        let authorizer = CallAuthorizer::new(
            ports.path_resolver,
            FlowEnforcer::new(label_store, public_url.clone()),
            claims.clone(),
            rate_limits.clone(),
            audit_log.clone(),
            denial_verbosity,
        );
        let executor = CallExecutor::new(claims, storage.clone(), public_url.clone());
        let pipeline = Arc::new(CallPipeline::new(authorizer, executor, ports.span_exporter));
        let gateway = Arc::new(Self {
            snapshot_publisher: SnapshotPublisher::new(active_snapshot.clone(), ports.builtin),
            subscriptions: SubscriptionService::new(
                pipeline.clone(),
                caller_resolver.clone(),
                active_snapshot.clone(),
                shutdown.clone(),
            ),
            paused_calls: PausedCalls::default(),
            last_reload: Mutex::default(),
            store_health: StoreHealthCheck::new(storage),
            active_snapshot,
            caller_resolver,
            principal_limiters,
            pipeline,
            rate_limits,
            approvals,
            quota_writer,
            audit_log,
            public_url,
            shutdown: shutdown.clone(),
        });
        tokio::spawn(shutdown.clone().run_until_cancelled_owned(gateway.clone().run_maintenance()));
        tokio::spawn(shutdown.clone().run_until_cancelled_owned(gateway.clone().sweep_approvals()));
        tokio::spawn(shutdown.run_until_cancelled_owned(gateway.clone().poll_credential_changes()));
        gateway
    }

    /// Returns the active compiled policy.
    pub fn get_compiled_policy(&self) -> Arc<CompiledPolicy> {
        Arc::clone(&self.active_snapshot.load().compiled_policy)
    }

    /// Returns the authenticator of the active policy.
    pub fn get_authenticator(&self) -> Arc<dyn Authenticator> {
        Arc::clone(&self.active_snapshot.load().authenticator)
    }

    /// Connects `reader` and its clones to this gateway, unless they are connected to another.
    pub fn bind_snapshot_reader(&self, reader: &SnapshotReader) {
        reader.bind_snapshot(&self.active_snapshot);
    }

    pub fn public_url(&self) -> Option<&PublicUrl> {
        self.public_url.as_ref()
    }

    /// Returns the store, which connects at its first use.
    pub fn get_storage(&self) -> &Storage {
        self.quota_writer.storage()
    }

    pub fn get_audit_sink(&self) -> Arc<dyn mcpizer_audit::AuditSink> {
        self.audit_log.get_sink()
    }

    pub fn get_rate_limiter(&self) -> Arc<dyn crate::rate_limit::RateLimiter> {
        self.rate_limits.get_limiter()
    }

    pub fn approvals(&self) -> &ApprovalService {
        &self.approvals
    }

    pub fn paused_calls(&self) -> &PausedCalls {
        &self.paused_calls
    }

    pub fn subscriptions(&self) -> &SubscriptionService {
        &self.subscriptions
    }

    /// Returns the caller who presents `credential`. A failure is audited with `address`.
    pub async fn authenticate(
        &self,
        credential: &Credential,
        address: Option<IpAddr>,
    ) -> Result<Caller, AuthenticationError> {
        let result = self.identify_caller(credential).await;
        result.inspect_err(|error| self.record_authentication_failure(*error, address))
    }

    /// Returns the caller who presents `credential`. A failure is not audited.
    pub async fn identify_caller(
        &self,
        credential: &Credential,
    ) -> Result<Caller, AuthenticationError> {
        self.caller_resolver.identify_caller(credential).await
    }

    /// Returns `caller` under the active policy, or `None` if its credential or endpoint is no
    /// longer valid.
    pub async fn renew_caller(&self, caller: &Caller) -> Option<Caller> {
        self.caller_resolver.renew_caller(caller).await
    }

    /// Returns whether `caller` was authenticated by the active snapshot, within the last second.
    pub fn is_current(&self, caller: &Caller) -> bool {
        self.caller_resolver.is_current(caller)
    }

    /// Runs one round of `call`: the first, or the one that `paused_call` waits for.
    pub fn run_call(
        &self,
        caller: &Caller,
        call: &Call,
        paused_call: Option<Box<PausedCall>>,
        relay: &mut NotificationRelay<'_>,
    ) -> impl Future<Output = CallResponse> {
        self.pipeline.run_call(caller, call, paused_call, relay)
    }

    /// Waits until the approval request of the call that failed with `error` is no longer pending,
    /// or the policy has changed. Returns the caller with which to repeat the call, or `None` if
    /// `error` stands.
    pub async fn wait_for_approval(
        &self,
        caller: &Caller,
        error: &CallError,
        relay: &mut NotificationRelay<'_>,
    ) -> Option<Caller> {
        approvals::wait_for_decision(
            self.get_storage(),
            &self.caller_resolver,
            caller,
            error,
            relay,
        )
        .await
    }

    /// Watches the lists of `caller`, for as long as its credential is valid.
    pub fn watch_lists(&self, caller: &Caller) -> ListChangeWatcher {
        let snapshot_changes = self.active_snapshot.watch_changes();
        ListChangeWatcher::new(Arc::clone(&self.caller_resolver), snapshot_changes, caller)
    }

    /// Returns everything that `caller` can use.
    pub async fn get_entitlements<'a>(&self, caller: &'a Caller) -> EntitlementSummary<'a> {
        let (policy, principal) = (caller.compiled_policy(), &caller.principal);
        let entitlements = policy.list_entitlements(principal, |_| true, self.get_storage().now());
        self.summarize_entitlements(caller, principal.id(), entitlements).await
    }

    /// Adds the current state to the `entitlements` of any principal, which must come from the
    /// policy of `viewer`.
    pub async fn summarize_entitlements<'a>(
        &self,
        viewer: &Caller,
        principal_id: &Arc<str>,
        entitlements: Vec<Entitlement<'a>>,
    ) -> EntitlementSummary<'a> {
        EntitlementSummary::load(viewer.snapshot(), principal_id, entitlements, &self.rate_limits)
            .await
    }

    /// Returns the id and the counters of each upstream, in policy order.
    pub fn list_upstream_counters(&self) -> Vec<(String, UpstreamCounters)> {
        self.active_snapshot.load().upstreams.list_counters()
    }

    /// Returns the active policy, and the state of each of its upstreams in the same order.
    pub fn list_upstream_statuses(&self) -> (Arc<CompiledPolicy>, Vec<UpstreamStatus>) {
        let snapshot = self.active_snapshot.load();
        let statuses = snapshot.compiled_policy.upstreams().iter().map(|upstream| {
            let status = snapshot.upstreams.get_status(upstream.handle);
            match snapshot.pinned_catalog {
                Some(_) => status,
                None => UpstreamStatus { drift: DriftStatus::NotPinned, ..status },
            }
        });
        (Arc::clone(&snapshot.compiled_policy), statuses.collect())
    }

    /// Exposes the definitions of `catalog`, and enforces its schemas.
    pub fn pin_catalog(&self, catalog: &Catalog) {
        self.snapshot_publisher.pin_catalog(catalog);
    }

    /// Lists every upstream, exposes the definitions, and from then on tracks their changes.
    pub async fn discover_catalog(&self) -> Result<Catalog, Vec<DiscoveryError>> {
        self.snapshot_publisher.discover_catalog().await
    }

    /// As [`Self::discover_catalog`], but waits at most `timeout`, and keeps trying the upstreams that
    /// have not listed their definitions. Also returns the ids of those.
    pub async fn discover_available_catalog(&self, timeout: Duration) -> (Catalog, Vec<String>) {
        self.snapshot_publisher.discover_available_catalog(timeout).await
    }

    /// Returns the definitions that the upstream `id` has last listed, if the catalog is discovered.
    pub fn find_discovered_definitions(&self, id: &str) -> Option<Vec<CatalogDefinition>> {
        self.snapshot_publisher.find_discovered_definitions(id)
    }

    /// Activates `compiled_policy`. Without `pinned_catalog`, its upstreams are discovered again.
    ///
    /// Open calls finish under their old policy. Counters are preserved, and so are the processes
    /// and sessions of each upstream whose settings are unchanged.
    pub fn reload_policy(
        &self,
        compiled_policy: Arc<CompiledPolicy>,
        authenticator: Box<dyn Authenticator>,
        extensions: SnapshotExtensions,
        pinned_catalog: Option<&Catalog>,
    ) {
        self.snapshot_publisher.reload_policy(
            compiled_policy,
            authenticator.into(),
            extensions,
            pinned_catalog,
        );
    }

    /// Also decides each later call under `shadow_policy`, and audits the decisions that differ.
    pub fn set_shadow_policy(&self, shadow_policy: Arc<CompiledPolicy>) {
        self.pipeline.set_shadow_policy(shadow_policy);
    }

    /// Returns how much of `resource` all principals hold.
    pub fn count_in_use(&self, resource: LimitedResource) -> usize {
        self.principal_limiters.count_in_use(resource)
    }

    /// Returns the bytes that count against `--max-bytes-in-flight`.
    pub fn get_bytes_in_flight(&self) -> usize {
        self.principal_limiters.get_bytes_in_flight()
    }

    /// Applies the removal or replacement of a personal credential now, instead of at the next
    /// poll.
    ///
    /// This runs as a task, because cancelling it could leave a revoked credential's process running.
    pub async fn apply_credential_changes(&self) {
        let upstreams = Arc::clone(&self.active_snapshot.load().upstreams);
        drop(tokio::spawn(async move { upstreams.apply_credential_changes().await }).await);
    }

    /// Returns whether the audit sink, the rate limiter and the authenticator are available and, if
    /// the policy stores records, the store too.
    pub async fn is_ready(&self) -> bool {
        let check_store =
            async { !self.uses_stored_records() || self.store_health.is_healthy().await };
        let authenticator = self.get_authenticator();
        tokio::join!(self.rate_limits.is_healthy(), Box::pin(check_store), authenticator.is_ready())
            == (true, true, true)
            && self.get_audit_sink().is_available()
    }

    /// Returns whether the policy stores records other than counters, or a master key is
    /// configured.
    pub fn uses_stored_records(&self) -> bool {
        self.get_compiled_policy().requires_store()
            || self.get_storage().sealer.has_configured_key()
    }

    /// Queues the audit record of a user's action, such as a review or a publication.
    pub fn record_event(&self, event: AuditEvent<'_>) {
        self.audit_log.record_event(event);
    }

    /// Returns the outcome of the last reload that changed or refused a document.
    pub fn get_last_reload(&self) -> Option<ReloadStatus> {
        self.last_reload.lock().clone()
    }

    pub fn record_reload(&self, reload: ReloadEvent<'_>) {
        *self.last_reload.lock() = Some(reload.into());
        if let ReloadEvent::Refused { policy_version, cause } = reload {
            report_refused_reload(&self.active_snapshot.load(), policy_version, cause);
        }
        self.audit_log.record_reload(reload);
    }

    /// Audits a failed authentication. Beyond a fixed rate, failures are aggregated.
    pub fn record_authentication_failure(
        &self,
        error: AuthenticationError,
        address: Option<IpAddr>,
    ) {
        self.audit_log.record_authentication_failure(
            error,
            address,
            self.get_compiled_policy().version(),
        );
    }

    /// Closes every process and session, and flushes pending writes. Stop the front end first.
    pub async fn close(&self) {
        self.shutdown.cancel();
        self.paused_calls.evict_expired(Duration::ZERO);
        self.snapshot_publisher.stop_watching();
        self.active_snapshot.load_full().upstreams.close().await;
        self.pipeline.close().await;
        self.quota_writer.close().await;
        self.rate_limits.close().await;
        self.audit_log.close(self.get_compiled_policy().version()).await;
    }

    /// This is separate from [`Self::run_maintenance`] because it waits for the store.
    async fn poll_credential_changes(self: Arc<Self>) {
        loop {
            sleep(MAINTENANCE_INTERVAL).await;
            self.active_snapshot.load_full().upstreams.apply_credential_changes().await;
        }
    }

    async fn sweep_approvals(self: Arc<Self>) {
        loop {
            sleep(approvals::SWEEP_INTERVAL).await;
            let compiled_policy = self.get_compiled_policy();
            if compiled_policy.has_approvals() || compiled_policy.has_confirmations() {
                self.approvals.sweep_if_due();
            }
        }
    }

    async fn run_maintenance(self: Arc<Self>) {
        loop {
            sleep(MAINTENANCE_INTERVAL).await;
            self.audit_log.flush_failure_counts(self.get_compiled_policy().version());
            self.paused_calls.evict_expired(INPUT_RESPONSE_TIMEOUT);
            self.principal_limiters.evict_idle();
            self.active_snapshot.load().upstreams.subscribers().remove_closed_subscribers();
        }
    }
}
