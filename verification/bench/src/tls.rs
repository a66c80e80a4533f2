//! The certificate that both relays serve, and a client that offers a single cipher suite.

use std::fs;
use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result, ensure};
use rcgen::{CertifiedKey, KeyPair};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::crypto::{CryptoProvider, aws_lc_rs};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, version};

pub(crate) const CERTIFICATE_FILE: &str = "certificate.pem";
pub(crate) const KEY_FILE: &str = "key.pem";

/// Returns the self-signed ECDSA P-256 certificate of this process.
fn get_certified_key() -> Result<&'static CertifiedKey<KeyPair>> {
    static CERTIFIED_KEY: LazyLock<Option<CertifiedKey<KeyPair>>> = LazyLock::new(|| {
        rcgen::generate_simple_self_signed([Ipv4Addr::LOCALHOST.to_string()]).ok()
    });
    CERTIFIED_KEY.as_ref().context("cannot generate a self-signed certificate")
}

/// Writes [`CERTIFICATE_FILE`] and [`KEY_FILE`] into `directory`.
pub(crate) fn write_certificate_files(directory: &Path) -> Result<()> {
    let CertifiedKey { cert, signing_key } = get_certified_key()?;
    fs::write(directory.join(CERTIFICATE_FILE), cert.pem())?;
    Ok(fs::write(directory.join(KEY_FILE), signing_key.serialize_pem())?)
}

/// Performs a TLS 1.3 handshake with AES-128-GCM. Fails unless the server selects `alpn_protocol`.
pub(crate) async fn perform_handshake(
    stream: TcpStream,
    alpn_protocol: &str,
) -> Result<TlsStream<TcpStream>> {
    let provider = CryptoProvider {
        cipher_suites: vec![aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256],
        ..aws_lc_rs::default_provider()
    };
    let mut roots = RootCertStore::empty();
    roots.add(get_certified_key()?.cert.der().clone())?;
    let mut config = ClientConfig::builder_with_provider(Arc::new(provider))
        .with_protocol_versions(&[&version::TLS13])?
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.alpn_protocols = vec![alpn_protocol.into()];
    let server_name = stream.peer_addr()?.ip().into();
    let stream = TlsConnector::from(Arc::new(config)).connect(server_name, stream).await?;
    ensure!(
        stream.get_ref().1.alpn_protocol() == Some(alpn_protocol.as_bytes()),
        "the relay did not select the ALPN protocol `{alpn_protocol}`"
    );
    Ok(stream)
}
