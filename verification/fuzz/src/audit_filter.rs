//! Audit search: a filter selects a non-empty time range and its exact text, and a cursor
//! round-trips.

#[path = "../../../crates/audit/src/store/filter.rs"]
#[expect(unreachable_pub, reason = "the audit crate exports it")]
mod filter;

/// Replaces the audit crate's module, which needs a database.
mod rows {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(super) struct RecordKey {
        pub(super) at_us: i64,
        pub(super) nonce: i64,
    }
}

use jiff::Timestamp;

use crate::split_first_line;
use filter::{AuditCursor, AuditFilter};

const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);

/// The first line is a cursor, and each further one is `NAME=VALUE`.
pub(crate) fn check_input(input: &[u8]) {
    let Some((cursor, lines)) = split_first_line(input) else { return };
    if let Ok(cursor) = cursor.parse::<AuditCursor>() {
        assert_eq!(cursor.to_string().parse(), Ok(cursor));
    }

    let mut pairs = lines.lines().filter_map(|line| line.split_once('='));
    match AuditFilter::from_pairs(pairs.clone(), NOW) {
        Ok(filter) => {
            assert!(filter.since.zip(filter.until).is_none_or(|(since, until)| since < until));
            let tool = pairs.rfind(|(name, value)| *name == "tool" && !value.is_empty());
            assert_eq!(filter.tool.as_deref(), tool.map(|(_, value)| value));
        }
        Err(error) => assert!(!error.to_string().contains(char::is_control), "{error:?}"),
    }
}
