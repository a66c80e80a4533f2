//! Tool search: responds to `search_tools`, and unwraps the calls of the other two tools.

use std::sync::Arc;

use http::StatusCode;
use mcpizer_gateway::LimitedResource;
use mcpizer_protocol::{Id, Method, Object, Request, Revision, RpcError, bridge, json, meta};
use mcpizer_runtime::ToolListMode;
use mcpizer_tool_search::{
    CallWrapper, SearchQuery, SearchRequest, SearchRequestError, build_search_result,
};
use tokio::task::spawn_blocking;

use super::{McpClient, RpcResponse};

/// What remains to do for a call of one of the three tools.
pub(super) enum SearchAction {
    /// The request is now that of the real tool.
    RunUnwrapped(CallWrapper),
    Respond(Box<Result<SearchQuery, SearchRequestError>>),
}

impl McpClient {
    /// Parses `request`, if the client uses tool search and calls one of the three tools.
    pub(super) fn parse_search_request(
        &self,
        request: &Request,
    ) -> Option<Result<SearchRequest, SearchRequestError>> {
        (self.tool_list_mode == ToolListMode::Search && request.method == Method::CallTool.as_str())
            .then(|| SearchRequest::parse(&request.params))?
    }

    pub(super) async fn handle_search(
        self: Arc<Self>,
        id: Id,
        query: Result<SearchQuery, SearchRequestError>,
        revision: Revision,
    ) -> RpcResponse {
        let build_response = |result| {
            let result = bridge::adapt_result(result, Method::CallTool, revision);
            RpcResponse::new(Some(&id), &Ok(result), StatusCode::OK)
        };
        let query = match query {
            Ok(query) => query,
            Err(error) => return build_response(build_argument_error(&error)),
        };
        let _permit = match self.caller.limiter.try_acquire(LimitedResource::Call) {
            Ok(permit) => permit,
            Err(error) => return RpcResponse::from_overload(Some(&id), &error),
        };
        let is_index_built = self.caller.is_search_index_built();
        let mut reservation = self.caller.limiter.reserve_memory();
        let search_tools =
            move || self.caller.search_tools(&query, revision, self.server.search_model.as_ref());
        // Building the index would delay the other calls on this thread.
        let definitions =
            if is_index_built { Ok(search_tools()) } else { spawn_blocking(search_tools).await };
        let Ok(definitions) = definitions else {
            let error = RpcError::new(RpcError::INTERNAL, "Building the search index failed");
            return RpcResponse::new(Some(&id), &Err(error), StatusCode::OK);
        };
        let response = build_response(build_search_result(&definitions));
        match reservation.try_grow(response.text.len()) {
            Ok(()) => RpcResponse { reservation, ..response },
            Err(error) => RpcResponse::from_overload(Some(&id), &error),
        }
    }
}

/// Rewrites a wrapped call in `request` to a call of the real tool. Its `_meta` and its input
/// responses stay, so progress, idempotency keys and rounds work as in a direct call.
pub(super) fn unwrap_request(
    request: &mut Request,
    search_request: Result<SearchRequest, SearchRequestError>,
) -> SearchAction {
    match search_request {
        Ok(SearchRequest::Call { wrapper, name, arguments_json }) => {
            request.params.set("name", json::quote_string(&name));
            request.params.set("arguments", arguments_json);
            SearchAction::RunUnwrapped(wrapper)
        }
        Ok(SearchRequest::Search(query)) => SearchAction::Respond(Box::new(Ok(query))),
        Err(error) => SearchAction::Respond(Box::new(Err(error))),
    }
}

/// Returns `error` as a tool result, so that the model reads it.
fn build_argument_error(error: &SearchRequestError) -> Object {
    let refusal = Object::default().with_text("code", "invalid_arguments");
    let meta = Object::default().with(meta::REFUSAL, refusal.to_json());
    bridge::build_tool_error(&error.to_string()).with("_meta", meta.to_json())
}
