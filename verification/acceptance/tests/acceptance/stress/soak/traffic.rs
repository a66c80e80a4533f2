//! The callers of a soak. Each call has a unique marker in its arguments, trace id and response.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::credentials::AgentCredential;
use super::dependencies::{STDIO_UPSTREAM_INDEX, UPSTREAMS};
use super::observations::RecordedCall;
use super::policy::{LARGE_LIMIT, UNLISTED_FILE};
use super::replicas::ReplicaSet;
use crate::delegation::MockIssuer;
use crate::harness::*;

const CALL_INTERVAL: Duration = Duration::from_millis(30);
/// Makes the agents with [`LARGE_LIMIT`] reach it within a few minutes.
const SHORT_CALL_INTERVAL: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, PartialEq)]
enum CallKind {
    Plain,
    /// Has an idempotency key, and is sent to both ports concurrently, then once more.
    Keyed,
    /// The client disconnects while the call is in flight.
    Abandoned,
    /// Is sent with the agent's revoked API key, if it has one.
    RevokedKey,
    /// Makes the stdio server try to read [`UNLISTED_FILE`]. On HTTP it is a plain call.
    SandboxProbe,
}

pub(super) struct TrafficAgent<'a> {
    replicas: &'a ReplicaSet,
    issuer: &'a MockIssuer,
    number: usize,
    pub(super) credential: AgentCredential,
    era: Era,
    /// The session id, which both replicas accept.
    session: Option<String>,
    /// A port and a keep-alive connection to it: either each replica's, or nginx's twice.
    routes: [(u16, PersistentConnection); 2],
    pub(super) calls: Vec<RecordedCall>,
    /// The HTTP status of each token refresh.
    pub(super) refresh_statuses: Vec<u16>,
}

impl<'a> TrafficAgent<'a> {
    pub(super) fn create_all(replicas: &'a ReplicaSet, issuer: &'a MockIssuer) -> Vec<Self> {
        let gateway = replicas.get_gateway(0);
        let credentials = AgentCredential::create_all(&replicas.deployment, &gateway, issuer);
        let create_agent = |((credential, era), number): ((AgentCredential, Era), usize)| {
            let client = gateway.create_uninitialized_client(credential.caller, era);
            let open_session =
                || client.initialize().exchange().unwrap().get_header("mcp-session-id");
            Self {
                replicas,
                issuer,
                number,
                credential,
                era,
                session: (era == Legacy).then(open_session).flatten(),
                routes: Default::default(),
                calls: Vec::new(),
                refresh_statuses: Vec::new(),
            }
        };
        credentials.into_iter().zip(1..).map(create_agent).collect()
    }

    pub(super) fn run_calls(&mut self, ports: [u16; 2], deadline: Instant) {
        self.reset_routes(ports);
        let has_large_limit = self.credential.identity.call_limit == Some(LARGE_LIMIT);
        while Instant::now() < deadline {
            let kind = match self.choose_index("kind", 20) {
                0..4 => CallKind::Keyed,
                4 => CallKind::Abandoned,
                5 => CallKind::RevokedKey,
                6 => CallKind::SandboxProbe,
                _ => CallKind::Plain,
            };
            let tool = match self.choose_index("tool", 50) {
                0..5 => "send",
                5..7 => "read",
                7..9 => "wipe",
                9 => "publish",
                _ => "echo",
            };
            let upstream_index = self.choose_index("upstream", self.count_upstreams());
            self.make_call(self.choose_index("route", 2), upstream_index, tool, kind);
            if self.choose_index("refresh", 25) == 0 {
                self.refresh_tokens(self.choose_index("refresh route", 2));
            }
            sleep(if has_large_limit { SHORT_CALL_INTERVAL } else { CALL_INTERVAL });
        }
    }

    /// Asserts that every upstream serves this agent through both replicas, and that the flow rule
    /// and the approval apply to it. Then it closes the connections.
    pub(super) fn assert_served_on_all_routes(&mut self) {
        self.reset_routes(self.replicas.ports);
        let name = format!("agent {}", self.number);
        for route in 0..2 {
            wait_until("a token refresh succeeds", || self.refresh_tokens(route));
            for index in 0..self.count_upstreams() {
                let kind =
                    if self.era == Modern { CallKind::Keyed } else { CallKind::SandboxProbe };
                wait_until(&format!("upstream {index} serves {name} on replica {route}"), || {
                    let call = self.make_call(route, index, "echo", kind);
                    call.has_reply("ok") || call.has_reply("limit_exhausted")
                });
            }
        }
        wait_until(&format!("the flow rule denies a call of {name}"), || {
            self.make_call(0, 0, "read", CallKind::Plain).has_reply("ok")
                && self.make_call(1, 0, "send", CallKind::Plain).has_reply("flow_denied")
        });
        wait_until(&format!("a call of {name} needs an approval"), || {
            let call = self.make_call(self.number % 2, 0, "publish", CallKind::Plain);
            // A principal has at most 256 pending requests.
            call.has_reply("approval_required") || call.has_reply("storage_quota_exceeded")
        });
        self.reset_routes(self.replicas.ports);
    }

    fn reset_routes(&mut self, ports: [u16; 2]) {
        self.routes = ports.map(|port| (port, PersistentConnection::default()));
    }

    /// An exchanged token is not used on stdio, where each renewal would start a process.
    fn count_upstreams(&self) -> usize {
        if self.credential.uses_token_exchange() { STDIO_UPSTREAM_INDEX } else { UPSTREAMS.len() }
    }

    fn make_call(
        &mut self,
        route: usize,
        upstream_index: usize,
        tool: &'static str,
        kind: CallKind,
    ) -> &RecordedCall {
        let id = self.calls.len() as u64;
        let marker = format!("{:016x}{id:016x}", self.number);
        let revoked_key =
            self.credential.get_revoked_key().filter(|_| kind == CallKind::RevokedKey);
        let build_client = |route: usize| {
            let caller = revoked_key.unwrap_or(self.credential.caller);
            let client = Client::from_port(self.routes[route].0, caller, self.era);
            self.session.iter().fold(client, |client, session| client.with_session(session))
        };
        let params = self.build_params(upstream_index, tool, &marker, kind);
        let mut request = build_client(route).build_request("tools/call", params);
        request["id"] = json!(id);
        let build_post = |route: usize| build_client(route).build_post(&request);
        let send = |route: usize| build_post(route).with_connection(&self.routes[route].1).send();

        let started_at = Instant::now();
        let replies = match kind {
            CallKind::Keyed => {
                let (first, second) = (send(route), send(1 - route));
                vec![first.read_messages(), second.read_messages(), send(route).read_messages()]
            }
            CallKind::Abandoned => {
                let _in_flight = build_post(route).send();
                sleep(Duration::from_millis(self.choose_index("disconnect", 20) as u64));
                Vec::new()
            }
            _ => vec![send(route).read_messages()],
        };
        let call = RecordedCall {
            marker,
            id,
            identity: self.credential.identity.clone(),
            has_revoked_key: revoked_key.is_some(),
            upstream: UPSTREAMS[upstream_index].0,
            tool,
            interval: started_at..Instant::now(),
            replies,
        };
        self.credential.update_subject(self.issuer, call.has_reply("limit_exhausted"));
        self.calls.push_mut(call)
    }

    /// Builds a call whose script echoes the marker, and the account's secret if it has one.
    fn build_params(
        &self,
        upstream_index: usize,
        tool: &str,
        marker: &str,
        kind: CallKind,
    ) -> Value {
        let secret = if self.credential.uses_token_exchange() { "" } else { SECRET };
        let text = format!("{marker} {secret}");
        let mut steps = Vec::new();
        if self.choose_index("progress", 3) == 0 {
            steps.extend([ScriptStep::Progress(text.clone()), ScriptStep::Stderr(text.clone())]);
        }
        steps.push(ScriptStep::SleepMs(self.choose_index("duration", 15) as u64));
        steps.push(if kind == CallKind::SandboxProbe && upstream_index == STDIO_UPSTREAM_INDEX {
            let path = self.replicas.deployment.get_path(UNLISTED_FILE);
            ScriptStep::Shell(format!("echo {marker}; cat '{}'", path.display()))
        } else {
            ScriptStep::SetText(text)
        });
        let mut meta =
            json!({"traceparent": format!("00-{marker}-0000000000000001-01"), "progressToken": 1});
        if kind == CallKind::Keyed {
            meta["mcpizer/idempotencyKey"] = json!(marker);
        }
        let mut arguments = build_script_arguments(&steps);
        arguments["marker"] = json!(marker);
        let name = format!("{}__{tool}", UPSTREAMS[upstream_index].0);
        json!({"name": name, "arguments": arguments, "_meta": meta})
    }

    /// Returns whether the refresh succeeded, or the agent has no OAuth connection.
    fn refresh_tokens(&mut self, route: usize) -> bool {
        let status = self.credential.refresh_tokens(self.routes[route].0);
        self.refresh_statuses.extend(status);
        status.is_none_or(|status| status == 200)
    }

    /// Returns a deterministic pseudo-random number below `bound`.
    fn choose_index(&self, purpose: &str, bound: usize) -> usize {
        let mut hasher = DefaultHasher::new();
        (self.number, self.calls.len(), purpose).hash(&mut hasher);
        usize::try_from(hasher.finish() % bound as u64).unwrap()
    }
}
