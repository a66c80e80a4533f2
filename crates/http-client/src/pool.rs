//! A pool of HTTP/1.1 and HTTP/2 connections to one origin, for the call path.
//!
//! A request is sent again only when the server provably has not processed it. The pool follows no
//! redirects and sets no timeout other than for connecting.

mod body;
mod http1;
mod http2;
mod socket;
#[cfg(test)]
mod tests;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use parking_lot::{Mutex, MutexGuard};
use thread_local::ThreadLocal;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep, timeout};
use url::Url;

use crate::{BoxError, connector, yield_to_ready_tasks};
pub use body::{DRAIN_TIMEOUT, ResponseBody};
use http1::Http1Connection;
use http2::{Http2Connection, Http2Stream};
use socket::SharedSocket;

const MAX_CONNECTIONS: usize = 8192;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Shorter than the 60 s after which load balancers commonly close an idle connection. A request
/// that races with such a close may have been delivered, so it could not be retried.
const IDLE_TIMEOUT: Duration = Duration::from_secs(50);
/// Idle HTTP/1.1 connections beyond this count, which the threads divide equally, expire after
/// [`SURPLUS_IDLE_TIMEOUT`].
const TARGET_IDLE_COUNT: usize = 256;
const SURPLUS_IDLE_TIMEOUT: Duration = Duration::from_secs(2);
const EVICTION_INTERVAL: Duration = Duration::from_secs(2);
/// The limit on attempts for a request that the server keeps leaving unprocessed.
const MAX_ATTEMPTS: usize = 4;

/// A request with a `Host` header and a URI in origin form: a path and a query.
pub type PooledRequest = http::Request<Full<Bytes>>;
pub type PooledResponse = http::Response<ResponseBody>;

/// Describes why a request has no complete response. It quotes no header and no body.
#[derive(Debug, thiserror::Error)]
pub enum PoolError {
    #[error("cannot connect to {origin}")]
    Connect {
        origin: String,
        #[source]
        source: BoxError,
    },
    #[error("timed out after {CONNECT_TIMEOUT:?} connecting to {origin}")]
    ConnectTimeout { origin: String },
    #[error("the limit of {MAX_CONNECTIONS} connections is reached")]
    ConnectionLimit,
    #[error("the request's `Host` header or URI is not valid for HTTP/2")]
    InvalidTarget,
    /// The server has provably not processed the request.
    #[error("the server did not accept the request in {MAX_ATTEMPTS} attempts")]
    NotProcessed(#[source] hyper::Error),
    /// The connection or stream failed, and the server may have processed the request.
    #[error(transparent)]
    Interrupted(hyper::Error),
}

/// The connections to one origin. Two pools never share a connection.
pub struct ConnectionPool {
    url: Url,
    connection_permits: Arc<Semaphore>,
    /// Ordered from least to most recently used. Each thread has its own, because a socket is
    /// registered with the runtime of the thread that opened it.
    idle_http1: ThreadLocal<Mutex<Vec<IdleConnection>>>,
    http2: Mutex<Vec<Arc<Http2Connection>>>,
    /// Whether the latest connection negotiated HTTP/2.
    expects_http2: AtomicBool,
    /// Held while connecting to an HTTP/2 origin, so that concurrent requests share the connection.
    http2_connect_lock: tokio::sync::Mutex<()>,
}

struct IdleConnection {
    connection: Box<Http1Connection>,
    idle_since: Instant,
    expires_at: Instant,
}

/// The right to send one request.
enum ConnectionLease {
    Http1(Box<Http1Connection>),
    Http2(Http2Stream),
}

impl ConnectionPool {
    /// Creates an empty pool for the origin of `url`. It must be called inside a Tokio runtime.
    pub fn new(url: Url) -> Arc<Self> {
        let pool = Arc::new(Self {
            url,
            connection_permits: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            idle_http1: ThreadLocal::new(),
            http2: Mutex::default(),
            expects_http2: AtomicBool::new(false),
            http2_connect_lock: tokio::sync::Mutex::default(),
        });
        tokio::spawn(run_eviction(Arc::downgrade(&pool)));
        pool
    }

    /// Sends the request that `build_request` returns, and waits for the head of its response.
    ///
    /// `set_sent` is called with `true` before the first byte can be written, and with `false` if
    /// the server then provably has not processed the request. Only in that case is the request
    /// built and sent again.
    pub async fn send_request(
        self: &Arc<Self>,
        build_request: impl Fn() -> PooledRequest,
        set_sent: impl Fn(bool),
    ) -> Result<PooledResponse, PoolError> {
        // Yield first, so that nothing runs between checking a connection and writing to it.
        yield_to_ready_tasks().await;
        let mut attempt_count = 0;
        loop {
            attempt_count += 1;
            let lease = match self.checkout_connection() {
                Some(lease) => lease,
                None => Box::pin(self.connect_to_origin()).await?,
            };
            set_sent(true);
            let result = match lease {
                ConnectionLease::Http1(connection) => {
                    connection.send_request(build_request(), self).await
                }
                ConnectionLease::Http2(stream) => {
                    Box::pin(stream.send_request(build_request())).await
                }
            };
            match result {
                Ok(response) => {
                    yield_to_ready_tasks().await;
                    return Ok(response);
                }
                Err(error @ PoolError::Interrupted(_)) => return Err(error),
                Err(error) => {
                    set_sent(false);
                    if attempt_count == MAX_ATTEMPTS || !matches!(error, PoolError::NotProcessed(_))
                    {
                        return Err(error);
                    }
                }
            }
        }
    }

    fn checkout_connection(&self) -> Option<ConnectionLease> {
        self.checkout_http1()
            .map(ConnectionLease::Http1)
            .or_else(|| self.checkout_http2().map(ConnectionLease::Http2))
    }

    fn lock_idle_http1(&self) -> MutexGuard<'_, Vec<IdleConnection>> {
        self.idle_http1.get_or_default().lock()
    }

    fn checkout_http1(&self) -> Option<Box<Http1Connection>> {
        let now = Instant::now();
        std::iter::from_fn(|| self.lock_idle_http1().pop()).find_map(|mut idle| {
            let idle_time = now - idle.idle_since;
            let is_usable = now < idle.expires_at
                && !is_near_server_timeout(idle_time)
                && idle.connection.is_open(idle_time);
            is_usable.then_some(idle.connection)
        })
    }

    fn checkout_http2(&self) -> Option<Http2Stream> {
        self.http2.lock().iter().find_map(Http2Connection::try_reserve_stream)
    }

    async fn connect_to_origin(&self) -> Result<ConnectionLease, PoolError> {
        let connecting = async {
            if !self.expects_http2.load(Ordering::Relaxed) {
                return self.open_connection().await;
            }
            let _guard = self.http2_connect_lock.lock().await;
            match self.checkout_connection() {
                Some(lease) => Ok(lease),
                None => self.open_connection().await,
            }
        };
        let result = timeout(CONNECT_TIMEOUT, connecting).await;
        result.unwrap_or_else(|_| Err(PoolError::ConnectTimeout { origin: self.format_origin() }))
    }

    /// Returns the permit for a new connection. At the limit, it closes another thread's idle one.
    fn acquire_permit(&self) -> Option<OwnedSemaphorePermit> {
        loop {
            if let Ok(permit) = Arc::clone(&self.connection_permits).try_acquire_owned() {
                return Some(permit);
            }
            drop(self.idle_http1.iter().find_map(|connections| connections.lock().pop())?);
        }
    }

    async fn open_connection(&self) -> Result<ConnectionLease, PoolError> {
        let permit = self.acquire_permit().ok_or(PoolError::ConnectionLimit)?;
        let opening = async {
            let stream = connector::connect(&self.url).await?;
            let is_http2 = connector::has_negotiated_http2(&stream);
            self.expects_http2.store(is_http2, Ordering::Relaxed);
            let socket = SharedSocket::new(stream, permit);
            if !is_http2 {
                return Ok(ConnectionLease::Http1(Http1Connection::handshake(socket).await?));
            }
            let (connection, stream) = Http2Connection::handshake(socket).await?;
            self.http2.lock().push(connection);
            Ok(ConnectionLease::Http2(stream))
        };
        opening.await.map_err(|source| PoolError::Connect { origin: self.format_origin(), source })
    }

    fn format_origin(&self) -> String {
        self.url.origin().ascii_serialization()
    }

    fn release_http1(&self, connection: Box<Http1Connection>, idle_timeout: Duration) {
        let idle_since = Instant::now();
        let expires_at = idle_since + idle_timeout;
        self.lock_idle_http1().push(IdleConnection { connection, idle_since, expires_at });
    }

    fn evict_expired(&self) {
        let now = Instant::now();
        let mut http1 = Vec::new();
        let thread_target_count = TARGET_IDLE_COUNT / self.idle_http1.iter().count().max(1);
        for connections in &self.idle_http1 {
            let mut connections = connections.lock();
            http1.extend(connections.extract_if(.., |idle| idle.expires_at <= now));
            let surplus = ..connections.len().saturating_sub(thread_target_count);
            let is_expired =
                |idle: &mut IdleConnection| idle.idle_since + SURPLUS_IDLE_TIMEOUT <= now;
            http1.extend(connections.extract_if(surplus, is_expired));
        }
        let http2: Vec<_> =
            self.http2.lock().extract_if(.., |connection| connection.is_expired()).collect();
        // The locks are released by now, so no call waits while sockets close.
        drop((http1, http2));
    }
}

/// Returns whether a server may be closing a connection that has been idle for `idle_time`.
///
/// Most servers do not announce their idle timeout. It is usually 2 s (Gunicorn) or a multiple of
/// 5 s (uvicorn). A request that crosses the close in transit could not be retried, whereas a close
/// that has already arrived is detected.
fn is_near_server_timeout(idle_time: Duration) -> bool {
    match idle_time.as_millis() {
        ..1500 | 2250..4000 => false,
        1500..2250 => true,
        milliseconds => !(500..4000).contains(&(milliseconds % 5000)),
    }
}

async fn run_eviction(pool: Weak<ConnectionPool>) {
    loop {
        sleep(EVICTION_INTERVAL).await;
        let Some(pool) = pool.upgrade() else { return };
        pool.evict_expired();
    }
}
