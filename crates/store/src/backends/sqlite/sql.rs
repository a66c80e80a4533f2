//! [`SqlDatabase`] on SQLite.

use std::fmt;

use futures_util::future::BoxFuture;
use rusqlite::types::ValueRef;
use rusqlite::{Connection, Row, TransactionBehavior, params_from_iter};

use super::connection::SharedConnection;
use super::file;
use crate::backends::BackendResult;
use crate::sql::{
    SqlColumn, SqlDatabase, SqlDialect, SqlRow, SqlStatement, SqlTransaction, SqlValue, SqlWrite,
};
use crate::{CommitOutcome, Durability, StoreError};

pub(super) struct SqliteDatabase {
    /// Shares the store's connection, so that neither polls for the other's file lock.
    writer: SharedConnection,
    /// For a file, a separate connection, so that a query delays no commit.
    reader: SharedConnection,
}

impl SqliteDatabase {
    pub(super) fn new(writer: &SharedConnection) -> Self {
        let reader = match &writer.path {
            Some(path) => SharedConnection::new(Some(path.clone())),
            None => writer.clone(),
        };
        Self { writer: writer.clone(), reader }
    }
}

impl SqlDatabase for SqliteDatabase {
    fn get_dialect(&self) -> SqlDialect {
        SqlDialect::Sqlite
    }

    fn query_rows(
        &self,
        statements: Vec<SqlStatement>,
    ) -> BoxFuture<'_, Result<Vec<Vec<SqlRow>>, StoreError>> {
        Box::pin(self.reader.run_blocking(move |connection| {
            let snapshot = connection.transaction()?;
            statements.iter().map(|statement| read_rows(&snapshot, statement)).collect()
        }))
    }

    fn commit_transaction(
        &self,
        transaction: SqlTransaction,
    ) -> BoxFuture<'_, Result<CommitOutcome, StoreError>> {
        Box::pin(self.writer.run_blocking(move |connection| match transaction.durability {
            Durability::Process => apply_transaction(connection, &transaction),
            Durability::PowerLoss => file::run_with_full_sync(connection, |connection| {
                apply_transaction(connection, &transaction)
            }),
        }))
    }
}

impl fmt::Display for SqliteDatabase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.writer.fmt(f)
    }
}

fn read_rows(connection: &Connection, statement: &SqlStatement) -> BackendResult<Vec<SqlRow>> {
    let mut prepared = connection.prepare(&statement.text)?;
    let column_count = prepared.column_count();
    let convert_row = |row: &Row<'_>| -> BackendResult<SqlRow> {
        let mut values = Vec::with_capacity(column_count);
        for index in 0..column_count {
            values.push(match row.get_ref(index)? {
                ValueRef::Text(text) => SqlValue::Text(str::from_utf8(text)?.to_owned()),
                ValueRef::Blob(bytes) => SqlValue::Bytes(bytes.to_vec()),
                value => SqlValue::Integer(value.as_i64()?),
            });
        }
        Ok(values.into())
    };
    prepared
        .query_and_then(
            params_from_iter(statement.parameters.iter().map(convert_value)),
            convert_row,
        )?
        .collect()
}

fn apply_transaction(
    connection: &mut Connection,
    SqlTransaction { precondition, writes, .. }: &SqlTransaction,
) -> BackendResult<CommitOutcome> {
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    if let Some(precondition) = precondition
        && read_rows(&transaction, precondition)?.is_empty()
    {
        return Ok(CommitOutcome::Conflict);
    }
    for write in writes {
        match write {
            SqlWrite::Statement(SqlStatement { text, parameters }) => {
                transaction
                    .execute(text, params_from_iter(parameters.iter().map(convert_value)))?;
            }
            SqlWrite::Insert { target, columns, conflict_clause } => {
                let placeholders = vec!["?"; columns.len()].join(",");
                let text =
                    format!("INSERT INTO {target} VALUES ({placeholders}) {conflict_clause}");
                let mut prepared = transaction.prepare_cached(&text)?;
                for index in 0..columns.first().map_or(0, SqlColumn::get_row_count) {
                    let values = columns.iter().filter_map(|column| get_value(column, index));
                    prepared.execute(params_from_iter(values))?;
                }
            }
        }
    }
    transaction.commit()?;
    Ok(CommitOutcome::Done)
}

fn convert_value(value: &SqlValue) -> ValueRef<'_> {
    match value {
        SqlValue::Integer(integer) => ValueRef::Integer(*integer),
        SqlValue::Text(text) => ValueRef::Text(text.as_bytes()),
        SqlValue::Bytes(bytes) => ValueRef::Blob(bytes),
    }
}

fn get_value(column: &SqlColumn, index: usize) -> Option<ValueRef<'_>> {
    Some(match column {
        SqlColumn::Integer(values) => ValueRef::Integer(*values.get(index)?),
        SqlColumn::Text(values) => ValueRef::Text(values.get(index)?.as_bytes()),
        SqlColumn::Bytes(values) => ValueRef::Blob(values.get(index)?),
    })
}
