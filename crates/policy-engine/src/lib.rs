//! Compiles a policy into an immutable, indexed snapshot that decides calls and produces reports.
//!
//! [`compile_source`] creates a [`CompiledPolicy`]. A call looks up its [`Mapping`], passes it to
//! [`CompiledPolicy::decide_access`], applies its context's labels to the resulting [`CandidateDecision`],
//! acquires its limits, and finishes with [`CandidateDecision::apply_usage`].

#![forbid(clippy::disallowed_macros, clippy::disallowed_methods, clippy::disallowed_types)]

mod arguments;
mod audit;
mod check;
mod compile;
mod compiled_policy;
mod decision;
mod delegation;
mod entitlement;
mod filter;
mod flow;
mod limit;
mod link;
mod mapping;
mod outline;
mod paths;
mod personal;
mod principal;
mod principal_limits;
mod reason;
pub mod report;
mod requirements;
mod storage;
mod webhook;

pub use audit::{AuditedValueList, AuditedValues};
pub use compile::{CompileOutput, PendingCompilation, compile_source, compile_with_budget};
pub use compiled_policy::{Account, AccountId, CompiledPolicy, Issuer, Upstream, UpstreamId};
pub use decision::{
    ApprovalRequirement, CandidateDecision, DecisionIntent, GrantedCall, LimitUsage,
};
pub use entitlement::{
    ArgumentCondition, EntitledFlowRule, EntitledGrant, Entitlement, MappingGroup,
};
pub use filter::{Filter, FilterChain};
pub use flow::FlowRule;
pub use limit::{CounterKey, Limit, PredecessorKeys};
pub use mapping::{Mapping, MappingKind, MappingOverrides};
pub use mcpizer_access::{
    GrantDenial, GrantOverlap, OverlapEffect, ResolvedPath, ResolvedPaths, ValidityPeriod,
};
pub use mcpizer_accounts::{SecretRef, SecretRefMap};
pub use mcpizer_capabilities::FixedArguments;
pub use mcpizer_policy as document;
pub use mcpizer_policy::{Catalog, Diagnostic};
pub use mcpizer_principals::{CertificateNames, ClaimsError, DnComponent, TokenClaims};
pub use outline::{GrantOutline, OutlineLocation, PolicyOutline, match_grants};
pub use paths::PathCall;
pub use principal::{Claims, Principal, PrincipalError};
pub use principal_limits::GrantLimit;
pub use reason::{DecisionReason, PolicyLocation, ReasonCode};
pub use webhook::Webhook;
