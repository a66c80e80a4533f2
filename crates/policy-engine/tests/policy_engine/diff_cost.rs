//! Regression test for the step count and report size of `diff`.
//!
//! Much of the search only prunes redundant work, so a bug in it leaves every report correct and
//! appears only as `unproven` on large policies. Steps are counted, not timed: update these figures
//! when you intentionally change the search.

use std::ops::Range;

use mcpizer_policy_engine::report::diff_policies;

use crate::generator::{PolicyGenerator, compile_without_ambiguity};

#[derive(Debug, Default, PartialEq)]
struct DiffCost {
    changes: usize,
    /// Simpler witnesses produce a smaller report.
    report_bytes: usize,
    steps: usize,
    steps_allowed: usize,
}

fn measure_diffs(seeds: Range<u64>, max_grants: usize, max_edits: usize) -> DiffCost {
    let mut cost = DiffCost::default();
    for mut generator in seeds.map(PolicyGenerator::new) {
        let mut before = generator.generate_policy(max_grants);
        let Some(old) = compile_without_ambiguity(&mut before) else { continue };
        let Some(new) =
            compile_without_ambiguity(&mut generator.generate_edited_policy(&before, max_edits))
        else {
            continue;
        };
        let report = diff_policies(&old, &new);
        cost.changes += report.changes.len();
        cost.report_bytes += serde_json::to_vec(&report).unwrap().len();
        cost.steps += report.budget.spent;
        cost.steps_allowed += report.budget.allowed;
    }
    cost
}

#[test]
fn diff_step_count_matches_baseline_on_generated_policies() {
    assert_eq!(
        measure_diffs(0..20, 4, 3),
        DiffCost {
            changes: 74,
            report_bytes: 51_111,
            steps: 223_636,
            steps_allowed: 1_201_836_000
        }
    );
    assert_eq!(
        measure_diffs(20..199, 4, 4),
        DiffCost {
            changes: 570,
            report_bytes: 380_629,
            steps: 2_453_922,
            steps_allowed: 10_756_315_000
        }
    );
    assert_eq!(
        measure_diffs(0..100, 9, 2),
        DiffCost {
            changes: 244,
            report_bytes: 175_401,
            steps: 10_024_374,
            steps_allowed: 6_009_538_000
        }
    );
}
