//! The errors of a call that lacks an approval or a confirmation. Each message is for the caller's
//! model.

use jiff::Timestamp;
use mcpizer_policy_engine::ReasonCode;
use mcpizer_protocol::ClientCapabilities;
use mcpizer_store::Versioned;
use mcpizer_text::Printable;

use super::record::{ApprovalRecord, ConfirmationRecord, PreviousOutcome};
use super::request::ApprovalRequest;
use crate::account_connection::build_account_page_url;
use crate::confirmation::{ConfirmationChannel, ConfirmationPrompt};
use crate::error::{CallError, ErrorCode, ReviewReference};
use crate::public_url::PublicUrl;

const PAGE_WITHOUT_URL: &str = "the Approvals page of a gateway that serves the panel from the same store (with --public-url, this message has the link)";

/// Returns the error of a call whose request at `link` is pending.
pub(super) fn build_pending_error(
    request: &ApprovalRequest<'_>,
    approval: &ApprovalRecord,
    link: String,
    public_url: Option<&PublicUrl>,
) -> CallError {
    if let Some(confirmation) = &approval.confirmation {
        return build_unconfirmed_error(request, approval, confirmation, link, public_url);
    }
    let previous = approval.previous.as_ref().map_or_default(|previous| match previous {
        PreviousOutcome::Denied { by, reason } => {
            format!(
                " {} has denied an earlier request for this call{}.",
                Printable(by),
                format_reason(reason.as_deref())
            )
        }
        PreviousOutcome::Expired => {
            " An earlier request for this call expired without a decision.".to_owned()
        }
        PreviousOutcome::Unused { by } => {
            format!(" An earlier approval by {} was not used: it expired, or the policy no longer accepts that approver.", Printable(by))
        }
    });
    let message = format!(
        "This call needs another user's approval, and was not sent.{previous} After the approval, repeat the call with the same arguments within 15 minutes. An approver can review the call at"
    );
    let code = ErrorCode::Policy(ReasonCode::ApprovalRequired);
    build_linked_error(request, code, &message, link, public_url)
}

/// Returns the error of a call whose request `approver_id` has denied.
pub(super) fn build_denied_error(
    request: &ApprovalRequest<'_>,
    record: &Versioned<ApprovalRecord>,
    approver_id: &str,
    public_url: Option<&PublicUrl>,
) -> CallError {
    if record.value.confirmation.is_some() {
        return build_declined_error(request, record, public_url);
    }
    let message = format!(
        "The approver {} has denied this call{}. Do not repeat the call: it is refused until {}. The decision is at",
        Printable(approver_id),
        format_reason(record.value.reason.as_deref()),
        record.expires.unwrap_or(Timestamp::MAX).strftime("%Y-%m-%d %H:%M UTC"),
    );
    let link = record.value.build_link(&record.id);
    build_linked_error(request, ErrorCode::ApprovalDenied, &message, link, public_url)
}

/// Returns the error of a call whose user has declined to confirm it.
pub(super) fn build_declined_error(
    request: &ApprovalRequest<'_>,
    record: &Versioned<ApprovalRecord>,
    public_url: Option<&PublicUrl>,
) -> CallError {
    let message = format!(
        "The user has declined this call{}, so it was not sent. Do not repeat it or try another way, unless the user asks you to.",
        format_reason(record.value.reason.as_deref()),
    );
    let link = record.value.build_link(&record.id);
    // A refusal from the page lasts for a day, and only that page lifts it.
    let channel = record.value.confirmation.as_ref().and_then(|confirmation| confirmation.via);
    let code = ErrorCode::ConfirmationDeclined;
    if channel == Some(ConfirmationChannel::Panel) {
        let message = format!("{message} The decision is at");
        return build_linked_error(request, code, &message, link, public_url);
    }
    let review = ReviewReference { link, is_awaitable: false, prompt: None };
    CallError::from_missing_approval(
        request.context.id,
        &request.reason,
        code,
        message,
        review,
        None,
    )
}

/// Returns the error of a call whose `confirmation` is pending, with its elicitation if the client
/// supports forms and has not just responded to it.
fn build_unconfirmed_error(
    request: &ApprovalRequest<'_>,
    approval: &ApprovalRecord,
    confirmation: &ConfirmationRecord,
    link: String,
    public_url: Option<&PublicUrl>,
) -> CallError {
    let (context, cause) = (request.context, request.describe_confirmation_cause());
    let was_prompted = request.get_client_action(approval).is_some();
    let can_prompt = context.client.capabilities.contains(ClientCapabilities::FORM);
    let prompt = (can_prompt && !was_prompted).then(|| {
        let (secret, account) = (&confirmation.secret, &approval.account);
        ConfirmationPrompt::new(secret, &cause, &request.target, account, &request.arguments)
    });
    let issuer =
        context.caller.compiled_policy().find_issuer(context.caller.principal.get_issuer());
    let can_sign_in = issuer.is_some_and(|issuer| issuer.get_login().is_some());
    let url = build_page_url(&link, public_url.filter(|_| can_sign_in));
    let remedy = match (can_sign_in, was_prompted) {
        (true, _) => format!(
            "After the confirmation, repeat the call with the same arguments within 15 minutes. Only the user can confirm it, at {}",
            url.as_deref().unwrap_or(PAGE_WITHOUT_URL)
        ),
        (false, true) => "Repeat the call only if the user wants to be asked again.".to_owned(),
        (false, false) => "Tell the user that a confirmation needs either a client that supports form elicitation, or sign-in to the gateway's panel (--public-url, and `login` on their issuer).".to_owned(),
    };
    let attempt =
        if was_prompted { " Their client was asked, and returned no decision." } else { "" };
    let message = format!(
        "This call needs the user's confirmation, and was not sent. {cause}{attempt} {remedy}"
    );
    let review = ReviewReference { link, is_awaitable: can_sign_in && !was_prompted, prompt };
    let code = ErrorCode::Policy(ReasonCode::ConfirmationRequired);
    CallError::from_missing_approval(context.id, &request.reason, code, message, review, url)
}

/// Returns the error that the call would get after an approval, if that is already known, so that
/// nobody is asked to approve it.
pub(super) async fn find_certain_error(
    request: &ApprovalRequest<'_>,
    public_url: Option<&PublicUrl>,
) -> Option<CallError> {
    let (context, account) = (request.context, request.candidate.account);
    let (caller, target) = (context.caller, context.resolved_target?);
    if let Err(error) = target.validate_arguments(context.arguments) {
        return Some(CallError::new(context.id, ErrorCode::InvalidArguments, error.to_string()));
    }
    let needs_connection = caller.snapshot().upstreams.needs_account_connection(
        caller.principal.id(),
        account,
        target.mapping.upstream,
        context.is_connecting_account,
    );
    needs_connection.await.then(|| {
        let page_url = build_account_page_url(public_url, caller, &account.id);
        CallError::from_unconnected_account(
            context.id,
            target.upstream,
            &account.id,
            page_url,
            false,
        )
    })
}

/// `message` ends where the location of the request's page belongs.
fn build_linked_error(
    request: &ApprovalRequest<'_>,
    code: ErrorCode,
    message: &str,
    link: String,
    public_url: Option<&PublicUrl>,
) -> CallError {
    let url = build_page_url(&link, public_url);
    let message = format!("{message} {}", url.as_deref().unwrap_or(PAGE_WITHOUT_URL));
    let is_awaitable = code == ErrorCode::Policy(ReasonCode::ApprovalRequired);
    let review = ReviewReference { link, is_awaitable, prompt: None };
    CallError::from_missing_approval(
        request.context.id,
        &request.reason,
        code,
        message,
        review,
        url,
    )
}

fn build_page_url(link: &str, public_url: Option<&PublicUrl>) -> Option<String> {
    public_url.map(|url| url.join(&format!("/connections/approvals/{link}")))
}

fn format_reason(reason: Option<&str>) -> String {
    reason.map_or_default(|reason| format!(", with the reason \"{}\"", Printable(reason)))
}
