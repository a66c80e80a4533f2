//! The servers that the replicas of a soak depend on.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use mcpizer_test_stores::Postgres;

use super::observations::WebhookEvent;
use crate::delegation::MockIssuer;
use crate::harness::*;

pub(super) const UPSTREAMS: [(&str, Era, TransportKind); 3] =
    [("modern", Modern, Json), ("legacy", Legacy, Sse), ("child", Legacy, Stdio)];
/// The upstreams before this index in [`UPSTREAMS`] use HTTP.
pub(super) const STDIO_UPSTREAM_INDEX: usize = 2;
/// The tools that each upstream has besides `echo` and `wipe`. Each is its own capability.
pub(super) const EXTRA_TOOLS: [&str; 3] = ["read", "send", "publish"];

/// The value of `--usage`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum CounterBackend {
    Store,
    Redis,
}

/// The dependencies that run in their own processes.
pub(super) struct SoakDependencies {
    pub(super) upstreams: [Upstream; UPSTREAMS.len()],
    /// `None` if the counters are in the store.
    pub(super) redis: Option<Redis>,
    pub(super) postgres: Postgres,
    /// For each crash of PostgreSQL, the interval that contains it.
    pub(super) postgres_crashes: Vec<Range<Instant>>,
}

impl SoakDependencies {
    pub(super) fn start(counter_backend: CounterBackend) -> Self {
        let start_upstream = |(_, era, transport)| {
            let upstream = Upstream::start(era, transport);
            upstream.edit_profile(|profile| {
                profile.tools.extend(EXTRA_TOOLS.map(build_tool_definition));
            });
            upstream
        };
        Self {
            upstreams: UPSTREAMS.map(start_upstream),
            redis: (counter_backend == CounterBackend::Redis)
                .then(|| Redis::start_persistent().unwrap()),
            postgres: Postgres::start().unwrap(),
            postgres_crashes: Vec::new(),
        }
    }
}

/// The dependencies that run in the test's process.
pub(super) struct MockServices {
    /// Its exchanged tokens expire after 2 s.
    pub(super) issuer: MockIssuer,
    /// Whether the token endpoint responds with 503.
    pub(super) is_exchange_failing: Arc<AtomicBool>,
    pub(super) webhook_receiver: WebhookReceiver,
}

impl MockServices {
    pub(super) fn start() -> Self {
        let is_exchange_failing = Arc::new(AtomicBool::new(false));
        let is_failing = Arc::clone(&is_exchange_failing);
        let issuer = MockIssuer::with_responses(move |_, mut response| {
            response["expires_in"] = json!(2);
            if is_failing.load(Ordering::SeqCst) { (503, json!({})) } else { (200, response) }
        });
        Self { issuer, is_exchange_failing, webhook_receiver: WebhookReceiver::start(200) }
    }

    /// Returns the events that the receiver has accepted.
    pub(super) fn list_webhook_events(&self) -> BTreeSet<WebhookEvent> {
        let parse_event = |request: ReceivedRequest| {
            let body: Value = serde_json::from_slice(&request.body).unwrap();
            let get_field = |name: &str| body["data"][name].as_str().unwrap().to_owned();
            if body["type"] == "approval.requested" {
                WebhookEvent::ApprovalRequested { url: get_field("url") }
            } else {
                WebhookEvent::LimitExhausted { principal: get_field("principal") }
            }
        };
        self.webhook_receiver.list_accepted().into_iter().map(parse_event).collect()
    }
}
