//! The client side of MCP: sessions with upstreams, their pools, and the transports underneath.
//!
//! [`UpstreamClient`] is the interface of a call, and [`Upstreams`] implements it for the MCP and
//! REST upstreams of a policy. Start reading at `upstreams.rs`.

mod call;
mod caller_binding;
mod client;
mod deadline;
mod discovery;
mod discovery_scope;
pub mod drift;
mod drift_check;
mod error;
mod exchange;
mod handshake;
mod input_responses;
mod mailbox;
mod memory;
mod notification;
mod openapi;
mod pending_requests;
mod permit;
mod personal_credential;
mod personal_resolver;
mod pool;
pub mod process_group;
mod process_limit;
mod redact;
mod request;
mod response_state;
mod secret_cache;
mod session;
mod session_lists;
mod session_loss;
mod session_provider;
mod session_token;
mod settings;
mod shared_stream;
mod status;
mod subscribers;
mod subscription;
mod supervisor;
mod task;
pub mod transport;
pub mod transports;
mod upstream_state;
mod upstreams;

pub use call::{Continuation, RoundOutcome};
pub use client::UpstreamClient;
pub use discovery::{DiscoveryError, ListChangeListener, get_catalog_section};
pub use discovery_scope::{DiscoveryProgress, DiscoveryScope};
pub use drift_check::copy_checked_definitions;
pub use error::{
    CapacityLimit, ConnectError, DisconnectCause, ResponseError, SharedError, SpecReadError,
    UpstreamCredentialError, UpstreamError,
};
pub use input_responses::InputResponses;
pub use memory::{MemoryBudget, MemoryReservation, MemoryShare, ResultMemory, SMALL_MESSAGE_BYTES};
pub use notification::{NotificationKind, NotificationSink};
pub use openapi::SPEC_DIAGNOSTIC_PREFIX;
pub use permit::CallPermit;
pub use process_limit::resolve_max_processes;
pub use redact::Redactor;
pub use request::CallRequest;
pub use session_lists::{SessionDefinitions, SessionListObserver};
pub use status::{DriftStatus, TimestampedText, UpstreamCounters, UpstreamHealth, UpstreamStatus};
pub use subscribers::NotificationSubscribers;
pub use subscription::ResourceSubscription;
pub use transport::SentFlag;
pub use upstreams::{CredentialProblem, UpstreamDependencies, Upstreams};
