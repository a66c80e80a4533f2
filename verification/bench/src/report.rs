//! The results, as Markdown tables that also read well in a terminal.

use crate::relay::RelayKind;
use crate::round::RoundMetrics;
use crate::scenario::{LoadSchedule, Scenario, Workload};

#[derive(Clone, Copy)]
struct ReportColumn {
    title: &'static str,
    decimals: usize,
    value: fn(&RoundMetrics) -> f64,
}

impl ReportColumn {
    fn collect_sample(self, rounds: &[RoundMetrics]) -> MetricSample {
        MetricSample::new(rounds.iter().map(self.value), self.decimals)
    }

    /// Divides each of `rounds` by the round of `baseline` with the same index.
    fn compute_ratios(self, rounds: &[RoundMetrics], baseline: &[RoundMetrics]) -> MetricSample {
        let pairs = rounds.iter().map(self.value).zip(baseline.iter().map(self.value));
        MetricSample::new(pairs.map(|(value, baseline)| value / baseline), 2)
    }
}

const CPU_COLUMN: ReportColumn =
    ReportColumn { title: "CPU µs/call", decimals: 1, value: |round| round.cpu_micros_per_call };
const P50_COLUMN: ReportColumn =
    ReportColumn { title: "p50 µs", decimals: 0, value: |round| round.p50_micros };
const P99_COLUMN: ReportColumn =
    ReportColumn { title: "p99 µs", decimals: 0, value: |round| round.p99_micros };
const MEMORY_COLUMN: ReportColumn =
    ReportColumn { title: "peak MiB", decimals: 1, value: |round| round.peak_mebibytes };
const COLUMNS: [ReportColumn; 6] = [
    CPU_COLUMN,
    ReportColumn { title: "calls/s", decimals: 0, value: |round| round.calls_per_second },
    P50_COLUMN,
    P99_COLUMN,
    MEMORY_COLUMN,
    ReportColumn { title: "busy %", decimals: 0, value: |round| round.busy_percent },
];

pub(crate) fn format_heading() -> String {
    let titles = format_row(
        "scenario",
        "relay",
        COLUMNS.map(|column| column.title.to_owned()),
        "CPU by round",
    );
    titles + &format_row("---", "---", COLUMNS.map(|_| "---:".to_owned()), "---:")
}

pub(crate) fn format_summary_heading() -> String {
    let titles = ["mcpizer", "nginx", "ratio", "ratio range", "/control", MEMORY_COLUMN.title];
    format_summary_row("scenario", "metric", titles.map(String::from))
        + &format_summary_row("---", "---", titles.map(|_| "---:".to_owned()))
}

/// The rounds of one scenario.
#[derive(Default)]
pub(crate) struct ScenarioResults {
    nginx: Vec<RoundMetrics>,
    mcpizer: Vec<RoundMetrics>,
    /// The gateway's rounds in the control configuration, if the scenario has one.
    pub(crate) control: Vec<RoundMetrics>,
}

impl ScenarioResults {
    pub(crate) fn add_round(&mut self, kind: RelayKind, metrics: RoundMetrics) {
        match kind {
            RelayKind::Nginx => self.nginx.push(metrics),
            RelayKind::Mcpizer => self.mcpizer.push(metrics),
        }
    }

    /// Formats a row for each relay that ran, and a row of ratios. Ratios are computed per round,
    /// so that drift in the machine's speed affects both sides equally.
    pub(crate) fn format_rows(&self, scenario: Scenario) -> String {
        let collect_samples = |rounds| COLUMNS.map(|column| column.collect_sample(rounds));
        let compute_ratios =
            |others| COLUMNS.map(|column| column.compute_ratios(&self.mcpizer, others));
        [
            ("nginx", collect_samples(&self.nginx)),
            ("mcpizer", collect_samples(&self.mcpizer)),
            ("ratio", compute_ratios(&self.nginx)),
            ("control", collect_samples(&self.control)),
            ("/control", compute_ratios(&self.control)),
        ]
        .into_iter()
        .filter_map(|(relay, samples)| {
            let [cpu, ..] = &samples;
            let range = cpu.format_range()?;
            Some(format_row(
                &scenario.to_string(),
                relay,
                samples.map(|sample| sample.format_median()),
                &range,
            ))
        })
        .collect()
    }

    /// Formats a row for each metric by which `scenario` is evaluated.
    pub(crate) fn format_summary_rows(&self, scenario: Scenario) -> String {
        let config = scenario.get_config();
        let (columns, nginx): (&[ReportColumn], &[RoundMetrics]) =
            match (config.schedule, config.workload) {
                // nginx has no equivalent of these.
                (LoadSchedule::ColdStarts { .. }, _) => (&[P50_COLUMN, P99_COLUMN], &[]),
                (_, Workload::Page(_) | Workload::Search { .. }) => (&[P50_COLUMN], &[]),
                (LoadSchedule::OpenLoop, _) => (&[P50_COLUMN, P99_COLUMN], &self.nginx),
                _ if config.open_calls == 1 => (&[P50_COLUMN], &self.nginx),
                _ => (&[CPU_COLUMN], &self.nginx),
            };
        let format_column = |column: &ReportColumn| {
            let ratios = column.compute_ratios(&self.mcpizer, nginx);
            let cells = [
                column.collect_sample(&self.mcpizer).format_median(),
                column.collect_sample(nginx).format_median(),
                ratios.format_median(),
                ratios.format_range().unwrap_or_default(),
                column.compute_ratios(&self.mcpizer, &self.control).format_median(),
                MEMORY_COLUMN.collect_sample(&self.mcpizer).format_median(),
            ];
            format_summary_row(&scenario.to_string(), column.title, cells)
        };
        columns.iter().map(format_column).collect()
    }
}

fn format_row(scenario: &str, relay: &str, cells: [String; 6], range: &str) -> String {
    format!("| {scenario:<15} | {relay:<8} | {} | {range:>13} |\n", join_cells(cells))
}

fn format_summary_row(scenario: &str, metric: &str, cells: [String; 6]) -> String {
    format!("| {scenario:<15} | {metric:<11} | {} |\n", join_cells(cells))
}

fn join_cells(cells: [String; 6]) -> String {
    cells.map(|cell| format!("{cell:>11}")).join(" | ")
}

/// One metric's values across the rounds.
struct MetricSample {
    sorted: Vec<f64>,
    decimals: usize,
}

impl MetricSample {
    fn new(values: impl Iterator<Item = f64>, decimals: usize) -> Self {
        let mut sorted: Vec<_> = values.collect();
        sorted.sort_by(f64::total_cmp);
        Self { sorted, decimals }
    }

    fn format_median(&self) -> String {
        let middle = self.sorted.len() / 2;
        let pair = self.sorted.get(middle).zip(self.sorted.iter().rev().nth(middle));
        pair.map_or_default(|(high, low)| format!("{:.*}", self.decimals, low.midpoint(*high)))
    }

    fn format_range(&self) -> Option<String> {
        let decimals = self.decimals;
        Some(format!("{:.decimals$}-{:.decimals$}", self.sorted.first()?, self.sorted.last()?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_metrics(cpu_micros_per_call: f64) -> RoundMetrics {
        RoundMetrics {
            cpu_micros_per_call,
            calls_per_second: 1.0,
            p50_micros: 1.0,
            p99_micros: 1.0,
            peak_mebibytes: 1.0,
            busy_percent: 1.0,
        }
    }

    /// Returns each row's relay, median CPU time and CPU range.
    fn list_cpu_rows(nginx: &[f64], mcpizer: &[f64]) -> Vec<String> {
        let [nginx, mcpizer] =
            [nginx, mcpizer].map(|cpu| cpu.iter().copied().map(build_metrics).collect());
        let summarize_row = |row: &str| {
            let cells: Vec<_> = row.split('|').map(str::trim).collect();
            [cells[2], cells[3], cells[9]].join(" ")
        };
        ScenarioResults { nginx, mcpizer, control: Vec::new() }
            .format_rows(Scenario::Small)
            .lines()
            .map(summarize_row)
            .collect()
    }

    #[test]
    fn format_rows_computes_ratio_per_round() {
        assert_eq!(
            list_cpu_rows(&[10.0, 40.0, 20.0], &[30.0, 44.0, 24.0]),
            ["nginx 20.0 10.0-40.0", "mcpizer 30.0 24.0-44.0", "ratio 1.20 1.10-3.00"]
        );
    }

    #[test]
    fn format_summary_rows_selects_metric_and_computes_ratio_per_round() {
        let build_rounds = |latencies: [f64; 3]| {
            let build_round = |p50_micros| RoundMetrics {
                p50_micros,
                p99_micros: 2.0 * p50_micros,
                ..build_metrics(5.0)
            };
            latencies.map(build_round).to_vec()
        };
        let results = ScenarioResults {
            nginx: build_rounds([10.0, 40.0, 20.0]),
            mcpizer: build_rounds([30.0, 44.0, 24.0]),
            control: build_rounds([15.0, 22.0, 12.0]),
        };
        for (scenario, expected) in [
            (Scenario::Small, "small CPU µs/call 5.0 5.0 1.00 1.00-1.00 1.00 1.0"),
            (Scenario::Single, "single p50 µs 30 20 1.20 1.10-3.00 2.00 1.0"),
            (Scenario::OpenLoop, "open-loop p99 µs 60 40 1.20 1.10-3.00 2.00 1.0"),
            (Scenario::ColdStdio, "cold-stdio p99 µs 60 2.00 1.0"),
        ] {
            let rows = results.format_summary_rows(scenario).replace('|', "");
            let words: Vec<_> = rows.lines().last().unwrap().split_whitespace().collect();
            assert_eq!(words.join(" "), expected);
        }
    }

    #[test]
    fn format_rows_omits_ratio_for_single_relay() {
        assert_eq!(list_cpu_rows(&[], &[10.0, 20.0]), ["mcpizer 15.0 10.0-20.0"]);
    }
}
