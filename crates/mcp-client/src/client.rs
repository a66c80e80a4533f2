//! The interface through which the gateway runs an allowed call.

use crate::call::{Continuation, RoundOutcome};
use crate::notification::NotificationSink;
use crate::permit::CallPermit;
use crate::request::CallRequest;

/// Runs calls at one kind of upstream.
///
/// It is dispatched statically, so a call allocates no future. An implementation marks the
/// permit's [`SentFlag`](crate::SentFlag) before the call can have an effect, and never sends a
/// call again once that flag is set.
pub trait UpstreamClient {
    type Error;

    /// Runs one round of a call: the first, or the one that follows `continuation`.
    ///
    /// Dropping the future cancels the call.
    fn call(
        &self,
        permit: &dyn CallPermit,
        request: &CallRequest<'_>,
        continuation: Option<Continuation>,
        notifications: &mut dyn NotificationSink,
    ) -> impl Future<Output = Result<RoundOutcome, Self::Error>> + Send;
}
