//! Gateway replicas that share a store, a mock upstream and a clock, with fault injection.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use futures_util::future::BoxFuture;
use jiff::Timestamp;
use mcpizer_audit::{AuditRecord, AuditSink, AuditWriteError};
use mcpizer_credentials::{CredentialProvider, Secret, SecretError, SecretSource, SecretValues};
use mcpizer_gateway::ports::{BuiltinUpstream, GatewayPorts};
use mcpizer_gateway::rate_limit::MemoryRateLimiter;
use mcpizer_gateway::{
    Call, CallResponse, Caller, DenialVerbosity, Gateway, NotificationRelay, PublicUrl,
    ResourceLimits, ReviewDecision, ReviewReason, ReviewResult,
};
use mcpizer_identity::{AuthenticatedCaller, AuthenticationError, Authenticator, Credential};
use mcpizer_mcp_client::UpstreamDependencies;
use mcpizer_mcp_client::transport::{
    ChannelInbox, OutgoingMessage, SendFuture, TransportFactory, UpstreamChannel, UpstreamEndpoint,
};
use mcpizer_mcp_client::{DisconnectCause, MemoryReservation, Redactor, UpstreamError, Upstreams};
use mcpizer_policy_engine::document::Transport;
use mcpizer_policy_engine::{Catalog, Claims, CompiledPolicy, SecretRef, compile_source};
use mcpizer_protocol::framing::MessageFrame;
use mcpizer_protocol::{ClientContext, Method, Object, Request, Revision, message};
use mcpizer_runtime::path_resolver::LocalPathResolver;
use mcpizer_store::Storage;
use mcpizer_test_stores::FaultInjector;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::{mpsc, watch};

/// `up__pay` needs an approval by Bo or Ana. Cy has no grant and is not an approver.
pub(super) const POLICY: &str = r#"
version: 1
capabilities: [{ id: use }, { id: pay }]
upstreams:
  - id: up
    transport: { kind: mcp-http, url: "https://up.example/", protocol: 2026-07-28 }
    tools:
      - { name: echo, capability: use }
      - { name: other, capability: use }
      - { name: pay, capability: pay }
  - id: own
    transport: { kind: drafts }
    tools: [{ name: create_draft, capability: use }]
accounts:
  - { id: service, secret: { ref: "env://TOKEN" } }
  - { id: second, secret: { ref: "env://TOKEN" } }
principals:
  issuers:
    - { id: ana, kind: static-key, subject: ana, secret: { ref: "env://A" }, login: true }
    - { id: bo, kind: static-key, subject: bo, secret: { ref: "env://B" }, login: true }
    - { id: cy, kind: static-key, subject: cy, secret: { ref: "env://C" }, login: true }
grants:
  - { to: { issuer: ana }, capabilities: [use], using: service }
  - { to: { issuer: bo }, capabilities: [use], using: service }
  - { to: { issuer: ana }, capabilities: [pay], using: service, approval: { by: [{ issuer: bo }, { issuer: ana }] } }
"#;
pub(super) const CATALOG: &str = "
version: 1
tools:
  - { upstream: up, name: echo }
  - { upstream: up, name: other }
  - { upstream: up, name: pay }
  - { upstream: own, name: create_draft }
";
pub(super) const ECHO: &str = "up__echo";
pub(super) const PAY: &str = "up__pay";
const APPROVAL_URL_PREFIX: &str = "https://gateway.example/connections/approvals/";

/// The state that replicas share, except for their store.
#[derive(Clone)]
pub(super) struct TestFixture {
    /// The arguments of each call that the upstream received.
    pub(super) received_arguments: Arc<Mutex<Vec<Value>>>,
    /// The upstream responds only while this is true.
    pub(super) is_responding: watch::Sender<bool>,
    pub(super) clock_offset_seconds: Arc<AtomicU64>,
    pub(super) policy: String,
    pub(super) quota_bytes: u64,
    pub(super) builtin: Option<Arc<dyn BuiltinUpstream>>,
}

pub(super) struct Replica {
    pub(super) gateway: Arc<Gateway>,
    pub(super) faults: Arc<FaultInjector>,
    pub(super) ports: Arc<MockPorts>,
}

#[derive(Default)]
pub(super) struct MockPorts {
    pub(super) should_fail_audit: AtomicBool,
    pub(super) should_fail_secret: AtomicBool,
    records: Mutex<Vec<Value>>,
}

/// The response to a call.
#[derive(Debug, PartialEq)]
pub(super) struct ToolResponse(pub(super) Value);

impl TestFixture {
    pub(super) fn new() -> Self {
        Self {
            received_arguments: Arc::default(),
            is_responding: watch::Sender::new(true),
            clock_offset_seconds: Arc::default(),
            policy: POLICY.into(),
            quota_bytes: 1 << 30,
            builtin: None,
        }
    }

    /// Returns a clone in whose policy the first `old` is replaced with `new`.
    pub(super) fn with_policy_edit(&self, old: &str, new: &str) -> Self {
        assert!(self.policy.contains(old));
        Self { policy: self.policy.replacen(old, new, 1), ..self.clone() }
    }

    pub(super) fn advance_clock(&self, time: Duration) {
        self.clock_offset_seconds.fetch_add(time.as_secs(), SeqCst);
    }

    /// Returns the number of calls that the upstream has received.
    pub(super) fn count_upstream_calls(&self) -> usize {
        self.received_arguments.lock().len()
    }

    pub(super) async fn wait_for_upstream_calls(&self, count: usize) {
        wait_until(async || self.count_upstream_calls() >= count).await;
    }

    pub(super) fn start_replica(&self, storage: Storage) -> Replica {
        let compiled = compile_source(&self.policy, "policy.yaml", None);
        let compiled_policy = Arc::new(
            compiled.compiled_policy.unwrap_or_else(|| panic!("{:?}", compiled.diagnostics)),
        );
        let clock_offset = Arc::clone(&self.clock_offset_seconds);
        let clock =
            Arc::new(move || Timestamp::now() + Duration::from_secs(clock_offset.load(SeqCst)));
        let (storage, faults) = FaultInjector::wrap(Storage { clock, ..storage });
        let ports = Arc::new(MockPorts::default());
        let upstream_ports = UpstreamDependencies {
            credential_provider: CredentialProvider::new(ports.clone(), None),
            transports: Arc::new(self.clone()),

            builtin_tools: None,
        };
        let gateway = Gateway::start(
            Upstreams::new(Arc::clone(&compiled_policy), upstream_ports),
            GatewayPorts {
                span_exporter: None,
                authenticator: Box::new(IssuerIdAuthenticator(compiled_policy)),
                path_resolver: Box::new(LocalPathResolver::default()),
                storage,
                rate_limiter: Arc::new(MemoryRateLimiter::default()),
                audit_sink: ports.clone(),
                builtin: self.builtin.clone(),
                extensions: mcpizer_gateway::SnapshotExtensions::default(),
            },
            ResourceLimits {
                max_open_calls: 1024,
                max_streams: 1,
                max_bytes_in_flight: 1 << 30,
                max_stored_bytes: self.quota_bytes,
                result_retention: None,
            },
            DenialVerbosity::Explained,
            Some(PublicUrl::new(&"https://gateway.example".parse().unwrap())),
        );
        gateway.pin_catalog(&Catalog::parse(CATALOG).document);
        Replica { gateway, faults, ports }
    }
}

impl Replica {
    pub(super) async fn authenticate_caller(&self, name: &str) -> Caller {
        self.gateway.authenticate(&Credential::from_bearer(name), None).await.unwrap()
    }

    /// Calls `tool` as Ana. An empty `key` sends no idempotency key.
    pub(super) async fn call_tool(&self, tool: &str, key: &str, arguments: &str) -> ToolResponse {
        self.call_tool_as("ana", tool, key, arguments).await
    }

    pub(super) async fn call_tool_as(
        &self,
        name: &str,
        tool: &str,
        key: &str,
        arguments: &str,
    ) -> ToolResponse {
        let meta = if key.is_empty() { json!({}) } else { json!({"mcpizer/idempotencyKey": key}) };
        let params = format!(r#"{{"name":"{tool}","arguments":{arguments},"_meta":{meta}}}"#);
        let request = Request::new(1.into(), "tools/call".into(), Object::parse(params).unwrap());
        let (request, context) =
            (request.unwrap(), ClientContext::from_revision(Revision::NEWEST_LEGACY));
        let (outbox, _) = mpsc::channel::<mcpizer_gateway::OutboxMessage>(1);
        let mut notification_relay = NotificationRelay::new(&outbox, &request.meta, &context);
        let call = Call::new(Method::CallTool, request, context).unwrap();
        let outcome = match self
            .gateway
            .run_call(&self.authenticate_caller(name).await, &call, None, &mut notification_relay)
            .await
        {
            CallResponse::Finished { outcome, .. } => outcome,
            CallResponse::Failed(refusal) => refusal.into_outcome(Method::CallTool),
            CallResponse::InputRequired { .. } | CallResponse::InvalidContinuation(_) => {
                panic!("unexpected input request from the mock upstream")
            }
        };
        ToolResponse(serde_json::from_str(&message::encode_response(None, &outcome)).unwrap())
    }

    pub(super) async fn review_request(
        &self,
        name: &str,
        approval_id: &str,
        decision: ReviewDecision,
    ) -> ReviewResult {
        self.gateway
            .approvals()
            .review_request(
                &self.authenticate_caller(name).await,
                approval_id,
                decision,
                &ReviewReason::default(),
            )
            .await
            .unwrap()
    }

    /// Calls `PAY` as Ana, and approves the request as Bo.
    pub(super) async fn request_and_approve(&self, arguments: &str) {
        let pending = self.call_tool(PAY, "", arguments).await;
        assert_eq!(
            self.review_request("bo", pending.expect_approval_id(), ReviewDecision::Approve).await,
            ReviewResult::Recorded
        );
    }

    /// Returns `field` of each audit record of `event`.
    pub(super) fn list_audit_values(&self, event: &str, field: &str) -> Vec<Value> {
        let records = self.ports.records.lock();
        let matching_records = records.iter().filter(|record| record["event"] == event);
        matching_records.map(|record| record[field].clone()).collect()
    }
}

impl ToolResponse {
    /// Returns the refusal's code, or else `ok`.
    pub(super) fn get_code(&self) -> &str {
        self.get_refusal()["code"].as_str().unwrap_or("ok")
    }

    #[track_caller]
    pub(super) fn expect_text(&self) -> &str {
        assert_eq!(self.get_code(), "ok", "{self:?}");
        self.0["result"]["content"][0]["text"].as_str().unwrap()
    }

    #[track_caller]
    pub(super) fn expect_approval_id(&self) -> &str {
        assert_eq!(self.get_code(), "approval_required", "{self:?}");
        self.get_refusal()["url"].as_str().unwrap().strip_prefix(APPROVAL_URL_PREFIX).unwrap()
    }

    fn get_refusal(&self) -> &Value {
        &self.0["result"]["_meta"]["mcpizer/refusal"]
    }
}

pub(super) async fn wait_until(condition: impl AsyncFn() -> bool) {
    let waiting = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(Duration::from_mins(1), waiting).await.unwrap();
}

/// Accepts an issuer's id as its bearer token.
struct IssuerIdAuthenticator(Arc<CompiledPolicy>);

impl Authenticator for IssuerIdAuthenticator {
    fn authenticate<'a>(
        &'a self,
        credential: &'a Credential,
    ) -> BoxFuture<'a, Result<AuthenticatedCaller, AuthenticationError>> {
        let Credential::Bearer(name) = credential else { panic!("expected a bearer credential") };
        let principal =
            self.0.build_principal(self.0.find_issuer(name).unwrap(), &Claims::default());
        Box::pin(async { Ok(Arc::new(principal.unwrap()).into()) })
    }
}

impl AuditSink for MockPorts {
    fn enqueue(&self, record: &AuditRecord<'_>) {
        let mut line = Vec::new();
        record.write_json(&mut line).unwrap();
        self.records.lock().push(serde_json::from_slice(&line).unwrap());
    }

    fn commit(&self, record: &AuditRecord<'_>) -> BoxFuture<'_, Result<(), AuditWriteError>> {
        self.enqueue(record);
        Box::pin(async {
            if self.should_fail_audit.load(SeqCst) { Err(AuditWriteError) } else { Ok(()) }
        })
    }

    fn is_available(&self) -> bool {
        !self.should_fail_audit.load(SeqCst)
    }

    fn close(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }
}

impl SecretSource for MockPorts {
    fn read_secret<'a>(&'a self, _: &'a SecretRef) -> BoxFuture<'a, Result<Secret, SecretError>> {
        let secret = Secret { value: "the-accounts-token".into(), ttl: Duration::ZERO };
        let should_fail = self.should_fail_secret.load(SeqCst);
        Box::pin(async move {
            if should_fail { Err(SecretError::from_unset_variable("UNSET")) } else { Ok(secret) }
        })
    }
}

impl TransportFactory for TestFixture {
    fn create_endpoint(
        &self,
        _: &str,
        _: Option<&str>,
        _: &Transport,
        _: &SecretValues,
        _: &Arc<Redactor>,
    ) -> Result<Arc<dyn UpstreamEndpoint>, UpstreamError> {
        Ok(Arc::new(self.clone()))
    }
}

impl UpstreamEndpoint for TestFixture {
    fn open_channel<'a>(
        &'a self,
        _: Option<&'a str>,
        inbox: ChannelInbox,
    ) -> BoxFuture<'a, Result<Box<dyn UpstreamChannel>, UpstreamError>> {
        Box::pin(async {
            Ok(Box::new(MockUpstream(self.clone(), inbox)) as Box<dyn UpstreamChannel>)
        })
    }
}

/// Responds with `call N`, padded to the argument `size`, unless the arguments have `error` or
/// `die`.
struct MockUpstream(TestFixture, ChannelInbox);

impl UpstreamChannel for MockUpstream {
    fn send(&self, message: OutgoingMessage) -> SendFuture {
        let (fixture, inbox) = (self.0.clone(), self.1.clone());
        Box::pin(async move {
            let request: Value = serde_json::from_str(&message.text).unwrap();
            let (id, arguments) = (&request["id"], &request["params"]["arguments"]);
            let mut response =
                json!({"result": {"supportedVersions": ["2026-07-28"], "capabilities": {}}});
            if request["method"] == "tools/call" {
                message.sent_flag.mark_sent();
                fixture.received_arguments.lock().push(arguments.clone());
                let mut text = format!("call {}", fixture.count_upstream_calls());
                text += &" ".repeat(arguments["size"].as_u64().unwrap_or(0).try_into().unwrap());
                drop(
                    fixture
                        .is_responding
                        .subscribe()
                        .wait_for(|is_responding| *is_responding)
                        .await,
                );
                response = match (arguments.get("die"), arguments.get("error")) {
                    (Some(_), _) => return Err(DisconnectCause::PipeClosed.into()),
                    (_, Some(code)) => json!({"error": {"code": code, "message": text}}),
                    _ => json!({"result": {"content": [{"type": "text", "text": text}]}}),
                };
            }
            (response["jsonrpc"], response["id"]) = (json!("2.0"), id.clone());
            let frame = MessageFrame::Complete(response.to_string().into_bytes());
            inbox.deliver_frame(frame, MemoryReservation::default());
            Ok(None)
        })
    }

    fn close(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }
}
