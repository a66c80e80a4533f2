//! One round: new relays, their warm-up, the measured load, and a check of each relay's log.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::kernel::{CoreAssignment, CpuTimes, ProcessHandle};
use crate::load::LoadGenerator;
use crate::relay::{Relay, RelayProgram};
use crate::scenario::{LoadSchedule, Scenario, ScenarioConfig};

/// The speed of a shared host can halve from one second to the next, so relays that are compared
/// alternate at a much shorter interval.
const SLICE_DURATION: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
pub(crate) struct RoundMetrics {
    pub(crate) cpu_micros_per_call: f64,
    pub(crate) calls_per_second: f64,
    pub(crate) p50_micros: f64,
    pub(crate) p99_micros: f64,
    pub(crate) peak_mebibytes: f64,
    /// The relay's CPU utilization. A value well below 100 means that the load generator was the
    /// bottleneck.
    pub(crate) busy_percent: f64,
}

/// A relay that is warmed up, and its measurements so far.
struct RelayRun {
    relay: Relay,
    load: LoadGenerator,
    warm_up_count: usize,
    initial_cpu_times: CpuTimes,
    latencies: Vec<Duration>,
    elapsed: Duration,
}

/// How the relays of a round share their core.
#[derive(Debug, PartialEq)]
struct RoundPlan {
    concurrent_relay_count: usize,
    slice_duration: Duration,
}

impl RoundPlan {
    fn new(schedule: LoadSchedule, relay_count: usize, duration: Duration) -> Self {
        match schedule {
            // In slices, the p99 would measure the first calls after each pause, and the background
            // work of the other relay on the same core.
            LoadSchedule::OpenLoop => Self { concurrent_relay_count: 1, slice_duration: duration },
            LoadSchedule::ClosedLoop | LoadSchedule::ColdStarts { .. } => {
                Self { concurrent_relay_count: relay_count, slice_duration: SLICE_DURATION }
            }
        }
    }
}

/// Measures each of `relays` for `duration`, and returns their metrics in the same order.
pub(crate) async fn measure_round(
    scenario: Scenario,
    relays: &[(&RelayProgram, ScenarioConfig)],
    cores: CoreAssignment,
    duration: Duration,
) -> Result<Vec<RoundMetrics>> {
    let plan = RoundPlan::new(scenario.get_config().schedule, relays.len(), duration);
    let mut metrics = Vec::new();
    for relays in relays.chunks(plan.concurrent_relay_count) {
        metrics.extend(
            measure_in_slices(scenario, relays, cores, duration, plan.slice_duration).await?,
        );
    }
    Ok(metrics)
}

/// Starts all of `relays`, and gives each the load in turn for `slice_duration`.
async fn measure_in_slices(
    scenario: Scenario,
    relays: &[(&RelayProgram, ScenarioConfig)],
    cores: CoreAssignment,
    duration: Duration,
    slice_duration: Duration,
) -> Result<Vec<RoundMetrics>> {
    let describe_failure = |kind| format!("{scenario} failed through {kind}");
    let mut runs = Vec::new();
    for &(program, config) in relays {
        let run = RelayRun::start(program, config, cores, duration / 4).await;
        runs.push(run.with_context(|| describe_failure(program.kind))?);
    }
    while runs.iter().any(|run| !run.is_complete(duration)) {
        for (run, (program, _)) in runs.iter_mut().zip(relays) {
            if !run.is_complete(duration) {
                run.measure_slice(slice_duration)
                    .await
                    .with_context(|| describe_failure(program.kind))?;
            }
        }
    }
    let mut metrics = Vec::new();
    for (run, (program, _)) in runs.into_iter().zip(relays) {
        metrics.push(run.finish().await.with_context(|| describe_failure(program.kind))?);
    }
    Ok(metrics)
}

impl RelayRun {
    async fn start(
        program: &RelayProgram,
        config: ScenarioConfig,
        cores: CoreAssignment,
        warm_up_duration: Duration,
    ) -> Result<Self> {
        let mut relay = Relay::start(program, config, cores).await?;
        let warm_up = async {
            let (mut load, mut call_count) = (relay.connect_load().await?, 0);
            while call_count < count_warm_up_calls(relay.config) {
                call_count += load.run_for(warm_up_duration).await?.len();
            }
            Ok((load, call_count, relay.get_process()?.read_cpu_times()?))
        };
        let (load, warm_up_count, initial_cpu_times) =
            warm_up.await.map_err(|error| relay.add_log_tail(&error))?;
        let (latencies, elapsed) = Default::default();
        Ok(Self { relay, load, warm_up_count, initial_cpu_times, latencies, elapsed })
    }

    fn is_complete(&self, duration: Duration) -> bool {
        let is_cold_start = matches!(self.relay.config.schedule, LoadSchedule::ColdStarts { .. });
        // On a busy machine, a slice can elapse before its first call is sent.
        !self.latencies.is_empty() && (is_cold_start || self.elapsed >= duration)
    }

    async fn measure_slice(&mut self, slice_duration: Duration) -> Result<()> {
        let started_at = Instant::now();
        let latencies = self.load.run_for(slice_duration).await;
        self.latencies.extend(latencies.map_err(|error| self.relay.add_log_tail(&error))?);
        self.elapsed += started_at.elapsed();
        Ok(())
    }

    /// Stops the relay. Its CPU time includes the work that it deferred beyond its own slices.
    async fn finish(self) -> Result<RoundMetrics> {
        let process = self.relay.get_process()?;
        let cpu = process.read_cpu_times()?.duration_since(&self.initial_cpu_times);
        let call_count = self.warm_up_count + self.latencies.len();
        let metrics = RoundMetrics::new(self.latencies, self.elapsed, cpu, process)?;
        drop(self.load);
        self.relay.stop_and_check_log(call_count).await.map(|()| metrics)
    }
}

/// Returns the minimum length of the warm-up, which uses every caller and every tool.
fn count_warm_up_calls(config: ScenarioConfig) -> usize {
    if let LoadSchedule::ColdStarts { .. } = config.schedule {
        return 0;
    }
    config
        .count_callers()
        .max(config.distribution.map_or(0, |distribution| distribution.tool_count))
}

impl RoundMetrics {
    fn new(
        mut latencies: Vec<Duration>,
        elapsed: Duration,
        cpu: Duration,
        process: ProcessHandle,
    ) -> Result<Self> {
        latencies.sort_unstable();
        let call_count = f64::from(u32::try_from(latencies.len())?);
        Ok(Self {
            cpu_micros_per_call: convert_to_micros(cpu) / call_count,
            calls_per_second: call_count / elapsed.as_secs_f64(),
            p50_micros: convert_to_micros(find_percentile(&latencies, 50)),
            p99_micros: convert_to_micros(find_percentile(&latencies, 99)),
            peak_mebibytes: f64::from(process.read_peak_kibibytes()?) / 1024.0,
            busy_percent: 100.0 * cpu.div_duration_f64(elapsed),
        })
    }
}

fn convert_to_micros(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e6
}

/// Returns a percentile by the nearest-rank method.
fn find_percentile(sorted: &[Duration], percent: usize) -> Duration {
    let rank = (sorted.len() * percent).div_ceil(100);
    sorted.get(rank.saturating_sub(1)).copied().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_open_loop_runs_each_relay_alone_in_one_slice() {
        let duration = Duration::from_secs(3);
        let build_plan =
            |scenario: Scenario| RoundPlan::new(scenario.get_config().schedule, 2, duration);
        assert_eq!(
            build_plan(Scenario::OpenLoop),
            RoundPlan { concurrent_relay_count: 1, slice_duration: duration }
        );
        assert_eq!(
            build_plan(Scenario::Small),
            RoundPlan { concurrent_relay_count: 2, slice_duration: SLICE_DURATION }
        );
    }

    #[test]
    fn find_percentile_uses_nearest_rank() {
        let sorted: Vec<_> = (1..=200).map(Duration::from_secs).collect();
        assert_eq!(find_percentile(&sorted, 50).as_secs(), 100);
        assert_eq!(find_percentile(&sorted, 99).as_secs(), 198);
        assert_eq!(find_percentile(&sorted[..1], 99).as_secs(), 1);
    }
}
