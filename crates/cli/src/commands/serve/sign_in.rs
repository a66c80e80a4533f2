//! The flags of the gateway's own OAuth server.

use std::time::Duration;

use clap::builder::BoolishValueParser;
use mcpizer_http_client::is_loopback;
use mcpizer_runtime::SignInConfig;

use super::flags::{parse_duration_or_zero, parse_http_url};

#[derive(clap::Args)]
#[command(next_help_heading = "Sign-in (SSO and OAuth)")]
pub(crate) struct SignInArgs {
    /// The grace period in which a used refresh token still works; 0 allows one use
    #[arg(long, env = "MCPIZER_REFRESH_GRACE", value_name = "DURATION", default_value = "2m", value_parser = parse_duration_or_zero)]
    refresh_grace: Duration,
    /// Accept the client whose id is this URL, and fetch its metadata from there; repeat for several
    #[arg(long, env = "MCPIZER_CLIENT_METADATA", value_name = "URL", value_delimiter = ',', value_parser = parse_client_id)]
    client_metadata: Vec<String>,
    /// Do not advertise `iss` in the metadata, for clients that then drop it; it is still sent
    #[arg(long, env = "MCPIZER_UNANNOUNCED_ISS", value_parser = BoolishValueParser::new())]
    unannounced_iss: bool,
}

impl SignInArgs {
    pub(super) fn to_config(&self) -> SignInConfig {
        SignInConfig {
            refresh_grace: self.refresh_grace,
            client_metadata_urls: self.client_metadata.clone(),
            advertises_iss: !self.unannounced_iss,
        }
    }
}

/// Returns the id unnormalized, since client ids are compared as strings.
fn parse_client_id(text: &str) -> Result<String, &'static str> {
    let url = parse_http_url(text.trim())
        .ok()
        .filter(|url| url.path() != "/" && url.fragment().is_none());
    (url.filter(|url| url.scheme() == "https" || is_loopback(url)).map(|_| text.trim().to_owned()))
        .ok_or("expected a client id that is an https:// URL with a path")
}
