//! The flags for terminating TLS in the gateway.

use std::path::PathBuf;

use clap::ValueHint;

#[derive(clap::Args)]
pub(crate) struct TlsArgs {
    /// Serve HTTPS with this PEM certificate chain; it is reloaded when it changes
    #[arg(long = "tls-cert", env = "MCPIZER_TLS_CERT", value_name = "FILE", value_hint = ValueHint::FilePath, requires = "private_key", help_heading = "HTTP")]
    pub(super) certificate: Option<PathBuf>,
    /// The PEM private key of --tls-cert
    #[arg(long = "tls-key", env = "MCPIZER_TLS_KEY", hide_env_values = true, value_name = "FILE", value_hint = ValueHint::FilePath, requires = "certificate", help_heading = "HTTP")]
    pub(super) private_key: Option<PathBuf>,
    /// Verify client certificates against these PEM CA certificates, for `mtls` issuers
    #[arg(long = "tls-client-ca", env = "MCPIZER_TLS_CLIENT_CA", value_name = "FILE", value_hint = ValueHint::FilePath, requires = "certificate", help_heading = "HTTP")]
    pub(super) client_ca: Option<PathBuf>,
}
