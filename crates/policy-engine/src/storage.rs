//! Determines whether a policy requires the store for anything other than rate-limit counters.

use mcpizer_policy::IssuerKind;

use crate::CompiledPolicy;
use crate::reason::{PolicyLocation, ReasonCode};

impl CompiledPolicy {
    pub fn requires_store(&self) -> bool {
        self.issuers()
            .iter()
            .any(|issuer| issuer.get_login().is_some() || issuer.kind.value == IssuerKind::ApiKey)
            || self.has_labels()
            || !self.webhooks.is_empty()
            || self.find_sealing_location().is_some()
    }

    /// Returns the location of one setting that stores sealed data: refresh tokens, personal
    /// credentials, signing keys, results of idempotent calls, or arguments of calls awaiting
    /// approval or
    /// confirmation.
    pub fn find_sealing_location(&self) -> Option<&PolicyLocation> {
        let providers = self
            .issuers()
            .iter()
            .filter(|issuer| issuer.get_login().is_some() && issuer.kind.value == IssuerKind::Oidc);
        let personal = (self.accounts().iter())
            .filter(|account| account.personal.is_some() || account.assertion.is_some());
        let grants = self.grants.as_slice().iter();
        let confirming_rules = (self.list_flow_rules().iter())
            .filter(|rule| rule.code == ReasonCode::ConfirmationRequired);
        (providers.map(|issuer| &issuer.location))
            .chain(personal.map(|account| &account.location))
            .chain(
                self.iter_tools()
                    .filter(|tool| tool.requires_idempotency_key)
                    .map(|tool| &tool.location),
            )
            .chain(self.iter_approvals().map(|(location, _)| location))
            .chain(grants.filter_map(|grant| grant.details.confirm_location.as_deref()))
            .chain(confirming_rules.map(|rule| &rule.effect_location))
            .next()
    }
}
