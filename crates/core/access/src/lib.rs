//! The authorization decision, and static analyses of it.
//!
//! [`AccessRules::decide_access`] is pure: the time and the arguments are parameters. The crate
//! identifies entities by dense handles, which the caller maps back to source locations.

#![forbid(clippy::disallowed_macros, clippy::disallowed_methods, clippy::disallowed_types)]

mod budget;
mod condition;
mod decision;
mod destination;
mod destination_samples;
mod difference;
mod directory;
mod display;
mod effective;
mod flow;
mod id_table;
mod listing;
mod multimap;
mod number;
mod overlap;
mod partition;
mod resolved_paths;
mod rules;
mod samples;
mod selector;
mod unguarded_flow;

pub use budget::WorkBudget;
pub use condition::{
    AmbiguousArguments, ArgumentSource, Condition, ConditionOperator, ConditionResult,
    ParameterValue, ValueSet,
};
pub use decision::{AccessOperation, AllowDecision, DenialReason};
pub use destination::{EmailDomain, HostPattern, parse_email_domain, parse_url_host};
pub use difference::{
    AccessDifference, BeforeAfter, ComparisonBudgetExceeded, ComparisonResult, DifferenceEffect,
    ExampleCall, FlowComparison, FlowDifference, FlowScope, PolicyVersion, RuleComparison,
};
pub use directory::DirectoryPath;
pub use display::QuotedIfNeeded;
pub use effective::{BoundParameter, EffectiveGrant, GrantDenial, GrantOverlap, OverlapEffect};
pub use flow::{FlowEffect, FlowRule, contains_labels};
pub use id_table::{Id, IdTable};
pub use number::DecimalNumber;
pub use overlap::{ConflictBudgetExceeded, ConflictKind, GrantConflict, UnreachableReason};
pub use resolved_paths::{ResolvedPath, ResolvedPaths};
pub use rules::{
    AccessRules, Account, Caller, Capability, CounterIdentity, Grant, GrantIds, Issuer, RateLimit,
    RuleDeclarations, ValidityPeriod,
};
pub use selector::{Attributes, Audience, PrincipalIdentity, Selector};
pub use unguarded_flow::{
    FlowAnalysis, FlowBudgetExceeded, PRIVATE_LABEL, UNTRUSTED_LABEL, UnguardedFlow,
};
