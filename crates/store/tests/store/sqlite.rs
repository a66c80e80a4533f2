//! Tests specific to the SQLite file.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use mcpizer_store::backends::SqliteStore;
use rusqlite::Connection;
use tempfile::TempDir;

use super::*;

/// A temporary database, which any number of stores may open.
struct TestDatabase(TempDir);

impl TestDatabase {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn open(&self) -> SqliteStore {
        SqliteStore::new(self.get_path())
    }

    /// Opens the file directly, as another program would.
    fn connect_directly(&self) -> Connection {
        fs::create_dir_all(self.get_path().parent().unwrap()).unwrap();
        Connection::open(self.get_path()).unwrap()
    }

    fn get_path(&self) -> PathBuf {
        self.0.path().join("state/store.sqlite")
    }
}

#[tokio::test]
async fn database_files_are_accessible_only_to_their_owner() {
    let database = TestDatabase::new();
    let store = database.open();
    assert_eq!(
        store.commit(vec![create_note("a", 1)], Durability::PowerLoss).await,
        Ok(CommitOutcome::Done)
    );
    let modes = ["", "store.sqlite", "store.sqlite-wal", "store.sqlite-shm"].map(|name| {
        fs::metadata(database.get_path().with_file_name(name)).unwrap().permissions().mode() & 0o777
    });
    assert_eq!(modes, [0o700, 0o600, 0o600, 0o600]);
}

#[tokio::test]
async fn newer_or_foreign_file_is_rejected_and_unchanged() {
    for (sql, expected_error) in [
        ("PRAGMA application_id = 1296257114; PRAGMA user_version = 99", "in format 99"),
        ("CREATE TABLE recipes (name)", "another program's database"),
        ("", "not a database"),
    ] {
        let database = TestDatabase::new();
        database.connect_directly().execute_batch(sql).unwrap();
        if sql.is_empty() {
            fs::write(database.get_path(), "version: 1\n".repeat(100)).unwrap();
        }
        let (before, store) = (fs::read(database.get_path()).unwrap(), database.open());
        let error =
            store.commit(vec![create_note("a", 1)], Durability::PowerLoss).await.unwrap_err();
        assert!(error.to_string().contains(expected_error), "{error}");
        assert!(fs::read(database.get_path()).unwrap() == before);

        fs::remove_file(database.get_path()).unwrap();
        assert_eq!(
            store.commit(vec![create_note("a", 1)], Durability::PowerLoss).await,
            Ok(CommitOutcome::Done)
        );
    }
}

/// The first release rejects any other format, and does not create the expiry index.
#[tokio::test]
async fn file_stays_writable_by_the_first_release() {
    let database = TestDatabase::new();
    let store: &dyn Store = &database.open();
    commit_or_panic(store, [RecordWrite::build_create("permanent", &NoteRecord { n: 1 }, None)])
        .await;
    let format: u32 =
        database.connect_directly().query_row("PRAGMA user_version", (), |row| row.get(0)).unwrap();
    assert_eq!(format, 1);

    let insert = "INSERT INTO records (collection, id, version, value, expires) VALUES ('mcp_notes', 'old', 1, '{}', 5)";
    database.connect_directly().execute_batch(insert).unwrap();
    assert_eq!(store.delete_expired(NOTE_COLLECTION, to_timestamp(5)).await, Ok(1));
    assert_eq!(list_ids(store, "", None, 9).await, ["permanent"]);
}

#[tokio::test]
async fn concurrent_reads_get_their_own_records_and_errors() {
    let database = TestDatabase::new();
    let store = database.open();
    let writes: Vec<_> = (0..200).map(|index| create_note(&index.to_string(), index)).collect();
    assert_eq!(store.commit(writes.clone(), Durability::Process).await, Ok(CommitOutcome::Done));
    let corrupt_expiry = "UPDATE records SET expires = 9223372036854775807 WHERE id = '70'";
    database.connect_directly().execute_batch(corrupt_expiry).unwrap();

    let reads = writes.iter().map(|write| store.read(vec![write.key.clone()]));
    let results = futures_util::future::join_all(reads).await;
    for (write, result) in writes.into_iter().zip(results) {
        let WriteAction::Put(expected) = write.action else { panic!() };
        let expected = (write.key.id != "70").then_some(expected);
        assert_eq!(result.ok().map(|mut records| records.remove(0).unwrap().record), expected);
    }
}

#[tokio::test]
async fn file_is_less_than_twice_the_size_of_its_values() {
    for value_size in [300, 1100, 1500, 2500, 5000] {
        let database = TestDatabase::new();
        let writes = (0..400).map(|index| RecordWrite {
            action: WriteAction::Put(RecordContent {
                value: "x".repeat(value_size),
                expires: None,
            }),
            ..create_note(&mcpizer_store::compute_digest(index.to_string()), index)
        });
        let outcome = database.open().commit(writes.collect(), Durability::Process).await;
        assert_eq!(outcome, Ok(CommitOutcome::Done));
        let file_size = usize::try_from(fs::metadata(database.get_path()).unwrap().len()).unwrap();
        let ratio_percent = file_size * 100 / (400 * value_size);
        assert!((100..200).contains(&ratio_percent), "{value_size} bytes: {ratio_percent}%");
    }
}
