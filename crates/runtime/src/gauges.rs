//! The gauges and counters of `--metrics` that read the gateway's state.

use std::sync::Arc;

use mcpizer_audit::{MetricsSink, OutboxDestination, SpanExporter};
use mcpizer_gateway::{Gateway, LimitedResource};
use mcpizer_mcp_client::UpstreamCounters;

pub(crate) fn register_gauges(
    metrics: &MetricsSink,
    gateway: &Arc<Gateway>,
    destinations: &[OutboxDestination],
    span_exporter: Option<Arc<SpanExporter>>,
) {
    // The reference is weak, because the gateway owns `metrics`.
    let add_gauge = |name, help, read_value: fn(&Gateway) -> usize| {
        let gateway = Arc::downgrade(gateway);
        metrics.add_gauge(name, help, move || gateway.upgrade().as_deref().map_or(0, read_value));
    };
    add_gauge("open_calls", "Calls in progress", |gateway| {
        gateway.count_in_use(LimitedResource::Call)
    });
    add_gauge("open_streams", "Clients' notification streams", |gateway| {
        gateway.count_in_use(LimitedResource::Stream)
    });
    add_gauge(
        "in_flight_bytes",
        "Memory of large requests and results",
        Gateway::get_bytes_in_flight,
    );

    let add_upstream_gauge = |name, help, read_count: fn(&UpstreamCounters) -> u64| {
        let gateway = Arc::downgrade(gateway);
        metrics.add_labelled_gauge(name, help, "upstream", move || {
            let upstreams =
                gateway.upgrade().map_or_default(|gateway| gateway.list_upstream_counters());
            (upstreams.into_iter())
                .map(|(id, counters)| (id, read_count(&counters).try_into().unwrap_or(usize::MAX)))
                .collect()
        });
    };
    add_upstream_gauge("upstream_processes", "Running stdio servers", |counters| {
        counters.process_count
    });
    add_upstream_gauge("upstream_sessions", "Open sessions with upstreams", |counters| {
        counters.session_count
    });

    register_upstream_counters(metrics, gateway);

    let sinks: Vec<_> = destinations
        .iter()
        .map(|destination| (destination.kind, destination.sink.clone()))
        .collect();
    let read_queues = move || {
        sinks.iter().map(|(kind, sink)| (kind.as_str().into(), sink.get_queued_bytes())).collect()
    };
    metrics.add_labelled_gauge(
        "audit_queue_bytes",
        "Audit records that wait for delivery",
        "recorder",
        read_queues,
    );
    if let Some(exporter) = span_exporter {
        metrics.add_gauge("queued_spans", "Spans that wait for export", move || {
            exporter.get_queued_count()
        });
    }
}

fn register_upstream_counters(metrics: &MetricsSink, gateway: &Arc<Gateway>) {
    let gateway = Arc::downgrade(gateway);
    let list_counters =
        move || gateway.upgrade().map_or_default(|gateway| gateway.list_upstream_counters());
    let read_crashes = {
        let list_counters = list_counters.clone();
        move || {
            list_counters().into_iter().map(|(id, counters)| ([id], counters.crash_count)).collect()
        }
    };
    let help = "Stdio servers that ended unexpectedly";
    metrics.add_labelled_counter("upstream_crashes", help, ["upstream"], read_crashes);

    let read_evictions = move || {
        let series = list_counters().into_iter().flat_map(|(id, counters)| {
            let limit_count = counters.limit_eviction_count;
            [("limit", limit_count), ("idle", counters.eviction_count - limit_count)]
                .map(|(reason, count)| ([id.clone(), reason.to_owned()], count))
        });
        series.collect()
    };
    let (help, labels) = ("Sessions and processes that were evicted", ["upstream", "reason"]);
    metrics.add_labelled_counter("upstream_evictions", help, labels, read_evictions);
}
