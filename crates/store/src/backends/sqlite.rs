//! The SQLite backend: one file, which the processes of one machine may share.

mod connection;
mod directory;
mod file;
mod generated_key;
mod read_batch;
mod sql;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::sql::SqlDatabase;
use crate::{
    CommitOutcome, Durability, PrimaryKey, QueryFilter, RecordQuery, RecordVersion, RecordWrite,
    Store, StoreError, StoredRecord, WriteAction,
};
use futures_util::future::BoxFuture;
use jiff::Timestamp;
use rusqlite::{Connection, OptionalExtension, Row, TransactionBehavior};

use super::BackendResult;
use connection::SharedConnection;
pub use generated_key::GeneratedKey;
use read_batch::{ReadQueue, parse_row};

#[derive(Debug, thiserror::Error)]
enum FileError {
    #[error("cannot create the file")]
    Create(#[source] std::io::Error),
    #[error("the file is another program's database")]
    ForeignDatabase,
}

/// A store that opens its file on first use, and reopens it after any error.
pub struct SqliteStore {
    connection: SharedConnection,
    reads: ReadQueue,
}

impl SqliteStore {
    pub fn new(path: PathBuf) -> Self {
        Self { connection: SharedConnection::new(Some(path)), reads: ReadQueue::default() }
    }

    /// Creates an in-memory store for demonstrations. Any error discards its contents.
    pub fn in_memory() -> Self {
        Self { connection: SharedConnection::new(None), reads: ReadQueue::default() }
    }
}

impl Store for SqliteStore {
    fn read(
        &self,
        keys: Vec<PrimaryKey>,
    ) -> BoxFuture<'_, Result<Vec<Option<StoredRecord>>, StoreError>> {
        Box::pin(self.reads.read_records(&self.connection, keys))
    }

    fn list(
        &self,
        query: RecordQuery,
    ) -> BoxFuture<'_, Result<Vec<(String, StoredRecord)>, StoreError>> {
        Box::pin(self.connection.run_blocking(move |connection| list_records(connection, &query)))
    }

    fn commit(
        &self,
        writes: Vec<RecordWrite>,
        durability: Durability,
    ) -> BoxFuture<'_, Result<CommitOutcome, StoreError>> {
        Box::pin(async move {
            RecordWrite::validate_batch(&writes)?;
            self.connection
                .run_blocking(move |connection| match durability {
                    Durability::Process => commit_writes(connection, &writes),
                    Durability::PowerLoss => file::run_with_full_sync(connection, |connection| {
                        commit_writes(connection, &writes)
                    }),
                })
                .await
        })
    }

    fn list_collections(&self) -> BoxFuture<'_, Result<Vec<String>, StoreError>> {
        Box::pin(self.connection.run_blocking(|connection| {
            let mut statement = connection.prepare("SELECT DISTINCT collection FROM records")?;
            Ok(statement.query_map((), |row| row.get(0))?.collect::<Result<_, _>>()?)
        }))
    }

    fn is_created(&self) -> bool {
        self.connection.path.as_deref().is_none_or(Path::exists)
    }

    fn to_sql_database(&self) -> Option<Arc<dyn SqlDatabase>> {
        Some(Arc::new(sql::SqliteDatabase::new(&self.connection)))
    }
}

impl fmt::Display for SqliteStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.connection.fmt(f)
    }
}

fn list_records(
    connection: &Connection,
    query: &RecordQuery,
) -> BackendResult<Vec<(String, StoredRecord)>> {
    if query.is_unsatisfiable() {
        return Ok(Vec::new());
    }
    let (collection, limit) = (query.collection.0, i64::try_from(query.limit).unwrap_or(i64::MAX));
    let parse_entry = |row: &Row<'_>| Ok((row.get(3)?, parse_row(row)?));
    match &query.selection {
        QueryFilter::Prefix { prefix, after } => {
            let ids = QueryFilter::get_id_range(prefix, after.as_deref());
            let mut statement = connection.prepare_cached(
                "SELECT version, value, expires, id FROM records
                 WHERE collection = ? AND id >= ? AND id < ? ORDER BY id LIMIT ?",
            )?;
            statement
                .query_and_then((collection, ids.start, ids.end, limit), parse_entry)?
                .collect()
        }
        QueryFilter::ExpiredBy(now) => {
            let mut statement = connection.prepare_cached(
                "SELECT version, value, expires, id FROM records INDEXED BY expiring
                 WHERE collection = ? AND expires <= ? LIMIT ?",
            )?;
            statement
                .query_and_then((collection, now.as_millisecond(), limit), parse_entry)?
                .collect()
        }
    }
}

fn commit_writes(
    connection: &mut Connection,
    writes: &[RecordWrite],
) -> BackendResult<CommitOutcome> {
    // Versions are random: a counter would restart after a deletion and could match a stale
    // reader's version.
    let version = rand::random();
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    for write in writes {
        if !apply_write(&transaction, write, version)? {
            transaction.rollback()?;
            return Ok(CommitOutcome::Conflict);
        }
    }
    transaction.commit()?;
    Ok(CommitOutcome::Done)
}

/// Applies `write`, and returns whether the record had the expected version.
fn apply_write(
    transaction: &Connection,
    write: &RecordWrite,
    version: i64,
) -> rusqlite::Result<bool> {
    let (collection, id) = (write.key.collection.0, &write.key.id);
    let prepare_statement = |sql| transaction.prepare_cached(sql);
    let changed_row_count = match (&write.action, write.expected_version) {
        (WriteAction::Put(record), None) => prepare_statement(
            "INSERT INTO records (collection, id, version, value, expires)
             VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
        )?
        .execute((
            collection,
            id,
            version,
            &record.value,
            record.expires.map(Timestamp::as_millisecond),
        ))?,
        (WriteAction::Put(record), Some(RecordVersion(expected))) => {
            let expires = record.expires.map(Timestamp::as_millisecond);
            let values = (version, &record.value, expires, collection, id, expected);
            // Setting `expires` rewrites a page of its index even if the value is unchanged.
            let mut update_same_expiry = prepare_statement(
                "UPDATE records SET version = ?, value = ?
                 WHERE expires IS ? AND collection = ? AND id = ? AND version = ?",
            )?;
            match update_same_expiry.execute(values)? {
                0 => prepare_statement(
                    "UPDATE records SET version = ?, value = ?, expires = ?
                     WHERE collection = ? AND id = ? AND version = ?",
                )?
                .execute(values)?,
                changed_row_count => changed_row_count,
            }
        }
        (WriteAction::Delete, Some(RecordVersion(expected))) => prepare_statement(
            "DELETE FROM records WHERE collection = ? AND id = ? AND version = ?",
        )?
        .execute((collection, id, expected))?,
        (WriteAction::Check, _) | (WriteAction::Delete, None) => {
            let stored_version =
                prepare_statement("SELECT version FROM records WHERE collection = ? AND id = ?")?
                    .query_row((collection, id), |row| row.get(0).map(RecordVersion));
            return Ok(stored_version.optional()? == write.expected_version);
        }
    };
    Ok(changed_row_count > 0)
}
