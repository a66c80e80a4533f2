//! The load generator, which verifies every response.

mod connection;
mod http;
mod schedule;
mod script;
mod stdio;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::process::Child;
use tokio::time::timeout;

use self::connection::HttpConnection;
pub(crate) use self::connection::open_connection;
use self::http::HttpCaller;
use self::script::RequestScript;
pub(crate) use self::script::format_text;
use crate::connections::BrowserSession;
use crate::panel::PageCheck;
use crate::scenario::{CredentialKind, LoadSchedule, ScenarioConfig};
use crate::{issuer, personal_accounts};

/// The caller's key.
pub(crate) const KEY: &str = "bench-key-N5wK8eRt2YbG7uDa4MqX9jLp3VsC";

/// The response timeout, after which the relay counts as hung.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) enum LoadGenerator {
    Http(Vec<HttpCaller>, LoadSchedule),
    Stdio(Box<stdio::StdioCaller>),
    Page(BrowserSession, PageCheck),
}

impl LoadGenerator {
    /// Opens the HTTP connections. `prefix` is the relay's prefix for tool names.
    pub(crate) async fn connect_http(
        address: SocketAddr,
        config: ScenarioConfig,
        prefix: &str,
        key: &str,
    ) -> Result<Self> {
        let script = RequestScript::new(config.workload, config.client.get_era(), prefix);
        let build_header = |user_index| {
            let credential = match config.credential {
                CredentialKind::Key
                | CredentialKind::ApiKey
                | CredentialKind::Connection { .. } => key.to_owned(),
                CredentialKind::Tokens(_)
                | CredentialKind::PersonalAccounts
                | CredentialKind::Exchange
                | CredentialKind::Assertion => {
                    issuer::sign_token(&personal_accounts::format_subject(user_index))?
                }
            };
            Ok(format!("Bearer {credential}").parse()?)
        };
        let credentials: Arc<[_]> =
            (0..config.count_callers()).map(build_header).collect::<Result<_>>()?;
        let mut callers = Vec::<HttpCaller>::new();
        for _ in 0..config.open_calls {
            let connection = match callers.first().and_then(|caller| caller.connection.try_clone())
            {
                Some(connection) => connection,
                None => {
                    timeout(TIMEOUT, HttpConnection::connect(address, config.protocol)).await??
                }
            };
            let caller = HttpCaller::initialize(
                connection,
                &credentials,
                script.clone(),
                config.distribution,
            );
            callers.push(timeout(TIMEOUT, caller).await??);
        }
        Ok(Self::Http(callers, config.schedule))
    }

    pub(crate) fn attach_stdio(
        relay: &mut Child,
        config: ScenarioConfig,
        prefix: &str,
    ) -> Result<Self> {
        let script = RequestScript::new(config.workload, config.client.get_era(), prefix);
        Ok(Self::Stdio(Box::new(stdio::StdioCaller::attach(relay, script, config.open_calls)?)))
    }

    /// Sends calls for `duration`, waits for the last responses, and returns every call's latency.
    pub(crate) async fn run_for(&mut self, duration: Duration) -> Result<Vec<Duration>> {
        timeout(duration + TIMEOUT, self.send_calls(duration))
            .await
            .with_context(|| format!("a call got no response within {TIMEOUT:?}"))?
    }

    async fn send_calls(&mut self, duration: Duration) -> Result<Vec<Duration>> {
        let deadline = Instant::now() + duration;
        match self {
            Self::Stdio(caller) => caller.run_until(deadline).await,
            Self::Page(session, check) => load_pages_until(session, check, deadline).await,
            Self::Http(callers, LoadSchedule::ClosedLoop) => {
                schedule::run_closed_loop(callers, duration).await
            }
            Self::Http(callers, LoadSchedule::OpenLoop) => {
                schedule::run_open_loop(callers, duration).await
            }
            Self::Http(callers, LoadSchedule::ColdStarts { server_count }) => {
                schedule::run_cold_starts(callers, *server_count).await
            }
        }
    }
}

async fn load_pages_until(
    session: &mut BrowserSession,
    check: &PageCheck,
    deadline: Instant,
) -> Result<Vec<Duration>> {
    let mut latencies = Vec::new();
    while let sent_at = Instant::now()
        && sent_at < deadline
    {
        check.load_page(session).await?;
        latencies.push(sent_at.elapsed());
    }
    Ok(latencies)
}
