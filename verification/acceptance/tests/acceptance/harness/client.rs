//! A low-level MCP client that sends messages unmodified.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use mcpizer_acceptance::{Era, ScriptStep};
use serde_json::{Value, json};

use super::deployment::Caller;
use super::http::{HttpExchange, HttpRequest};
use super::message::Message;
use super::pending_request::PendingRequest;
use super::process::Process;

/// The tool that every caller is granted.
pub(crate) const ECHO: &str = "up__echo";

pub(crate) struct Client {
    pub(crate) era: Era,
    pub(super) connection: ClientConnection,
    revision: &'static str,
    capabilities: Value,
    log_level: Option<&'static str>,
    last_id: AtomicU64,
}

pub(super) enum ClientConnection {
    Http { port: u16, path: &'static str, caller: Caller, session: Option<String> },
    Stdio(Arc<Process>),
}

/// Returns the arguments that make a scripted tool or prompt execute `steps`.
pub(crate) fn build_script_arguments(steps: &[ScriptStep]) -> Value {
    json!({"script": json!(steps).to_string()})
}

impl Client {
    pub(super) fn new(connection: ClientConnection, era: Era) -> Self {
        let capabilities =
            json!({"elicitation": {"form": {}, "url": {}}, "sampling": {}, "roots": {}});
        Self {
            era,
            connection,
            revision: era.get_revision(),
            capabilities,
            log_level: None,
            last_id: AtomicU64::new(0),
        }
    }

    /// Returns a client of the HTTP endpoint on `port` that has sent no request.
    pub(crate) fn from_port(port: u16, caller: Caller, era: Era) -> Self {
        Self::new(ClientConnection::Http { port, path: "/mcp", caller, session: None }, era)
    }

    pub(crate) fn with_endpoint(mut self, endpoint: &'static str) -> Self {
        if let ClientConnection::Http { path, .. } = &mut self.connection {
            *path = endpoint;
        }
        self
    }

    pub(crate) fn with_session(mut self, id: &str) -> Self {
        if let ClientConnection::Http { session, .. } = &mut self.connection {
            *session = Some(id.to_owned());
        }
        self
    }

    pub(crate) fn with_revision(self, revision: &'static str) -> Self {
        Self { revision, ..self }
    }

    pub(crate) fn with_capabilities(self, capabilities: Value) -> Self {
        Self { capabilities, ..self }
    }

    #[track_caller]
    pub(crate) fn connect(mut self) -> Self {
        if self.era == Era::Legacy {
            let initialize_request = self.initialize();
            assert_eq!(
                initialize_request.wait_for_response().expect_result()["protocolVersion"],
                self.revision
            );
            let session_id = initialize_request
                .exchange()
                .and_then(|exchange| exchange.get_header("mcp-session-id"));
            drop(initialize_request);
            if let Some(id) = session_id {
                self = self.with_session(&id);
            }
            self.send_notification(
                &json!({"jsonrpc": "2.0", "method": "notifications/initialized"}),
            );
        }
        self
    }

    pub(crate) fn initialize(&self) -> PendingRequest<'_> {
        let info = json!({"name": "acceptance", "version": "1"});
        self.start_request("initialize", json!({"protocolVersion": self.revision, "capabilities": self.capabilities, "clientInfo": info}))
    }

    /// Requests log messages of `level` and above.
    #[track_caller]
    pub(crate) fn with_log_level(self, level: &'static str) -> Self {
        if self.era == Era::Legacy {
            self.send_request("logging/setLevel", json!({"level": level})).expect_result();
        }
        Self { log_level: Some(level), ..self }
    }

    #[track_caller]
    pub(crate) fn list_tools(&self) -> Vec<String> {
        self.send_request("tools/list", json!({})).list_field("tools", "name")
    }

    /// Calls `tool` without arguments.
    #[track_caller]
    pub(crate) fn call_tool(&self, tool: &str) -> Message {
        self.send_request("tools/call", json!({"name": tool, "arguments": {}}))
    }

    /// Calls [`ECHO`] with `steps` as its script, and waits for the response.
    #[track_caller]
    pub(crate) fn run_steps(&self, steps: &[ScriptStep]) -> Message {
        self.start_steps(steps).wait_for_response()
    }

    /// Requests argument completion for the prompt `up__greet`, with `steps` as its script.
    #[track_caller]
    pub(crate) fn request_completion(&self, steps: &[ScriptStep]) -> Message {
        let params = json!({
            "ref": {"type": "ref/prompt", "name": "up__greet"},
            "argument": {"name": "name", "value": ""},
            "context": {"arguments": build_script_arguments(steps)},
        });
        self.send_request("completion/complete", params)
    }

    pub(crate) fn start_steps(&self, steps: &[ScriptStep]) -> PendingRequest<'_> {
        self.start_tool(ECHO, steps)
    }

    /// Starts a call of `tool` with `steps` as its script. The progress token is constant.
    pub(crate) fn start_tool(&self, tool: &str, steps: &[ScriptStep]) -> PendingRequest<'_> {
        self.start_request(
            "tools/call",
            json!({"name": tool, "arguments": build_script_arguments(steps), "_meta": {"progressToken": "token"}}),
        )
    }

    #[track_caller]
    pub(crate) fn send_request(&self, method: &str, params: Value) -> Message {
        self.start_request(method, params).wait_for_response()
    }

    pub(crate) fn start_request(&self, method: &str, params: Value) -> PendingRequest<'_> {
        self.send_message(self.build_request(method, params))
    }

    /// Builds a request for this client's era with the next id. Each client's ids start at 1.
    pub(crate) fn build_request(&self, method: &str, mut params: Value) -> Value {
        if self.era == Era::Modern {
            let meta = &mut params["_meta"];
            meta["io.modelcontextprotocol/protocolVersion"] = json!(self.revision);
            meta["io.modelcontextprotocol/clientCapabilities"] = self.capabilities.clone();
            meta["io.modelcontextprotocol/clientInfo"] =
                json!({"name": "acceptance", "version": "1"});
            if let Some(level) = self.log_level {
                meta["io.modelcontextprotocol/logLevel"] = json!(level);
            }
        }
        let id = self.last_id.fetch_add(1, Ordering::Relaxed) + 1;
        json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params})
    }

    pub(crate) fn send_message(&self, request: Value) -> PendingRequest<'_> {
        let text = request.to_string();
        self.send_bytes(request, text.as_bytes())
    }

    /// Sends `bytes` as the body, with the headers derived from `request`.
    pub(crate) fn send_bytes(&self, request: Value, bytes: &[u8]) -> PendingRequest<'_> {
        match &self.connection {
            ClientConnection::Http { .. } => {
                let exchange = self.build_post(&request).with_body(bytes).send();
                PendingRequest::from_exchange(self, request, exchange)
            }
            ClientConnection::Stdio(process) => {
                let pending = PendingRequest::from_process(self, request, process);
                process.write_line(bytes);
                pending
            }
        }
    }

    /// Sends a notification or a response.
    #[track_caller]
    pub(crate) fn send_notification(&self, message: &Value) {
        match &self.connection {
            ClientConnection::Http { .. } => {
                assert_eq!(self.build_post(message).send().get_status(), 202);
            }
            ClientConnection::Stdio(process) => process.write_line(message.to_string().as_bytes()),
        }
    }

    /// Opens the notification stream for list changes and for updates of `uris`.
    #[track_caller]
    pub(crate) fn watch_resources(&self, uris: &[&str]) -> PendingRequest<'_> {
        if self.era == Era::Modern {
            let filter = json!({
                "toolsListChanged": true,
                "promptsListChanged": true,
                "resourcesListChanged": true,
                "resourceSubscriptions": uris,
            });
            let stream =
                self.start_request("subscriptions/listen", json!({"notifications": filter}));
            stream.wait_for_notification("notifications/subscriptions/acknowledged");
            return stream;
        }
        for uri in uris {
            self.send_request("resources/subscribe", json!({"uri": uri})).expect_result();
        }
        match &self.connection {
            ClientConnection::Http { .. } => {
                let exchange = self.open_stream();
                assert_eq!(exchange.get_status(), 200);
                PendingRequest::from_exchange(self, Value::Null, exchange)
            }
            ClientConnection::Stdio(process) => {
                PendingRequest::from_process(self, Value::Null, process)
            }
        }
    }

    pub(crate) fn open_stream(&self) -> HttpExchange {
        self.build_http_request("GET").with_header("accept", "text/event-stream").send()
    }

    /// Builds the POST request for `message`.
    pub(crate) fn build_post(&self, message: &Value) -> HttpRequest {
        let mut request = self.build_http_request("POST").with_body(message.to_string());
        if self.era == Era::Modern {
            let name = message["params"]["name"].as_str().or(message["params"]["uri"].as_str());
            for (header, value) in [("mcp-method", message["method"].as_str()), ("mcp-name", name)]
            {
                request = value
                    .into_iter()
                    .fold(request, |request, value| request.with_header(header, value));
            }
        } else if message["method"] == "initialize" {
            request = request.without_header("mcp-protocol-version");
        }
        request
    }

    /// Builds the POST request for a call of [`ECHO`] without arguments.
    pub(crate) fn build_call_post(&self) -> HttpRequest {
        self.build_post(&self.build_request("tools/call", json!({"name": ECHO, "arguments": {}})))
    }

    /// Builds an HTTP request with this client's key, protocol revision and session id.
    pub(crate) fn build_http_request(&self, method: &'static str) -> HttpRequest {
        let ClientConnection::Http { port, path, caller, session } = &self.connection else {
            panic!("cannot build an HTTP request for a stdio client")
        };
        let request = HttpRequest::new(*port, method, path)
            .with_caller(*caller)
            .with_header("mcp-protocol-version", self.revision);
        session
            .iter()
            .fold(request, |request, session| request.with_header("mcp-session-id", session))
    }
}

/// Returns a step that sends a form elicitation with `message`.
pub(crate) fn build_elicitation_step(message: &str) -> ScriptStep {
    let schema = json!({"type": "object", "properties": {"name": {"type": "string"}}});
    ScriptStep::RequestInput(
        json!({"method": "elicitation/create", "params": {"message": message, "requestedSchema": schema}}),
    )
}

/// Returns a response that accepts the elicitation of [`build_elicitation_step`].
pub(crate) fn build_accept_response(name: &str) -> Value {
    json!({"action": "accept", "content": {"name": name}})
}

/// Returns a step that blocks until [`Upstream::open_gate`](super::Upstream::open_gate) opens
/// `gate`.
pub(crate) fn build_wait_step(gate: &str) -> ScriptStep {
    ScriptStep::WaitForFile(gate.to_owned())
}
