//! Serves one connection: negotiates its protocol, runs hyper on it and enforces its timeouts.

use std::convert::Infallible;
use std::future::{self, poll_fn};
use std::net::IpAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Poll, ready};

use futures_util::future::poll_immediate;
use http::header::{CONNECTION, TRANSFER_ENCODING};
use http::{HeaderValue, Method, Request, StatusCode, Version};
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::rt::Executor;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use mcpizer_http_client::yield_to_ready_tasks;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::TaskTracker;

use super::activity::{ConnectionActivity, StartedRequest, TimeoutKind, TrackedBody};
use super::drain::DrainState;
use super::stream::{Http1Stream, MAX_HEAD_SIZE, SERVICE_UNAVAILABLE, Transport, close_gracefully};
use super::tls::{ALPN_HTTP2, ClientCertificate};
use super::{HttpListener, PeerIdentity, RequestBody, RequestContext, RequestHandler, Response};

/// After a larger head the connection is closed, because hyper never shrinks an idle buffer.
const MAX_KEEP_ALIVE_HEAD_SIZE: usize = 32 * 1024;
const HTTP2_MAX_STREAMS: u32 = 100;
/// The panel's cookies during a sign-in take up to 16 KiB, and an authorization query 8 KiB.
const HTTP2_MAX_HEADER_LIST_SIZE: u32 = 32 * 1024;
/// How many bytes of request bodies a connection may send before a handler reads them.
const HTTP2_CONNECTION_WINDOW_SIZE: u32 = 512 * 1024;
const HTTP2_STREAM_WINDOW_SIZE: u32 = 256 * 1024;
/// The start of the HTTP/2 connection preface (RFC 9113, section 3.4).
const HTTP2_PREFACE_PREFIX: [u8; 4] = *b"PRI ";

struct NegotiatedStream {
    transport: Transport,
    is_http2: bool,
    certificate: Option<ClientCertificate>,
}

/// The state that the requests of one connection share.
struct ConnectionContext<H> {
    handler: Arc<H>,
    peer: Arc<PeerIdentity>,
    activity: Arc<ConnectionActivity>,
    drain_state: Arc<DrainState>,
    allows_keep_alive: bool,
}

impl HttpListener {
    pub(super) async fn serve_connection(
        &self,
        socket: TcpStream,
        address: IpAddr,
        handler: Arc<impl RequestHandler>,
        allows_keep_alive: bool,
    ) {
        let activity = ConnectionActivity::new(Instant::now());
        // Boxed, like the HTTP/2 connection, to keep the task of an HTTP/1 connection small.
        let negotiation = Box::pin(async {
            let negotiation = self.negotiate_protocol(socket);
            tokio::select! {
                biased;
                result = timeout(self.limits.slow_peer_timeout, negotiation) => result.ok()?,
                () = self.drain_state.wait_until_idle(&activity) => None,
            }
        });
        let Some(stream) = negotiation.await else { return };
        let NegotiatedStream { mut transport, is_http2, certificate } = stream;
        let peer = Arc::new(PeerIdentity { address, certificate });
        let drain_state = Arc::clone(&self.drain_state);
        let connection =
            Arc::new(ConnectionContext { handler, peer, activity, drain_state, allows_keep_alive });
        let last_bytes = if is_http2 {
            Box::pin(self.serve_http2(&mut transport, &connection)).await
        } else {
            self.serve_http1(&mut transport, &connection).await
        };
        if let Some(last_bytes) = last_bytes {
            close_gracefully(&mut transport, last_bytes).await;
        }
    }

    /// Selects the protocol by ALPN over TLS, and otherwise by the client's first bytes.
    async fn negotiate_protocol(&self, socket: TcpStream) -> Option<NegotiatedStream> {
        // A failure only adds latency.
        drop(socket.set_nodelay(true));
        let Some(tls) = &self.tls else {
            let mut prefix = [0; HTTP2_PREFACE_PREFIX.len()];
            socket.peek(&mut prefix).await.ok()?;
            let (transport, is_http2) = (Transport::Left(socket), prefix == HTTP2_PREFACE_PREFIX);
            return Some(NegotiatedStream { transport, is_http2, certificate: None });
        };
        let handshake = tls.accept_connection(socket).await;
        let (stream, certificate) =
            handshake.inspect_err(|error| tracing::debug!(%error, "TLS handshake failed")).ok()?;
        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(ALPN_HTTP2);
        Some(NegotiatedStream {
            transport: Transport::Right(Box::new(stream)),
            is_http2,
            certificate,
        })
    }

    /// Returns the bytes to send before a graceful close, or `None` if the peer has timed out.
    async fn serve_http1(
        &self,
        transport: &mut Transport,
        connection: &Arc<ConnectionContext<impl RequestHandler>>,
    ) -> Option<&'static [u8]> {
        let mut stream = Http1Stream::new(transport, &connection.activity);
        let service = service_fn(|request| Arc::clone(connection).serve_request(request));
        {
            let protocol = http1::Builder::new()
                .header_read_timeout(None)
                .max_buf_size(MAX_HEAD_SIZE)
                .serve_connection(TokioIo::new(&mut stream), service);
            let start_shutdown = http1::Connection::graceful_shutdown;
            let wait_for_close_signal = || self.drain_state.wait_until_idle(&connection.activity);
            self.drive_protocol(
                pin!(protocol),
                start_shutdown,
                wait_for_close_signal,
                &connection.activity,
            )
            .await?;
        }
        Some(if stream.is_over_budget { SERVICE_UNAVAILABLE } else { &[] })
    }

    /// Returns the same as [`Self::serve_http1`].
    async fn serve_http2(
        &self,
        transport: &mut Transport,
        connection: &Arc<ConnectionContext<impl RequestHandler>>,
    ) -> Option<&'static [u8]> {
        let service = service_fn(|request| Arc::clone(connection).serve_request(request));
        let protocol = http2::Builder::new(TrackedExecutor(self.tasks.clone()))
            .max_concurrent_streams(HTTP2_MAX_STREAMS)
            .max_header_list_size(HTTP2_MAX_HEADER_LIST_SIZE)
            .initial_connection_window_size(HTTP2_CONNECTION_WINDOW_SIZE)
            .initial_stream_window_size(HTTP2_STREAM_WINDOW_SIZE)
            .serve_connection(TokioIo::new(transport), service);
        let start_shutdown = http2::Connection::graceful_shutdown;
        // `GOAWAY` tells the client which requests to send again, so it needs no idle period.
        self.drive_protocol(
            pin!(protocol),
            start_shutdown,
            || future::ready(()),
            &connection.activity,
        )
        .await?;
        Some(&[])
    }

    /// Polls hyper's connection to its end. Returns `None` if the slow-peer timeout passes first.
    ///
    /// Once the listener is closed, it calls `start_shutdown` when `wait_for_close_signal` resolves.
    async fn drive_protocol<P: Future, C: Future>(
        &self,
        mut protocol: Pin<&mut P>,
        start_shutdown: fn(Pin<&mut P>),
        wait_for_close_signal: impl Fn() -> C,
        activity: &ConnectionActivity,
    ) -> Option<()> {
        // The task's waker never changes, so one poll registers it. Polling the token each time
        // would make all connections contend for its lock.
        let mut cancellation = pin!(self.drain_state.wait_until_closed());
        poll_immediate(&mut cancellation).await;
        let mut timer = pin!(self.wait_for_timeout(activity));
        let (mut close_signal, mut has_started_shutdown) = (None, false);
        poll_fn(|context| {
            // The timer goes first: a peer that never pauses exhausts the task's cooperative budget.
            while let Poll::Ready(kind) = timer.as_mut().poll(context) {
                if let TimeoutKind::SlowPeer = kind {
                    return Poll::Ready(None);
                }
                activity.end_keep_alive();
                start_shutdown(protocol.as_mut());
                timer.set(self.wait_for_timeout(activity));
            }
            let mut result = protocol.as_mut().poll(context);
            if result.is_pending() && !has_started_shutdown && self.drain_state.is_closed() {
                let close_signal =
                    close_signal.get_or_insert_with(|| Box::pin(wait_for_close_signal()));
                ready!(close_signal.as_mut().poll(context));
                has_started_shutdown = true;
                start_shutdown(protocol.as_mut());
                result = protocol.as_mut().poll(context);
            }
            result.map(|_| Some(()))
        })
        .await
    }

    /// Resolves when the connection's current wait exceeds its timeout.
    ///
    /// No sleep is longer than the shorter timeout, so a wait that starts during one cannot expire
    /// before it ends. Requests therefore never have to reset the timer.
    async fn wait_for_timeout(&self, activity: &ConnectionActivity) -> TimeoutKind {
        let check_interval = self.limits.slow_peer_timeout.min(self.limits.idle_timeout);
        loop {
            let mut delay = check_interval;
            if let Some((kind, elapsed)) = activity.get_current_wait() {
                let limit = match kind {
                    TimeoutKind::Idle => self.get_idle_timeout(),
                    TimeoutKind::SlowPeer => self.limits.slow_peer_timeout,
                };
                let Some(remaining) = limit.checked_sub(elapsed) else { return kind };
                delay = delay.min(remaining);
            }
            sleep(delay).await;
        }
    }
}

impl<H: RequestHandler> ConnectionContext<H> {
    /// Counts the request as started at once, since hyper reads on before it polls the future.
    fn serve_request(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> impl Future<Output = Result<http::Response<TrackedBody>, Infallible>> + Send {
        let StartedRequest { guard, head, is_concurrent } = self.activity.begin_request();
        let (version, is_head) = (request.version(), request.method() == Method::HEAD);
        let is_ambiguous = has_ambiguous_framing(&request, head.has_content_length);
        let closes_connection =
            is_ambiguous || head.byte_count > MAX_KEEP_ALIVE_HEAD_SIZE || !self.allows_keep_alive;
        self.drain_state.record_request();
        async move {
            yield_to_ready_tasks().await;
            let mut response = if is_ambiguous {
                let mut response = Response::new(Either::Left(Full::default()));
                *response.status_mut() = StatusCode::BAD_REQUEST;
                response
            } else {
                let context = RequestContext { peer: Arc::clone(&self.peer), is_concurrent };
                self.handler.handle_request(RequestBody::wrap_request(request), context).await
            };
            match version {
                // This disables keep-alive, also if the client has asked for it.
                Version::HTTP_10 => *response.version_mut() = version,
                // hyper omits the body of a response to `HEAD` only on HTTP/1.
                Version::HTTP_2 if is_head => *response.body_mut() = Either::Left(Full::default()),
                Version::HTTP_11
                    if closes_connection || self.drain_state.is_keep_alive_disabled() =>
                {
                    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
                }
                _ => {}
            }
            yield_to_ready_tasks().await;
            Ok(response.map(|body| TrackedBody { body, guard }))
        }
    }
}

/// Returns whether a proxy could see this request end elsewhere than hyper does, which is the
/// case for any `Transfer-Encoding` but `chunked` alone (RFC 9112, section 6.3).
fn has_ambiguous_framing(request: &Request<Incoming>, has_content_length: bool) -> bool {
    let mut codings = request.headers().get_all(TRANSFER_ENCODING).iter();
    codings.next().is_some_and(|coding| {
        has_content_length
            || !coding.as_bytes().eq_ignore_ascii_case(b"chunked")
            || codings.next().is_some()
    })
}

/// Spawns the tasks of HTTP/2 streams so that a graceful shutdown waits for them.
#[derive(Clone)]
struct TrackedExecutor(TaskTracker);

impl<F: Future<Output: Send> + Send + 'static> Executor<F> for TrackedExecutor {
    fn execute(&self, stream: F) {
        self.0.spawn(stream);
    }
}
