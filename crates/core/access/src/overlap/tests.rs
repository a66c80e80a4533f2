//! Tests the step counts of conflict detection. The policy engine's tests compare its results with
//! a model.

use super::*;
use crate::{Account, Audience, DecimalNumber, Issuer, RuleDeclarations, ValidityPeriod};

/// Builds `grant_count` grants of one capability for all principals, each modified by `customize`.
fn build_rules(
    grant_count: usize,
    accounts: usize,
    customize: impl Fn(usize, &mut Grant),
) -> AccessRules {
    AccessRules::new(build_declarations(grant_count, accounts, customize))
}

fn build_declarations(
    grant_count: usize,
    accounts: usize,
    customize: impl Fn(usize, &mut Grant),
) -> RuleDeclarations {
    let mut declared = RuleDeclarations::default();
    let (name, require, suspended) = ("corp".to_owned(), Attributes::default(), HashMap::default());
    let issuer = declared.issuers.push(Issuer { name, require, suspended, fixed_principal: None });
    let unrestricted = Selector::new(issuer, None, Attributes::default());
    let audience = declared.audiences.push(Audience(vec![unrestricted]));
    let capability = declared.capabilities.push(Capability::default());
    for number in 0..accounts {
        let name = number.to_string();
        declared.accounts.push(Account { name, disabled: false, limits: Vec::new() });
    }
    for number in 0..grant_count {
        let mut grant = Grant {
            audiences: [audience].into(),
            capabilities: [capability].into(),
            default_account: Id::new(number % accounts),
            capability_accounts: Box::default(),
            limits: Box::default(),
            conditions: Box::default(),
            approvers: Box::default(),
            requires_confirmation: false,
            period: ValidityPeriod::default(),
            supersedes: Box::default(),
            counter: crate::CounterIdentity::default(),
        };
        customize(number, &mut grant);
        declared.grants.push(grant);
    }
    declared
}

fn build_condition(parameter: &str, operators: impl Into<Vec<ConditionOperator>>) -> Condition {
    Condition { parameter: parameter.to_owned(), operators: operators.into(), is_optional: false }
}

fn build_range_condition(parameter: &str, min: usize, max: usize) -> Condition {
    let [min, max] = [min, max].map(|bound| DecimalNumber::parse(&bound.to_string()).unwrap());
    build_condition(parameter, [ConditionOperator::Min(min), ConditionOperator::Max(max)])
}

fn build_in_condition(parameter: &str, text: String) -> Condition {
    build_condition(
        parameter,
        [ConditionOperator::In([ParameterValue::Text(text.into())].into_iter().collect())],
    )
}

/// Returns the number of conflicting grants and the number of steps consumed.
fn measure_search(rules: &AccessRules) -> (usize, usize) {
    let mut budget = WorkBudget::new(0);
    (rules.find_conflicts_with_budget(&mut budget).unwrap().len(), budget.spent)
}

#[test]
fn find_conflicts_compares_only_overlapping_grants() {
    let customizers: [fn(usize, &mut Grant); 8] = [
        |n, grant| grant.conditions = [build_range_condition("size", n, n)].into(),
        |n, grant| grant.conditions = [build_range_condition("size", n, n + 1)].into(),
        |n, grant| {
            grant.conditions = [
                build_range_condition("row", n / 20, n / 20),
                build_range_condition("slot", n % 20, n % 20),
            ]
            .into();
        },
        |n, grant| {
            grant.conditions = [build_in_condition("owner", (n * 37 % 251).to_string())].into();
        },
        |n, grant| {
            grant.conditions =
                [build_condition("name", [ConditionOperator::Prefix(n.to_string())])].into();
        },
        |n, grant| {
            grant.conditions = [build_in_condition("name", format!("team-{n}"))].into();
            grant.conditions[0].operators.push(ConditionOperator::Prefix("team-".to_owned()));
        },
        |n, grant| {
            let to_timestamp = |n: usize| jiff::Timestamp::from_second(n.try_into().unwrap()).ok();
            grant.period = ValidityPeriod { from: to_timestamp(n), until: to_timestamp(n + 1) };
        },
        |n, grant| {
            grant.conditions =
                [build_range_condition("size", n, if n % 9 == 0 { 999 } else { n })].into();
        },
    ];
    // Comparing every pair of 300 grants would take 30,000 steps for each conflict kind.
    assert_eq!(
        customizers.map(|customize| measure_search(&build_rules(300, 3, customize))),
        [(0, 780), (299, 607), (0, 1032), (49, 649), (222, 653), (0, 946), (0, 1214), (200, 2364)]
    );
}

#[test]
fn find_conflicts_separates_subjects_but_not_multi_valued_attributes() {
    let measure_selector = |selector: fn(String) -> Selector| {
        let mut declared =
            build_declarations(300, 3, |n, grant| grant.audiences = [Id::new(n + 1)].into());
        for number in 0..300 {
            declared.audiences.push(Audience(vec![selector(number.to_string())]));
        }
        measure_search(&AccessRules::new(declared))
    };
    let subject = |name| Selector::new(Id::new(0), Some(vec![name]), Attributes::default());
    let team =
        |name| Selector::new(Id::new(0), None, Attributes::from_iter([("team".into(), [name])]));
    assert_eq!([measure_selector(subject), measure_selector(team)], [(0, 946), (299, 1366)]);
}

#[test]
fn find_conflicts_reports_multi_valued_for_parameters_sharing_an_attribute() {
    let list_conflict_kinds = |attributes: [&str; 2]| {
        let rules = build_rules(2, 2, |n, grant| {
            let mut condition = build_in_condition(["owner", "author"][n], n.to_string());
            condition.operators.push(ConditionOperator::Attribute(attributes[n].to_owned()));
            grant.conditions = [condition].into();
        });
        rules.find_conflicts().unwrap().iter().map(|conflict| conflict.kind).collect::<Vec<_>>()
    };
    assert_eq!(list_conflict_kinds(["team", "team"]), [ConflictKind::MultiValued]);
    assert_eq!(list_conflict_kinds(["team", "role"]), [ConflictKind::SingleValued]);
}

#[test]
fn find_conflicts_stops_at_max_conflicting_grants() {
    let rules = build_rules(300, 3, |_, _| {});
    assert_eq!(measure_search(&rules), (299, 893));
    assert_eq!(
        rules.find_conflicts().unwrap().last().unwrap().conflicting_grants.len(),
        MAX_CONFLICTING_GRANTS
    );
}

#[test]
fn find_superseded_visits_each_grant_once() {
    let rules = build_rules(20, 1, |n, grant| grant.supersedes = (0..n).map(Id::new).collect());
    assert_eq!(rules.find_superseded(&[Id::new(19)], Id::new(0)).len(), 20 * 19 / 2);
}

#[test]
fn find_conflicts_consumes_no_steps_for_single_account() {
    let mut budget = WorkBudget::new(0);
    assert_eq!(
        build_rules(300, 1, |_, _| {}).find_conflicts_with_budget(&mut budget),
        Ok(Vec::new())
    );
    assert_eq!(budget, WorkBudget::new(0));
}

#[test]
fn find_conflicts_fails_when_supersedes_chain_exceeds_budget() {
    let build_chain = |grant_count| {
        build_rules(grant_count, 2, |n, grant| {
            grant.supersedes = n.checked_sub(1).map(Id::new).into_iter().collect();
        })
    };
    let mut budget = WorkBudget::new(0);
    assert_eq!(build_chain(10).find_conflicts_with_budget(&mut budget), Ok(Vec::new()));
    assert_eq!(budget, WorkBudget { allowed: 2 * 10 * STEPS_PER_SELECTOR, spent: 140 });

    let mut exhausted = WorkBudget { allowed: 0, spent: usize::MAX };
    assert_eq!(
        build_chain(10).find_conflicts_with_budget(&mut exhausted),
        Err(ConflictBudgetExceeded(Id::new(0)))
    );
}
