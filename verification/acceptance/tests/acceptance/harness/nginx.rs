//! An nginx process with one `server` block.

use std::fs;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use super::browser_client::find_unused_port;
use super::event_log::wait_until;
use super::peers::find_nginx;
use super::process::Process;

const CONFIG_TEMPLATE: &str = "
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {}
http {
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    @SERVER_BLOCK@
}";

/// Starts nginx, and waits until it listens. Paths in `server_block` are relative to `directory`.
#[track_caller]
pub(super) fn start_nginx(directory: &Path, server_block: &str) -> Process {
    let config = CONFIG_TEMPLATE.replace("@SERVER_BLOCK@", server_block);
    fs::write(directory.join("nginx.conf"), config).unwrap();
    let mut command = Command::new(find_nginx());
    command.arg("-p").arg(directory).args(["-c", "nginx.conf", "-e", "stderr"]);
    let process = Process::spawn(&mut command);
    // nginx writes the PID file after it has opened its listening sockets.
    wait_until("nginx listens", || directory.join("nginx.pid").exists());
    process
}

/// An nginx reverse proxy.
pub(crate) struct ReverseProxy {
    pub(crate) port: u16,
    _process: Process,
    _directory: TempDir,
}

impl ReverseProxy {
    /// Uses the default settings. `read_timeout` is in nginx's syntax, such as `20s`.
    #[track_caller]
    pub(crate) fn start(target_port: u16, read_timeout: &str) -> Self {
        let (directory, port) = (TempDir::new().unwrap(), find_unused_port());
        let server_block = format!(
            "server {{
                listen 127.0.0.1:{port};
                location / {{
                    proxy_pass http://127.0.0.1:{target_port};
                    proxy_read_timeout {read_timeout};
                }}
            }}"
        );
        Self { port, _process: start_nginx(directory.path(), &server_block), _directory: directory }
    }

    /// Balances between `target_ports`, with the settings of the manual's rolling restarts.
    #[track_caller]
    pub(crate) fn start_balancer(target_ports: &[u16]) -> Self {
        let (directory, port) = (TempDir::new().unwrap(), find_unused_port());
        let servers =
            target_ports.iter().map(|port| format!("server 127.0.0.1:{port} max_fails=0;"));
        let servers: String = Vec::from_iter(servers).concat();
        let server_block = format!(
            "upstream gateways {{ {servers} keepalive 32; }}
            server {{
                listen 127.0.0.1:{port};
                location / {{
                    proxy_pass http://gateways;
                    proxy_http_version 1.1;
                    proxy_set_header Connection '';
                    proxy_set_header Host $http_host;
                }}
            }}"
        );
        Self { port, _process: start_nginx(directory.path(), &server_block), _directory: directory }
    }
}
