//! Filters what ends a round: a result, an error or input requests.

use std::time::Duration;

use mcpizer_mcp_client::RoundOutcome;
use mcpizer_protocol::message::{RpcOutcome, count_retained_bytes};
use mcpizer_protocol::{InputRequest, meta};
use tokio::time::timeout;

use crate::content_filter::{ContentFilter, ContentKind, FilterRejection};

/// How long a result waits for the memory of its copy, after which it exceeds the budget.
const MEMORY_TIMEOUT: Duration = Duration::from_mins(1);

/// Filters `round` in place.
pub(super) async fn filter_round(
    filter: &mut ContentFilter,
    round: &mut RoundOutcome,
) -> Result<(), FilterRejection> {
    match round {
        RoundOutcome::Finished { outcome, reservation, .. } => {
            // The request to a hook is a copy of the result.
            if filter.has_hooks() {
                let size = 2 * count_retained_bytes(outcome);
                drop(timeout(MEMORY_TIMEOUT, reservation.reserve_result(size)).await);
                reservation.resize(size);
            }
            filter_outcome(filter, outcome).await?;
            reservation.resize(count_retained_bytes(outcome));
        }
        RoundOutcome::InputRequired(requests, _) => {
            for (_, request) in requests {
                filter_input_request(filter, request).await?;
            }
        }
    }
    Ok(())
}

/// Returns what the caller must know about the call whose `round` was rejected.
pub(super) fn get_hint(round: &RoundOutcome) -> &'static str {
    match round {
        RoundOutcome::Finished { outcome: Ok(_), .. } => {
            "the call ran, so do not repeat it if it has side effects"
        }
        RoundOutcome::Finished { outcome: Err(_), .. } => {
            "the call ran and returned an error, so check before you repeat it"
        }
        RoundOutcome::InputRequired(..) => {
            "the call was cancelled at an input request and may have run, so check before you repeat it"
        }
    }
}

async fn filter_outcome(
    filter: &mut ContentFilter,
    outcome: &mut RpcOutcome,
) -> Result<(), FilterRejection> {
    match outcome {
        Ok(result) => {
            let refusal =
                result.get_object("_meta").and_then(|meta| meta.get_object(meta::REFUSAL));
            // Only the gateway writes this key, so the result is a refusal that a receipt replays.
            let is_changed =
                refusal.is_none() && filter.filter_content(ContentKind::Result, result).await?;
            if is_changed {
                meta::strip_hop_keys(result);
            }
            Ok(())
        }
        Err(error) => filter.filter_error(error).await.map(drop),
    }
}

async fn filter_input_request(
    filter: &mut ContentFilter,
    request: &mut InputRequest,
) -> Result<(), FilterRejection> {
    if !filter.filter_content(ContentKind::InputRequest, &mut request.params).await? {
        return Ok(());
    }
    meta::strip_hop_keys(&mut request.params);
    let is_same_kind = InputRequest::new(request.method, request.params.clone())
        .is_some_and(|changed| changed.required_capabilities == request.required_capabilities);
    if is_same_kind {
        Ok(())
    } else {
        Err(filter.reject_last_change("the replacement is another kind of input request"))
    }
}
