//! TLS termination with rustls: loads and reloads the PEM files, and verifies client certificates.

use std::convert::Infallible;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use sha2::{Digest, Sha256};
use tokio::net::TcpStream;
use tokio::time::sleep;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::crypto::{CryptoProvider, aws_lc_rs};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use tokio_rustls::rustls::server::danger::ClientCertVerifier;
use tokio_rustls::rustls::server::{VerifierBuilderError, WebPkiClientVerifier};
use tokio_rustls::rustls::{self, RootCertStore, ServerConfig};
use tokio_rustls::server::TlsStream;

pub(super) const ALPN_HTTP2: &[u8] = b"h2";
/// The files are polled, which works on every file system and follows replaced symbolic links.
const RELOAD_INTERVAL: Duration = Duration::from_secs(1);

/// The paths of a listener's PEM files.
#[derive(Clone, Debug)]
pub struct TlsFiles {
    /// The server's certificate, followed by its intermediates.
    pub certificate: PathBuf,
    pub private_key: PathBuf,
    /// The CA certificates that client certificates are verified against.
    pub client_ca: Option<PathBuf>,
}

/// Why the TLS files cannot be used. No variant quotes a file, since it may contain the key.
#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error("cannot read {flag} {path}: {source}")]
    Read { flag: &'static str, path: PathBuf, source: io::Error },
    #[error("{flag} {path} must contain one or more certificates in PEM format")]
    CertificateFormat { flag: &'static str, path: PathBuf },
    #[error("--tls-key {path} must contain an unencrypted private key in PEM format")]
    KeyFormat { path: PathBuf },
    #[error("--tls-cert {certificate} and --tls-key {key} are not a usable pair: {source}")]
    KeyPair { certificate: PathBuf, key: PathBuf, source: rustls::Error },
    #[error("--tls-client-ca {path} contains an invalid certificate: {source}")]
    ClientCa { path: PathBuf, source: rustls::Error },
    #[error("cannot verify clients with --tls-client-ca {path}: {source}")]
    ClientVerifier { path: PathBuf, source: VerifierBuilderError },
}

/// A listener's TLS configuration, which follows changes to its files.
pub struct TlsConfig {
    files: TlsFiles,
    current: ArcSwap<LoadedConfig>,
}

/// The configuration built from one version of the files.
struct LoadedConfig {
    acceptor: TlsAcceptor,
    client_verifier: Arc<dyn ClientCertVerifier>,
    files_digest: [u8; 32],
}

struct FileContents {
    certificate: Vec<u8>,
    private_key: Vec<u8>,
    client_ca: Vec<u8>,
}

/// A client's certificate chain, which was verified in the handshake.
pub(crate) struct ClientCertificate {
    leaf: CertificateDer<'static>,
    intermediates: Vec<CertificateDer<'static>>,
    leaf_pem: Arc<str>,
    config: Arc<TlsConfig>,
    handshake_config: Arc<LoadedConfig>,
}

impl TlsConfig {
    /// Reads and validates the files.
    pub async fn load(files: TlsFiles) -> Result<Arc<Self>, TlsError> {
        let loaded = files.build_config(&files.read_contents().await?)?;
        Ok(Arc::new(Self { files, current: ArcSwap::from_pointee(loaded) }))
    }

    /// Applies each change of the files. Unusable files leave the previous configuration in use.
    pub(crate) async fn watch_files(&self) -> Infallible {
        let mut last_error = None;
        loop {
            sleep(RELOAD_INTERVAL).await;
            let error = self.reload_if_changed().await.err().map(|error| error.to_string());
            if let Some(error) = error.as_ref().filter(|_| error != last_error) {
                tracing::warn!(%error, "cannot reload the TLS files; keeping the previous ones");
            }
            last_error = error;
        }
    }

    async fn reload_if_changed(&self) -> Result<(), TlsError> {
        let contents = self.files.read_contents().await?;
        if contents.compute_digest() != self.current.load().files_digest {
            self.current.store(Arc::new(self.files.build_config(&contents)?));
            tracing::info!("reloaded the TLS files");
        }
        Ok(())
    }

    /// Performs the handshake. Also returns the client's certificate, if it has sent one.
    pub(super) async fn accept_connection(
        self: &Arc<Self>,
        socket: TcpStream,
    ) -> io::Result<(TlsStream<TcpStream>, Option<ClientCertificate>)> {
        let handshake_config = self.current.load_full();
        let stream = handshake_config.acceptor.accept(socket).await?;
        let chain = stream.get_ref().1.peer_certificates().and_then(<[_]>::split_first);
        let certificate = chain.map(|(leaf, intermediates)| {
            let base64 = BASE64.encode(leaf);
            let pem = format!("-----BEGIN CERTIFICATE-----\n{base64}\n-----END CERTIFICATE-----\n");
            ClientCertificate {
                leaf: leaf.clone(),
                intermediates: intermediates.to_vec(),
                leaf_pem: pem.into(),
                config: Arc::clone(self),
                handshake_config,
            }
        });
        Ok((stream, certificate))
    }
}

impl ClientCertificate {
    /// Returns the certificate as PEM, unless the client CA has changed and now rejects it.
    pub(crate) fn get_trusted_pem(&self) -> Option<Arc<str>> {
        let current = self.config.current.load();
        let is_trusted = Arc::ptr_eq(&current, &self.handshake_config)
            || (current.client_verifier)
                .verify_client_cert(&self.leaf, &self.intermediates, UnixTime::now())
                .is_ok();
        is_trusted.then(|| Arc::clone(&self.leaf_pem))
    }
}

impl FileContents {
    fn compute_digest(&self) -> [u8; 32] {
        let digests = [&self.certificate, &self.private_key, &self.client_ca].map(Sha256::digest);
        Sha256::digest(digests.concat()).into()
    }
}

impl TlsFiles {
    async fn read_contents(&self) -> Result<FileContents, TlsError> {
        Ok(FileContents {
            certificate: read_file("--tls-cert", &self.certificate).await?,
            private_key: read_file("--tls-key", &self.private_key).await?,
            client_ca: match &self.client_ca {
                Some(path) => read_file("--tls-client-ca", path).await?,
                None => Vec::new(),
            },
        })
    }

    fn build_config(&self, contents: &FileContents) -> Result<LoadedConfig, TlsError> {
        let provider = Arc::new(aws_lc_rs::default_provider());
        let chain = parse_certificates("--tls-cert", &self.certificate, &contents.certificate)?;
        let key = PrivateKeyDer::from_pem_slice(&contents.private_key)
            .map_err(|_| TlsError::KeyFormat { path: self.private_key.clone() })?;
        let client_verifier = match &self.client_ca {
            Some(path) => build_client_verifier(path, &contents.client_ca, Arc::clone(&provider))?,
            None => WebPkiClientVerifier::no_client_auth(),
        };
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map(|builder| builder.with_client_cert_verifier(Arc::clone(&client_verifier)))
            .and_then(|builder| builder.with_single_cert(chain, key))
            .map_err(|source| TlsError::KeyPair {
                certificate: self.certificate.clone(),
                key: self.private_key.clone(),
                source,
            })?;
        config.alpn_protocols = [ALPN_HTTP2, b"http/1.1", b"http/1.0"].map(Vec::from).into();
        let acceptor = TlsAcceptor::from(Arc::new(config));
        Ok(LoadedConfig { acceptor, client_verifier, files_digest: contents.compute_digest() })
    }
}

async fn read_file(flag: &'static str, path: &Path) -> Result<Vec<u8>, TlsError> {
    tokio::fs::read(path).await.map_err(|source| TlsError::Read { flag, path: path.into(), source })
}

fn parse_certificates(
    flag: &'static str,
    path: &Path,
    pem: &[u8],
) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    let certificates: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
    (certificates.ok().filter(|certificates| !certificates.is_empty()))
        .ok_or_else(|| TlsError::CertificateFormat { flag, path: path.into() })
}

/// Builds a verifier that also admits clients without a certificate, which use a key or a token.
fn build_client_verifier(
    path: &Path,
    pem: &[u8],
    provider: Arc<CryptoProvider>,
) -> Result<Arc<dyn ClientCertVerifier>, TlsError> {
    let mut roots = RootCertStore::empty();
    for certificate in parse_certificates("--tls-client-ca", path, pem)? {
        roots
            .add(certificate)
            .map_err(|source| TlsError::ClientCa { path: path.into(), source })?;
    }
    WebPkiClientVerifier::builder_with_provider(Arc::new(roots), provider)
        .allow_unauthenticated()
        .build()
        .map_err(|source| TlsError::ClientVerifier { path: path.into(), source })
}
