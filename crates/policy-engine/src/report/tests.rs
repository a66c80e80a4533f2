//! Runs the `tests` of a policy.

use foldhash::HashSet;
use jiff::Timestamp;
use mcpizer_policy::{DecisionOutcome, PolicyTest, SourcePosition, Spanned, TestExpectation};
use serde::Serialize;

use super::{AccessQuery, DecisionExplanation, PrincipalResolution, QueryResult, QueryTarget};
use crate::compiled_policy::CompiledPolicy;
use crate::principal::{Claims, PrincipalError};
use crate::reason::PolicyLocation;

#[derive(Debug, Serialize)]
pub struct TestReport<'a> {
    pub passed: usize,
    pub failed: usize,
    pub results: Vec<TestResult<'a>>,
    /// The grants that decided no test.
    pub unreached: Vec<UnreachedGrant<'a>>,
}

#[derive(Debug, Serialize)]
pub struct TestResult<'a> {
    pub name: &'a str,
    pub passed: bool,
    path: String,
    pub position: SourcePosition,
    #[serde(serialize_with = "serialize_expectation")]
    pub expected: &'a TestExpectation,
    pub resolution: PrincipalResolution,
    pub actual: DecisionExplanation<'a>,
    #[serde(skip)]
    pub target: QueryTarget<'a>,
}

#[derive(Debug, Serialize)]
pub struct UnreachedGrant<'a> {
    pub id: Option<&'a str>,
    #[serde(flatten)]
    pub location: &'a PolicyLocation,
}

impl CompiledPolicy {
    /// Runs the policy's tests. A test without `at` runs at `now`.
    pub fn run_tests(&self, now: Timestamp) -> TestReport<'_> {
        let results: Vec<_> = self.iter_test_results(now).collect();
        let query_results = results.iter().filter_map(|result| result.actual.decision.as_ref());
        let reached: HashSet<_> =
            query_results.flat_map(|result| result.grants.iter().copied()).collect();
        let unreached = self.grants.iter_entries().filter(|(id, _)| !reached.contains(id));
        let unreached = unreached.map(|(_, grant)| UnreachedGrant {
            id: grant.id.as_deref(),
            location: &grant.location,
        });
        let passed = results.iter().filter(|result| result.passed).count();
        TestReport {
            passed,
            failed: results.len() - passed,
            unreached: unreached.collect(),
            results,
        }
    }

    /// Runs each test when the iterator reaches it, so that no result needs to be retained.
    pub fn iter_test_results(&self, now: Timestamp) -> impl Iterator<Item = TestResult<'_>> {
        self.tests.iter().map(move |test| self.run_test(test, now))
    }

    fn run_test<'a>(&'a self, test: &'a Spanned<PolicyTest>, now: Timestamp) -> TestResult<'a> {
        let attributes = test.caller.attributes.iter().flat_map(|(name, values)| {
            values.iter().map(|value| (name.value.clone(), value.value.clone()))
        });
        let subject = test.caller.subject.as_ref().map(ToString::to_string);
        let claims = Claims { subject, attributes: attributes.collect() };
        let resolution = self.resolve_principal(&test.caller.issuer, &claims);
        let capability =
            QueryTarget::Capability(test.capability.as_ref().map_or("", |id| id.as_str()));
        let labels: Vec<_> = test.labels.iter().map(|label| label.as_str().to_owned()).collect();
        let query = AccessQuery {
            target: test.tool.as_ref().map_or(capability, |tool| QueryTarget::Tool(tool)),
            arguments: test.arguments.as_ref().map(|arguments| arguments.as_json()),
            at: test.at.as_ref().map_or(now, |at| at.value),
            usage: test.usage,
            labels: &labels,
            approved: test.approved,
            confirmed: test.confirmed,
        };
        let passed = match &resolution.0 {
            Ok(principal) => {
                meets_expectation(&self.evaluate_query(principal, query), &test.expect)
            }
            // A caller who is not a principal is denied, without a reason code.
            Err(PrincipalError::RequirementUnmet { .. }) => {
                test.expect.outcome == DecisionOutcome::Deny && test.expect.code.is_none()
            }
            Err(_) => false,
        };
        TestResult {
            name: &test.name,
            passed,
            path: test.location.to_pointer(),
            position: test.location.get_position(),
            expected: &test.expect,
            actual: if passed {
                self.build_explanation(&resolution, query)
            } else {
                self.explain_decision(&resolution, query)
            },
            resolution,
            target: query.target,
        }
    }
}

fn meets_expectation(result: &QueryResult<'_>, expected: &TestExpectation) -> bool {
    let account = result.account.map(|account| account.id.as_str());
    result.get_outcome() == expected.outcome
        && expected.code.iter().all(|code| code.as_str() == result.reason.code.as_str())
        && expected.account.iter().all(|expected| Some(expected.as_str()) == account)
}

fn serialize_expectation<S: serde::Serializer>(
    expected: &TestExpectation,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let optional_fields = [("code", &expected.code), ("account", &expected.account)];
    let optional_fields = optional_fields
        .into_iter()
        .filter_map(|(key, value)| Some((key, value.as_ref()?.as_str())));
    serializer
        .collect_map([("outcome", expected.outcome.as_str())].into_iter().chain(optional_fields))
}
