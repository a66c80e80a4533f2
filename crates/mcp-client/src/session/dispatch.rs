//! Parses an upstream's messages, and dispatches each to its recipient.

use std::sync::Arc;

use mcpizer_protocol::framing::{MessageFrame, MessageIdentity};
use mcpizer_protocol::message::split_batch;
use mcpizer_protocol::{
    ClientCapabilities, Id, InputRequest, ListKind, Message, Object, RpcError, meta,
};

use super::{OneWayMessage, UpstreamSession};
use crate::error::{ResponseError, UpstreamError};
use crate::mailbox::UpstreamEvent;
use crate::memory::{MemoryReservation, MemoryShare};
use crate::notification::NotificationKind;
use crate::transport::ChannelListener;

const BYTE_ORDER_MARK: char = '\u{feff}';

impl ChannelListener for UpstreamSession {
    fn handle_frame(&self, frame: MessageFrame, reservation: MemoryReservation) {
        self.dispatch_frame(frame, None, reservation);
    }

    fn list_memory_shares(&self) -> Vec<Arc<MemoryShare>> {
        self.pending_requests.lock().list_memory_shares()
    }

    fn handle_pause(&self) {
        self.pending_requests.lock().report_pause();
    }

    fn handle_stderr_line(&self, line: &str) {
        self.upstream.monitor.record_stderr_line(&self.redact_text(line));
    }

    fn handle_close(&self, error: &UpstreamError) {
        if self.upstream.settings.is_stdio() {
            self.upstream.monitor.update_counters(|counters| counters.crash_count += 1);
            self.upstream.monitor.record_failure(&self.redact_text(&error.to_string()));
        }
        self.mark_failed();
        self.pending_requests.lock().close(error);
    }

    fn handle_session_loss(&self) {
        self.mark_failed();
    }
}

impl UpstreamSession {
    /// Dispatches the messages of `frame`. `stream_id` is the request on whose response stream it
    /// arrived. Without one, `reservation` covers the frame.
    pub(crate) fn dispatch_frame(
        &self,
        frame: MessageFrame,
        stream_id: Option<u64>,
        reservation: MemoryReservation,
    ) {
        let mut text = match frame {
            MessageFrame::Complete(bytes) => String::from_utf8(bytes)
                .unwrap_or_else(|invalid| String::from_utf8_lossy(invalid.as_bytes()).into_owned()),
            MessageFrame::TooLarge(identity) => {
                return self.fail_request(identity, stream_id, UpstreamError::ResultTooLarge);
            }
        };
        if text.starts_with(BYTE_ORDER_MARK) {
            text.remove(0);
        }
        match split_batch(&text) {
            Some(texts) => {
                // The largest member takes the reservation of the whole batch.
                let max_length = texts.iter().map(|text| text.len()).max();
                let mut reservation = Some(reservation);
                for text in texts {
                    let reservation = reservation.take_if(|_| Some(text.len()) == max_length);
                    self.dispatch_message(
                        text.to_owned(),
                        stream_id,
                        reservation.unwrap_or_default(),
                    );
                }
            }
            None => self.dispatch_message(text, stream_id, reservation),
        }
    }

    fn dispatch_message(
        &self,
        text: String,
        stream_id: Option<u64>,
        reservation: MemoryReservation,
    ) {
        match Message::from_upstream(text) {
            Ok(Message::Response { id, outcome }) => {
                let is_error = outcome.is_err();
                let mut pending_requests = self.pending_requests.lock();
                let response_id = id
                    .and_then(|id| id.to_number())
                    .filter(|id| stream_id.is_none() || pending_requests.get(*id).is_some());
                // A server that could not parse a request puts an arbitrary id on its error, or
                // none.
                if let Some(id) = response_id.or(stream_id.filter(|_| is_error)) {
                    if !reservation.is_empty() {
                        pending_requests.transfer_reservation(id, reservation);
                    }
                    pending_requests.complete_request(id, UpstreamEvent::Response(outcome));
                }
            }
            Ok(Message::Request { id, method, params }) => {
                self.dispatch_request(&id, &method, params, stream_id);
            }
            Ok(Message::Notification { method, params }) => {
                self.dispatch_notification(&method, params, stream_id);
            }
            Err(malformed) => {
                let error = ResponseError::Malformed { reason: malformed.error.get_message() };
                self.fail_request(
                    MessageIdentity::from_bytes(malformed.text.as_bytes()),
                    None,
                    error.into(),
                );
            }
        }
    }

    /// Fails the request that an invalid message responds to. A message that names none is ignored.
    fn fail_request(
        &self,
        identity: MessageIdentity,
        stream_id: Option<u64>,
        error: UpstreamError,
    ) {
        let id = match identity {
            MessageIdentity::Response(id) => id.to_number(),
            MessageIdentity::Request(id) => {
                return self.reject_request(&id, "The gateway cannot read this request");
            }
            MessageIdentity::Unknown => stream_id,
        };
        if let Some(id) = id {
            self.pending_requests.lock().complete_request(id, UpstreamEvent::Error(error));
        }
    }

    fn dispatch_request(&self, id: &Id, method: &str, params: Object, stream_id: Option<u64>) {
        if self.is_modern() {
            return;
        }
        if method == "ping" {
            return self.enqueue_message(OneWayMessage::new_response(id, &Ok(Object::default())));
        }
        let settings = &self.upstream.settings;
        let input_request = InputRequest::new(method, params).filter(|input_request| {
            settings.client_capabilities.contains(input_request.required_capabilities)
        });
        let Some(input_request) = input_request else {
            let outcome = Err(RpcError::method_not_found(method));
            return self.enqueue_message(OneWayMessage::new_response(id, &outcome));
        };
        let mut pending_requests = self.pending_requests.lock();
        let recipient = match stream_id {
            Some(stream_id) => pending_requests.get(stream_id),
            None => pending_requests.find_recipient(input_request.required_capabilities),
        };
        let was_delivered = match recipient {
            Some(recipient) => {
                recipient.mailbox.try_push(UpstreamEvent::InputRequest(id.clone(), input_request))
            }
            // Servers request roots at startup, before any call is open.
            None if input_request.required_capabilities == ClientCapabilities::ROOTS
                && settings.isolates_callers =>
            {
                pending_requests.defer_input_request(id.clone(), input_request)
            }
            None => false,
        };
        if !was_delivered {
            self.reject_request(
                id,
                "The gateway cannot determine which caller this request is for",
            );
        }
    }

    fn dispatch_notification(&self, method: &str, params: Object, stream_id: Option<u64>) {
        let upstream = &self.upstream;
        let Some(kind) = NotificationKind::from_method(method) else {
            if ListKind::ALL.iter().any(|list| list.get_change_notification() == method) {
                self.lists.mark_stale();
                upstream.lists_changed.notify_one();
                upstream.drift_schedule.invalidate();
            }
            return;
        };
        let parse_id = |json: &str| Id::from_json(json)?.to_number();
        let request_id = match kind {
            NotificationKind::Progress => params.get(meta::PROGRESS_TOKEN).and_then(parse_id),
            _ => params
                .get_object("_meta")
                .and_then(|meta| parse_id(meta.get(meta::SUBSCRIPTION_ID)?)),
        };
        let pending_requests = self.pending_requests.lock();
        let recipient = match (kind, request_id.or(stream_id)) {
            (NotificationKind::ResourceUpdated, _) if !self.is_modern() => {
                let uri = params.get_string("uri").unwrap_or_default();
                for subscriber in pending_requests.find_subscribers(&uri) {
                    subscriber.try_push(UpstreamEvent::Notification(kind, params.clone()));
                }
                return;
            }
            (NotificationKind::Progress, _) => {
                request_id.and_then(|token| pending_requests.find_by_progress_token(token))
            }
            (_, Some(id)) => pending_requests.get(id),
            // A late message about an earlier call is indistinguishable from one about the open
            // call.
            (NotificationKind::Log | NotificationKind::ElicitationComplete, None) => {
                let Some(principal) = pending_requests.get_sole_principal() else { return };
                let call = (pending_requests.find_recipient(ClientCapabilities::empty()))
                    .filter(|call| !call.is_parked);
                if call.is_none() {
                    let params = self.sanitize_object(params);
                    return upstream.subscribers.publish_notification(
                        &upstream.name,
                        principal,
                        kind,
                        &params,
                    );
                }
                call
            }
            _ => None,
        };
        if let Some(recipient) = recipient {
            recipient.mailbox.try_push(UpstreamEvent::Notification(kind, params));
        }
    }
}
