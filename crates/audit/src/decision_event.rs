//! The audit event of an authorization decision.
//!
//! Logs outlive releases: a field may be added, but never renamed, reordered or removed.

use std::io;
use std::net::IpAddr;

use mcpizer_policy_engine::AuditedValues;
use mcpizer_policy_engine::report::ShadowDecision;

use crate::record::FieldVisitor;

/// An authorization decision, or a failed authentication if `principal` is `None`.
#[derive(Default)]
pub struct DecisionEvent<'a> {
    pub principal: Option<&'a str>,
    pub issuer: Option<&'a str>,
    pub client: Option<&'a str>,
    /// The OAuth connection whose token the caller presented, if any.
    pub connection: Option<&'a str>,
    /// The API key that the caller presented, if any.
    pub api_key_id: Option<&'a str>,
    pub capability: Option<&'a str>,
    pub tool: Option<&'a str>,
    pub prompt: Option<&'a str>,
    pub resource: Option<&'a str>,
    /// `None` for `tools/call`.
    pub method: Option<&'a str>,
    pub outcome: DecisionOutcome,
    /// A reason code of the policy, or an error code. The set is open: built-in tools add codes.
    pub code: &'static str,
    pub path: Option<&'a str>,
    pub account: Option<&'a str>,
    pub approved_by: Option<&'a str>,
    /// How `principal` confirmed the call: `elicitation` or `panel`.
    pub confirmed_via: Option<&'static str>,
    pub upstream: Option<&'a str>,
    /// The `id` of the grant at `path`.
    pub grant: Option<&'a str>,
    /// The other grants that apply to an allowed call: each one's `id`, or else its JSON pointer.
    pub other_grants: &'a [&'a str],
    /// The entries of `parameters` whose condition failed.
    pub failed_parameters: AuditedValues<'a>,
    pub policy_version: &'a str,
    pub attributes: AuditedValues<'a>,
    pub parameters: AuditedValues<'a>,
    /// The shadow policy's decision, if it differs.
    pub shadow: Option<&'a ShadowDecision>,
    /// The labels of the caller's context, if the decision has read them.
    pub labels: Option<&'a [String]>,
    /// The ids of the flow rules that apply.
    pub rules: &'a [String],
    /// Why authentication or the store failed.
    pub cause: Option<&'a str>,
    /// The client address of a failed authentication.
    pub address: Option<IpAddr>,
    /// The number of failed authentications that this record aggregates.
    pub count: Option<u64>,
}

/// The `outcome` of a decision record.
#[derive(Clone, Copy, Default)]
pub enum DecisionOutcome {
    Allow,
    #[default]
    Deny,
}

impl DecisionEvent<'_> {
    pub(crate) fn visit_fields(&self, visitor: &mut impl FieldVisitor) -> io::Result<()> {
        visitor.visit_nullable("principal", self.principal)?;
        visitor.visit_nullable("issuer", self.issuer)?;
        visitor.visit_nullable("client", self.client)?;
        visitor.visit_optional("connection", self.connection)?;
        visitor.visit_optional("apiKeyId", self.api_key_id)?;
        visitor.visit_nullable("capability", self.capability)?;
        visitor.visit_nullable("tool", self.tool)?;
        visitor.visit_optional("prompt", self.prompt)?;
        visitor.visit_optional("resource", self.resource)?;
        visitor.visit_optional("method", self.method)?;
        visitor.visit_text("outcome", self.outcome.as_str())?;
        visitor.visit_text("code", self.code)?;
        visitor.visit_nullable("path", self.path)?;
        visitor.visit_nullable("account", self.account)?;
        visitor.visit_nullable("approvedBy", self.approved_by)?;
        if let Some(channel) = self.confirmed_via {
            visitor.visit_nullable("confirmedBy", self.principal)?;
            visitor.visit_text("confirmedVia", channel)?;
        }
        visitor.visit_text("policyVersion", self.policy_version)?;
        visitor.visit_optional("cause", self.cause)?;
        if let Some(address) = self.address {
            visitor.visit_text("address", &address.to_string())?;
        }
        for (name, values) in [("attributes", &self.attributes), ("parameters", &self.parameters)] {
            if !values.is_empty() {
                visitor.visit_object(name, values)?;
            }
        }
        if let Some(shadow) = self.shadow {
            visitor.visit_object("shadow", shadow)?;
        }
        visitor.visit_optional("upstream", self.upstream)?;
        visitor.visit_optional("grant", self.grant)?;
        if !self.other_grants.is_empty() {
            visitor.visit_object("otherGrants", &self.other_grants)?;
        }
        if !self.failed_parameters.is_empty() {
            visitor.visit_object("failedParameters", &self.failed_parameters)?;
        }
        if let Some(labels) = self.labels {
            visitor.visit_object("labels", &labels)?;
        }
        if !self.rules.is_empty() {
            visitor.visit_object("rules", &self.rules)?;
        }
        self.count.map_or(Ok(()), |count| visitor.visit_integer("count", count))
    }
}

impl DecisionOutcome {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Allow => "allow",
            Self::Deny => "deny",
        }
    }
}
