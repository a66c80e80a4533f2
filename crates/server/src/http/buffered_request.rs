//! An extractor for a request with a small body, such as a client registration or a form.

use std::net::IpAddr;

use axum::extract::{FromRequest, Request};
use http::request::Parts;
use http::{HeaderMap, Method, StatusCode, Uri};
use mcpizer_credentials::oauth::Form;

use super::SharedState;
use super::request_body::{BodyError, ReadEvent, read_body};
use super::response::{self, Response};
use crate::listener::{BudgetExceeded, BudgetReservation, RequestContext};

/// Large enough for a consent form with 2,000 capabilities.
const MAX_BODY_SIZE: usize = 128 * 1024;

pub(crate) struct BufferedRequest {
    pub(crate) method: Method,
    pub(crate) uri: Uri,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Vec<u8>,
    pub(crate) context: RequestContext,
    /// The peer's address, or the one that a trusted proxy reports.
    pub(crate) client_address: IpAddr,
}

impl BufferedRequest {
    pub(crate) fn parse_query(&self) -> Form {
        Form::parse(self.uri.query().unwrap_or_default().as_bytes())
    }
}

impl FromRequest<SharedState> for BufferedRequest {
    type Rejection = Response;

    async fn from_request(request: Request, state: &SharedState) -> Result<Self, Response> {
        let (Parts { method, uri, headers, mut extensions, .. }, body) = request.into_parts();
        let Some(context) = extensions.remove::<RequestContext>() else {
            return Err(response::build_empty(StatusCode::INTERNAL_SERVER_ERROR));
        };
        let field_sizes = headers.iter().map(|(name, value)| name.as_str().len() + value.len());
        let target_size = uri.path_and_query().map_or(0, |target| target.as_str().len());
        let head_size = target_size + field_sizes.sum::<usize>();
        let mut reservation = BudgetReservation::new(context.is_concurrent);
        let reserve = |bytes: &[u8], event| match event {
            ReadEvent::Waiting => reservation.grow_to(head_size + bytes.len()),
            ReadEvent::Received { .. } => Ok(()),
        };
        let body = read_body(body, MAX_BODY_SIZE, state.body_timeout, reserve)
            .await
            .map_err(|error| build_body_error_response(&error, state))?;
        let client_address = state.proxies.get_client_address(context.peer.address, &headers);
        Ok(Self { method, uri, headers, body, context, client_address })
    }
}

fn build_body_error_response(error: &BodyError<BudgetExceeded>, state: &SharedState) -> Response {
    let (status, description) = match error {
        BodyError::TooLarge => {
            (StatusCode::PAYLOAD_TOO_LARGE, "the request body is larger than 128 KiB".to_owned())
        }
        BodyError::TimedOut => (
            StatusCode::REQUEST_TIMEOUT,
            format!(
                "timed out after {:?} reading the request body (--slow-peer-timeout)",
                state.body_timeout
            ),
        ),
        BodyError::Malformed => {
            (StatusCode::BAD_REQUEST, "the request body is truncated or malformed".to_owned())
        }
        BodyError::Rejected(error) => {
            let status = StatusCode::SERVICE_UNAVAILABLE;
            return response::build_error(status, "temporarily_unavailable", &error.to_string());
        }
    };
    response::build_error(status, "invalid_request", &description)
}
