//! Accepts TCP connections and serves HTTP/1 and HTTP/2 on them with hyper, optionally over TLS.
//!
//! hyper parses and frames the messages. The submodules add the bounds that it lacks: separate idle
//! and slow-peer timeouts, a memory budget for unfinished requests, and stricter framing rules.

mod acceptor;
mod activity;
mod connection;
mod descriptor_reserve;
mod drain;
mod head_scanner;
mod memory_budget;
mod request_body;
mod stream;
mod tls;

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use bytes::Bytes;
use http::Request;
use http_body_util::{Either, Full};
use mcpizer_runtime::WorkerPool;
use tokio::net::{TcpListener, TcpSocket, lookup_host};
use tokio::sync::Semaphore;
use tokio_util::task::TaskTracker;
use tower_service::Service;

pub(crate) use self::request_body::RequestBody;
use drain::DrainState;
pub(crate) use memory_budget::{BudgetExceeded, BudgetReservation};
use tls::ClientCertificate;
pub use tls::{TlsConfig, TlsError, TlsFiles};

/// With the default of 128, a burst of clients would wait a second for a SYN retransmission.
const LISTEN_BACKLOG: u32 = 4096;

/// A response whose body is either complete, which needs no boxing, or streamed.
pub(crate) type Response = http::Response<ResponseBody>;
pub(crate) type ResponseBody = Either<Full<Bytes>, axum::body::Body>;

/// The limits on a listener's connections.
#[derive(Clone, Copy)]
pub struct ConnectionLimits {
    pub max_connections: usize,
    /// How long a connection may stay open between two requests.
    pub idle_timeout: Duration,
    /// How long a client may take to send a request head or body, or to read more of a response.
    pub slow_peer_timeout: Duration,
}

/// The remote end of a connection.
pub(crate) struct PeerIdentity {
    pub(crate) address: IpAddr,
    pub(crate) certificate: Option<ClientCertificate>,
}

/// What the connection knows about one of its requests.
#[derive(Clone)]
pub(crate) struct RequestContext {
    pub(crate) peer: Arc<PeerIdentity>,
    /// Whether another request was in flight on the same HTTP/2 connection when this one arrived.
    pub(crate) is_concurrent: bool,
}

/// Produces the response to each request of a listener.
pub(crate) trait RequestHandler: Send + Sync + 'static {
    fn handle_request(
        &self,
        request: Request<RequestBody>,
        context: RequestContext,
    ) -> impl Future<Output = Response> + Send;
}

/// The router's handlers find the [`RequestContext`] in the request's extensions.
impl RequestHandler for Router {
    async fn handle_request(
        &self,
        mut request: Request<RequestBody>,
        context: RequestContext,
    ) -> Response {
        request.extensions_mut().insert(context);
        // A `Router` is always ready, so `poll_ready` is not needed.
        let Ok(response) = self.clone().call(request).await;
        response.map(Either::Right)
    }
}

/// Binds the first address that `host` resolves to.
pub async fn bind_listener(host: &str, port: u16) -> io::Result<TcpListener> {
    let address = lookup_host((host.trim_matches(['[', ']']), port))
        .await?
        .next()
        .ok_or(io::ErrorKind::AddrNotAvailable)?;
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(LISTEN_BACKLOG)
}

/// The configuration and state that the connections of one listening socket share.
pub(crate) struct HttpListener {
    limits: ConnectionLimits,
    tls: Option<Arc<TlsConfig>>,
    connection_permits: Arc<Semaphore>,
    /// Tracks the tasks of connections and of HTTP/2 streams.
    tasks: TaskTracker,
    workers: WorkerPool,
    drain_state: Arc<DrainState>,
}

impl HttpListener {
    pub(crate) fn new(
        limits: ConnectionLimits,
        tls: Option<Arc<TlsConfig>>,
        tasks: TaskTracker,
        workers: WorkerPool,
    ) -> Arc<Self> {
        let permit_count = limits.max_connections.min(Semaphore::MAX_PERMITS);
        Arc::new(Self {
            limits,
            tls,
            connection_permits: Arc::new(Semaphore::new(permit_count)),
            tasks,
            workers,
            drain_state: Arc::default(),
        })
    }

    pub(crate) fn count_connections(&self) -> usize {
        self.limits.max_connections.min(Semaphore::MAX_PERMITS)
            - self.connection_permits.available_permits()
    }

    /// Closes each HTTP/1 connection after its next response, so that clients connect elsewhere.
    pub(crate) fn disable_keep_alive(&self) {
        self.drain_state.disable_keep_alive();
    }

    /// Returns the idle timeout, which is shortened at the connection limit to free up permits.
    fn get_idle_timeout(&self) -> Duration {
        let ConnectionLimits { idle_timeout, slow_peer_timeout, .. } = self.limits;
        if self.connection_permits.available_permits() == 0 {
            idle_timeout.min(slow_peer_timeout)
        } else {
            idle_timeout
        }
    }
}
