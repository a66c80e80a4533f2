//! The baseline: nginx as a plain reverse proxy that writes an access log.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Result, ensure};
use tokio::process::Command;

use crate::scenario::{
    ClientTransport, Era, HttpProtocol, LoadSchedule, ScenarioConfig, UpstreamTransport, Workload,
};
use crate::tls::{CERTIFICATE_FILE, KEY_FILE};
use crate::upstream::SECRET;

/// Returns the closest configuration that nginx supports. It has no stdio transport, revision
/// translation or panel, so it relays the client's revision over HTTP.
pub(super) fn find_comparable_config(config: ScenarioConfig) -> ScenarioConfig {
    let era = config.client.get_era();
    let upstream = if config.upstream == UpstreamTransport::Sse {
        UpstreamTransport::Sse
    } else {
        UpstreamTransport::Json(era)
    };
    let workload = match config.workload {
        Workload::Page(_) | Workload::Search { .. } => Workload::Echo,
        workload => workload,
    };
    let schedule = match config.schedule {
        LoadSchedule::ColdStarts { .. } => LoadSchedule::ClosedLoop,
        schedule => schedule,
    };
    ScenarioConfig {
        schedule,
        is_multi_threaded: false,
        client: ClientTransport::Http(era),
        upstream,
        workload,
        distribution: None,
        ..config
    }
}

/// Returns the address that nginx will listen on.
pub(super) fn configure_command(
    command: &mut Command,
    directory: &Path,
    upstream: SocketAddr,
    config: ScenarioConfig,
) -> Result<SocketAddr> {
    // nginx cannot choose a port itself.
    let address = super::find_free_address()?;
    let listen_parameters = match config.protocol {
        HttpProtocol::Http1 => "",
        HttpProtocol::Http1OverTls => "ssl",
        // nginx 1.25.1 deprecates this parameter for a directive that earlier versions reject.
        HttpProtocol::Http2OverTls => "ssl http2",
    };
    let tls_directives = if config.protocol.has_tls() {
        format!(
            "ssl_protocols TLSv1.3; ssl_certificate {CERTIFICATE_FILE}; ssl_certificate_key {KEY_FILE};"
        )
    } else {
        String::new()
    };
    let settings = include_str!("nginx.conf")
        .replace("@ADDRESS@", &address.to_string())
        .replace("@LISTEN_PARAMETERS@", listen_parameters)
        .replace("@TLS_DIRECTIVES@", &tls_directives)
        .replace("@UPSTREAM@", &upstream.to_string())
        .replace("@CONNECTIONS@", &(512 + 3 * config.open_calls).to_string())
        .replace("@IDLE@", &config.open_calls.max(64).to_string())
        .replace("@SECRET@", SECRET);
    fs::write(directory.join("nginx.conf"), settings)?;
    command.arg("-p").arg(directory).args(["-c", "nginx.conf", "-e", "stderr"]);
    Ok(address)
}

pub(super) fn check_access_log(log: &str, config: ScenarioConfig, call_count: usize) -> Result<()> {
    let handshakes = if config.client.get_era() == Era::Legacy { config.open_calls } else { 0 };
    let expected = call_count + handshakes;
    let version = if config.protocol == HttpProtocol::Http2OverTls { "2.0" } else { "1.1" };
    let logged_count = log.matches(&format!(r#""POST /mcp HTTP/{version}" 200"#)).count();
    ensure!(
        logged_count == expected,
        "the access log has {logged_count} responses instead of {expected}"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scenario::Scenario;

    #[test]
    fn check_access_log_requires_one_line_per_call() {
        let log = "127.0.0.1 - - [now] \"POST /mcp HTTP/1.1\" 200 98\n".repeat(2);
        let accepts =
            |call_count| check_access_log(&log, Scenario::Small.get_config(), call_count).is_ok();
        assert_eq!([1, 2, 3].map(accepts), [false, true, false]);
        assert!(check_access_log(&log, Scenario::Http2.get_config(), 2).is_err());
    }
}
