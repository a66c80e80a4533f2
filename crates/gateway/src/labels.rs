//! The labels that each context holds. A context is an OAuth connection, an API key, or else a
//! principal.
//!
//! Labels are never cached, because another replica can add one and a user can clear one at any
//! time. Concurrent calls share one read and one commit instead.

mod admin;
mod record;
mod store;
mod worker;

pub use admin::{
    ContextLabels, LabelSelection, clear_labels, delete_expired_labels, delete_label_tombstones,
    inherit_labels, list_labels, offboard_labels,
};
pub(crate) use record::LabelSnapshot;
pub use record::{LabelSource, StoredLabel};
pub(crate) use store::LabelStore;
pub(crate) use worker::LabelError;
