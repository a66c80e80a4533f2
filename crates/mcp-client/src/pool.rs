//! The sessions of one upstream: their assignment to callers, their limit, and their lifecycle.

use std::sync::{Arc, Weak};
use std::time::Duration;

use foldhash::HashMap;
use futures_util::StreamExt;
use futures_util::stream::poll_fn;
use mcpizer_audit::DecisionId;
use mcpizer_audit::logging::{get_decision_id, with_decision_id};
use mcpizer_credentials::SecretValues;
use mcpizer_protocol::{ClientCapabilities, Object, Revision};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc};
use tokio::time::{sleep, timeout};

use crate::caller_binding::BoundCaller;
use crate::error::{CapacityLimit, DisconnectCause, UpstreamError};
use crate::handshake::perform_handshake;
use crate::personal_credential::PersonalCredential;
use crate::redact::Redactor;
use crate::session::{Lease, OneWayMessage, ServerInfo, UpstreamSession};
use crate::session_lists::{SessionDefinitions, replace_definitions, track_list_changes};
use crate::session_token::SessionToken;
use crate::transport::{ChannelInbox, TransportFactory, UpstreamEndpoint};
use crate::upstream_state::UpstreamState;

const INITIAL_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(10);
/// A call waits for a backoff of up to this duration, and fails immediately on a longer one.
const MAX_AWAITED_BACKOFF: Duration = Duration::from_millis(500);
/// How long a failed session counts toward the backoff.
const FAILURE_TTL: Duration = Duration::from_mins(1);
const ONE_WAY_MESSAGE_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_CONCURRENT_ONE_WAY_MESSAGES: usize = 32;

pub(crate) struct SessionPool {
    pub(crate) upstream: Arc<UpstreamState>,
    /// A session holds its permit until it has closed, so that a replacement never exceeds the
    /// limit.
    session_permits: Semaphore,
    transports: Arc<dyn TransportFactory>,
    state: Mutex<PoolState>,
}

#[derive(Default)]
struct PoolState {
    /// A failed session stays for `FAILURE_TTL`, for the backoff of its replacement.
    sessions: HashMap<SessionKey, Arc<UpstreamSession>>,
    endpoints_by_account: HashMap<Option<Arc<str>>, CachedEndpoint>,
}

/// An account's endpoint, for as long as a session uses it.
struct CachedEndpoint {
    secrets: Arc<SecretValues>,
    endpoint: Weak<dyn UpstreamEndpoint>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct SessionKey {
    account: Option<Arc<str>>,
    /// `None` for a session that the account's callers share.
    principal: Option<Arc<str>>,
    /// The id of the caller's binding, if the upstream is told who calls.
    binding_id: Option<u64>,
}

/// The account, the principal and the secrets for which a session is requested.
pub(crate) struct LeaseRequest<'a> {
    pub(crate) account: Option<&'a Arc<str>>,
    pub(crate) personal_credential: Option<&'a Arc<PersonalCredential>>,
    /// `None` for discovery under a shared account.
    pub(crate) principal: Option<&'a Arc<str>>,
    pub(crate) secrets: &'a Arc<SecretValues>,
    /// Present if the upstream is told who calls.
    pub(crate) caller: Option<&'a BoundCaller>,
}

impl SessionPool {
    pub(crate) fn new(upstream: UpstreamState, transports: Arc<dyn TransportFactory>) -> Self {
        Self {
            session_permits: Semaphore::new(upstream.settings.max_sessions),
            upstream: Arc::new(upstream),
            transports,
            state: Mutex::default(),
        }
    }

    /// Returns the session for `request` after its handshake, starting one if needed.
    pub(crate) async fn acquire_lease(
        self: &Arc<Self>,
        request: &LeaseRequest<'_>,
    ) -> Result<Lease, UpstreamError> {
        let lease = self.find_or_start_session(request)?;
        lease.handshake.wait().await.as_ref().map_err(UpstreamError::clone)?;
        Ok(lease)
    }

    fn find_or_start_session(
        self: &Arc<Self>,
        request: &LeaseRequest<'_>,
    ) -> Result<Lease, UpstreamError> {
        let LeaseRequest { account, personal_credential, principal, secrets, caller } = *request;
        let settings = &self.upstream.settings;
        // Modern HTTP has no session state, so only credentials need to be isolated.
        let is_stateless = settings.is_openapi()
            || (settings.is_streamable_http
                && self.upstream.detected_revision.lock().is_some_and(Revision::is_modern));
        let is_isolated = personal_credential.is_some()
            || caller.is_some()
            || (settings.isolates_callers && !is_stateless);
        let key = SessionKey {
            account: account.cloned(),
            principal: principal.filter(|_| is_isolated).cloned(),
            binding_id: caller.map(|caller| caller.binding.id),
        };
        let mut state = self.state.lock();
        let (mut failure_count, mut delay) = (0, Duration::ZERO);
        if let Some(session) = state.sessions.get(&key) {
            let has_same_secrets = Arc::ptr_eq(&session.secrets, secrets);
            if has_same_secrets
                && !session.retired.is_cancelled()
                && session.replace_token(caller)?
            {
                return Ok(Lease::new(session));
            }
            session.retired.cancel();
            // Failures under a replaced personal credential do not count against the new one.
            if personal_credential.is_none() || has_same_secrets {
                (failure_count, delay) = compute_backoff(session);
            }
        }
        if delay > MAX_AWAITED_BACKOFF {
            return Err(UpstreamError::BackingOff(delay));
        }
        if principal.is_some() {
            self.evict_session_if_full(&state)?;
        }
        let (upstream, account) = (&self.upstream, key.account.as_deref());
        let token = match caller {
            Some(caller) => {
                SessionToken::create(upstream, &*self.transports, account, secrets, caller)?
            }
            None => None,
        };
        let endpoint = match (&token, personal_credential, caller) {
            (Some(token), ..) => Arc::clone(&token.endpoint),
            (_, Some(credential), _) => {
                self.create_personal_endpoint(credential, secrets, caller)?
            }
            (_, _, Some(_)) => {
                self.create_endpoint(account, secrets, &upstream.redactor, caller)?
            }
            _ => self.get_shared_endpoint(&mut state, key.account.clone(), secrets)?,
        };
        let (session, outgoing_queue) = UpstreamSession::new(
            Arc::clone(&self.upstream),
            Arc::clone(secrets),
            personal_credential.cloned(),
            token,
            principal.is_some(),
            failure_count,
        );
        state.sessions.insert(key.clone(), Arc::clone(&session));
        // A spec does not depend on the session.
        if !settings.is_openapi() {
            self.upstream.drift_schedule.invalidate();
        }
        let lease = Lease::new(&session);
        let task = SessionTask {
            pool: Arc::clone(self),
            session,
            key,
            endpoint,
            delay,
            decision_id: get_decision_id(),
        };
        self.upstream.supervisor.spawn_graceful(task.run_session(outgoing_queue));
        Ok(lease)
    }

    /// Retires the least recently used idle session, if the pool is at its limit.
    fn evict_session_if_full(&self, state: &PoolState) -> Result<(), UpstreamError> {
        let max_sessions = self.upstream.settings.max_sessions;
        let counted_sessions = (state.sessions.values())
            .filter(|session| session.counts_toward_limit && !session.retired.is_cancelled());
        if state.sessions.len() < max_sessions || counted_sessions.clone().count() < max_sessions {
            return Ok(());
        }
        let idle_sessions = counted_sessions.filter_map(|session| {
            let activity = session.activity.lock();
            (activity.lease_count == 0).then_some((activity.last_used_at, session))
        });
        let (_, oldest) = idle_sessions
            .min_by_key(|(last_used_at, _)| *last_used_at)
            .ok_or(UpstreamError::Overloaded(CapacityLimit::UpstreamSessions))?;
        oldest.retired.cancel();
        self.upstream.monitor.update_counters(|counters| {
            counters.eviction_count += 1;
            counters.limit_eviction_count += 1;
        });
        tracing::warn!(
            "evicting the least recently used session of upstream `{}`: reached the limit of {max_sessions}{}",
            self.upstream.name,
            if self.upstream.settings.is_stdio() { " (`maxProcesses`)" } else { "" }
        );
        Ok(())
    }

    fn get_shared_endpoint(
        &self,
        state: &mut PoolState,
        account: Option<Arc<str>>,
        secrets: &Arc<SecretValues>,
    ) -> Result<Arc<dyn UpstreamEndpoint>, UpstreamError> {
        let (endpoints, redactor) = (&mut state.endpoints_by_account, &self.upstream.redactor);
        let cached = endpoints.get(&account).filter(|cached| Arc::ptr_eq(&cached.secrets, secrets));
        if let Some(endpoint) = cached.and_then(|cached| cached.endpoint.upgrade()) {
            return Ok(endpoint);
        }
        let active_secrets = endpoints.values().flat_map(|cached| cached.secrets.iter_exposed());
        redactor.mark_in_use(active_secrets.map(|(_, secret)| secret));
        let endpoint = self.create_endpoint(account.as_deref(), secrets, redactor, None)?;
        let cached =
            CachedEndpoint { secrets: Arc::clone(secrets), endpoint: Arc::downgrade(&endpoint) };
        endpoints.insert(account, cached);
        Ok(endpoint)
    }

    /// Returns an endpoint for `credential`. An API key is text that its owner chose, so unlike a
    /// token it is not redacted from other principals' results.
    fn create_personal_endpoint(
        &self,
        credential: &PersonalCredential,
        secrets: &SecretValues,
        caller: Option<&BoundCaller>,
    ) -> Result<Arc<dyn UpstreamEndpoint>, UpstreamError> {
        if credential.is_token {
            secrets.iter_exposed().for_each(|(_, token)| self.upstream.redactor.add_token(token));
        }
        self.create_endpoint(Some(&credential.account), secrets, &credential.redactor, caller)
    }

    fn create_endpoint(
        &self,
        account: Option<&str>,
        secrets: &SecretValues,
        redactor: &Arc<Redactor>,
        caller: Option<&BoundCaller>,
    ) -> Result<Arc<dyn UpstreamEndpoint>, UpstreamError> {
        secrets.iter_exposed().for_each(|(_, secret)| redactor.add_secret(secret));
        let UpstreamState { name, settings, .. } = &*self.upstream;
        let bound_transport =
            caller.map(|caller| caller.binding.bind_transport(&settings.transport));
        let transport = bound_transport.as_ref().unwrap_or(&settings.transport);
        self.transports.create_endpoint(name, account, transport, secrets, redactor)
    }

    /// Retires the sessions of `principal` under `account` that were not started with `secrets`.
    pub(crate) fn retire_outdated_session(
        &self,
        account: &Arc<str>,
        principal: &Arc<str>,
        secrets: &Arc<SecretValues>,
    ) {
        for (key, session) in &self.state.lock().sessions {
            if key.principal.as_ref() == Some(principal)
                && key.account.as_ref() == Some(account)
                && !Arc::ptr_eq(&session.secrets, secrets)
            {
                session.retired.cancel();
            }
        }
    }

    /// Retires each session that tells the upstream who calls, if `should_retire` returns true for
    /// its account and principal.
    pub(crate) fn retire_bound_sessions(&self, should_retire: impl Fn(&str, &str) -> bool) {
        self.retire_sessions(|key| match key {
            SessionKey {
                account: Some(account),
                principal: Some(principal),
                binding_id: Some(_),
            } => should_retire(account, principal),
            _ => false,
        });
    }

    /// Retires the sessions of each account for which `should_retire` returns true.
    pub(crate) fn retire_account_sessions(&self, should_retire: impl Fn(Option<&str>) -> bool) {
        self.retire_sessions(|key| should_retire(key.account.as_deref()));
    }

    /// Retires the sessions of each principal for which `should_retire` returns true.
    pub(crate) fn retire_principal_sessions(&self, should_retire: impl Fn(&str) -> bool) {
        self.retire_sessions(|key| key.principal.as_deref().is_some_and(&should_retire));
    }

    fn retire_sessions(&self, should_retire: impl Fn(&SessionKey) -> bool) {
        for (_, session) in self.state.lock().sessions.iter().filter(|(key, _)| should_retire(key))
        {
            session.retired.cancel();
        }
    }

    pub(crate) fn list_session_definitions(&self) -> Vec<SessionDefinitions> {
        let state = self.state.lock();
        let sessions = (state.sessions.iter())
            .filter(|(key, session)| key.account.is_some() && !session.retired.is_cancelled());
        sessions
            .filter_map(|(key, session)| {
                let definitions = session.lists.definitions.lock().clone();
                (!definitions.is_empty())
                    .then(|| SessionDefinitions { principal: key.principal.clone(), definitions })
            })
            .collect()
    }

    pub(crate) fn has_sessions(&self) -> bool {
        !self.state.lock().sessions.is_empty()
    }

    /// Retires `session` unless it is leased, and returns whether it did. Leases are acquired under
    /// the same lock, so none can follow.
    fn retire_if_unused(&self, session: &UpstreamSession) -> bool {
        let _state = self.state.lock();
        let is_unused = session.activity.lock().lease_count == 0;
        if is_unused {
            session.retired.cancel();
        }
        is_unused
    }

    fn remove_session(&self, key: &SessionKey, session: &Arc<UpstreamSession>) {
        let mut state = self.state.lock();
        if state.sessions.get(key).is_some_and(|current| Arc::ptr_eq(current, session)) {
            state.sessions.remove(key);
        }
    }

    /// Notifies the legacy sessions of `principal` that its roots have changed.
    pub(crate) fn notify_roots_changed(&self, principal: &str) {
        if !self.upstream.settings.client_capabilities.contains(ClientCapabilities::ROOTS) {
            return;
        }
        for (key, session) in &self.state.lock().sessions {
            if key.principal.as_deref() == Some(principal)
                && session.get_revision().is_some_and(|revision| !revision.is_modern())
            {
                session.enqueue_message(OneWayMessage::new_notification(
                    "notifications/roots/list_changed",
                    Object::default(),
                ));
            }
        }
    }
}

/// Returns the number of consecutive failed sessions up to `session`, and the delay for its
/// replacement.
fn compute_backoff(session: &UpstreamSession) -> (u32, Duration) {
    let activity = session.activity.lock();
    let Some(failed_at) = activity.failed_at else { return (0, Duration::ZERO) };
    let previous_count = if activity.has_succeeded { 0 } else { session.previous_failure_count };
    let delay = previous_count.checked_sub(1).map_or(Duration::ZERO, |exponent| {
        INITIAL_BACKOFF.saturating_mul(2_u32.saturating_pow(exponent))
    });
    (previous_count.saturating_add(1), delay.min(MAX_BACKOFF).saturating_sub(failed_at.elapsed()))
}

/// The background task that opens one session, sends its queued messages, and closes it.
struct SessionTask {
    pool: Arc<SessionPool>,
    session: Arc<UpstreamSession>,
    key: SessionKey,
    endpoint: Arc<dyn UpstreamEndpoint>,
    /// The backoff before the session is opened.
    delay: Duration,
    /// The decision of the call that starts the session, for the log lines of its startup.
    decision_id: Option<DecisionId>,
}

impl SessionTask {
    async fn run_session(self, mut outgoing_queue: mpsc::Receiver<OneWayMessage>) {
        let Self { pool, session, .. } = &self;
        let shutdown = match &session.personal_credential {
            Some(credential) => &credential.revoked,
            None => pool.upstream.supervisor.shutdown_token(),
        };
        let mut permit = None;
        let lifecycle = async {
            if session.counts_toward_limit {
                permit = pool.session_permits.acquire().await.ok();
            }
            if !self.delay.is_zero() {
                sleep(self.delay).await;
            }
            with_decision_id(self.decision_id, self.open_session()).await;
            self.wait_until_unused().await;
        };
        let serving = async {
            tokio::select! {
                () = lifecycle => {}
                () = track_list_changes(session) => {}
                () = send_queued_messages(session, &mut outgoing_queue) => {}
            }
        };
        shutdown.run_until_cancelled(serving).await;

        let error = UpstreamError::from(DisconnectCause::ClosedByGateway);
        session.retired.cancel();
        drop(session.handshake.set(Err(error.clone())));
        session.pending_requests.lock().close(&error);
        replace_definitions(session, Vec::new());
        // Flush the queue, which may contain cancellations.
        outgoing_queue.close();
        let flush = send_queued_messages(session, &mut outgoing_queue);
        drop(timeout(ONE_WAY_MESSAGE_TIMEOUT, flush).await);
        if let Some(channel) = session.channel.get() {
            channel.close().await;
            pool.upstream.monitor.update_counters(|counters| {
                counters.session_count -= 1;
                counters.process_count -= u64::from(pool.upstream.settings.is_stdio());
            });
        }
        drop(permit);
        if session.activity.lock().failed_at.is_some() {
            shutdown.run_until_cancelled(sleep(FAILURE_TTL)).await;
        }
        pool.remove_session(&self.key, session);
    }

    /// Opens the channel, and publishes the result of the handshake.
    async fn open_session(&self) {
        let (session, limit) = (&self.session, self.pool.upstream.settings.call_timeout);
        let server = timeout(limit, self.connect_and_handshake())
            .await
            .unwrap_or(Err(UpstreamError::Timeout(limit)));
        match &server {
            // Each call must report a rejected credential of one principal, so it causes no backoff.
            Err(error)
                if session.get_principal_redactor().is_some()
                    && error.is_credential_rejection() =>
            {
                session.retired.cancel();
            }
            Err(_) => session.mark_failed(),
            Ok(server) => tracing::debug!(
                "opened a session of upstream `{}` with revision {}",
                session.upstream.name,
                server.revision
            ),
        }
        // Opening the session of a REST API does not contact it.
        if server.is_ok() && !session.upstream.settings.is_openapi() {
            session.upstream.monitor.record_success();
        }
        drop(session.handshake.set(server));
    }

    async fn connect_and_handshake(&self) -> Result<ServerInfo, UpstreamError> {
        let inbox = ChannelInbox::new(Arc::<UpstreamSession>::downgrade(&self.session));
        let channel = self.endpoint.open_channel(self.key.principal.as_deref(), inbox).await?;
        self.session.channel.get_or_init(|| channel);
        self.pool.upstream.monitor.update_counters(|counters| {
            counters.session_count += 1;
            counters.process_count += u64::from(self.pool.upstream.settings.is_stdio());
        });
        perform_handshake(&Lease::new(&self.session)).await
    }

    /// Waits until the session exceeds its idle timeout, or is retired and its last call has ended.
    async fn wait_until_unused(&self) {
        let Self { pool, session, .. } = self;
        let idle_timeout = pool.upstream.settings.idle_timeout;
        while !session.retired.is_cancelled() {
            let idle_time = {
                let activity = session.activity.lock();
                if activity.lease_count == 0 {
                    activity.last_used_at.elapsed()
                } else {
                    Duration::ZERO
                }
            };
            if idle_time >= idle_timeout && pool.retire_if_unused(session) {
                pool.upstream.monitor.update_counters(|counters| counters.eviction_count += 1);
                return tracing::info!(
                    "evicting a session of upstream `{}`: idle for {idle_timeout:?}",
                    pool.upstream.name
                );
            }
            session
                .retired
                .run_until_cancelled(sleep(idle_timeout.saturating_sub(idle_time)))
                .await;
        }
        while !pool.retire_if_unused(session) {
            session.released.notified().await;
        }
    }
}

async fn send_queued_messages(
    session: &UpstreamSession,
    outgoing_queue: &mut mpsc::Receiver<OneWayMessage>,
) {
    let send_message = |message| async move {
        let send = session.send_message(message, session.get_revision());
        drop(timeout(ONE_WAY_MESSAGE_TIMEOUT, send).await);
    };
    poll_fn(|context| outgoing_queue.poll_recv(context))
        .for_each_concurrent(MAX_CONCURRENT_ONE_WAY_MESSAGES, send_message)
        .await;
}
