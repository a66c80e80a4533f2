//! A client's connection to the relay, in each HTTP protocol.

use std::net::SocketAddr;

use anyhow::Result;
use bytes::Bytes;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper::header::{HOST, HeaderValue};
use hyper::{Request, Response, Uri};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

use crate::scenario::HttpProtocol;
use crate::tls;

pub(super) enum HttpConnection {
    Http1 { sender: http1::SendRequest<Full<Bytes>>, host: HeaderValue },
    Http2 { sender: http2::SendRequest<Full<Bytes>>, uri: Uri },
}

impl HttpConnection {
    pub(super) async fn connect(address: SocketAddr, protocol: HttpProtocol) -> Result<Self> {
        let stream = connect_socket(address).await?;
        let sender = match protocol {
            HttpProtocol::Http1 => start_http1(stream).await?,
            HttpProtocol::Http1OverTls => {
                start_http1(tls::perform_handshake(stream, "http/1.1").await?).await?
            }
            HttpProtocol::Http2OverTls => {
                let stream = TokioIo::new(tls::perform_handshake(stream, "h2").await?);
                let (sender, connection) = http2::handshake(TokioExecutor::new(), stream).await?;
                tokio::spawn(connection);
                return Ok(Self::Http2 { sender, uri: format!("https://{address}/mcp").parse()? });
            }
        };
        Ok(Self::Http1 { sender, host: address.to_string().parse()? })
    }

    /// Returns another handle to this connection, if its protocol multiplexes requests.
    pub(super) fn try_clone(&self) -> Option<Self> {
        match self {
            Self::Http1 { .. } => None,
            Self::Http2 { sender, uri } => {
                Some(Self::Http2 { sender: sender.clone(), uri: uri.clone() })
            }
        }
    }

    /// Sends `request` to `/mcp`.
    pub(super) async fn send_request(
        &mut self,
        mut request: Request<Full<Bytes>>,
    ) -> hyper::Result<Response<Incoming>> {
        match self {
            Self::Http1 { sender, host } => {
                *request.uri_mut() = Uri::from_static("/mcp");
                request.headers_mut().insert(HOST, host.clone());
                sender.ready().await?;
                sender.send_request(request).await
            }
            Self::Http2 { sender, uri } => {
                request.uri_mut().clone_from(uri);
                sender.ready().await?;
                sender.send_request(request).await
            }
        }
    }
}

/// Opens a plaintext HTTP/1.1 connection.
pub(crate) async fn open_connection(
    address: SocketAddr,
) -> Result<http1::SendRequest<Full<Bytes>>> {
    start_http1(connect_socket(address).await?).await
}

async fn connect_socket(address: SocketAddr) -> Result<TcpStream> {
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

async fn start_http1(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) -> Result<http1::SendRequest<Full<Bytes>>> {
    let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    Ok(sender)
}
