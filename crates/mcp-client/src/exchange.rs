//! One request to an upstream, from sending it to its response.

use std::sync::Arc;

use mcpizer_protocol::headers::MirroredArguments;
use mcpizer_protocol::message::{self, RpcOutcome};
use mcpizer_protocol::{ClientCapabilities, Id, LogLevel, Method, Object, Revision, json, meta};

use crate::deadline::CallDeadline;
use crate::error::{ResponseError, UpstreamError};
use crate::mailbox::{Mailbox, UpstreamEvent, WakeCause};
use crate::memory::{MemoryReservation, MemoryShare, ResultMemory, SMALL_MESSAGE_BYTES};
use crate::pending_requests::PendingRequest;
use crate::response_state::ResponseState;
use crate::session::{Lease, OneWayMessage, build_headers};
use crate::session_loss::retire_if_lost;
use crate::transport::{OutgoingMessage, SentFlag};

/// The `extensions` that a modern request declares in order to accept a task.
const TASKS_EXTENSION: &str = r#"{"io.modelcontextprotocol/tasks":{}}"#;

/// An MCP request, before it is encoded for the upstream's revision.
pub(crate) struct UpstreamRequest<'a> {
    pub(crate) method: &'static str,
    pub(crate) params: Object,
    /// The part of the caller's `_meta` that is relayed.
    pub(crate) meta: Object,
    pub(crate) accepts_progress: bool,
    pub(crate) log_level: Option<LogLevel>,
    pub(crate) mirrored_arguments: Option<&'a MirroredArguments>,
    /// Whether to declare the tasks extension to a modern upstream.
    pub(crate) accepts_task: bool,
}

impl UpstreamRequest<'_> {
    pub(crate) fn new(method: &'static str, params: Object) -> Self {
        Self {
            method,
            params,
            meta: Object::default(),
            accepts_progress: false,
            log_level: None,
            mirrored_arguments: None,
            accepts_task: false,
        }
    }
}

/// Sends requests one at a time, and receives their events. Dropping it cancels the open request.
pub(crate) struct UpstreamExchange {
    pub(crate) session: Lease,
    pub(crate) mailbox: Arc<Mailbox>,
    /// Covers the message that is being read, or was read last.
    pub(crate) reservation: MemoryReservation,
    /// The share of the caller, if the session's calls share one stream.
    shared_stream_share: Option<Arc<MemoryShare>>,
    /// Whether that stream has waited for memory during this exchange.
    pub(crate) was_stream_paused: bool,
    principal: Option<Arc<str>>,
    /// The capabilities that both the caller has and the policy allows.
    pub(crate) client_capabilities: ClientCapabilities,
    revision: Option<Revision>,
    open_request_id: Option<u64>,
    progress_token: Option<u64>,
    response_state: ResponseState,
}

impl UpstreamExchange {
    pub(crate) fn new(
        session: Lease,
        principal: Option<Arc<str>>,
        caller_capabilities: ClientCapabilities,
        reservation: MemoryReservation,
    ) -> Self {
        Self {
            revision: session.get_revision(),
            client_capabilities: caller_capabilities
                & session.upstream.settings.client_capabilities,
            shared_stream_share: (reservation.share())
                .filter(|_| !session.upstream.settings.is_streamable_http)
                .cloned(),
            was_stream_paused: false,
            session,
            mailbox: Arc::default(),
            reservation,
            principal,
            open_request_id: None,
            progress_token: None,
            response_state: ResponseState::NoStream,
        }
    }

    /// Returns an exchange for the gateway's internal requests, which have no caller.
    pub(crate) fn new_internal(session: Lease) -> Self {
        let capabilities = session.upstream.settings.client_capabilities;
        Self::new(session, None, capabilities, MemoryReservation::default())
    }

    /// Sets the revision during the handshake, when the session has none yet.
    pub(crate) fn with_revision(mut self, revision: Revision) -> Self {
        self.revision = Some(revision);
        self
    }

    /// Starts `request`, which is written when [`Self::receive_event`] is polled. The previous
    /// request must have its response.
    pub(crate) fn start_request(
        &mut self,
        request: UpstreamRequest<'_>,
        sent_flag: &SentFlag,
    ) -> Result<(), UpstreamError> {
        let id = self.session.upstream.allocate_request_id();
        let (method, revision) = (request.method, self.revision);
        // The previous response may hold the permit that the next one needs.
        self.reservation.resize(0);
        let mirrored_arguments =
            request.mirrored_arguments.filter(|_| revision.is_some_and(Revision::is_modern));
        let params = self.encode_params(request, id);
        let text = message::encode_request(&id.into(), method, &params);
        let mut headers = build_headers(revision, Some(method), &params);
        if let Some(mirrored_arguments) = mirrored_arguments {
            mirrored_arguments.add_headers(&mut headers, &params);
        }
        let pending_request = PendingRequest {
            mailbox: Arc::clone(&self.mailbox),
            principal: self.principal.clone(),
            client_capabilities: self.client_capabilities,
            progress_token: self.progress_token,
            is_parked: false,
            memory_share: self.shared_stream_share.clone(),
        };
        let channel = self.session.get_channel()?;
        self.session.pending_requests.lock().insert(id, pending_request)?;
        self.response_state = ResponseState::Sending(channel.send(OutgoingMessage {
            text,
            headers,
            opens_session: method == Method::Initialize.as_str(),
            is_modern: revision.is_some_and(Revision::is_modern),
            sent_flag: sent_flag.clone(),
        }));
        self.open_request_id = Some(id);
        Ok(())
    }

    /// Queues `request` for best-effort delivery, and discards its response.
    pub(crate) fn enqueue_request(&mut self, request: UpstreamRequest<'_>) {
        let (id, method) = (self.session.upstream.allocate_request_id(), request.method);
        let params = self.encode_params(request, id);
        self.session.enqueue_message(OneWayMessage::new_request(id, method, params));
    }

    fn encode_params(&mut self, request: UpstreamRequest<'_>, id: u64) -> Object {
        let UpstreamRequest { mut params, mut meta, .. } = request;
        // Two callers may choose the same token, so the request's id replaces it.
        if request.accepts_progress {
            self.progress_token = Some(id);
            meta.set(meta::PROGRESS_TOKEN, id.to_string());
        }
        if !self.revision.is_some_and(Revision::is_modern) {
            params.set_unless_empty("_meta", &meta);
            return params;
        }
        let mut capabilities = self.client_capabilities.to_object();
        if request.accepts_task {
            capabilities.set("extensions", TASKS_EXTENSION);
        }
        if let Some(level) = request.log_level {
            meta.set(meta::LOG_LEVEL, level.to_json());
        }
        let (revision, capabilities) =
            (json::quote_string(Revision::MODERN.as_str()), capabilities.to_json());
        let gateway_meta = [
            (meta::REVISION, &*revision),
            (meta::CLIENT_INFO, meta::IMPLEMENTATION),
            (meta::CLIENT_CAPABILITIES, &capabilities),
        ];
        params.with("_meta", meta.to_json_with(&gateway_meta))
    }

    /// Waits for the next event. This is cancel safe.
    pub(crate) fn receive_event(&mut self) -> impl Future<Output = UpstreamEvent> {
        self.receive_call_event(None)
    }

    /// As [`Self::receive_event`]. The time that is spent waiting for memory does not count toward
    /// `deadline`.
    pub(crate) async fn receive_call_event(
        &mut self,
        deadline: Option<&CallDeadline>,
    ) -> UpstreamEvent {
        loop {
            if let Some(event) = self.mailbox.pop() {
                if let UpstreamEvent::Response(outcome) = &event {
                    self.open_request_id = None;
                    std::mem::take(&mut self.response_state).release_connection();
                    self.take_response_reservation(outcome);
                }
                return event;
            }
            // A server that responds in plain JSON sends its input requests on another stream.
            let Self { response_state, mailbox, reservation, .. } = self;
            let frame = tokio::select! {
                biased;
                frame = response_state.read_frame(ResultMemory { reservation, deadline }) => frame,
                cause = mailbox.wait_for_event() => {
                    if cause == WakeCause::StreamPause {
                        self.was_stream_paused = true;
                        deadline.into_iter().for_each(CallDeadline::record_progress);
                    }
                    continue;
                }
            };
            match frame {
                Ok(frame) => {
                    let reservation = MemoryReservation::default();
                    self.session.dispatch_frame(frame, self.open_request_id, reservation);
                }
                Err(error) => return self.handle_transport_error(error),
            }
        }
    }

    /// Takes over the reservation with which `outcome` was read from a shared stream, if any.
    fn take_response_reservation(&mut self, outcome: &RpcOutcome) {
        // Any size that needs a reservation exceeds this, even without a byte order mark.
        if self.shared_stream_share.is_some()
            && message::count_retained_bytes(outcome) > SMALL_MESSAGE_BYTES / 2
        {
            let reservation = self.mailbox.take_reservation();
            if !reservation.is_empty() {
                self.reservation = reservation;
            }
        }
    }

    fn handle_transport_error(&mut self, error: UpstreamError) -> UpstreamEvent {
        // A request that the upstream did not accept needs no cancellation. It may still be running
        // after a disconnect or a proxy's error, even if no response had begun.
        let may_be_running =
            matches!(error, UpstreamError::Disconnected(_) | UpstreamError::HttpStatus(502..));
        if let (ResponseState::NoStream, Some(id)) =
            (std::mem::take(&mut self.response_state), self.open_request_id)
            && !may_be_running
        {
            self.session.pending_requests.lock().remove(id);
        }
        UpstreamEvent::Error(error)
    }

    /// Waits for the response. Input requests are rejected, and notifications are discarded.
    pub(crate) async fn receive_response(&mut self) -> Result<RpcOutcome, UpstreamError> {
        loop {
            match self.receive_event().await {
                UpstreamEvent::Response(outcome) => return Ok(outcome),
                UpstreamEvent::Error(error) => return Err(error),
                UpstreamEvent::InputRequest(id, _) => {
                    self.session.reject_request(&id, "No caller can respond to this request");
                }
                UpstreamEvent::Notification(..) => {}
            }
        }
    }

    /// Like [`Self::receive_response`], but retires the session if the response shows that it is
    /// lost.
    pub(crate) async fn receive_checked_response(&mut self) -> Result<RpcOutcome, UpstreamError> {
        let outcome = self.receive_response().await?;
        if let Err(error) = &outcome {
            Box::pin(retire_if_lost(&self.session, error)).await;
        }
        Ok(outcome)
    }

    /// Sends a request without `_meta`, and waits for its response.
    pub(crate) async fn send_request(
        &mut self,
        method: Method,
        params: Object,
    ) -> Result<RpcOutcome, UpstreamError> {
        self.start_request(UpstreamRequest::new(method.as_str(), params), &SentFlag::default())?;
        self.receive_checked_response().await
    }

    /// Like [`Self::send_request`], but a JSON-RPC error is an [`UpstreamError`].
    pub(crate) async fn fetch_result(
        &mut self,
        method: Method,
        params: Object,
    ) -> Result<Object, UpstreamError> {
        self.send_request(method, params).await?.map_err(|error| {
            ResponseError::RequestFailed {
                method: method.as_str(),
                message: self.session.redact_and_truncate(&error.get_message()),
            }
            .into()
        })
    }

    pub(crate) fn set_parked(&self, is_parked: bool) {
        if let Some(id) = self.open_request_id {
            self.session.pending_requests.lock().set_parked(id, is_parked);
        }
    }
}

impl Drop for UpstreamExchange {
    fn drop(&mut self) {
        let session = &self.session;
        // MCP forbids cancelling a request of the handshake, and on modern HTTP disconnecting
        // cancels.
        if let Some(id) = self.open_request_id
            && session.pending_requests.lock().cancel_request(id)
            && session.get_revision().is_some_and(|revision| {
                !(revision.is_modern() && session.upstream.settings.is_streamable_http)
            })
        {
            let params = Object::default().with("requestId", Id::from(id).as_json().to_owned());
            session.enqueue_message(OneWayMessage::new_notification(
                "notifications/cancelled",
                params,
            ));
        }
        while let Some(event) = self.mailbox.pop() {
            if let UpstreamEvent::InputRequest(id, _) = event {
                session.reject_request(&id, "The call has ended");
            }
        }
    }
}
