//! The call pipeline and its components: the catalog, rate limits, receipts and approvals.
//!
//! A front end [authenticates](Gateway::authenticate) each request, then
//! [lists](Caller::get_list_json) or [calls](Gateway::call). Start reading at `pipeline.rs`.

mod account_connection;
mod approvals;
mod argument_schema;
mod audit;
mod builtin;
mod call;
mod call_target;
mod caller;
mod catalog;
mod claim;
mod confirmation;
mod content_filter;
mod decision_context;
mod entitlements;
mod error;
mod gateway;
mod idempotency_key;
mod labels;
mod list_watcher;
mod notification_relay;
mod path_resolution;
mod paused_calls;
mod permit;
mod pipeline;
pub mod ports;
mod principal_limits;
mod principal_map;
mod public_url;
pub mod rate_limit;
mod receipts;
mod reload_status;
mod session_catalogs;
mod snapshot;
mod snapshot_publisher;
mod storage_quota;
mod store_health;
mod subscriptions;
#[cfg(test)]
mod test_fixture;
mod webhook_events;

pub use account_connection::build_account_page_path;
pub use approvals::{
    ApprovalDetails, ApprovalList, ApprovalPage, ApprovalService, ApprovalStatus, ApprovalSummary,
    ArgumentPreview, ConfirmationSummary, PreviousOutcome, ReasonLengthError, ReviewDecision,
    ReviewReason, ReviewResult, delete_approvals, is_approver, is_reviewer, list_approvals,
};
pub use call::Call;
pub use caller::Caller;
pub use confirmation::{ConfirmationChannel, ConfirmationPrompt, ConfirmationResponse};
pub use entitlements::{EntitlementSummary, LimitStatus};
pub use error::{CallError, ErrorCode};
pub use gateway::Gateway;
pub use labels::{
    ContextLabels, LabelSelection, LabelSource, StoredLabel, clear_labels, delete_expired_labels,
    delete_label_tombstones, inherit_labels, list_labels, offboard_labels,
};
pub use list_watcher::{ListChangeWatcher, StreamNotification};
pub use notification_relay::{NotificationRelay, Outbox, OutboxMessage};
pub use paused_calls::{INPUT_RESPONSE_TIMEOUT, PausedCall, PausedCalls};
pub use pipeline::{CallResponse, DenialVerbosity};
pub use principal_limits::{ConcurrencyPermit, LimitedResource, PrincipalLimiter, ResourceLimits};
pub use principal_map::PrincipalMap;
pub use public_url::{PublicUrl, parse_endpoint_path};
pub use receipts::{apply_result_retention, delete_expired_results, delete_results};
pub use reload_status::ReloadStatus;
pub use snapshot::{SnapshotExtensions, SnapshotReader};
pub use subscriptions::{SubscribeError, Subscription, SubscriptionService};
