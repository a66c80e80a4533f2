//! The interface between an MCP session and the transport that carries its messages.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use futures_util::future::BoxFuture;
use mcpizer_credentials::SecretValues;
use mcpizer_policy_engine::CompiledPolicy;
use mcpizer_policy_engine::document::Transport;
use mcpizer_protocol::framing::MessageFrame;
use mcpizer_protocol::headers::RequestHeaders;

use crate::error::UpstreamError;
use crate::memory::{MemoryReservation, MemoryShare, ResultMemory};
use crate::redact::Redactor;
use crate::transports::RestClient;

/// Creates the endpoint for the transport that the policy names for an upstream.
pub trait TransportFactory: Send + Sync {
    /// Returns an endpoint that injects `secrets` as `transport` specifies. A value that is derived
    /// from them is added to `redactor`.
    ///
    /// The endpoints of one `account` may share idle connections, and nothing else.
    fn create_endpoint(
        &self,
        upstream: &str,
        account: Option<&str>,
        transport: &Transport,
        secrets: &SecretValues,
        redactor: &Arc<Redactor>,
    ) -> Result<Arc<dyn UpstreamEndpoint>, UpstreamError>;

    /// Hides the secret files of `compiled_policy` from every confined process that starts from now
    /// on. Returns whether any file is new, and so still visible to the processes that are running.
    fn protect_secrets(&self, _compiled_policy: &CompiledPolicy) -> bool {
        false
    }
}

/// An upstream's address or command, with the secrets of one account or personal credential.
pub trait UpstreamEndpoint: Send + Sync {
    /// Starts a process or a session, whose messages go to `inbox`. `principal` is the only one
    /// that it serves, and is `None` for a shared session and for discovery.
    fn open_channel<'a>(
        &'a self,
        principal: Option<&'a str>,
        inbox: ChannelInbox,
    ) -> BoxFuture<'a, Result<Box<dyn UpstreamChannel>, UpstreamError>>;

    /// Makes the open channels send `secrets` from now on. Returns `false` if they cannot, because a
    /// secret is part of a process's environment or of a URL.
    fn replace_secrets(
        &self,
        _transport: &Transport,
        _secrets: &SecretValues,
        _redactor: &Redactor,
    ) -> Result<bool, UpstreamError> {
        Ok(false)
    }
}

/// One process or session.
pub trait UpstreamChannel: Send + Sync {
    /// Sends one message. Its responses arrive on the returned stream, or else in the inbox.
    fn send(&self, message: OutgoingMessage) -> SendFuture;

    /// Starts to receive the messages that belong to no request, after a legacy handshake.
    fn start_listening(&self, _headers: RequestHeaders) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }

    /// Returns the client of a REST API, whose channel carries no MCP message.
    fn as_rest_client(&self) -> Option<&RestClient> {
        None
    }

    /// Ends the process or session, and resolves once its resources are released.
    fn close(&self) -> BoxFuture<'_, ()>;
}

/// The future of [`UpstreamChannel::send`]. It is `'static`, so a call can be parked before its response
/// begins.
pub type SendFuture = BoxFuture<'static, Result<Option<Box<dyn ResponseStream>>, UpstreamError>>;

/// A JSON-RPC message for an upstream.
pub struct OutgoingMessage {
    pub text: String,
    /// The MCP headers, for a transport that has headers.
    pub headers: RequestHeaders,
    /// Whether it is `initialize`, whose response may carry a session id.
    pub opens_session: bool,
    /// Whether it has the modern revision, in which a channel may serve principals that must share
    /// no state.
    pub is_modern: bool,
    pub sent_flag: SentFlag,
}

/// The messages that respond to one request, on a dedicated stream. Dropping it disconnects.
pub trait ResponseStream: Send {
    /// Returns the next message, or `None` at the end of the stream. This is cancel safe.
    fn read_frame<'a>(
        &'a mut self,
        memory: ResultMemory<'a>,
    ) -> BoxFuture<'a, Result<Option<MessageFrame>, UpstreamError>>;

    /// Drains the stream after the response has arrived, so that its connection is reused.
    fn finish(self: Box<Self>);
}

/// Records whether an upstream may have run a request. Clones share the flag.
#[derive(Clone, Debug, Default)]
pub struct SentFlag(Arc<AtomicBool>);

impl SentFlag {
    /// Sets the flag. Call this before the first byte is written.
    pub fn mark_sent(&self) {
        self.0.store(true, Relaxed);
    }

    /// Clears the flag. Call this only with proof that the request did not run.
    pub fn mark_unsent(&self) {
        self.0.store(false, Relaxed);
    }

    pub fn was_sent(&self) -> bool {
        self.0.load(Relaxed)
    }
}

/// The session behind an [`ChannelInbox`].
pub(crate) trait ChannelListener: Send + Sync {
    fn handle_frame(&self, frame: MessageFrame, reservation: MemoryReservation);

    fn list_memory_shares(&self) -> Vec<Arc<MemoryShare>>;

    fn handle_pause(&self);

    fn handle_stderr_line(&self, line: &str);

    fn handle_close(&self, error: &UpstreamError);

    fn handle_session_loss(&self);
}

/// Receives the messages of a channel that have no response stream. It does not keep its session
/// open.
#[derive(Clone)]
pub struct ChannelInbox(Weak<dyn ChannelListener>);

impl ChannelInbox {
    pub(crate) fn new(listener: Weak<dyn ChannelListener>) -> Self {
        Self(listener)
    }

    /// Dispatches `frame`, which `reservation` covers.
    pub fn deliver_frame(&self, frame: MessageFrame, reservation: MemoryReservation) {
        if let Some(listener) = self.0.upgrade() {
            listener.handle_frame(frame, reservation);
        }
    }

    /// Returns the share of each call whose response is expected in this inbox.
    pub(crate) fn list_memory_shares(&self) -> Vec<Arc<MemoryShare>> {
        self.0.upgrade().map_or_default(|listener| listener.list_memory_shares())
    }

    /// Reports that the channel is not being read for lack of memory, which restarts the timeouts
    /// of its calls.
    pub(crate) fn report_pause(&self) {
        if let Some(listener) = self.0.upgrade() {
            listener.handle_pause();
        }
    }

    /// Adds a redacted and truncated line of a process's stderr to its upstream's status.
    pub(crate) fn deliver_stderr_line(&self, line: &str) {
        if let Some(listener) = self.0.upgrade() {
            listener.handle_stderr_line(line);
        }
    }

    /// Reports the end of the channel, which fails the open calls with `error` and retires the
    /// session.
    pub fn close(&self, error: &UpstreamError) {
        if let Some(listener) = self.0.upgrade() {
            listener.handle_close(error);
        }
    }

    /// Reports that the upstream no longer recognizes the session. Calls with a response stream may
    /// still finish.
    pub fn report_session_lost(&self) {
        if let Some(listener) = self.0.upgrade() {
            listener.handle_session_loss();
        }
    }
}
