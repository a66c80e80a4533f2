//! Audit records and their sinks, and the diagnostic log that shares stderr with them.

mod decision_event;
mod event;
mod file;
mod filter_event;
mod json;
pub mod logging;
mod metrics;
mod otlp;
mod outage;
mod outbox;
mod queue;
mod record;
mod sink;
mod stderr;
pub mod store;
mod writer_sink;

pub use decision_event::{DecisionEvent, DecisionOutcome};
pub use event::{
    ApprovalOutcome, AuditEvent, CallStatus, DraftAction, GrantedAccess, LabelAction,
    PublicationAction, ReloadEvent, RevokedBy, TokenRevocation,
};
pub use file::{
    AuditFileReadError, BreakKind, ChainBreak, ChainLink, ChainReport, ChainedFile, FileSink,
    RotationConfig, verify_chain,
};
pub use filter_event::{FilterEvent, FilterOutcome};
pub use metrics::MetricsSink;
pub use otlp::{
    ActiveSpan, ExportError, OtlpConfigError, OtlpExporter, OtlpSignal, OtlpSink, SecretRedactor,
    SpanExporter, TraceSampler,
};
pub use outage::FallbackSink;
pub use outbox::{OutboxDestination, OutboxRelay, append_to_outbox};
pub use record::{AuditRecord, DecisionId, truncate_field};
pub use sink::{AuditSink, AuditSinkKind, AuditWriteError, FanOutSink, LineSink};
pub use stderr::StderrSink;
