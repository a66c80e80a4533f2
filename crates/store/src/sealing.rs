//! Encryption at rest for the secrets in records, under a master key that the database never
//! receives.

mod cipher;
mod rotation;
mod transfer;

use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use futures_util::future::BoxFuture;
use mcpizer_http_client::{BoxError, SharedError};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};

use crate::{
    Collection, CommitOutcome, DEFAULT_TRANSACTION_TIMEOUT, Durability, PrimaryKey, RecordType,
    RecordWrite, Store, StoreError, Versioned, retry_on_conflict,
};
use cipher::RecordCipher;
pub use rotation::{LostKeyOptions, ResealCounts};
pub(crate) use transfer::DecryptedValue;

const KEYS_COLLECTION: Collection = Collection("mcp_keys");
const KEY_CHECK_ID: &str = "proof";

/// The source of one master key. It displays as its flag or file, for error messages.
pub trait MasterKey: Display + Send + Sync {
    /// Reads the key. It returns `None` for a generated key that does not exist yet.
    fn read(&self) -> BoxFuture<'_, Result<Option<SecretString>, BoxError>>;

    /// Returns whether the key is generated on first use, rather than configured by the operator.
    fn is_generated(&self) -> bool {
        false
    }

    /// Generates the key unless it exists.
    fn generate(&self) -> BoxFuture<'_, Result<(), BoxError>> {
        Box::pin(async { Ok(()) })
    }
}

/// An encrypted value. A record has at most one, in its top-level field `sealed`, where resealing
/// finds it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sealed {
    /// The fingerprint of the master key.
    key: String,
    /// The salt, the ciphertext and the tag, in base64url.
    data: String,
}

/// Encrypts with the first master key and decrypts with any. Each key is read once, on first use.
pub struct Sealer {
    store: Arc<dyn Store>,
    slots: Vec<KeySlot>,
    is_key_verified: AtomicBool,
}

struct KeySlot {
    source: Box<dyn MasterKey>,
    cipher: OnceLock<RecordCipher>,
}

/// The first sealed record of a store. A process that cannot decrypt it has the wrong master key
/// and must seal nothing, because the other processes could not decrypt its records.
#[derive(Serialize, Deserialize)]
struct KeyCheck {
    sealed: Sealed,
}

impl RecordType for KeyCheck {
    const COLLECTION: Collection = KEYS_COLLECTION;
}

impl Sealer {
    pub(crate) fn new(store: Arc<dyn Store>, keys: Vec<Box<dyn MasterKey>>) -> Self {
        let slots = keys.into_iter().map(|source| KeySlot { source, cipher: OnceLock::new() });
        Self { store, slots: slots.collect(), is_key_verified: AtomicBool::new(false) }
    }

    /// Encrypts `plaintext`. The result decrypts only for the record at `key`.
    pub async fn seal(&self, key: &PrimaryKey, plaintext: &[u8]) -> Result<Sealed, StoreError> {
        self.verify_key_once().await?;
        self.seal_unverified(key, plaintext).await
    }

    /// Reads or generates the first key and verifies it, and so fails if [`Self::seal`] would.
    pub async fn prepare_key(&self) -> Result<(), StoreError> {
        self.verify_key_once().await?;
        self.load_primary_cipher().await.map(drop)
    }

    /// Decrypts `sealed`, which must have been sealed for the record at `key`.
    pub async fn open(&self, key: &PrimaryKey, sealed: &Sealed) -> Result<Vec<u8>, StoreError> {
        let Collection(collection) = key.collection;
        let mut read_error = None;
        for slot in &self.slots {
            match slot.load_cipher().await {
                Ok(Some(cipher)) if cipher.fingerprint == sealed.key => {
                    return cipher.open(key, sealed).ok_or(StoreError::Decryption { collection });
                }
                Ok(_) => {}
                Err(error) => read_error = read_error.or(Some(error)),
            }
        }
        Err(read_error
            .unwrap_or_else(|| StoreError::UnknownMasterKey { fingerprint: sealed.key.clone() }))
    }

    pub fn has_key(&self) -> bool {
        !self.slots.is_empty()
    }

    pub fn has_configured_key(&self) -> bool {
        self.slots.iter().any(|slot| !slot.source.is_generated())
    }

    /// Checks that the first key is readable, and that some key decrypts the key check record. It
    /// generates no key and writes no record.
    pub async fn check_primary_key(&self) -> Result<(), StoreError> {
        let Some(primary_slot) = self.slots.first() else { return Ok(()) };
        primary_slot.load_cipher().await?;
        self.open_key_check().await.map(drop)
    }

    /// Runs [`Self::check_primary_key`], and also checks that the other keys are readable.
    pub async fn check_all_keys(&self) -> Result<(), StoreError> {
        self.read_all_keys().await?;
        self.check_primary_key().await
    }

    async fn read_all_keys(&self) -> Result<(), StoreError> {
        for slot in &self.slots {
            slot.load_cipher().await?;
        }
        Ok(())
    }

    async fn verify_key_once(&self) -> Result<(), StoreError> {
        if !self.is_key_verified.load(Ordering::Relaxed) {
            Box::pin(self.verify_key()).await?;
        }
        Ok(())
    }

    async fn verify_key(&self) -> Result<(), StoreError> {
        retry_on_conflict(DEFAULT_TRANSACTION_TIMEOUT, || async {
            let exists = self.open_key_check().await?.is_some()
                || self.write_key_check(None).await? == CommitOutcome::Done;
            Ok::<_, StoreError>(exists.then_some(()))
        })
        .await?;
        self.is_key_verified.store(true, Ordering::Relaxed);
        Ok(())
    }

    async fn open_key_check(&self) -> Result<Option<Vec<u8>>, StoreError> {
        let Some(key_check) = self.store.get::<KeyCheck>(KEY_CHECK_ID).await? else {
            return Ok(None);
        };
        self.open(&key_check.get_key(), &key_check.value.sealed).await.map(Some)
    }

    async fn write_key_check(
        &self,
        existing: Option<Versioned<KeyCheck>>,
    ) -> Result<CommitOutcome, StoreError> {
        let key_check = KeyCheck {
            sealed: self.seal_unverified(&PrimaryKey::new::<KeyCheck>(KEY_CHECK_ID), b"").await?,
        };
        let write = RecordWrite::build_upsert(KEY_CHECK_ID, existing.as_ref(), &key_check, None);
        self.store.commit(vec![write], Durability::PowerLoss).await
    }

    async fn seal_unverified(
        &self,
        key: &PrimaryKey,
        plaintext: &[u8],
    ) -> Result<Sealed, StoreError> {
        let sealed = self.load_primary_cipher().await?.seal(key, plaintext);
        sealed.map_err(|_| StoreError::Encryption { collection: key.collection.0 })
    }

    async fn load_primary_cipher(&self) -> Result<&RecordCipher, StoreError> {
        let slot = self.slots.first().ok_or(StoreError::NoMasterKey)?;
        if let Some(cipher) = slot.load_cipher().await? {
            return Ok(cipher);
        }
        slot.source.generate().await.map_err(|error| slot.build_error(error))?;
        slot.load_cipher()
            .await?
            .ok_or_else(|| slot.build_error("the key is missing after being generated"))
    }
}

impl KeySlot {
    async fn load_cipher(&self) -> Result<Option<&RecordCipher>, StoreError> {
        if let Some(cipher) = self.cipher.get() {
            return Ok(Some(cipher));
        }
        let Some(secret) = self.source.read().await.map_err(|error| self.build_error(error))?
        else {
            return Ok(None);
        };
        let cipher =
            RecordCipher::new(secret.expose_secret()).map_err(|error| self.build_error(error))?;
        Ok(Some(self.cipher.get_or_init(|| cipher)))
    }

    fn build_error(&self, source: impl Into<BoxError>) -> StoreError {
        StoreError::UnusableMasterKey {
            name: self.source.to_string(),
            source: SharedError::new(source),
        }
    }
}
