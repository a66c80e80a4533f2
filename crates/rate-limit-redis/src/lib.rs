//! Counters in Redis or Valkey. A batch is one script, which runs with the server's clock.

mod connection;
mod error;
mod url;

use std::fmt;
use std::time::Duration;

use foldhash::HashMap;
use jiff::Timestamp;
use mcpizer_gateway::rate_limit::{
    AcquireRequest, AcquireResult, CountedCall, CountedWindow, CounterBackend, CounterKey,
    CounterName, CounterUsage, ExhaustedLimit, Namespace, ReleasedUnits,
};
use redis::{Cmd, FromRedisValue};

pub use self::error::{RedisBackendError, RedisUrlError};
pub use self::url::RedisUrl;
use connection::RedisConnection;

/// The full script is sent each time, so that a restart or a failover costs no second round trip.
const APPLY_BATCH_SCRIPT: &str = include_str!("apply_batch.lua");
const DELETE_COUNTERS_SCRIPT: &str = include_str!("delete_counters.lua");
const GET_COUNTS_SCRIPT: &str = include_str!("get_counts.lua");

pub struct RedisBackend {
    url: RedisUrl,
    namespace: Namespace,
    connection: Option<RedisConnection>,
}

impl CounterBackend for RedisBackend {
    type Error = RedisBackendError;

    async fn apply_batch(
        &mut self,
        released: &[ReleasedUnits],
        requests: &[AcquireRequest],
    ) -> Result<Vec<AcquireResult>, Self::Error> {
        let responses: Vec<Vec<i64>> =
            self.run_command(&self.build_command(released, requests)?).await?;
        let results = requests
            .iter()
            .enumerate()
            .map(|(index, request)| parse_result(request, responses.get(index)?));
        results.collect::<Option<_>>().ok_or(RedisBackendError::MalformedResponse)
    }

    async fn delete_counters(&mut self, counters: &[CounterKey]) -> Result<(), Self::Error> {
        let keys: Vec<_> = counters.iter().map(|counter| self.build_key(counter)).collect();
        self.run_command(redis::cmd("EVAL").arg(DELETE_COUNTERS_SCRIPT).arg(keys.len()).arg(keys))
            .await
    }

    async fn get_counts(
        &mut self,
        counters: &[CounterKey],
    ) -> Result<Vec<CounterUsage>, Self::Error> {
        let keys: Vec<_> = counters.iter().map(|counter| self.build_key(counter)).collect();
        let mut command = redis::cmd("EVAL");
        command.arg(GET_COUNTS_SCRIPT).arg(keys.len()).arg(keys);
        let responses: Vec<Vec<i64>> = self.run_command(&command).await?;
        let usage = responses.iter().map(|response| parse_usage(response));
        usage.collect::<Option<_>>().ok_or(RedisBackendError::MalformedResponse)
    }
}

impl RedisBackend {
    /// Returns a backend that connects at its first use.
    pub fn new(url: RedisUrl, namespace: Namespace) -> Self {
        Self { url, namespace, connection: None }
    }

    async fn run_command<T: FromRedisValue>(
        &mut self,
        command: &Cmd,
    ) -> Result<T, RedisBackendError> {
        // The connection is reused only after a response: an unresponsive server may have been
        // replaced.
        let mut connection = match self.connection.take().filter(RedisConnection::is_open) {
            Some(connection) => connection,
            None => RedisConnection::open(&self.url).await?,
        };
        let response = connection.run_command(command).await?;
        self.connection = Some(connection);
        Ok(response)
    }

    fn build_command(
        &self,
        released: &[ReleasedUnits],
        requests: &[AcquireRequest],
    ) -> Result<Cmd, RedisBackendError> {
        let predecessors: Vec<_> = (requests.iter().flat_map(|request| &request.counters))
            .flat_map(|counter| counter.list_predecessor_keys().map(|key| (&counter.key, key)))
            .collect();
        let (mut keys, mut key_indexes) = (Vec::new(), HashMap::default());
        let mut get_key_index = |counter| {
            *key_indexes.entry(counter).or_insert_with(|| {
                keys.push(self.build_key(counter));
                keys.len()
            })
        };
        let released: Vec<_> = (released.iter())
            .map(|units| {
                (get_key_index(&units.key), units.window_ends_at.as_millisecond(), units.count)
            })
            .collect();
        let requests = requests.iter().map(|request| {
            (request.counters.iter().zip(&request.block_sizes))
                .map(|(counter, block_size)| {
                    (
                        get_key_index(&counter.key),
                        counter.calls,
                        counter.window.as_millis(),
                        block_size,
                    )
                })
                .collect::<Vec<_>>()
        });
        let requests: Vec<_> = requests.collect();
        let inheritances: Vec<_> = predecessors
            .iter()
            .map(|(key, predecessor)| (get_key_index(key), get_key_index(predecessor)))
            .collect();
        let batch = serde_json::to_string(&(released, requests, inheritances));

        let mut command = redis::cmd("EVAL");
        command.arg(APPLY_BATCH_SCRIPT).arg(keys.len()).arg(keys).arg(batch?);
        Ok(command)
    }

    /// Returns the Redis key of `counter`. The braces are a hash tag, which keeps a script's keys
    /// on one shard.
    fn build_key(&self, counter: &CounterKey) -> String {
        format!("mcpizer:{{{}}}:{}", self.namespace, CounterName(counter))
    }
}

impl fmt::Display for RedisBackend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.url.fmt(f)
    }
}

/// Parses one counter's count and window end. Returns `None` if `response` is malformed.
fn parse_usage(response: &[i64]) -> Option<CounterUsage> {
    match *response {
        [_, 0] => Some(CounterUsage::default()),
        [count, ends_at] => Some(CounterUsage {
            count: count.try_into().ok()?,
            resets_at: Some(Timestamp::from_millisecond(ends_at).ok()?),
        }),
        _ => None,
    }
}

/// Parses the script's `response` to one `request`. Returns `None` if it is malformed.
fn parse_result(request: &AcquireRequest, response: &[i64]) -> Option<AcquireResult> {
    match *response {
        [0, ref windows @ ..] if windows.len() == 2 * request.counters.len() => {
            let windows = windows.as_chunks().0.iter().map(|&[ends_at, block_time_left_ms]| {
                Some(CountedWindow {
                    ends_at: Timestamp::from_millisecond(ends_at).ok()?,
                    block_time_left: u64::try_from(block_time_left_ms)
                        .ok()
                        .map(Duration::from_millis),
                })
            });
            Some(Ok(CountedCall(windows.collect::<Option<_>>()?)))
        }
        [counter_number, wait_ms] => Some(Err(ExhaustedLimit {
            counter_index: usize::try_from(counter_number - 1).ok()?,
            retry_after: u64::try_from(wait_ms).ok().map(Duration::from_millis),
        })),
        _ => None,
    }
}
