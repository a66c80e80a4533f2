//! Prometheus metrics: counters of the audit records, and gauges that are read at each scrape.
//!
//! A label's value is a code from a closed set or a name from the policy. No caller can add one.

use std::borrow::Cow;

use futures_util::future::{BoxFuture, ready};
use parking_lot::Mutex;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Registry, Unit};

use crate::{AuditEvent, AuditRecord, AuditSink, AuditWriteError, DecisionEvent, ReloadEvent};

/// In seconds, from a local relay to a call that waits for user input.
const DURATION_BUCKETS: [f64; 14] =
    [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0, 60.0, 300.0];

type MetricLabels<const N: usize> = [(&'static str, Cow<'static, str>); N];

/// The sink of `--metrics`.
pub struct MetricsSink {
    registry: Mutex<Registry>,
    /// Each one sets a metric to its current value.
    metric_updaters: Mutex<Vec<Box<dyn Fn() + Send>>>,
    shadow_differences: Family<MetricLabels<2>, Counter>,
    decisions: Family<MetricLabels<2>, Counter>,
    failed_authentications: Family<MetricLabels<1>, Counter>,
    results: Family<MetricLabels<2>, Counter>,
    durations: Family<MetricLabels<2>, Histogram>,
    reloads: Family<MetricLabels<1>, Counter>,
    policy: Family<MetricLabels<1>, Gauge>,
}

impl MetricsSink {
    /// The media type of [`Self::encode_text`].
    pub const MEDIA_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

    pub fn new(policy_version: &str) -> Self {
        let mut metrics = Self {
            registry: Mutex::new(Registry::with_prefix("mcpizer")),
            metric_updaters: Mutex::default(),
            shadow_differences: Family::default(),
            decisions: Family::default(),
            failed_authentications: Family::default(),
            results: Family::default(),
            durations: Family::new_with_constructor(|| Histogram::new(DURATION_BUCKETS)),
            reloads: Family::default(),
            policy: Family::default(),
        };
        metrics.register_metrics();
        metrics.set_policy_version(policy_version);
        // An alert on a counter's increase misses the first increment unless zero was exported.
        metrics.count_reloads("applied", 0);
        metrics.count_reloads("refused", 0);
        metrics
    }

    /// Returns the metrics in the `OpenMetrics` text format.
    pub fn encode_text(&self) -> String {
        // The lock is held while encoding, or a concurrent scrape could clear a family.
        let metric_updaters = self.metric_updaters.lock();
        metric_updaters.iter().for_each(|update_metric| update_metric());
        let mut text = String::new();
        encode(&mut text, &self.registry.lock()).map_or_else(|_| String::new(), |()| text)
    }

    /// Adds the gauge `name`, whose value each scrape gets from `read_value`.
    pub fn add_gauge(
        &self,
        name: &str,
        help: &str,
        read_value: impl Fn() -> usize + Send + 'static,
    ) {
        let gauge = Gauge::<i64>::default();
        self.registry.lock().register(name, help, gauge.clone());
        self.metric_updaters.lock().push(Box::new(move || set_gauge(&gauge, read_value())));
    }

    /// Adds the gauge `name`, with one series for each value of `label` that `read_values` returns.
    pub fn add_labelled_gauge(
        &self,
        name: &str,
        help: &str,
        label: &'static str,
        read_values: impl Fn() -> Vec<(String, usize)> + Send + 'static,
    ) {
        let family = Family::<MetricLabels<1>, Gauge>::default();
        self.registry.lock().register(name, help, family.clone());
        self.metric_updaters.lock().push(Box::new(move || {
            family.clear();
            for (label_value, value) in read_values() {
                set_gauge(&family.get_or_create(&[(label, label_value.into())]), value);
            }
        }));
    }

    /// Adds the counter `name`, with the series that `read_values` returns. Each has one value for
    /// each of `labels`.
    pub fn add_labelled_counter<const N: usize>(
        &self,
        name: &str,
        help: &str,
        labels: [&'static str; N],
        read_values: impl Fn() -> Vec<([String; N], u64)> + Send + 'static,
    ) {
        let family = Family::<Vec<(&'static str, String)>, Counter>::default();
        self.registry.lock().register(name, help, family.clone());
        self.metric_updaters.lock().push(Box::new(move || {
            family.clear();
            for (label_values, value) in read_values() {
                family.get_or_create(&labels.into_iter().zip(label_values).collect()).inc_by(value);
            }
        }));
    }

    fn register_metrics(&mut self) {
        let registry = self.registry.get_mut();
        registry.register("decisions", "Decisions on calls", self.decisions.clone());
        registry.register(
            "authentication_failures",
            "Requests without a valid credential",
            self.failed_authentications.clone(),
        );
        registry.register(
            "shadow_differences",
            "Calls that the shadow policy decides differently",
            self.shadow_differences.clone(),
        );
        registry.register("results", "Allowed calls that have ended", self.results.clone());
        registry.register_with_unit(
            "call_duration",
            "Time from a decision to its result",
            Unit::Seconds,
            self.durations.clone(),
        );
        registry.register("reloads", "Attempts to serve a changed policy", self.reloads.clone());
        registry.register("policy_info", "The policy that is served", self.policy.clone());
    }

    fn set_policy_version(&self, policy_version: &str) {
        self.policy.clear();
        self.policy.get_or_create(&[("version", policy_version.to_owned().into())]).set(1);
    }

    fn count_reloads(&self, outcome: &'static str, count: u64) {
        self.reloads.get_or_create(&[("outcome", outcome.into())]).inc_by(count);
    }
}

fn set_gauge(gauge: &Gauge, value: usize) {
    gauge.set(value.try_into().unwrap_or(i64::MAX));
}

impl AuditSink for MetricsSink {
    fn enqueue(&self, record: &AuditRecord<'_>) {
        match record.event {
            AuditEvent::Decision(&DecisionEvent { principal: None, code, count, .. }) => {
                let labels = [("code", code.into())];
                self.failed_authentications.get_or_create(&labels).inc_by(count.unwrap_or(1));
            }
            AuditEvent::Decision(&DecisionEvent { outcome, code, shadow, .. }) => {
                let labels = [("outcome", outcome.as_str().into()), ("code", code.into())];
                self.decisions.get_or_create(&labels).inc();
                if let Some(shadow) = shadow {
                    let labels = [("outcome", shadow.outcome.into()), ("code", shadow.code.into())];
                    self.shadow_differences.get_or_create(&labels).inc();
                }
            }
            AuditEvent::Result { upstream, status, duration_ms, .. } => {
                let labels =
                    [("upstream", upstream.to_owned().into()), ("status", status.as_str().into())];
                self.results.get_or_create(&labels).inc();
                self.durations.get_or_create(&labels).observe(duration_ms / 1e3);
            }
            AuditEvent::Reload(ReloadEvent::Applied { policy_version, .. }) => {
                self.count_reloads("applied", 1);
                self.set_policy_version(policy_version);
            }
            AuditEvent::Reload(ReloadEvent::Refused { .. }) => self.count_reloads("refused", 1),
            _ => {}
        }
    }

    fn commit(&self, record: &AuditRecord<'_>) -> BoxFuture<'_, Result<(), AuditWriteError>> {
        self.enqueue(record);
        Box::pin(ready(Ok(())))
    }

    fn is_available(&self) -> bool {
        true
    }

    fn close(&self) -> BoxFuture<'_, ()> {
        Box::pin(ready(()))
    }
}
