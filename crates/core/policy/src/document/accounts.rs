//! Accounts: the credentials used on upstreams.

use super::{HttpUrl, Id, IssuerUrl, Limit, Name, OAuthScope, SignedAssertion, TokenExchange};
use crate::location::Spanned;
use crate::read::{List, Map, NonEmpty, OneOrMany, keywords, record};

/// The name of the secret that `secret` declares. It is sent by default if the transport references
/// no secret.
pub const MAIN_SECRET: &str = "main";

record! {
    /// An identity on the upstreams. An account without a secret sends no credential.
    pub struct Account {
        /// The name that grants use.
        id: Spanned<Id>,
        /// Short for `secrets: { main: ... }`.
        secret: Option<Spanned<Secret>>,
        /// Secrets by name, for transports that reference them.
        secrets: Spanned<Map<Secret>> = Map::default(),
        /// Requires a credential from each principal, which is used as the secret `main`.
        personal: Option<Spanned<Box<PersonalAccount>>>,
        /// Exchanges each caller's token for another, which is used as the secret `main`.
        exchange: Option<Spanned<Box<TokenExchange>>>,
        /// Signs a JWT about each caller, which is used as the secret `main`.
        assertion: Option<Spanned<Box<SignedAssertion>>>,
        /// Denies every call that would run as this account.
        disabled: Spanned<bool> = false,
        /// Rate limits that all callers of this account share.
        limits: Spanned<OneOrMany<Limit>> = OneOrMany::default(),
        /// The allowlist of upstreams. Required if the account's secret is sent to more than one.
        upstreams: Option<Spanned<NonEmpty<Name>>>,
    }
    where
        KeyRule::AtMostOne(&["secret", "secrets", "personal"]),
        KeyRule::AtMostOne(&["secret", "personal", "exchange", "assertion"]),
}

impl Account {
    /// Iterates over the name and reference of each secret, from both `secret` and `secrets`.
    pub fn iter_secret_references(&self) -> impl Iterator<Item = (&str, &Spanned<Name>)> {
        let main = self.secret.iter().map(|secret| (MAIN_SECRET, &secret.reference));
        main.chain(self.secrets.iter().map(|(name, secret)| (name.as_str(), &secret.reference)))
    }

    /// Returns whether the gateway derives the secret `main` from each caller's identity.
    pub fn is_delegated(&self) -> bool {
        self.exchange.is_some() || self.assertion.is_some()
    }

    /// Returns whether the account has a secret named `name`.
    pub fn has_secret(&self, name: &str) -> bool {
        ((self.personal.is_some() || self.is_delegated()) && name == MAIN_SECRET)
            || self.iter_secret_references().any(|(secret_name, _)| secret_name == name)
    }
}

record! {
    /// The settings of an account with one credential per principal.
    pub struct PersonalAccount as "Personal" {
        /// The credential type: an OAuth grant from the upstream, or an API key.
        kind: Spanned<PersonalKind>,
        /// For `oauth`: the scopes to request.
        scopes: List<OAuthScope> = Vec::new(),
        /// For `oauth`: the gateway's client id. Without one, the gateway registers itself.
        client: Option<Spanned<Name>>,
        /// For `oauth`: a reference to the client secret.
        secret: Option<Spanned<Secret>>,
        /// For `oauth`: additional parameters of the authorization request.
        params: Spanned<Map<String>> = Map::default(),
        /// For `oauth`: the issuer URL of the authorization server, instead of the one that the
        /// upstream names.
        issuer: Option<Spanned<IssuerUrl>>,
        /// For `oauth`: the authorization endpoint. With it, the issuer's metadata is not fetched.
        authorization_endpoint as "authorizationEndpoint": Option<Spanned<HttpUrl>>,
        /// For `oauth`: the token endpoint.
        token_endpoint as "tokenEndpoint": Option<Spanned<HttpUrl>>,
    }
    where
        KeyRule::Where { tag: "kind", values: &["api-key"], requires: &[], forbids: &["scopes", "client", "secret", "params", "issuer", "authorizationEndpoint", "tokenEndpoint"] },
        KeyRule::Requires("secret", "client"),
        KeyRule::Requires("authorizationEndpoint", "tokenEndpoint"),
        KeyRule::Requires("tokenEndpoint", "authorizationEndpoint"),
        KeyRule::Requires("tokenEndpoint", "issuer"),
        KeyRule::Requires("tokenEndpoint", "client"),
}

keywords! {
    pub enum PersonalKind {
        ApiKey = "api-key",
        Oauth = "oauth",
    }
}

record! {
    /// A reference to a secret. A policy never contains the secret's value.
    pub struct Secret {
        /// A reference such as `env://NAME` or `file:///path`.
        reference as "ref": Spanned<Name>,
    }
}
