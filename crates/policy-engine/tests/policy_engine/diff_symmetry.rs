//! `diff` evaluates one of many equivalent teams, and every team that differs.

use mcpizer_policy_engine::report::diff_policies;

use crate::diff::summarize_changes;
use crate::{build_policy_source, compile_valid_policy};

const DEFAULT_GRANT: &str = "id: default, to: { issuer: corp }, capabilities: [write], using: two";
const LIMIT_KEY: &str = "limits: { calls: 100, per: 1h }";
const SUPERSEDES_KEY: &str = "supersedes: [default]";

fn format_selector(team_index: usize) -> String {
    format!("{{ issuer: corp, attributes: {{ team: t{team_index} }} }}")
}

fn format_grant(team_index: usize, to: &str, extra_keys: &str) -> String {
    format!("id: g{team_index}, to: {to}, capabilities: [write], using: one, {extra_keys}")
}

fn format_override(team_index: usize, extra_keys: &str) -> String {
    let extra_keys = format!("{SUPERSEDES_KEY}, {extra_keys}");
    format_grant(team_index, &format_selector(team_index), &extra_keys)
}

fn format_approval(subject: &str) -> String {
    format!("approval: {{ by: [{{ issuer: corp, subjects: [{subject}] }}] }}")
}

/// Asserts that the steps of removing 20 grants grow more slowly with the team count than the budget
/// does. The budget's constant part would hide a faster growth up to thousands of teams.
#[track_caller]
fn assert_steps_scale_within_budget(base_grants: &[&str], format_team_grant: fn(usize) -> String) {
    let [small, large] = [100, 200].map(|team_count| {
        let [before, after] = [0, 20].map(|removed_count| {
            let mut grants: Vec<_> = base_grants.iter().map(ToString::to_string).collect();
            grants.extend((0..team_count - removed_count).map(format_team_grant));
            compile_valid_policy(&build_policy_source(&grants))
        });
        let report = diff_policies(&before, &after);
        assert!(report.changes.len() >= 20 && report.changes.iter().all(|change| change.proven));
        report.budget
    });
    assert!(large.spent - small.spent < large.allowed - small.allowed, "{small:?}, {large:?}");
}

#[test]
fn diff_scales_with_a_counter_for_each_team() {
    assert_steps_scale_within_budget(&[DEFAULT_GRANT], |index| format_override(index, LIMIT_KEY));
    assert_steps_scale_within_budget(&[], |index| {
        format_grant(index, &format_selector(index), LIMIT_KEY)
    });
}

#[test]
fn diff_scales_with_a_counter_for_two_selectors() {
    assert_steps_scale_within_budget(&[DEFAULT_GRANT], |index| {
        let to = format!("[{}, {{ issuer: corp, subjects: [u{index}] }}]", format_selector(index));
        format_grant(index, &to, &format!("{SUPERSEDES_KEY}, {LIMIT_KEY}"))
    });
}

#[test]
fn diff_scales_with_a_different_limit_for_each_team() {
    assert_steps_scale_within_budget(&[DEFAULT_GRANT], |index| {
        format_override(index, &format!("limits: {{ calls: {}, per: 1h }}", index + 1))
    });
}

#[test]
fn diff_scales_with_different_approvers_for_each_team() {
    assert_steps_scale_within_budget(&[DEFAULT_GRANT], |index| {
        format_override(index, &format!("{LIMIT_KEY}, {}", format_approval(&format!("u{index}"))))
    });
}

/// Removes the first of ten teams with `common_keys`, and returns the widening changes. `last_grants`
/// follow those teams, before and after the change.
fn list_widening_changes(common_keys: &str, last_grants: [&[String]; 2]) -> Vec<String> {
    let [before, after] = [0, 1].map(|side_index| {
        let mut grants = vec![DEFAULT_GRANT.to_owned()];
        grants.extend((side_index..10).map(|index| format_override(index, common_keys)));
        grants.extend_from_slice(last_grants[side_index]);
        build_policy_source(&grants)
    });
    let mut changes = summarize_changes(&before, &after);
    changes.retain(|change| change.starts_with("Widens") && change.contains("team=t0"));
    changes
}

#[test]
fn diff_finds_the_only_team_with_a_weaker_constraint() {
    let approval = format_approval("ana");
    let [ana_keys, bo_keys] =
        ["ana", "bo"].map(|subject| format!("{LIMIT_KEY}, {}", format_approval(subject)));
    for (common_keys, weaker_keys, kind) in [
        (LIMIT_KEY, "limits: { calls: 101, per: 1h }", "Limit"),
        (LIMIT_KEY, "limits: { calls: 100, per: 1m }", "Limit"),
        (ana_keys.as_str(), approval.as_str(), "Limit"),
        (ana_keys.as_str(), bo_keys.as_str(), "Approval"),
        ("confirm: true", "confirm: false", "Confirmation"),
    ] {
        let equal_grants = [format_override(10, common_keys)];
        assert_eq!(list_widening_changes(common_keys, [&equal_grants; 2]), [""; 0]);
        let weaker_grants = [format_override(10, weaker_keys)];
        let changes = list_widening_changes(common_keys, [&weaker_grants; 2]);
        let expected = format!("Widens {kind}: corp with team=t0, team=t10");
        assert!(matches!(&changes[..], [change] if change.starts_with(&expected)), "{changes:?}");
    }
}

#[test]
fn diff_finds_the_only_teams_whose_counters_are_reset() {
    let extra_keys = format!("{SUPERSEDES_KEY}, {LIMIT_KEY}");
    let build_grants = |id_indexes: [usize; 2]| {
        [0, 1]
            .map(|index| format_grant(id_indexes[index], &format_selector(10 + index), &extra_keys))
    };
    // The second team's grant is renamed, or the two grants exchange their ids.
    for (id_indexes, team) in [([10, 12], "t11"), ([11, 10], "t10")] {
        assert_eq!(
            list_widening_changes(LIMIT_KEY, [&build_grants([10, 11]), &build_grants(id_indexes)]),
            [format!("Widens Limit: corp with team=t0, team={team}, whose counter is reset")]
        );
    }
}

#[test]
fn diff_evaluates_each_grant_of_a_team_with_disjoint_conditions() {
    let format_conditional_grant = |team_index, owner_index| {
        format!(
            "to: {}, capabilities: [write], using: one, {SUPERSEDES_KEY}, when: {{ owner: {{ in: [o{owner_index}] }} }}",
            format_selector(team_index)
        )
    };
    let mut grants = vec![DEFAULT_GRANT.to_owned()];
    grants.extend((0..10).map(|owner_index| format_conditional_grant(1, owner_index)));
    let after = build_policy_source(&grants);
    grants.push(format!("{}, {LIMIT_KEY}", format_conditional_grant(0, 9)));
    let changes = summarize_changes(&build_policy_source(&grants), &after);
    let expected = "Widens Limit: corp with team=t0, team=t1".to_owned();
    assert!(changes.contains(&expected), "{changes:?}");
}
