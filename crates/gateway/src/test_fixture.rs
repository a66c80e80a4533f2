//! A policy and a gateway for the unit tests. No test reaches an upstream or reads a secret.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use futures_util::future::BoxFuture;
use mcpizer_audit::{AuditRecord, AuditSink, AuditWriteError};
use mcpizer_credentials::{CredentialProvider, Secret, SecretError, SecretSource, SecretValues};
use mcpizer_identity::{AuthenticatedCaller, AuthenticationError, Authenticator, Credential};
use mcpizer_mcp_client::transport::{TransportFactory, UpstreamEndpoint};
use mcpizer_mcp_client::{Redactor, UpstreamDependencies, UpstreamError, Upstreams};
use mcpizer_policy_engine::document::Transport;
use mcpizer_policy_engine::{
    Catalog, Claims, CompiledPolicy, Principal, ResolvedPath, SecretRef, compile_source,
};
use mcpizer_protocol::{ClientContext, Method, Object, Request, Revision};
use mcpizer_test_stores::TestStore;
use tokio::sync::mpsc;

use crate::ports::{
    BuiltinCall, BuiltinError, BuiltinOutput, BuiltinUpstream, GatewayPorts, PathResolver,
};
use crate::rate_limit::MemoryRateLimiter;
use crate::{
    Call, CallError, CallResponse, Caller, DenialVerbosity, Gateway, NotificationRelay,
    ResourceLimits,
};

/// Ana may call `own__create_draft` once an hour, and `up__pay` if Bo approves. Cy has no grant.
const POLICY: &str = r#"
version: 1
capabilities: [{ id: draft }, { id: pay }]
upstreams:
  - id: up
    transport: { kind: mcp-stdio, command: server }
    tools: [{ name: pay, capability: pay }, { name: undefined, capability: pay }]
    resources: [{ uriPrefix: "file:///", capability: pay }]
  - id: own
    transport: { kind: drafts }
    tools: [{ name: create_draft, capability: draft }]
accounts: [{ id: service }]
principals:
  issuers:
    - { id: ana, kind: static-key, subject: ana, secret: { ref: "env://A" }, login: true }
    - { id: bo, kind: static-key, subject: bo, secret: { ref: "env://B" }, login: true }
    - { id: cy, kind: static-key, subject: cy, secret: { ref: "env://C" }, login: true }
grants:
  - { to: { issuer: ana }, capabilities: [draft], using: service, limits: [{ calls: 1, per: 1h }] }
  - { to: { issuer: ana }, capabilities: [pay], using: service, approval: { by: [{ issuer: bo }] } }
"#;
const CATALOG: &str =
    "{ version: 1, tools: [{ upstream: up, name: pay }, { upstream: own, name: create_draft }] }";
pub(crate) const MAX_BYTES_IN_FLIGHT: usize = 128 << 10;

pub(crate) fn compile_policy() -> Arc<CompiledPolicy> {
    let output = compile_source(POLICY, "policy.yaml", None);
    Arc::new(output.compiled_policy.unwrap_or_else(|| panic!("{:?}", output.diagnostics)))
}

pub(crate) fn parse_catalog() -> Catalog {
    Catalog::parse(CATALOG).document
}

pub(crate) fn build_principal(compiled_policy: &CompiledPolicy, issuer: &str) -> Arc<Principal> {
    let issuer = compiled_policy.find_issuer(issuer).unwrap();
    Arc::new(compiled_policy.build_principal(issuer, &Claims::default()).unwrap())
}

pub(crate) struct TestGateway {
    pub(crate) gateway: Arc<Gateway>,
    pub(crate) ports: Arc<MockPorts>,
    _store: TestStore,
}

#[derive(Default)]
pub(crate) struct MockPorts {
    pub(crate) is_audit_failing: AtomicBool,
    pub(crate) builtin_call_count: AtomicUsize,
    /// The length of the text in the built-in tool's result.
    pub(crate) builtin_result_length: AtomicUsize,
}

impl TestGateway {
    pub(crate) fn start() -> Self {
        let (compiled_policy, store) = (compile_policy(), TestStore::start_sqlite());
        let ports = Arc::new(MockPorts::default());
        let dependencies = UpstreamDependencies {
            credential_provider: CredentialProvider::new(ports.clone(), None),
            transports: ports.clone(),
            builtin_tools: None,
        };
        let gateway = Gateway::start(
            Upstreams::new(compiled_policy.clone(), dependencies),
            GatewayPorts {
                span_exporter: None,
                authenticator: Box::new(IssuerIdAuthenticator(compiled_policy)),
                path_resolver: Box::new(MockPorts::default()),
                storage: store.open(),
                rate_limiter: Arc::new(MemoryRateLimiter::default()),
                audit_sink: ports.clone(),
                builtin: Some(ports.clone()),
                extensions: crate::SnapshotExtensions::default(),
            },
            ResourceLimits {
                max_open_calls: 8,
                max_streams: 8,
                max_bytes_in_flight: MAX_BYTES_IN_FLIGHT,
                max_stored_bytes: 1 << 20,
                result_retention: None,
            },
            DenialVerbosity::Explained,
            None,
        );
        gateway.pin_catalog(&parse_catalog());
        Self { gateway, ports, _store: store }
    }

    pub(crate) async fn authenticate(&self, issuer: &str) -> Caller {
        self.gateway.authenticate(&Credential::from_bearer(issuer), None).await.unwrap()
    }

    /// Calls `tool` as Ana with the idempotency key `key`.
    pub(crate) async fn call_tool(&self, tool: &str, key: &str) -> Result<Object, CallError> {
        let params = format!(r#"{{"name":"{tool}","_meta":{{"mcpizer/idempotencyKey":"{key}"}}}}"#);
        let request = Request::new(1.into(), "tools/call".into(), Object::parse(params).unwrap());
        let (request, context) =
            (request.unwrap(), ClientContext::from_revision(Revision::NEWEST_LEGACY));
        let (outbox, _) = mpsc::channel::<crate::OutboxMessage>(1);
        let mut relay = NotificationRelay::new(&outbox, &request.meta, &context);
        let call = Call::new(Method::CallTool, request, context).unwrap();
        match self.gateway.run_call(&self.authenticate("ana").await, &call, None, &mut relay).await
        {
            CallResponse::Finished { outcome, .. } => Ok(outcome.unwrap()),
            CallResponse::Failed(error) => Err(error),
            _ => panic!("the call must take one round"),
        }
    }
}

/// Accepts the id of an issuer as its key.
struct IssuerIdAuthenticator(Arc<CompiledPolicy>);

impl Authenticator for IssuerIdAuthenticator {
    fn authenticate<'a>(
        &'a self,
        credential: &'a Credential,
    ) -> BoxFuture<'a, Result<AuthenticatedCaller, AuthenticationError>> {
        let Credential::Bearer(issuer) = credential else { panic!("expected a bearer key") };
        Box::pin(async { Ok(build_principal(&self.0, issuer).into()) })
    }
}

impl BuiltinUpstream for MockPorts {
    fn get_tool_definitions(&self) -> &'static str {
        "[]"
    }

    fn plan_call<'a>(
        &'a self,
        _: &'a BuiltinCall<'a>,
    ) -> BoxFuture<'a, Result<BuiltinOutput, BuiltinError>> {
        self.builtin_call_count.fetch_add(1, SeqCst);
        let text = "x".repeat(self.builtin_result_length.load(SeqCst));
        let result = Object::default().with_text("text", &text);
        Box::pin(async { Ok(BuiltinOutput { result, writes: Vec::new() }) })
    }
}

impl AuditSink for MockPorts {
    fn enqueue(&self, _: &AuditRecord<'_>) {}

    fn commit(&self, _: &AuditRecord<'_>) -> BoxFuture<'_, Result<(), AuditWriteError>> {
        Box::pin(async {
            if self.is_audit_failing.load(SeqCst) { Err(AuditWriteError) } else { Ok(()) }
        })
    }

    fn is_available(&self) -> bool {
        !self.is_audit_failing.load(SeqCst)
    }

    fn close(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }
}

impl PathResolver for MockPorts {
    fn resolve_paths<'a>(&'a self, _: &'a [PathBuf]) -> BoxFuture<'a, Vec<Option<ResolvedPath>>> {
        panic!("the policy restricts no path")
    }
}

impl SecretSource for MockPorts {
    fn read_secret<'a>(&'a self, _: &'a SecretRef) -> BoxFuture<'a, Result<Secret, SecretError>> {
        panic!("the account has no secret")
    }
}

impl TransportFactory for MockPorts {
    fn create_endpoint(
        &self,
        _: &str,
        _: Option<&str>,
        _: &Transport,
        _: &SecretValues,
        _: &Arc<Redactor>,
    ) -> Result<Arc<dyn UpstreamEndpoint>, UpstreamError> {
        Err(UpstreamError::HttpStatus(503))
    }
}
