//! Routes each message of a session to the request that it concerns.
//!
//! Responses and progress name their request. Log messages and input requests do not, so on a
//! stream that several requests share they are delivered only if the principal is unambiguous.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use mcpizer_protocol::{ClientCapabilities, Id, InputRequest};
use tokio::time::Instant;

use crate::error::UpstreamError;
use crate::mailbox::{Mailbox, UpstreamEvent};
use crate::memory::{MemoryReservation, MemoryShare};

/// How long an upstream may still send input requests for a cancelled call.
const CANCELLED_CALL_TTL: Duration = Duration::from_mins(1);
const MAX_DEFERRED_INPUT_REQUESTS: usize = 4;
/// Each parent of a URI is hashed, so only those up to this length are looked up.
const MAX_PARENT_URI_BYTES: usize = 2048;

/// A request that has no response yet.
pub(crate) struct PendingRequest {
    pub(crate) mailbox: Arc<Mailbox>,
    /// `None` for the gateway's internal requests.
    pub(crate) principal: Option<Arc<str>>,
    pub(crate) client_capabilities: ClientCapabilities,
    /// The id of the request that requested progress, which is an earlier one while a task is
    /// polled.
    pub(crate) progress_token: Option<u64>,
    /// Whether it waits for its caller's input responses.
    pub(crate) is_parked: bool,
    /// The principal's share, if the response arrives on a stream that the session's calls share.
    pub(crate) memory_share: Option<Arc<MemoryShare>>,
}

#[derive(Default)]
pub(crate) struct PendingRequests {
    /// By request id, so the newest is last.
    requests: BTreeMap<u64, PendingRequest>,
    subscribers_by_uri: HashMap<String, Vec<Arc<Mailbox>>>,
    /// Every principal that has used the session.
    principals: PrincipalSet,
    /// The principals that recently cancelled a call, and when that entry expires.
    recently_cancelled: Option<(PrincipalSet, Instant)>,
    /// The last two principals to finish a call, each with the newest request id open at that time.
    recently_finished: [Option<(Arc<str>, u64)>; 2],
    /// Requests for roots that arrived between calls.
    deferred_input_requests: Vec<(Id, InputRequest)>,
    is_closed: bool,
}

/// A set of principals that distinguishes only zero, one and multiple members.
#[derive(Clone, Default, PartialEq)]
enum PrincipalSet {
    #[default]
    Empty,
    Single(Arc<str>),
    Multiple,
}

impl PrincipalSet {
    fn insert(&mut self, principal: &Arc<str>) {
        match self {
            Self::Empty => *self = Self::Single(Arc::clone(principal)),
            Self::Single(existing) if existing != principal => *self = Self::Multiple,
            _ => {}
        }
    }
}

impl PendingRequests {
    pub(crate) fn insert(&mut self, id: u64, request: PendingRequest) -> Result<(), UpstreamError> {
        if self.is_closed {
            return Err(UpstreamError::SessionLost);
        }
        if let Some(principal) = &request.principal {
            self.principals.insert(principal);
        }
        self.requests.insert(id, request);
        Ok(())
    }

    pub(crate) fn add_principal(&mut self, principal: &Arc<str>) {
        self.principals.insert(principal);
    }

    pub(crate) fn get(&self, id: u64) -> Option<&PendingRequest> {
        self.requests.get(&id)
    }

    pub(crate) fn find_by_progress_token(&self, token: u64) -> Option<&PendingRequest> {
        self.requests
            .range(token..)
            .map(|(_, request)| request)
            .find(|request| request.progress_token == Some(token))
    }

    pub(crate) fn set_parked(&mut self, id: u64, is_parked: bool) {
        if let Some(request) = self.requests.get_mut(&id) {
            request.is_parked = is_parked;
        }
    }

    pub(crate) fn list_memory_shares(&self) -> Vec<Arc<MemoryShare>> {
        self.requests.values().filter_map(|request| request.memory_share.clone()).collect()
    }

    /// Tells every request that the session's shared stream waits for memory.
    pub(crate) fn report_pause(&self) {
        self.requests.values().for_each(|request| request.mailbox.report_pause());
    }

    /// Gives the request `id` the `reservation` that covers its response.
    pub(crate) fn transfer_reservation(&self, id: u64, mut reservation: MemoryReservation) {
        if let Some(PendingRequest { mailbox, memory_share: Some(share), .. }) = self.get(id) {
            reservation.assign_owner(share);
            mailbox.set_reservation(reservation);
        }
    }

    /// Removes the request `id`, and delivers its `final_event`.
    pub(crate) fn complete_request(&mut self, id: u64, final_event: UpstreamEvent) {
        let newest_id = self.requests.last_key_value().map_or(id, |(newest_id, _)| *newest_id);
        let Some(PendingRequest { mailbox, principal, .. }) = self.requests.remove(&id) else {
            return;
        };
        mailbox.try_push(final_event);
        if let Some(principal) = principal.filter(|_| self.principals == PrincipalSet::Multiple) {
            if self.recently_finished[0].as_ref().is_some_and(|(last, _)| *last != principal) {
                self.recently_finished.swap(0, 1);
            }
            let previous_id = self.recently_finished[0]
                .take()
                .filter(|(last, _)| *last == principal)
                .map_or(0, |(_, newest_id)| newest_id);
            self.recently_finished[0] = Some((principal, newest_id.max(previous_id)));
        }
    }

    /// Removes a request that the upstream never accepted.
    pub(crate) fn remove(&mut self, id: u64) {
        self.requests.remove(&id);
    }

    /// Removes a request that may still be running, and returns whether it was pending.
    pub(crate) fn cancel_request(&mut self, id: u64) -> bool {
        let Some(request) = self.requests.remove(&id) else { return false };
        if let Some(principal) = &request.principal {
            let mut principals = self.get_recently_cancelled();
            principals.insert(principal);
            self.recently_cancelled = Some((principals, Instant::now() + CANCELLED_CALL_TTL));
        }
        true
    }

    fn get_recently_cancelled(&self) -> PrincipalSet {
        self.recently_cancelled
            .as_ref()
            .filter(|(_, expires_at)| Instant::now() < *expires_at)
            .map_or_default(|(principals, _)| principals.clone())
    }

    /// Returns the principal of a session that has never served another.
    pub(crate) fn get_sole_principal(&self) -> Option<&Arc<str>> {
        match &self.principals {
            PrincipalSet::Single(principal) => Some(principal),
            _ => None,
        }
    }

    /// Returns the call that receives a message without a request id: the newest that is running
    /// and has `required_capabilities`. Returns `None` if another principal's call overlapped it.
    pub(crate) fn find_recipient(
        &self,
        required_capabilities: ClientCapabilities,
    ) -> Option<&PendingRequest> {
        let calls = self.requests.iter().filter(|(_, request)| request.principal.is_some());
        let (id, recipient) = calls.clone().max_by_key(|(_, call)| {
            (!call.is_parked, call.client_capabilities.contains(required_capabilities))
        })?;
        if self.get_sole_principal().is_some() {
            return Some(recipient);
        }
        let mut candidates = self.get_recently_cancelled();
        let overlapping = (self.recently_finished.iter().flatten())
            .filter(|(_, newest_id)| id <= newest_id)
            .map(|(principal, _)| principal);
        calls
            .filter_map(|(_, call)| call.principal.as_ref())
            .chain(overlapping)
            .for_each(|principal| candidates.insert(principal));
        (candidates != PrincipalSet::Multiple).then_some(recipient)
    }

    /// Stores an input request for the next call, and returns whether it fit.
    pub(crate) fn defer_input_request(&mut self, id: Id, input_request: InputRequest) -> bool {
        let has_capacity = self.deferred_input_requests.len() < MAX_DEFERRED_INPUT_REQUESTS;
        if has_capacity {
            self.deferred_input_requests.push((id, input_request));
        }
        has_capacity
    }

    pub(crate) fn take_deferred_input_requests(&mut self) -> Vec<(Id, InputRequest)> {
        std::mem::take(&mut self.deferred_input_requests)
    }

    pub(crate) fn add_subscriber(&mut self, uri: &str, mailbox: &Arc<Mailbox>) {
        self.subscribers_by_uri.entry(uri.to_owned()).or_default().push(Arc::clone(mailbox));
    }

    pub(crate) fn has_subscribers(&self, uri: &str) -> bool {
        self.subscribers_by_uri.contains_key(uri)
    }

    /// Removes a subscriber of `uri`, and returns whether it was the last.
    pub(crate) fn remove_subscriber(&mut self, uri: &str, mailbox: &Arc<Mailbox>) -> bool {
        let Some(subscribers) = self.subscribers_by_uri.get_mut(uri) else { return false };
        subscribers.retain(|other| !Arc::ptr_eq(other, mailbox));
        subscribers.is_empty() && self.subscribers_by_uri.remove(uri).is_some()
    }

    /// Returns the subscribers of `uri`, or else those of its nearest parent that has any.
    pub(crate) fn find_subscribers(&self, uri: &str) -> &[Arc<Mailbox>] {
        let parents = uri
            .get(..uri.floor_char_boundary(MAX_PARENT_URI_BYTES))
            .unwrap_or(uri)
            .rmatch_indices(['/', '#', '?'])
            .flat_map(|(index, _)| [uri.get(..=index), uri.get(..index)])
            .flatten();
        [uri]
            .into_iter()
            .chain(parents)
            .find_map(|uri| self.subscribers_by_uri.get(uri))
            .map_or(&[], Vec::as_slice)
    }

    /// Fails every pending request with `error`, and rejects new ones.
    pub(crate) fn close(&mut self, error: &UpstreamError) {
        self.is_closed = true;
        for request in std::mem::take(&mut self.requests).into_values() {
            request.mailbox.try_push(UpstreamEvent::Error(error.clone()));
        }
    }
}

#[cfg(test)]
mod tests {
    use mcpizer_protocol::Object;
    use tokio::time::advance;

    use super::*;

    fn insert_call(requests: &mut PendingRequests, id: u64, principal: &str) {
        let request = PendingRequest {
            mailbox: Arc::default(),
            principal: Some(principal.into()),
            client_capabilities: ClientCapabilities::empty(),
            progress_token: None,
            is_parked: false,
            memory_share: None,
        };
        requests.insert(id, request).unwrap();
    }

    fn find_recipient_principal(requests: &PendingRequests) -> Option<&str> {
        requests.find_recipient(ClientCapabilities::empty())?.principal.as_deref()
    }

    #[test]
    fn call_that_overlapped_another_principal_is_never_the_recipient() {
        let mut requests = PendingRequests::default();
        let build_response = || UpstreamEvent::Response(Ok(Object::default()));
        insert_call(&mut requests, 1, "ana");
        assert_eq!(find_recipient_principal(&requests), Some("ana"));
        insert_call(&mut requests, 2, "bo");
        assert_eq!(find_recipient_principal(&requests), None);
        requests.complete_request(1, build_response());
        assert_eq!(find_recipient_principal(&requests), None);

        requests.complete_request(2, build_response());
        insert_call(&mut requests, 3, "bo");
        assert_eq!(find_recipient_principal(&requests), Some("bo"));
    }

    #[tokio::test(start_paused = true)]
    async fn cancelled_call_blocks_other_principals_until_its_ttl_expires() {
        let mut requests = PendingRequests::default();
        insert_call(&mut requests, 1, "ana");
        assert!(requests.cancel_request(1));
        insert_call(&mut requests, 2, "bo");
        assert_eq!(find_recipient_principal(&requests), None);
        advance(CANCELLED_CALL_TTL).await;
        assert_eq!(find_recipient_principal(&requests), Some("bo"));
    }
}
