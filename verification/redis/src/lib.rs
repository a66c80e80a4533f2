//! A real Redis or Valkey on loopback, which `verification/get-peers redis` installs.

use std::fs;
use std::io::{self, BufRead, BufReader};
use std::net::{Ipv4Addr, TcpListener};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail};
use redis::FromRedisValue;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

/// The password of every server. It contains characters that a URL must escape.
pub const PASSWORD: &str = "redis/password@4e7b90c2d15a";
pub const PASSWORD_IN_URL: &str = "redis%2Fpassword%404e7b90c2d15a";

const PROGRAM: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../.peers/bin/redis-server");
const TLS_SETTINGS: &str =
    "--tls-cert-file certificate.pem --tls-key-file key.pem --tls-auth-clients no";

#[derive(Clone, Copy, PartialEq, Eq)]
enum ServerMode {
    Plain,
    Tls,
    Persistent,
}

/// A running server. Dropping it kills the process.
pub struct Redis {
    child: Child,
    port: u16,
    mode: ServerMode,
    directory: TempDir,
}

impl Redis {
    pub fn start() -> Result<Self> {
        Self::start_on_free_port(TempDir::new()?, ServerMode::Plain)
    }

    /// Starts a server that writes each change to a file before it responds, so that a restart
    /// loses no data.
    pub fn start_persistent() -> Result<Self> {
        Self::start_on_free_port(TempDir::new()?, ServerMode::Persistent)
    }

    /// Starts a TLS-only server with this PEM certificate and key.
    pub fn start_with_tls(certificate: &str, key: &str) -> Result<Self> {
        let directory = TempDir::new()?;
        fs::write(directory.path().join("certificate.pem"), certificate)?;
        fs::write(directory.path().join("key.pem"), key)?;
        Self::start_on_free_port(directory, ServerMode::Tls)
    }

    /// Starts a server with retries: Redis cannot bind port 0, and another process may take the
    /// chosen port first.
    fn start_on_free_port(directory: TempDir, mode: ServerMode) -> Result<Self> {
        let mut remaining_attempts = 5;
        loop {
            let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
            match launch_server(&directory, port, mode) {
                Ok(child) => return Ok(Self { child, port, mode, directory }),
                Err(error) if remaining_attempts == 0 => return Err(error),
                Err(_) => remaining_attempts -= 1,
            }
        }
    }

    /// Returns the URL, with the password and without a database number.
    pub fn get_url(&self) -> String {
        let scheme = if self.mode == ServerMode::Tls { "rediss" } else { "redis" };
        format!("{scheme}://:{PASSWORD_IN_URL}@{}", self.get_address())
    }

    pub fn get_address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    /// Runs one command, whose arguments are separated by spaces, on a server without TLS.
    pub fn send_command<T: FromRedisValue>(&self, command: &str) -> Result<T> {
        let mut connection = redis::Client::open(self.get_url())?.get_connection()?;
        Ok(redis::Cmd::new().arg(command.split(' ').collect::<Vec<_>>()).query(&mut connection)?)
    }

    /// Suspends the server with SIGSTOP. Its connections stay open.
    pub fn suspend_server(&self) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.child), Signal::STOP)?)
    }

    pub fn resume_server(&self) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.child), Signal::CONT)?)
    }

    pub fn kill_server(&mut self) -> Result<()> {
        self.child.kill()?;
        self.child.wait()?;
        Ok(())
    }

    /// Restarts the server on the same port. Only a persistent one retains its data.
    pub fn restart_server(&mut self) -> Result<()> {
        self.kill_server()?;
        self.child = launch_server(&self.directory, self.port, self.mode)?;
        Ok(())
    }
}

impl Drop for Redis {
    fn drop(&mut self) {
        drop(self.kill_server());
    }
}

fn launch_server(directory: &TempDir, port: u16, mode: ServerMode) -> Result<Child> {
    let settings = match mode {
        ServerMode::Plain => format!("--port {port}"),
        ServerMode::Tls => format!("--port 0 --tls-port {port} {TLS_SETTINGS}"),
        ServerMode::Persistent => format!("--port {port} --appendonly yes --appendfsync no"),
    };
    let mut child = Command::new(PROGRAM)
        .args(["--bind", "127.0.0.1", "--save", "", "--requirepass", PASSWORD])
        .args(settings.split(' '))
        .current_dir(directory)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()
        .context("cannot start Redis: run `verification/get-peers redis`")?;
    let mut output = BufReader::new(child.stdout.take().context("Redis has no stdout pipe")?);
    let mut log = String::new();
    while !log.contains("Ready to accept connections") {
        if output.read_line(&mut log)? == 0 {
            bail!("Redis exited with {}:\n{log}", child.wait()?);
        }
    }
    std::thread::spawn(move || io::copy(&mut output, &mut io::sink()));
    Ok(child)
}
