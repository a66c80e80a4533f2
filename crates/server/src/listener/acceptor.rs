//! Accepts connections, sheds those that exceed a limit, and closes the listening socket.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use mcpizer_audit::logging::LogThrottle;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::task::{JoinSet, coop};
use tokio::time::{sleep, timeout};

use super::descriptor_reserve::{DescriptorReserve, is_exhaustion};
use super::stream::{SERVICE_UNAVAILABLE, close_gracefully};
use super::{HttpListener, LISTEN_BACKLOG, RequestHandler};

/// `accept` can fail repeatedly, and would otherwise spin.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);
/// How many connections over a limit are sent a response at once. Further ones are only closed.
const MAX_SHED_CONNECTIONS: usize = 256;
const MIN_SHED_CONNECTIONS: usize = 16;
/// The start of a liveness probe. It is served over the limits, because an orchestrator would
/// otherwise restart a replica for being busy.
const LIVENESS_PROBE_PREFIX: [u8; 12] = *b"GET /health ";
/// How long a connection over a limit may take to send its first bytes.
const SHED_READ_TIMEOUT: Duration = Duration::from_millis(500);
/// How long a liveness probe over a limit may keep its connection.
const LIVENESS_PROBE_TIMEOUT: Duration = Duration::from_secs(2);
/// The minimum interval between two warnings of the same kind.
const WARNING_INTERVAL: Duration = Duration::from_secs(10);
/// How long a closing listener waits for the TCP handshakes that have started.
const HANDSHAKE_DELAY: Duration = Duration::from_millis(100);
const LOOPBACK_HANDSHAKE_DELAY: Duration = Duration::from_millis(1);

/// The state of the accept loop.
struct Acceptor<H> {
    listener: Arc<HttpListener>,
    handler: Arc<H>,
    connections: JoinSet<()>,
    shed_permits: Arc<Semaphore>,
    descriptor_reserve: DescriptorReserve,
    local_address: String,
    error_warnings: LogThrottle,
    limit_warnings: LogThrottle,
}

impl HttpListener {
    /// Accepts connections until `shutdown` resolves, then starts their graceful shutdown.
    ///
    /// Returns the tasks of the connections that are still open. Dropping the set aborts them.
    pub(crate) async fn accept_until(
        self: Arc<Self>,
        socket: TcpListener,
        handler: impl RequestHandler,
        shutdown: impl Future<Output = ()>,
    ) -> JoinSet<()> {
        let max_shed_connections =
            (self.limits.max_connections / 4).clamp(MIN_SHED_CONNECTIONS, MAX_SHED_CONNECTIONS);
        let mut acceptor = Acceptor {
            listener: Arc::clone(&self),
            handler: Arc::new(handler),
            connections: JoinSet::new(),
            shed_permits: Arc::new(Semaphore::new(max_shed_connections)),
            descriptor_reserve: DescriptorReserve::default(),
            local_address: socket.local_addr().map_or_default(|address| address.to_string()),
            error_warnings: LogThrottle::new(WARNING_INTERVAL),
            limit_warnings: LogThrottle::new(WARNING_INTERVAL),
        };
        tokio::select! {
            () = acceptor.run_accept_loop(&socket) => {}
            () = shutdown => {}
        }
        self.disable_keep_alive();
        if let Err(error) = acceptor.close_socket(socket).await {
            tracing::warn!(%error, "cannot accept the last connections before the shutdown");
        }
        self.drain_state.mark_closed();
        acceptor.connections
    }
}

impl<H: RequestHandler> Acceptor<H> {
    async fn run_accept_loop(&mut self, socket: &TcpListener) {
        self.descriptor_reserve.refill();
        loop {
            let accepted = tokio::select! {
                accepted = socket.accept() => accepted,
                Some(_) = self.connections.join_next() => {
                    // An upstream socket could otherwise take the descriptor of a shed connection.
                    self.descriptor_reserve.refill();
                    continue;
                }
            };
            match accepted {
                Ok((stream, peer_address)) => self.dispatch_connection(stream, peer_address),
                Err(error) if is_exhaustion(&error) && self.descriptor_reserve.release_one() => {
                    // Linux reports the error even if no connection is waiting.
                    if let Some(Ok((stream, peer_address))) =
                        coop::unconstrained(socket.accept()).now_or_never()
                    {
                        self.dispatch_connection(stream, peer_address);
                    }
                    self.descriptor_reserve.refill();
                    coop::consume_budget().await;
                }
                Err(error) => {
                    if self.error_warnings.should_log_error() {
                        let local_address = &self.local_address;
                        tracing::warn!(%local_address, %error, "cannot accept a connection");
                    }
                    sleep(ACCEPT_RETRY_DELAY).await;
                    self.descriptor_reserve.refill();
                }
            }
        }
    }

    /// Closes `socket` after accepting its backlog, whose connections a close would reset.
    async fn close_socket(&mut self, socket: TcpListener) -> io::Result<()> {
        if refuse_new_connections(&socket) {
            let is_loopback = socket.local_addr()?.ip().is_loopback();
            sleep(if is_loopback { LOOPBACK_HANDSHAKE_DELAY } else { HANDSHAKE_DELAY }).await;
        }
        // Tokio's `accept` relies on a readiness event, which may not have been delivered yet.
        let socket = socket.into_std()?;
        for _ in 0..=LISTEN_BACKLOG {
            match socket.accept() {
                Ok((stream, peer_address)) => {
                    stream.set_nonblocking(true)?;
                    self.dispatch_connection(TcpStream::from_std(stream)?, peer_address);
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) if is_exhaustion(&error) && self.descriptor_reserve.release_one() => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn dispatch_connection(&mut self, stream: TcpStream, peer_address: SocketAddr) {
        let (listener, handler) = (Arc::clone(&self.listener), Arc::clone(&self.handler));
        let local_address = &self.local_address;
        if !self.descriptor_reserve.refill() {
            if self.error_warnings.should_log_error() {
                tracing::warn!(
                    %local_address,
                    "rejecting connections: out of file descriptors; raise `ulimit -n` or lower --max-connections"
                );
            }
            // Closing the connection returns the last spare descriptor.
            if self.descriptor_reserve.is_empty() {
                return;
            }
        } else if let Ok(permit) = Arc::clone(&listener.connection_permits).try_acquire_owned() {
            let worker = listener.workers.lease_worker();
            let runtime = Handle::clone(&worker);
            let serving = self.listener.tasks.track_future(async move {
                // This registers the socket with the worker's runtime.
                match stream.into_std().and_then(TcpStream::from_std) {
                    Ok(stream) => {
                        listener.serve_connection(stream, peer_address.ip(), handler, true).await;
                    }
                    Err(error) => tracing::warn!(%error, "cannot move a connection to its worker"),
                }
                drop((permit, worker));
            });
            self.connections.spawn_on(serving, &runtime);
            return;
        } else if self.limit_warnings.should_log_error() {
            let max_connections = listener.limits.max_connections;
            tracing::warn!(%local_address, max_connections, "rejecting connections over the limit");
        }
        // Over TLS a response would need the handshake, which is the load to be shed.
        if listener.tls.is_none()
            && let Ok(permit) = Arc::clone(&self.shed_permits).try_acquire_owned()
        {
            self.connections.spawn(async move {
                if is_liveness_probe(&stream).await {
                    let probe =
                        listener.serve_connection(stream, peer_address.ip(), handler, false);
                    drop(timeout(LIVENESS_PROBE_TIMEOUT, Box::pin(probe)).await);
                } else {
                    close_gracefully(stream, SERVICE_UNAVAILABLE).await;
                }
                drop(permit);
            });
        }
    }
}

async fn is_liveness_probe(stream: &TcpStream) -> bool {
    let mut prefix = [0; LIVENESS_PROBE_PREFIX.len()];
    drop(timeout(SHED_READ_TIMEOUT, stream.peek(&mut prefix)).await);
    prefix == LIVENESS_PROBE_PREFIX
}

/// Makes the kernel refuse new connections to `socket` and keep its backlog, by binding it to an
/// interface index that does not exist. Returns whether that succeeded, as it does from Linux 5.7.
///
/// Otherwise a connection between the last `accept` and the close is reset after its request was
/// sent. A proxy cannot retry such a `POST`, whereas it retries a refused connection.
#[cfg(target_os = "linux")]
fn refuse_new_connections(socket: &TcpListener) -> bool {
    let unused_index = std::num::NonZeroU32::new(i32::MAX.cast_unsigned());
    socket2::SockRef::from(socket).bind_device_by_index_v4(unused_index).is_ok()
}

#[cfg(not(target_os = "linux"))]
fn refuse_new_connections(_: &TcpListener) -> bool {
    false
}
