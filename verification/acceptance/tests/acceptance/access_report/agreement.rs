//! On generated policies, the home page's statements predict the outcome of every real call.
//!
//! The prediction uses only the text of the page, and never the policy.

use std::collections::BTreeMap;

use super::*;

const CAPABILITY_COUNT: usize = 10;
const APPROVERS: [Caller; 2] = [BO, ADMIN];

/// A `SplitMix64` generator.
struct PolicyGenerator(u64);

impl PolicyGenerator {
    fn next_below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        usize::try_from((mixed ^ (mixed >> 31)) >> 33).unwrap() % bound
    }

    #[expect(clippy::needless_pass_by_value, reason = "each list is a literal")]
    fn pick_value(&mut self, values: Value) -> Value {
        values[self.next_below(values.as_array().unwrap().len())].clone()
    }

    /// Ana is in each account's team. So grants can conflict for her, and the policy is still valid.
    fn generate_grant(&mut self, capability: &str, index: usize) -> Value {
        let account = self.pick_value(json!(["a", "a", "a", "a", "a", "b", "b", "off"]));
        let earlier_ids = (0..index).map(|earlier| format!("{capability}-g{earlier}"));
        let supersedes: Value = earlier_ids.filter(|_| self.next_below(3) == 0).collect();
        let conditions = json!({
            "env": self.pick_value(json!([null, null, {"in": ["prod"]}, {"in": ["prod", "qa"]}, {"notIn": ["qa"]}, {"prefix": "d"}])),
            "amount": self.pick_value(json!([null, null, {"max": 10}, {"min": 10, "max": 100}, {"above": 50}])),
        });
        let [bo, admin] =
            APPROVERS.map(|caller| json!({"by": [{"issuer": format!("{}-key", caller.name)}]}));
        remove_nulls(json!({
            "id": format!("{capability}-g{index}"),
            "to": {"issuer": "ana-key", "attributes": {"team": account}},
            "capabilities": [capability],
            "using": account,
            "supersedes": supersedes,
            "when": Some(remove_nulls(conditions)).filter(|when| *when != json!({})),
            "limits": self.pick_value(json!([null, null, {"calls": 2, "per": "1h"}, [{"calls": 9, "per": "1h"}, {"calls": 5, "per": "1d"}]])),
            "approval": self.pick_value(json!([null, null, null, null, null, bo, admin])),
            "from": self.pick_value(json!([null, null, null, null, null, null, "2001-01-01", "2901-01-01"])),
            "until": self.pick_value(json!([null, null, null, null, null, null, "2002-01-01", "2902-01-01"])),
        }))
    }

    fn generate_deployment(&mut self, upstream: &Upstream) -> Deployment {
        let (mut capabilities, mut tools, mut grants) = (Vec::new(), Vec::new(), Vec::new());
        for id in (0..CAPABILITY_COUNT).map(|index| format!("c{index}")) {
            capabilities
                .push(json!({"id": id, "parameters": {"env": "string", "amount": "number"}}));
            let variant = self.pick_value(json!([
                {"fixed": {"env": "qa"}}, {"fixed": {"amount": 500}}, {"fixed": {"amount": "many"}},
                {"parameters": {"amount": "none"}}, {"parameters": {"env": "/target"}},
            ]));
            for (suffix, mut tool) in [("plain", json!({})), ("variant", variant)] {
                (tool["name"], tool["capability"]) = (json!("echo"), json!(id));
                tool["as"] = json!(format!("{id}_{suffix}"));
                tools.push(tool);
            }
            grants.extend((0..2 + self.next_below(3)).map(|index| self.generate_grant(&id, index)));
        }
        let shared_limit = json!({"calls": 25, "per": "1h"});
        let accounts = json!([{"id": "a"}, {"id": "b", "limits": shared_limit}, {"id": "off", "disabled": true}]);
        build_deployment(upstream, &json!(capabilities), &json!(tools), &json!(grants))
            .with_policy_value("/accounts", accounts)
            .with_policy_value(
                "/principals/issuers/0/attributes",
                json!({"team": ["a", "b", "off"]}),
            )
    }
}

fn remove_nulls(mut object: Value) -> Value {
    object.as_object_mut().unwrap().retain(|_, value| !value.is_null());
    object
}

/// What the page says about one tool.
#[derive(Debug)]
struct ToolReport {
    /// The statements of each grant.
    grants: Vec<Vec<String>>,
    warns_of_unclear_arguments: bool,
}

/// The outcome of a call, as the page predicts it.
#[derive(Debug)]
enum Prediction {
    Denied,
    /// Contains the statement of each required approval.
    NeedsApproval(Vec<String>),
    Exhausted,
    /// Contains the account, and the counters that the call consumes.
    Allowed(String, Vec<String>),
}

impl ToolReport {
    fn load(browser_client: &BrowserClient, tool: &str) -> Self {
        let page = browser_client.get_page(&format!("/connections?q={tool}"));
        let warns_of_unclear_arguments = page.html.contains("a tested argument is missing");
        Self { grants: list_grant_statements(&page), warns_of_unclear_arguments }
    }

    /// Returns the remaining calls of each counter that the grant at `index` names.
    fn list_counters(&self, index: usize) -> Vec<(String, u64)> {
        let counters = self.grants[index].iter().filter_map(|statement| {
            let (remaining, limit) = statement.split(" Resets").next()?.split_once(" of ")?;
            let owner = if limit.contains("shared") { "account".into() } else { index.to_string() };
            Some((format!("{owner}: {limit}"), remaining.parse().ok()?))
        });
        counters.collect()
    }

    fn collect_counters(&self) -> BTreeMap<String, u64> {
        (0..self.grants.len()).flat_map(|index| self.list_counters(index)).collect()
    }

    fn predict_outcome(&self, arguments: &Value) -> Prediction {
        let find_statement = |index: usize, prefix: &str| {
            self.grants[index].iter().find_map(|statement| statement.strip_prefix(prefix))
        };
        let names_any = |index: usize, prefix: &str, suffix: &str, others: &[usize]| {
            self.grants[index].iter().any(|statement| {
                let numbers = statement.strip_prefix(prefix).and_then(|s| s.strip_suffix(suffix));
                let mut numbers = numbers.into_iter().flat_map(|numbers| numbers.split(" or "));
                numbers.any(|number| others.contains(&(number.parse::<usize>().unwrap() - 1)))
            })
        };
        let is_match = |index: &usize| {
            find_statement(*index, "Not yet active").is_none()
                && self.grants[*index].iter().all(|statement| is_satisfied(statement, arguments))
        };
        let matching: Vec<_> = (0..self.grants.len()).filter(is_match).collect();
        let mut deciding = matching.clone();
        deciding.retain(|index| {
            !names_any(*index, "Does not apply to calls that match grant ", "", &matching)
        });
        let (also, restricted) =
            ("Calls that also match grant ", " have its limits and approval too");
        let is_denied = |index: &usize| {
            find_statement(*index, "Denied").is_some()
                || names_any(*index, also, " are denied", &deciding)
        };
        let Some(&first) = deciding.first().filter(|_| !deciding.iter().any(is_denied)) else {
            return Prediction::Denied;
        };
        // A reader who looks at one grant must be led to every other that restricts the call.
        let applying = deciding
            .iter()
            .filter(|index| **index == first || names_any(first, also, restricted, &[**index]));
        let approvals = applying.clone().filter_map(|i| find_statement(*i, "Needs approval by "));
        let approvals: Vec<_> = approvals.map(str::to_owned).collect();
        let counters: BTreeMap<_, _> = applying.flat_map(|i| self.list_counters(*i)).collect();
        if !approvals.is_empty() {
            Prediction::NeedsApproval(approvals)
        } else if counters.values().any(|remaining| *remaining == 0) {
            Prediction::Exhausted
        } else {
            let account = find_statement(first, "Runs as ").unwrap().to_owned();
            Prediction::Allowed(account, counters.into_keys().collect())
        }
    }
}

/// Evaluates a statement such as `amount must be at most 10`. Any other statement is satisfied.
fn is_satisfied(statement: &str, arguments: &Value) -> bool {
    let Some((name, requirement)) = statement.split_once(" must ") else { return true };
    let Some(value) = arguments.get(name) else { return false };
    let compare = |bound: &str| value.as_i64().unwrap().cmp(&bound.parse().unwrap());
    let is_listed = |choices: &[&str]| choices.contains(&value.to_string().as_str());
    match requirement.split(' ').collect::<Vec<_>>()[..] {
        ["be", "between", min, "and", max] => compare(min).is_ge() && compare(max).is_le(),
        ["be", "at", "most", max] => compare(max).is_le(),
        ["be", "greater", "than", bound] => compare(bound).is_gt(),
        ["start", "with", prefix] => value.as_str().unwrap().starts_with(prefix.trim_matches('"')),
        ["not", "be", ref choices @ ..] => !is_listed(choices),
        ["be", ref choices @ ..] => is_listed(choices),
        _ => panic!("unknown requirement: {statement}"),
    }
}

fn list_calls() -> Vec<Value> {
    let environments = [("prod", "qa"), ("qa", "dev"), ("dev", "prod")];
    let calls = environments.into_iter().flat_map(|(env, target)| {
        [10, 50, 101].map(|amount| json!({"env": env, "target": target, "amount": amount}))
    });
    calls.chain([json!({"amount": 10})]).collect()
}

fn wait_for_allow_record(gateway: &Gateway, index: usize) -> Value {
    let find_record = || {
        let records = gateway.list_records("decision").into_iter();
        records.filter(|record| record["outcome"] == "allow").nth(index)
    };
    wait_until("the call's decision is recorded", || find_record().is_some());
    find_record().unwrap()
}

/// Compares every call with the prediction of the page without the statements that contain
/// `omitted_text`. Returns the number of calls by outcome, or else the first disagreement.
fn compare_with_calls(
    gateway: &Gateway,
    omitted_text: Option<&str>,
) -> Result<BTreeMap<String, usize>, String> {
    let (ana, client) =
        (gateway.create_signed_in_browser(ANA), gateway.connect_client(ANA, Modern));
    let approvers = APPROVERS.map(|caller| (caller.name, gateway.create_signed_in_browser(caller)));
    let load_report = |tool: &str| {
        let mut report = ToolReport::load(&ana, tool);
        for statements in &mut report.grants {
            statements
                .retain(|statement| omitted_text.is_none_or(|text| !statement.contains(text)));
        }
        report
    };
    let mut outcome_counts = BTreeMap::<String, usize>::new();
    let tools = (0..CAPABILITY_COUNT)
        .flat_map(|index| ["plain", "variant"].map(|suffix| format!("up__c{index}_{suffix}")));
    for tool in tools {
        let mut report = load_report(&tool);
        for arguments in list_calls() {
            let prediction = report.predict_outcome(&arguments);
            let reply =
                client.send_request("tools/call", json!({"name": tool, "arguments": arguments}));
            let code = if reply.is_failure() { reply.expect_refusal_code() } else { "granted" };
            let context = format!("{tool} {arguments}: {prediction:?}, got {code}: {report:#?}");
            let is_as_predicted = match (prediction, code) {
                (_, "argument_not_allowed")
                    if report.warns_of_unclear_arguments && arguments.get("env").is_none() =>
                {
                    true
                }
                (Prediction::Denied, code) => {
                    !["granted", "approval_required", "limit_exhausted"].contains(&code)
                }
                (Prediction::Exhausted, "limit_exhausted") => true,
                (Prediction::NeedsApproval(approvals), "approval_required") => {
                    let link = reply.expect_refusal()["url"].as_str().unwrap();
                    approvers.iter().all(|(name, approver)| {
                        let is_named =
                            approvals.iter().all(|by| *by == format!("anyone of {name}-key"));
                        is_named == (approver.get_page(link).status == 200)
                    })
                }
                (Prediction::Allowed(account, consumed), "granted") => {
                    let mut expected = report.collect_counters();
                    for counter in consumed {
                        *expected.get_mut(&counter).unwrap() -= 1;
                    }
                    report = load_report(&tool);
                    let allowed_count = outcome_counts.get("granted").copied().unwrap_or(0);
                    report.collect_counters() == expected
                        && wait_for_allow_record(gateway, allowed_count)["account"] == account
                }
                _ => false,
            };
            if !is_as_predicted {
                return Err(context);
            }
            *outcome_counts.entry(code.to_owned()).or_default() += 1;
        }
    }
    Ok(outcome_counts)
}

/// `MCPIZER_TEST_SEEDS` sets the number of policies.
#[test]
fn report_predicts_every_call_on_generated_policies() {
    let seed_count = std::env::var("MCPIZER_TEST_SEEDS").map_or(3, |count| count.parse().unwrap());
    let (upstream, mut totals) = (start_upstream(), BTreeMap::<String, usize>::new());
    for seed in 0..seed_count {
        let gateway = PolicyGenerator(seed).generate_deployment(&upstream).serve();
        let counts = compare_with_calls(&gateway, None);
        for (code, count) in counts.unwrap_or_else(|error| panic!("seed {seed}: {error}")) {
            *totals.entry(code).or_default() += count;
        }
    }
    for code in [
        "granted",
        "approval_required",
        "limit_exhausted",
        "argument_not_allowed",
        "ambiguous_grant",
        "account_disabled",
    ] {
        assert!(totals.contains_key(code), "no call ended in {code}: {totals:?}");
    }
}

#[test]
fn report_without_one_kind_of_statement_disagrees_with_calls() {
    let upstream = start_upstream();
    for omitted_text in
        [" must ", "Needs approval", " left per ", "Does not apply", "Not yet active"]
    {
        let disagrees = |seed| {
            let gateway = PolicyGenerator(seed).generate_deployment(&upstream).serve();
            compare_with_calls(&gateway, Some(omitted_text)).is_err()
        };
        assert!((0..3).any(disagrees), "{omitted_text}");
    }
}
