//! The sessions of legacy clients.
//!
//! A session id encodes the negotiated context and a tag of its principal. A session that was
//! evicted, or created before a restart, is therefore restored transparently. The id is not a
//! credential: a caller can forge only a session of their own.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use foldhash::HashMap;
use http::{HeaderValue, StatusCode};
use mcpizer_gateway::{Caller, PrincipalMap};
use mcpizer_mcp_client::{CapacityLimit, UpstreamError};
use mcpizer_protocol::{ClientCapabilities, ClientContext, Revision, RpcError};
use quick_cache::sync::Cache;
use sha2::{Digest, Sha256};
use tokio::time::{Instant, sleep};

use crate::client::{ClientSession, RpcResponse};

const IDLE_TIMEOUT: Duration = Duration::from_mins(10);
const EVICTION_INTERVAL: Duration = Duration::from_secs(30);
const MAX_TERMINATED_IDS: usize = 65_536;
const NONCE_SIZE: usize = 16;
const TAG_SIZE: usize = 12;

pub(super) struct SessionRegistry {
    max_per_principal: usize,
    by_principal: PrincipalMap<SessionsById>,
    /// The ids of sessions that must not be restored.
    terminated_ids: Cache<Box<[u8]>, ()>,
}

type SessionsById = HashMap<Box<[u8]>, SessionEntry>;

struct SessionEntry {
    session: Arc<ClientSession>,
    last_used_at: Instant,
}

impl SessionEntry {
    /// Every in-flight call and open stream holds a reference to its session.
    fn is_unused(&self) -> bool {
        Arc::strong_count(&self.session) == 1
    }
}

impl SessionRegistry {
    pub(super) fn new(max_per_principal: usize) -> Self {
        let terminated_ids = Cache::new(MAX_TERMINATED_IDS);
        Self { max_per_principal, by_principal: PrincipalMap::default(), terminated_ids }
    }

    pub(super) fn count_sessions(&self) -> usize {
        self.by_principal.sum_values(HashMap::len)
    }

    /// Creates a session and returns its id.
    pub(super) fn create_session(
        &self,
        caller: &Caller,
        context: ClientContext,
    ) -> Result<HeaderValue, UpstreamError> {
        let payload = [
            &rand::random::<[u8; NONCE_SIZE]>()[..],
            &[context.capabilities.bits()],
            context.revision.as_str().as_bytes(),
        ]
        .concat();
        let id = BASE64.encode([&compute_tag(caller, &payload)[..], &payload].concat());
        self.insert_session(caller, id.as_bytes(), context)?;
        // Base64 is always a valid header value.
        Ok(HeaderValue::try_from(id).unwrap_or(HeaderValue::from_static("")))
    }

    /// Returns or restores the caller's session. Another principal's session is not found.
    pub(super) fn find_session(
        &self,
        caller: &Caller,
        id: &[u8],
    ) -> Result<Arc<ClientSession>, RpcResponse> {
        let principal_id = caller.principal.id();
        if let Some(sessions) = self.by_principal.lock_shard(principal_id).get_mut(principal_id)
            && let Some(entry) = sessions.get_mut(id)
        {
            entry.last_used_at = Instant::now();
            return Ok(Arc::clone(&entry.session));
        }
        let context = decode_session_id(caller, id);
        let Some(context) = context.filter(|_| !self.terminated_ids.contains_key(id)) else {
            let error =
                RpcError::invalid_request("Session not found: send `initialize` to start another");
            return Err(RpcResponse::new(None, &Err(error), StatusCode::NOT_FOUND));
        };
        self.insert_session(caller, id, context)
            .map_err(|error| RpcResponse::from_overload(None, &error))
    }

    pub(super) fn delete_session(&self, caller: &Caller, id: &[u8]) {
        self.terminated_ids.insert(id.into(), ());
        let principal_id = caller.principal.id();
        let removed = (self.by_principal.lock_shard(principal_id).get_mut(principal_id))
            .and_then(|sessions| sessions.remove(id));
        if let Some(entry) = removed {
            entry.session.close();
        }
    }

    /// Periodically evicts the sessions that have been unused for [`IDLE_TIMEOUT`].
    pub(super) async fn run_idle_eviction(&self) -> Infallible {
        loop {
            sleep(EVICTION_INTERVAL).await;
            self.by_principal.retain(|sessions| {
                sessions
                    .extract_if(|_, entry| {
                        entry.is_unused() && entry.last_used_at.elapsed() > IDLE_TIMEOUT
                    })
                    .for_each(|(id, entry)| self.record_eviction(id, &entry.session));
                !sessions.is_empty()
            });
        }
    }

    /// Inserts a session. At the limit, it evicts the principal's least recently used one.
    fn insert_session(
        &self,
        caller: &Caller,
        id: &[u8],
        context: ClientContext,
    ) -> Result<Arc<ClientSession>, UpstreamError> {
        let mut by_principal = self.by_principal.lock_shard(caller.principal.id());
        let sessions = by_principal.entry(Arc::clone(caller.principal.id())).or_default();
        if sessions.len() >= self.max_per_principal {
            let unused = sessions.iter().filter(|(_, entry)| entry.is_unused());
            let oldest_id =
                unused.min_by_key(|(_, entry)| entry.last_used_at).map(|(id, _)| id.clone());
            let (id, entry) = oldest_id
                .and_then(|id| sessions.remove_entry(&id))
                .ok_or(UpstreamError::Overloaded(CapacityLimit::ClientSessions))?;
            self.record_eviction(id, &entry.session);
        }
        let entry = sessions.entry(id.into()).or_insert_with(|| SessionEntry {
            session: ClientSession::new(context),
            last_used_at: Instant::now(),
        });
        Ok(Arc::clone(&entry.session))
    }

    /// Terminates an evicted session that had subscriptions, since those cannot be restored.
    fn record_eviction(&self, id: Box<[u8]>, session: &ClientSession) {
        let has_subscriptions = session.has_subscriptions();
        tracing::debug!(has_subscriptions, "evicted a client session");
        if has_subscriptions {
            self.terminated_ids.insert(id, ());
        }
    }
}

fn compute_tag(caller: &Caller, payload: &[u8]) -> Vec<u8> {
    Sha256::new()
        .chain_update(payload)
        .chain_update(caller.principal.id().as_bytes())
        .finalize()
        .into_iter()
        .take(TAG_SIZE)
        .collect()
}

/// Returns the context that `id` encodes, if the id belongs to `caller`.
fn decode_session_id(caller: &Caller, id: &[u8]) -> Option<ClientContext> {
    let bytes = BASE64.decode(id).ok()?;
    let (_, payload) = bytes
        .split_at_checked(TAG_SIZE)
        .filter(|(tag, payload)| *tag == compute_tag(caller, payload))?;
    let (capabilities, revision) = payload.get(NONCE_SIZE..)?.split_first()?;
    let revision =
        Revision::parse(str::from_utf8(revision).ok()?).filter(|revision| !revision.is_modern())?;
    Some(ClientContext {
        trace: None,
        capabilities: ClientCapabilities::from_bits_truncate(*capabilities),
        ..ClientContext::from_revision(revision)
    })
}
