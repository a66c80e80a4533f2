//! The credentials of a soak's agents.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use super::observations::CallerIdentity;
use super::policy::{LARGE_LIMIT, SMALL_LIMIT};
use crate::api_keys::{REVOCATION_DELAY, create_key, run_json_command};
use crate::delegation::MockIssuer;
use crate::harness::*;

const API_KEY_SUBJECT: &str = "ci";
/// The number of `limit_exhausted` refusals after which a [`SubjectSequence`] advances.
const REFUSALS_PER_SUBJECT: usize = 10;

pub(super) struct AgentCredential {
    pub(super) caller: Caller,
    pub(super) identity: CallerIdentity,
    kind: CredentialKind,
}

enum CredentialKind {
    StaticKey,
    OAuth { client: OAuthClient, refresh_token: String },
    ApiKey { id: String, revoked_key: Option<(Caller, Instant)> },
    ProviderToken(Arc<SubjectSequence>),
}

/// The principals that several agents use together, each until its limit is exhausted. So a soak
/// repeatedly reaches a limit, and starts with a context without labels.
struct SubjectSequence {
    name: &'static str,
    team: &'static str,
    refusal_count: AtomicUsize,
}

impl AgentCredential {
    /// Returns each agent's credential and era.
    pub(super) fn create_all(
        deployment: &Deployment,
        gateway: &Gateway,
        issuer: &MockIssuer,
    ) -> Vec<(Self, Era)> {
        let mut credentials = Vec::new();
        for era in Era::BOTH {
            for caller in [ANA, BO, ADMIN] {
                credentials.push((Self::from_static_key(caller), era));
                credentials.push((Self::connect_client(gateway, caller), era));
            }
            credentials.push((Self::create_api_key(deployment), era));
        }
        for (name, team, agent_count) in [("a", "small", 2), ("b", "small", 2), ("c", "large", 4)] {
            let sequence = Arc::new(SubjectSequence { name, team, refusal_count: 0.into() });
            // A legacy session would belong to one subject.
            credentials
                .extend((0..agent_count).map(|_| (Self::issue_token(issuer, &sequence), Modern)));
        }
        credentials
    }

    fn from_static_key(caller: Caller) -> Self {
        let principal = format!("{0}-key:{0}", caller.name);
        let call_limit = (caller.name == BO.name).then_some(SMALL_LIMIT);
        let identity = CallerIdentity { context: principal.clone(), principal, call_limit };
        Self { caller, identity, kind: CredentialKind::StaticKey }
    }

    /// Call this before the principal has labels, which a new connection would inherit.
    fn connect_client(gateway: &Gateway, caller: Caller) -> Self {
        let client = gateway.register_public_client();
        let tokens = client.connect(&gateway.create_signed_in_browser(caller), &[]);
        let context = client.id.clone();
        Self {
            caller: tokens.to_caller(),
            identity: CallerIdentity { context, ..Self::from_static_key(caller).identity },
            kind: CredentialKind::OAuth { client, refresh_token: tokens.refresh },
        }
    }

    fn create_api_key(deployment: &Deployment) -> Self {
        let (id, caller) = create_key(deployment, API_KEY_SUBJECT, &[]);
        let principal = format!("agents:{API_KEY_SUBJECT}");
        let identity = CallerIdentity { principal, context: id.clone(), call_limit: None };
        Self { caller, identity, kind: CredentialKind::ApiKey { id, revoked_key: None } }
    }

    fn issue_token(issuer: &MockIssuer, sequence: &Arc<SubjectSequence>) -> Self {
        let subject = sequence.get_subject();
        let principal = format!("corp:{subject}");
        let call_limit = Some(if sequence.team == "large" { LARGE_LIMIT } else { SMALL_LIMIT });
        Self {
            caller: issuer.issue_token(&subject, &json!({"groups": [sequence.team]})),
            identity: CallerIdentity { context: principal.clone(), principal, call_limit },
            kind: CredentialKind::ProviderToken(Arc::clone(sequence)),
        }
    }

    pub(super) fn uses_token_exchange(&self) -> bool {
        matches!(self.kind, CredentialKind::ProviderToken(_))
    }

    /// Replaces an API key with a new one, and revokes it. Other credentials are unchanged.
    pub(super) fn rotate_api_key(&mut self, deployment: &Deployment) {
        let CredentialKind::ApiKey { id, .. } = &self.kind else { return };
        run_json_command(deployment, &["keys", "revoke", id]);
        let previous_key = (self.caller, Instant::now());
        *self = Self::create_api_key(deployment);
        if let CredentialKind::ApiKey { revoked_key, .. } = &mut self.kind {
            *revoked_key = Some(previous_key);
        }
    }

    /// Returns the previous API key, once every replica must reject it.
    pub(super) fn get_revoked_key(&self) -> Option<Caller> {
        let CredentialKind::ApiKey { revoked_key, .. } = &self.kind else { return None };
        let (key, revoked_at) = (*revoked_key)?;
        (revoked_at.elapsed() > REVOCATION_DELAY).then_some(key)
    }

    /// Counts a refusal if `is_exhausted`, and switches to the current subject of the sequence.
    pub(super) fn update_subject(&mut self, issuer: &MockIssuer, is_exhausted: bool) {
        let CredentialKind::ProviderToken(sequence) = &self.kind else { return };
        sequence.refusal_count.fetch_add(is_exhausted.into(), Ordering::SeqCst);
        if !self.identity.principal.ends_with(&sequence.get_subject()) {
            *self = Self::issue_token(issuer, sequence);
        }
    }

    /// Refreshes the tokens of an OAuth connection on `port`, and returns the HTTP status. A
    /// failure retains the current tokens, as in a real client.
    pub(super) fn refresh_tokens(&mut self, port: u16) -> Option<u16> {
        let CredentialKind::OAuth { client, refresh_token } = &mut self.kind else { return None };
        let response = client.with_port(port).refresh_tokens(refresh_token, &[]);
        if response.get_status() == 200 {
            let tokens = response.parse_tokens();
            (self.caller, *refresh_token) = (tokens.to_caller(), tokens.refresh);
        }
        Some(response.get_status())
    }
}

impl SubjectSequence {
    fn get_subject(&self) -> String {
        let index = self.refusal_count.load(Ordering::SeqCst) / REFUSALS_PER_SUBJECT;
        format!("user-{}{index}", self.name)
    }
}
