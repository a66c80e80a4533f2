//! The handlers of the MCP methods.

use std::pin::pin;
use std::sync::{Arc, LazyLock};

use http::StatusCode;
use mcpizer_gateway::{Caller, SubscribeError};
use mcpizer_mcp_client::MemoryReservation;
use mcpizer_protocol::message::RpcOutcome;
use mcpizer_protocol::{
    ClientContext, Id, ListKind, LogLevel, Method, Object, Request, Revision, RpcError, apps,
    bridge, meta,
};
use mcpizer_runtime::ToolListMode;

use super::search::SearchAction;
use super::{ClientSession, McpClient, RpcResponse};

/// The server's capabilities. They are constant, so that no policy reload invalidates them.
static CAPABILITIES: LazyLock<String> = LazyLock::new(|| {
    Object::default()
        .with("tools", r#"{"listChanged":true}"#)
        .with("prompts", r#"{"listChanged":true}"#)
        .with("resources", r#"{"listChanged":true,"subscribe":true}"#)
        .with("completions", "{}")
        .with("logging", "{}")
        .with("extensions", apps::EXTENSIONS)
        .to_json()
});

pub(crate) fn build_initialize_response(
    id: &Id,
    revision: Revision,
    caller: &Caller,
) -> RpcResponse {
    let result = Object::default()
        .with_text("protocolVersion", revision.as_str())
        .with("capabilities", CAPABILITIES.as_str())
        .with("serverInfo", meta::IMPLEMENTATION);
    RpcResponse::new(Some(id), &Ok(add_instructions(result, caller)), StatusCode::OK)
}

fn add_instructions(result: Object, caller: &Caller) -> Object {
    match caller.get_instructions() {
        Some(text) => result.with_text("instructions", &text),
        None => result,
    }
}

/// Returns the response to a request for `method` that a shutdown has aborted.
fn build_shutdown_outcome(method: Method) -> RpcOutcome {
    const MESSAGE: &str = "The gateway shut down before the call finished. This is not a policy denial; the call may have run, so check before you repeat it.";
    let refusal = Object::default().with_text("code", "shutting_down");
    let data = Object::default().with(meta::REFUSAL, refusal.to_json());
    if method == Method::CallTool {
        Ok(bridge::build_tool_error(MESSAGE).with("_meta", data.to_json()))
    } else {
        Err(RpcError::new(RpcError::REFUSED, MESSAGE).with_data(&data))
    }
}

/// The result of a request, converted to the client's revision.
pub(super) struct MethodResult {
    pub(super) outcome: RpcOutcome,
    pub(super) reservation: MemoryReservation,
    pub(super) missing_scope: Option<Box<str>>,
}

impl MethodResult {
    pub(super) fn new(outcome: RpcOutcome, method: Method, revision: Revision) -> Self {
        let outcome = outcome
            .map(|result| bridge::adapt_result(result, method, revision))
            .map_err(|error| bridge::adapt_error(error, revision));
        Self { outcome, reservation: MemoryReservation::default(), missing_scope: None }
    }
}

impl McpClient {
    pub(super) async fn handle_method(
        self: Arc<Self>,
        method: Method,
        request: Request,
        context: ClientContext,
        search_action: Option<SearchAction>,
    ) -> RpcResponse {
        let (id, revision) = (request.id.clone(), context.revision);
        let wrapper = match search_action {
            None => None,
            Some(SearchAction::RunUnwrapped(wrapper)) => Some(wrapper),
            Some(SearchAction::Respond(query)) => {
                return Box::pin(self.handle_search(id, *query, revision)).await;
            }
        };
        let convert = |outcome| MethodResult::new(outcome, method, revision);
        let MethodResult { outcome, reservation, missing_scope } = match method {
            Method::CallTool | Method::GetPrompt | Method::ReadResource | Method::Complete => {
                let call = pin!(self.execute_call(method, request, context, wrapper));
                match self.server.call_abort_token.get_shard().run_until_cancelled(call).await {
                    Some(result) => result.unwrap_or_else(|error| convert(Err(error))),
                    None => convert(build_shutdown_outcome(method)),
                }
            }
            Method::List(list) => return self.handle_list(list, &request, &context),
            Method::Discover => convert(Ok(add_instructions(Object::default(), &self.caller)
                .with("supportedVersions", Revision::format_supported())
                .with("capabilities", CAPABILITIES.as_str()))),
            Method::Listen => return Box::pin(self.handle_listen(request, context)).await,
            Method::Ping | Method::Initialize => convert(Ok(Object::default())),
            Method::SetLevel => convert(self.handle_set_level(&request)),
            Method::Subscribe => {
                let subscribe = Box::pin(self.handle_subscribe(&request, &context));
                let abort_token = self.server.call_abort_token.get_shard();
                let outcome = abort_token.run_until_cancelled(subscribe).await;
                convert(outcome.unwrap_or_else(|| build_shutdown_outcome(method)))
            }
            Method::Unsubscribe => convert(self.handle_unsubscribe(&request)),
        };
        let is_capability_missing = outcome
            .as_ref()
            .is_err_and(|error| error.get_code() == Some(RpcError::MISSING_CAPABILITY));
        let status = if is_capability_missing { StatusCode::BAD_REQUEST } else { StatusCode::OK };
        RpcResponse { reservation, missing_scope, ..RpcResponse::new(Some(&id), &outcome, status) }
    }

    /// Returns the whole list as one page, since many clients never request a second.
    fn handle_list(
        &self,
        list: ListKind,
        request: &Request,
        context: &ClientContext,
    ) -> RpcResponse {
        let (id, revision) = (Some(&request.id), context.revision);
        if request.params.get("cursor").is_some() {
            let error =
                RpcError::invalid_params("Unknown cursor: this server's lists have one page");
            return RpcResponse::new(id, &Err(error), StatusCode::OK);
        }
        let items = if list == ListKind::Tools && self.tool_list_mode == ToolListMode::Search {
            self.caller.get_search_tools_json(revision).into()
        } else {
            self.caller.get_list_json(list, revision, context.capabilities)
        };
        let mut reservation = self.caller.limiter.reserve_memory();
        if let Err(error) = reservation.try_grow(items.len()) {
            return RpcResponse::from_overload(id, &error);
        }
        let result = bridge::adapt_result(
            Object::default().with(list.get_result_key(), items.to_string()),
            Method::List(list),
            revision,
        );
        RpcResponse { reservation, ..RpcResponse::new(id, &Ok(result), StatusCode::OK) }
    }

    fn handle_set_level(&self, request: &Request) -> RpcOutcome {
        let level = request
            .params
            .get("level")
            .and_then(LogLevel::from_json)
            .ok_or_else(|| RpcError::invalid_params("`level` is not a known log level"))?;
        self.require_session()?.set_log_level(level);
        Ok(Object::default())
    }

    async fn handle_subscribe(&self, request: &Request, context: &ClientContext) -> RpcOutcome {
        let (session, uri) = (self.require_session()?, request.require_string("uri")?);
        match self
            .server
            .gateway
            .subscriptions()
            .subscribe_to_resource(&self.caller, context, &uri, session.update_sender.clone())
            .await
        {
            Ok(subscription) => drop(session.subscriptions.lock().insert(uri.into(), subscription)),
            Err(SubscribeError::Gateway(call_error)) => {
                return call_error.into_outcome(Method::Subscribe);
            }
            Err(SubscribeError::Upstream(error)) => return Err(error),
        }
        Ok(Object::default())
    }

    fn handle_unsubscribe(&self, request: &Request) -> RpcOutcome {
        self.require_session()?.subscriptions.lock().remove(&*request.require_string("uri")?);
        Ok(Object::default())
    }

    fn require_session(&self) -> Result<&ClientSession, RpcError> {
        self.session.as_deref().ok_or_else(|| {
            RpcError::invalid_request(
                "This method requires a session: send `initialize`, then send the returned `Mcp-Session-Id` header",
            )
        })
    }
}
