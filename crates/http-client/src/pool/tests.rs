//! Tests of HTTP/1.1 connection reuse against a scripted TCP server.

use std::cell::RefCell;

use futures_util::future::poll_immediate;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::coop;

use super::*;

const OK_RESPONSE: &str = "HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok";

async fn create_pool() -> (Arc<ConnectionPool>, TcpListener) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap()).parse().unwrap();
    (ConnectionPool::new(url), listener)
}

/// Returns a pool with `count` idle connections, and their server-side streams.
async fn create_idle_pool(count: usize) -> (Arc<ConnectionPool>, Vec<TcpStream>) {
    let (pool, listener) = create_pool().await;
    let (mut connections, mut server_streams) = (Vec::new(), Vec::new());
    for _ in 0..count {
        let Ok(ConnectionLease::Http1(connection)) = pool.connect_to_origin().await else {
            panic!("connect failed")
        };
        connections.push(connection);
        server_streams.push(listener.accept().await.unwrap().0);
    }
    for connection in connections {
        pool.release_http1(connection, IDLE_TIMEOUT);
    }
    (pool, server_streams)
}

fn build_request(body: &Bytes) -> PooledRequest {
    http::Request::post("/mcp?b").header("host", "a").body(body.clone().into()).unwrap()
}

async fn read_response(
    pool: &Arc<ConnectionPool>,
    body: Bytes,
) -> Result<(u16, Vec<u8>), PoolError> {
    let mut response = pool.send_request(|| build_request(&body), |_| ()).await?;
    let mut content = Vec::new();
    while let Some(chunk) = response.body_mut().read_chunk().await? {
        content.extend(chunk);
    }
    Ok((response.status().as_u16(), content))
}

/// Accepts a connection, reads once, and writes `output`. Returns the stream and the bytes read.
async fn respond_once(listener: &TcpListener, output: &str) -> (TcpStream, Vec<u8>) {
    let (mut stream, mut input) = (listener.accept().await.unwrap().0, Vec::with_capacity(1024));
    stream.read_buf(&mut input).await.unwrap();
    // The client may reject the response and close early.
    _ = stream.write_all(output.as_bytes()).await;
    (stream, input)
}

/// Blocks the runtime, as a long parse does, until the kernel has input for each idle connection.
fn block_until_readable(pool: &ConnectionPool) {
    let deadline = std::time::Instant::now() + Duration::from_secs(10);
    while !pool.lock_idle_http1().iter().all(|idle| idle.connection.socket.is_readable()) {
        assert!(std::time::Instant::now() < deadline);
    }
}

#[tokio::test]
async fn request_is_written_in_origin_form_with_content_length() {
    let (pool, listener) = create_pool().await;
    let (response, (_, input)) =
        tokio::join!(read_response(&pool, "{}".into()), respond_once(&listener, OK_RESPONSE));
    assert_eq!(response.unwrap(), (200, b"ok".to_vec()));
    assert_eq!(input, b"POST /mcp?b HTTP/1.1\r\nhost: a\r\ncontent-length: 2\r\n\r\n{}");
}

#[tokio::test]
async fn connection_is_reused_only_after_a_persistent_response_without_trailing_data() {
    let chunked = "transfer-encoding: chunked\r\n\r\n1\r\no\r\n1\r\nk\r\n0\r\n";
    for (output, is_reusable) in [
        ("1.1 200 OK\r\ncontent-length: 2\r\n\r\nok", true),
        ("1.1 200 OK\r\ncontent-length: 2, 2\r\n\r\nok", true),
        (&format!("1.1 200 OK\r\n{chunked}\r\n"), true),
        (&format!("1.1 200 OK\r\n{chunked}a: b\r\n\r\n"), true),
        ("1.1 200 OK\r\ncontent-length: 2\r\n\r\nokHTTP/1.1 200 OK", false),
        ("1.1 200 OK\r\ncontent-length: 2\r\nconnection: a, Close\r\n\r\nok", false),
        ("1.1 200 OK\r\ncontent-length: 2\r\nkeep-alive: max=9, timeout=1\r\n\r\nok", false),
        (&format!("1.1 200 OK\r\ncontent-length: 99\r\n{chunked}\r\nHTTP/1.1 200 OK"), false),
        ("1.0 200 OK\r\ncontent-length: 2\r\nconnection: keep-alive\r\n\r\nok", false),
    ] {
        let ((pool, listener), output) = (create_pool().await, format!("HTTP/{output}"));
        let (response, _server) =
            tokio::join!(read_response(&pool, "{}".into()), respond_once(&listener, &output));
        assert_eq!(response.unwrap().1, b"ok", "{output}");
        assert_eq!(pool.checkout_connection().is_some(), is_reusable, "{output}");
    }
}

#[tokio::test]
async fn truncated_body_and_invalid_head_are_errors() {
    for (fields, is_valid) in [
        ("\r\nbody that ends with the connection", true),
        ("content-length: 3\r\n\r\nok", false),
        ("transfer-encoding: chunked\r\n\r\n2\r\nok\r\n", false),
        ("content-length: 0, 1\r\n\r\n", false),
        (&format!("a: {}\r\n\r\n", "b".repeat(400 << 10)), true),
        (&format!("a: {}\r\n\r\n", "b".repeat(2 << 20)), false),
    ] {
        let ((pool, listener), output) =
            (create_pool().await, format!("HTTP/1.1 200 OK\r\n{fields}"));
        let server = async { drop(respond_once(&listener, &output).await) };
        let (response, ()) = tokio::join!(read_response(&pool, "{}".into()), server);
        assert_eq!(response.is_ok(), is_valid, "{output:.60}");
    }
}

#[tokio::test]
async fn response_is_delivered_when_the_server_does_not_read_the_request() {
    for closes_connection in [false, true] {
        let (pool, listener) = create_pool().await;
        let server = async {
            let output = "HTTP/1.1 413 Content Too Large\r\ncontent-length: 0\r\n\r\n";
            (!closes_connection).then_some(respond_once(&listener, output).await)
        };
        let (response, _server) =
            tokio::join!(read_response(&pool, vec![b' '; 32 << 20].into()), server);
        assert_eq!(response.unwrap().0, 413);
        assert!(pool.checkout_connection().is_none());
    }
}

#[tokio::test]
async fn written_request_is_not_retried_when_the_connection_closes() {
    let (pool, mut server_streams) = create_idle_pool(1).await;
    let sent_states = RefCell::new(Vec::new());
    let client = pool.send_request(
        || build_request(&"{}".into()),
        |is_sent| sent_states.borrow_mut().push(is_sent),
    );
    let server = async { server_streams.pop().unwrap().read(&mut [0; 1024]).await.unwrap() };
    let (response, _) = tokio::join!(client, server);
    assert!(matches!(response, Err(PoolError::Interrupted(_))));
    assert_eq!(sent_states.take(), [true]);
}

#[tokio::test]
async fn unwritten_request_is_reported_as_not_processed() {
    let (pool, server_streams) = create_idle_pool(1).await;
    drop(server_streams);
    block_until_readable(&pool);
    tokio::task::yield_now().await;
    let connection = pool.lock_idle_http1().pop().unwrap().connection;
    let response = connection.send_request(build_request(&"{}".into()), &pool).await;
    assert!(matches!(response, Err(PoolError::NotProcessed(_))));
}

#[tokio::test]
async fn idle_connection_is_discarded_after_a_close_or_unsolicited_data() {
    for unsolicited_data in ["", "H"] {
        let (pool, mut server_streams) = create_idle_pool(1).await;
        server_streams[0].write_all(unsolicited_data.as_bytes()).await.unwrap();
        server_streams.retain(|_| !unsolicited_data.is_empty());
        block_until_readable(&pool);
        tokio::task::yield_now().await;
        while coop::has_budget_remaining() {
            coop::consume_budget().await;
        }
        assert!(!pool.lock_idle_http1()[0].connection.is_open(Duration::ZERO));
    }
}

#[tokio::test]
async fn close_is_detected_before_the_runtime_polls_for_io() {
    let (pool, server_streams) = create_idle_pool(2).await;
    sleep(http1::KERNEL_CHECK_THRESHOLD * 2).await;
    assert!(pool.checkout_connection().is_some());
    drop(server_streams);
    block_until_readable(&pool);
    assert!(pool.checkout_connection().is_none());
}

#[tokio::test]
async fn surplus_idle_connections_expire_before_the_others() {
    let (pool, _server_streams) = create_idle_pool(TARGET_IDLE_COUNT + 10).await;
    tokio::time::pause();
    for (seconds, open_count) in [(1, TARGET_IDLE_COUNT + 10), (5, TARGET_IDLE_COUNT), (50, 0)] {
        sleep(Duration::from_secs(seconds)).await;
        assert_eq!(MAX_CONNECTIONS - pool.connection_permits.available_permits(), open_count);
    }
}

#[tokio::test]
async fn idle_connections_belong_to_a_thread_and_threads_share_the_target_count() {
    let (pool, _server_streams) = create_idle_pool(TARGET_IDLE_COUNT).await;
    let checkout = || pool.checkout_connection().is_some();
    assert!(!std::thread::scope(|scope| scope.spawn(checkout).join()).unwrap());
    tokio::time::pause();
    sleep(Duration::from_secs(7)).await;
    assert_eq!(pool.lock_idle_http1().len(), TARGET_IDLE_COUNT / 2);
    assert!(checkout());
}

#[tokio::test]
async fn idle_connection_of_another_thread_is_closed_at_the_limit() {
    let (pool, _server_streams) = create_idle_pool(1).await;
    pool.connection_permits.forget_permits(MAX_CONNECTIONS);
    let permit = std::thread::scope(|scope| scope.spawn(|| pool.acquire_permit()).join()).unwrap();
    assert!(permit.is_some());
    assert!(pool.acquire_permit().is_none());
}

#[tokio::test]
async fn idle_connection_is_not_reused_near_a_common_server_timeout() {
    for (idle_ms, is_reused) in
        [(1000, true), (1950, false), (3000, true), (4950, false), (7000, true), (29_950, false)]
    {
        let (pool, _server_streams) = create_idle_pool(1).await;
        tokio::time::pause();
        pool.lock_idle_http1()[0].idle_since = Instant::now();
        sleep(Duration::from_millis(idle_ms)).await;
        assert_eq!(pool.checkout_connection().is_some(), is_reused, "{idle_ms} ms");
        tokio::time::resume();
    }
}

#[tokio::test]
async fn request_beyond_the_connection_limit_is_not_sent() {
    let (pool, _listener) = create_pool().await;
    pool.connection_permits.forget_permits(MAX_CONNECTIONS);
    let response = pool.send_request(|| build_request(&"{}".into()), |_| panic!("sent")).await;
    assert!(matches!(response, Err(PoolError::ConnectionLimit)));
}

#[tokio::test]
async fn reading_a_buffered_body_yields_after_a_bounded_number_of_bytes() {
    let (pool, listener) = create_pool().await;
    let chunks = format!("400\r\n{}\r\n", "x".repeat(0x400)).repeat(4096);
    let output = format!("HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n{chunks}0\r\n\r\n");
    let read_body = async {
        let body = Bytes::new();
        let mut response = pool.send_request(|| build_request(&body), |_| ()).await.unwrap();
        let (mut poll_sizes, mut size) = (Vec::new(), 0);
        loop {
            match poll_immediate(response.body_mut().read_chunk()).await {
                Some(Ok(Some(chunk))) => size += chunk.len(),
                Some(result) => break result.map(|_| poll_sizes).unwrap(),
                None => {
                    poll_sizes.push(std::mem::take(&mut size));
                    tokio::task::yield_now().await;
                }
            }
        }
    };
    let (poll_sizes, _) = tokio::join!(read_body, respond_once(&listener, &output));
    let largest_size = poll_sizes.into_iter().max().unwrap();
    assert!(largest_size < body::MAX_BYTES_PER_POLL + 0x400, "{largest_size} bytes in one poll");
}
