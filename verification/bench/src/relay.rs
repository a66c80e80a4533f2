//! The program under measurement, between the load and the upstream.

mod gateway;
mod nginx;

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;
use std::{fmt, io};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ValueEnum;
use mcpizer_test_redis::Redis;
use tempfile::TempDir;
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};

use crate::connections::{self, BrowserSession};
use crate::kernel::{CoreAssignment, ProcessHandle};
use crate::load::{KEY, LoadGenerator, TIMEOUT};
use crate::scenario::{ClientTransport, CredentialKind, Recorder, ScenarioConfig, Workload};
use crate::upstream::http::UpstreamServer;
use crate::{panel, tls};

const AUDIT_FILE: &str = "audit.jsonl";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum RelayKind {
    Nginx,
    Mcpizer,
}

impl fmt::Display for RelayKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Nginx => "nginx",
            Self::Mcpizer => "mcpizer",
        })
    }
}

pub(crate) struct RelayProgram {
    pub(crate) kind: RelayKind,
    pub(crate) program: PathBuf,
}

/// A running relay. Dropping it kills the process and removes its files.
pub(crate) struct Relay {
    kind: RelayKind,
    /// For nginx, the closest configuration that it supports.
    pub(crate) config: ScenarioConfig,
    program: PathBuf,
    child: Child,
    /// Preassigned for nginx. The gateway logs its address instead.
    address: Option<SocketAddr>,
    /// The static key, or the API key that was created for this round.
    key: String,
    directory: TempDir,
    _upstream: UpstreamServer,
    _redis: Option<Redis>,
}

impl Relay {
    pub(crate) async fn start(
        relay_program: &RelayProgram,
        config: ScenarioConfig,
        cores: CoreAssignment,
    ) -> Result<Self> {
        let kind = relay_program.kind;
        let config =
            if kind == RelayKind::Nginx { nginx::find_comparable_config(config) } else { config };
        let upstream = UpstreamServer::start(config.upstream)?;
        let directory = TempDir::with_prefix("mcpizer-bench-")?;
        if config.protocol.has_tls() {
            tls::write_certificate_files(directory.path())?;
        }

        let mut command =
            cores.build_relay_command(&relay_program.program, config.is_multi_threaded);
        let (mut redis, mut key) = (None, KEY.to_owned());
        let address = match kind {
            RelayKind::Nginx => Some(nginx::configure_command(
                &mut command,
                directory.path(),
                upstream.address,
                config,
            )?),
            RelayKind::Mcpizer => {
                gateway::configure_command(
                    &mut command,
                    directory.path(),
                    upstream.address,
                    config,
                    cores,
                )
                .await?;
                redis = gateway::configure_counters(config.counters, &mut command)?;
                if config.credential == CredentialKind::ApiKey {
                    key = gateway::create_api_key(&relay_program.program, directory.path()).await?;
                }
                if config.recorder == Recorder::Store {
                    command.arg("--recorder=store");
                } else if config.recorder == Recorder::File {
                    // Prevents rotation, however long the round is.
                    command.args(["--recorder=file", "--audit-max-bytes=16GiB", "--audit-file"]);
                    command.arg(directory.path().join(AUDIT_FILE));
                }
                None
            }
        };
        let log = File::options().create(true).append(true).open(get_log_path(directory.path()))?;
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log).spawn()?;
        let program = relay_program.program.clone();
        Ok(Self {
            kind,
            config,
            program,
            child,
            address,
            key,
            directory,
            _upstream: upstream,
            _redis: redis,
        })
    }

    pub(crate) async fn connect_load(&mut self) -> Result<LoadGenerator> {
        let prefix = if self.kind == RelayKind::Mcpizer { gateway::PREFIX } else { "" };
        if let ClientTransport::Stdio = self.config.client {
            return LoadGenerator::attach_stdio(&mut self.child, self.config, prefix);
        }
        let address = timeout(TIMEOUT, self.wait_for_address())
            .await
            .with_context(|| format!("the relay did not listen within {TIMEOUT:?}"))??;
        let (RelayKind::Mcpizer, CredentialKind::Connection { stored }) =
            (self.kind, self.config.credential)
        else {
            return LoadGenerator::connect_http(address, self.config, prefix, &self.key).await;
        };
        let mut session = BrowserSession::sign_in(address).await?;
        let token = session.create_connections().await?;
        connections::populate_store(&gateway::get_store_path(self.directory.path()), stored)
            .await?;
        let Workload::Page(page) = self.config.workload else {
            return LoadGenerator::connect_http(address, self.config, prefix, &token).await;
        };
        // The gateway may have closed the idle socket while the store was filled.
        let mut session = session.clone_session().await?;
        let check = panel::prepare_page(&mut session, page, stored).await?;
        Ok(LoadGenerator::Page(session, check))
    }

    /// Polls the log file, because reading a pipe would use CPU on the load generator's core.
    async fn wait_for_address(&mut self) -> Result<SocketAddr> {
        loop {
            if let Some(status) = self.child.try_wait()? {
                bail!("the relay exited during startup with {status}");
            }
            if let Some(address) =
                self.address.or(gateway::parse_listening_address(&self.read_log()?))
                && tokio::net::TcpStream::connect(address).await.is_ok()
            {
                return Ok(address);
            }
            sleep(Duration::from_millis(10)).await;
        }
    }

    pub(crate) fn get_process(&self) -> Result<ProcessHandle> {
        self.child.id().map(ProcessHandle).context("the relay has already exited")
    }

    /// Stops the relay, and checks that it logged each of the `call_count`.
    pub(crate) async fn stop_and_check_log(mut self, call_count: usize) -> Result<()> {
        self.get_process()?.terminate_process()?;
        let status = timeout(TIMEOUT, self.child.wait())
            .await
            .with_context(|| format!("the relay did not exit within {TIMEOUT:?} of SIGTERM"))??;
        ensure!(status.success(), self.add_log_tail(&anyhow!("the relay exited with {status}")));
        match self.kind {
            RelayKind::Nginx => nginx::check_access_log(&self.read_log()?, self.config, call_count),
            RelayKind::Mcpizer if self.config.recorder == Recorder::Store => {
                let store =
                    format!("sqlite:{}", gateway::get_store_path(self.directory.path()).display());
                let mut export = Command::new(&self.program);
                export.args(["audit", "search", "--format=jsonl", "--store", &store]);
                // Each result is nested in its decision, so move it to a line of its own.
                let records = String::from_utf8(export.output().await?.stdout)?
                    .replace(r#","result":"#, "}\n")
                    .replace("}}\n", "}\n");
                gateway::check_audit(&records, self.config.workload, call_count)
            }
            RelayKind::Mcpizer if self.config.recorder == Recorder::File => {
                let records = fs::read_to_string(self.directory.path().join(AUDIT_FILE))?;
                gateway::check_audit(&records, self.config.workload, call_count)
            }
            RelayKind::Mcpizer => {
                gateway::check_audit(&self.read_log()?, self.config.workload, call_count)
            }
        }
    }

    /// Appends the last lines of the relay's log, which is about to be deleted, to `error`.
    pub(crate) fn add_log_tail(&self, error: &anyhow::Error) -> anyhow::Error {
        let log = self.read_log().unwrap_or_default();
        let mut last_lines: Vec<_> = log.lines().rev().take(20).collect();
        last_lines.reverse();
        anyhow!("{error:#}\n\nThe last lines of the relay's log:\n{}", last_lines.join("\n"))
    }

    fn read_log(&self) -> io::Result<String> {
        fs::read_to_string(get_log_path(self.directory.path()))
    }
}

fn find_free_address() -> io::Result<SocketAddr> {
    TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()
}

fn get_log_path(directory: &Path) -> PathBuf {
    directory.join("relay.log")
}
