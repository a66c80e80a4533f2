//! Hosted identity providers whose claims need validation beyond OpenID Connect.

use url::Url;

use super::{Grantee, Issuer, IssuerKind, Policy, Selector};
use crate::read::{Map, OneOrMany};

/// The hosts of Entra ID's discovery documents and `iss` values, national clouds included.
const ENTRA_HOSTS: [&str; 9] = [
    "login.chinacloudapi.cn",
    "login.microsoft.com",
    "login.microsoftonline.com",
    "login.microsoftonline.us",
    "login.partner.microsoftonline.cn",
    "login.windows.net",
    "login-us.microsoftonline.com",
    "sts.chinacloudapi.cn",
    "sts.windows.net",
];
/// The Entra tenant that contains every personal Microsoft account.
const CONSUMER_TENANT_ID: &str = "9188040d-6c67-4c5b-b112-36a304b66dad";

/// Omits `actor` and `job_workflow_ref`: any repository can run a workflow that a given user
/// triggers, and can call a public reusable workflow.
const GITHUB_CLAIMS: &[&str] = &[
    "repository_owner_id",
    "repository_owner",
    "repository_id",
    "repository",
    "enterprise_id",
    "enterprise",
    "workflow_ref",
    "sub",
];
const GITLAB_CLAIMS: &[&str] = &[
    "namespace_id",
    "namespace_path",
    "project_id",
    "project_path",
    "job_namespace_id",
    "job_namespace_path",
    "job_project_id",
    "job_project_path",
    "groups",
    "groups_direct",
    "https://gitlab.org/claims/groups/owner",
    "https://gitlab.org/claims/groups/maintainer",
    "https://gitlab.org/claims/groups/developer",
    "email",
    "nickname",
    "preferred_username",
    "sub",
];
const TERRAFORM_CLAIMS: &[&str] = &[
    "terraform_organization_id",
    "terraform_organization_name",
    "terraform_project_id",
    "terraform_workspace_id",
    "terraform_full_workspace",
    "sub",
];
/// The standard claims that a user chooses, or shares with other users. Only the project's
/// administrator sets a custom claim. An address in `firebase.identities.email` may be unverified.
const FIREBASE_UNRESTRICTING_CLAIMS: &[&str] = &[
    "aud",
    "auth_time",
    "email_verified",
    "exp",
    "firebase",
    "firebase.identities.email",
    "firebase.second_factor_identifier",
    "firebase.sign_in_second_factor",
    "iat",
    "iss",
    "name",
    "picture",
    "provider_id",
];

/// An identity provider that is recognised by its URL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KnownProvider {
    Apple,
    AzureAdB2c,
    Buildkite,
    EntraExternalId,
    EntraMultiTenant,
    EntraSingleTenant,
    Firebase,
    GitHubActions,
    GitLab,
    Google,
    HcpTerraform,
    MicrosoftAccounts,
}

impl KnownProvider {
    /// The `iss` without a scheme that some of Google's ID tokens have.
    pub const GOOGLE_ISSUER_ALIAS: &str = "accounts.google.com";

    /// The providers from which anyone can obtain a token for a given audience.
    pub const PUBLIC: [Self; 11] = [
        Self::Apple,
        Self::AzureAdB2c,
        Self::Buildkite,
        Self::EntraExternalId,
        Self::EntraMultiTenant,
        Self::Firebase,
        Self::GitHubActions,
        Self::GitLab,
        Self::Google,
        Self::HcpTerraform,
        Self::MicrosoftAccounts,
    ];

    /// Recognises a provider by a `discovery` URL or an `iss` value.
    pub fn from_url(url: &str) -> Option<Self> {
        if url == Self::GOOGLE_ISSUER_ALIAS {
            return Some(Self::Google);
        }
        let url = Url::parse(url).ok()?;
        let first_segment = url.path_segments()?.find(|segment| !segment.is_empty());
        let tenant = first_segment.filter(|segment| *segment != ".well-known");
        Some(match url.host_str()?.trim_end_matches('.') {
            "accounts.google.com" => Self::Google,
            "agent.buildkite.com" => Self::Buildkite,
            "app.terraform.io" | "app.eu.terraform.io" => Self::HcpTerraform,
            "appleid.apple.com" | "account.apple.com" => Self::Apple,
            "gitlab.com" => Self::GitLab,
            "login.live.com" => Self::MicrosoftAccounts,
            "securetoken.google.com" => Self::Firebase,
            // With an enterprise's slug in the path, only that enterprise's workflows get tokens.
            "token.actions.githubusercontent.com" if tenant.is_none() => Self::GitHubActions,
            host if host.ends_with(".b2clogin.com") => Self::AzureAdB2c,
            host if host.ends_with(".ciamlogin.com") => Self::EntraExternalId,
            host if ENTRA_HOSTS.contains(&host) => {
                match tenant.unwrap_or("common").to_ascii_lowercase().as_str() {
                    "common" | "organizations" => Self::EntraMultiTenant,
                    "consumers" | CONSUMER_TENANT_ID => Self::MicrosoftAccounts,
                    _ => Self::EntraSingleTenant,
                }
            }
            _ => return None,
        })
    }

    /// Returns whether `sub` differs per application, and `email` is unverified without `xms_edov`.
    pub fn is_entra(self) -> bool {
        matches!(
            self,
            Self::EntraExternalId
                | Self::EntraMultiTenant
                | Self::EntraSingleTenant
                | Self::MicrosoftAccounts
        )
    }

    /// Describes the users who can obtain a token, for a diagnostic.
    pub(crate) fn describe_users(self) -> &'static str {
        match self {
            Self::Apple => "any Apple account",
            Self::AzureAdB2c | Self::EntraExternalId => "anyone who signs up in the tenant",
            Self::Buildkite => "any pipeline on Buildkite",
            Self::EntraMultiTenant => "any user of any Entra tenant",
            Self::EntraSingleTenant => "any user of the tenant",
            Self::Firebase => "anyone who signs up in the Firebase project",
            Self::GitHubActions => "any workflow on GitHub",
            Self::GitLab => "any job or account on GitLab.com",
            Self::Google => "any Google account",
            Self::HcpTerraform => "any run on HCP Terraform",
            Self::MicrosoftAccounts => "any personal Microsoft account",
        }
    }

    /// Returns the standard claims whose value an external user cannot choose, the recommended one
    /// first.
    pub(crate) fn list_restricting_claims(self) -> &'static [&'static str] {
        match self {
            Self::Apple => &["email", "sub"],
            Self::AzureAdB2c | Self::EntraExternalId | Self::EntraSingleTenant => {
                &["roles", "groups", "email", "emails", "oid", "sub"]
            }
            Self::Buildkite => &["organization_slug", "organization_id", "pipeline_id", "sub"],
            // Another tenant's administrator assigns `roles` and `groups`.
            Self::EntraMultiTenant => &["tid", "email", "oid", "sub"],
            Self::Firebase => &["email", "phone_number", "user_id", "sub"],
            Self::GitHubActions => GITHUB_CLAIMS,
            Self::GitLab => GITLAB_CLAIMS,
            Self::Google => &["hd", "email", "sub"],
            Self::HcpTerraform => TERRAFORM_CLAIMS,
            Self::MicrosoftAccounts => &["email", "oid", "sub"],
        }
    }

    /// Returns whether an external user cannot obtain a token in which `claim` has `value`.
    fn is_restricting_value(self, claim: &str, value: &str) -> bool {
        match (self, claim) {
            (Self::Firebase, "firebase.sign_in_provider") => {
                value == "custom" || value.starts_with("saml.") || value.starts_with("oidc.")
            }
            (Self::Firebase, _) => !FIREBASE_UNRESTRICTING_CLAIMS.contains(&claim),
            // A repository can customise `sub` to be any list of `claim:value` pairs.
            (Self::GitHubActions, "sub") => {
                value.split(':').any(|key| key == "repo" || GITHUB_CLAIMS.contains(&key))
            }
            (Self::EntraMultiTenant, "tid") => !value.eq_ignore_ascii_case(CONSUMER_TENANT_ID),
            _ => self.list_restricting_claims().contains(&claim),
        }
    }

    /// Returns whether `selector`, a selector of `issuer`, would match external users at this
    /// provider although the issuer does not set `public: true`.
    pub fn is_unrestricted(self, issuer: &Issuer, selector: &Selector) -> bool {
        let has_restricting_attribute = |attributes: &Map<OneOrMany<String>>| {
            attributes.iter().any(|(name, values)| {
                let source = issuer.attributes.get(name).and_then(|sources| sources.first());
                source.and_then(|source| issuer.parse_source_field(source)).is_some_and(|claim| {
                    values.iter().all(|value| self.is_restricting_value(claim, value))
                })
            })
        };
        let has_restricting_subjects = || {
            let claim = issuer.get_subject_claim();
            (selector.subjects.as_ref()).is_some_and(|subjects| {
                subjects.iter().all(|subject| self.is_restricting_value(claim, subject))
            })
        };
        Self::PUBLIC.contains(&self)
            && !issuer.public.value
            && !has_restricting_attribute(&issuer.require)
            && !has_restricting_attribute(&selector.attributes)
            && !has_restricting_subjects()
    }
}

impl Issuer {
    /// Returns the provider that `kind` or `discovery` identifies.
    pub fn detect_provider(&self) -> Option<KnownProvider> {
        match self.kind.value {
            IssuerKind::Firebase => Some(KnownProvider::Firebase),
            IssuerKind::Oidc => KnownProvider::from_url(self.discovery.as_ref()?.as_str()),
            IssuerKind::StaticKey | IssuerKind::ApiKey | IssuerKind::Mtls | IssuerKind::Local => {
                None
            }
        }
    }
}

impl Policy {
    /// Returns every selector that is written in a group, a grant, an approval, `publishers` or
    /// `administrators`.
    pub fn list_selectors(&self) -> impl Iterator<Item = &Selector> {
        let members = self.principals.groups.iter().flat_map(|group| group.members.iter());
        let approvals = self.grants.iter().filter_map(|grant| grant.approval.as_deref());
        let approvals =
            approvals.chain(self.flows.iter().filter_map(|rule| rule.approval.as_ref()));
        let grantees = (self.grants.iter().flat_map(|grant| grant.to.iter()))
            .chain(approvals.flat_map(|approval| approval.by.iter()))
            .chain(self.publishers.iter())
            .chain(self.administrators.iter());
        members.map(|member| &member.value).chain(grantees.filter_map(|to| match &to.value {
            Grantee::Selector(selector) => Some(selector),
            Grantee::Group(_) => None,
        }))
    }
}
