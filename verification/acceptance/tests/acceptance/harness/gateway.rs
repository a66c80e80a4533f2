//! A running `mcpizer serve`.

use std::net::TcpStream;
use std::sync::Arc;

use mcpizer_acceptance::Era;
use serde_json::{Value, json};

use super::client::{Client, ClientConnection};
use super::deployment::{ADMIN, ANA, BO, Caller, Deployment, SECRET};
use super::event_log::{TEST_TIMEOUT, wait_until};
use super::http::HttpRequest;
use super::leaks::find_leak;
use super::process::{Process, ProcessOutput, Signal};
use super::records::parse_records;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ClientTransport {
    Http,
    /// Authenticates with `MCPIZER_API_KEY`, which defaults to the key of [`ANA`].
    Stdio,
}

impl ClientTransport {
    pub(crate) const BOTH: [Self; 2] = [Self::Http, Self::Stdio];
}

pub(crate) struct Gateway {
    pub(crate) process: Arc<Process>,
    port: Option<u16>,
    /// Prevents deletion of the policy's temporary directory.
    _deployment: Deployment,
}

impl Gateway {
    #[track_caller]
    pub(crate) fn attach(
        process: Process,
        client_transport: ClientTransport,
        deployment: Deployment,
    ) -> Self {
        let port = if client_transport == ClientTransport::Http {
            Some(process.wait_for_port())
        } else {
            None
        };
        Self { process: Arc::new(process), port, _deployment: deployment }
    }

    /// Returns an initialized client.
    #[track_caller]
    pub(crate) fn connect_client(&self, caller: Caller, era: Era) -> Client {
        self.create_uninitialized_client(caller, era).connect()
    }

    /// Returns a legacy client with a resource subscription. Its session cannot be resumed after
    /// eviction.
    #[track_caller]
    pub(crate) fn connect_subscriber(&self, caller: Caller) -> Client {
        let client = self.connect_client(caller, Era::Legacy);
        client
            .send_request("resources/subscribe", json!({"uri": "note://public/a"}))
            .expect_result();
        client
    }

    /// Returns a client that has sent no request.
    pub(crate) fn create_uninitialized_client(&self, caller: Caller, era: Era) -> Client {
        match self.port {
            Some(port) => Client::from_port(port, caller, era),
            None => Client::new(ClientConnection::Stdio(Arc::clone(&self.process)), era),
        }
    }

    pub(crate) fn port(&self) -> u16 {
        self.port.unwrap()
    }

    pub(crate) fn build_request(&self, method: &'static str, path: &str) -> HttpRequest {
        HttpRequest::new(self.port(), method, path)
    }

    pub(crate) fn get_readiness_status(&self) -> u16 {
        self.build_request("GET", "/ready").send().get_status()
    }

    /// Opens a TCP connection, for tests that write raw HTTP.
    pub(crate) fn open_socket(&self) -> TcpStream {
        let stream = TcpStream::connect(("127.0.0.1", self.port())).unwrap();
        stream.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        stream
    }

    /// Waits for an audit record of `event` whose `field` equals `value`.
    #[track_caller]
    pub(crate) fn wait_for_record(&self, event: &str, field: &str, value: &str) -> Value {
        let description = format!("a {event} record whose {field} is {value}");
        let stderr = &self.process.stderr;
        stderr
            .wait_for_item(0, TEST_TIMEOUT, &description, |line| {
                line.json["event"] == event && line.json[field] == value
            })
            .1
            .json
    }

    /// Returns the audit records of `event` written so far.
    pub(crate) fn list_records(&self, event: &str) -> Vec<Value> {
        parse_records(&self.process.read_stderr(), event)
    }

    /// Sends SIGTERM, waits for the exit, and returns the output.
    #[track_caller]
    pub(crate) fn stop_process(&self) -> ProcessOutput {
        self.process.send_signal(Signal::TERM);
        self.process.wait_for_exit()
    }
}

/// Writes the policy of `next`, sends SIGHUP, and waits until the policy version changes.
#[track_caller]
pub(crate) fn reload_policy(gateway: &Gateway, next: &Deployment) {
    let get_version = || {
        gateway.build_request("GET", "/health").send().read_body().json["policy"]["version"].clone()
    };
    let previous_version = get_version();
    next.write_files();
    gateway.process.send_signal(Signal::HUP);
    wait_until("the policy version changes", || get_version() != previous_version);
}

/// Asserts that the gateway did not panic and printed no credential.
impl Drop for Gateway {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        self.process.stop_process();
        let stderr = self.process.read_stderr();
        assert!(!stderr.contains("panicked at"), "the gateway panicked");
        for credential in [SECRET, ANA.key, BO.key, ADMIN.key] {
            assert_eq!(find_leak(&stderr, credential), None, "the gateway printed a credential");
        }
    }
}
