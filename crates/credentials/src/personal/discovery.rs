//! Discovers an upstream's authorization server: RFC 9728, then RFC 8414 or OpenID discovery.

use mcpizer_policy_engine::document::{KnownProvider, PersonalAccount, Transport};
use mcpizer_policy_engine::{Account, Upstream};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use url::{Position, Url};

use super::parameters::{RESOURCE_PARAMETER, iter_configured_parameters};
use super::{AuthorizationServerError, DiscoveredUrl, NetworkZone, PersonalAccounts};
use crate::oauth::OFFLINE_SCOPE;

const RESOURCE_METADATA_PATH: &str = "/.well-known/oauth-protected-resource";
const OAUTH_METADATA_PATH: &str = "/.well-known/oauth-authorization-server";
const OPENID_METADATA_PATH: &str = "/.well-known/openid-configuration";

pub(super) struct DiscoveryResult {
    /// The zone of the upstream, or of the server that the policy configures.
    pub(super) upstream_zone: NetworkZone,
    /// The resource indicator, exactly as the upstream publishes it (RFC 8707).
    pub(super) resource: String,
    /// The scopes that the upstream requires.
    pub(super) scopes: Vec<String>,
    pub(super) server: ServerMetadata,
}

#[derive(Deserialize)]
struct ResourceMetadata {
    resource: String,
    authorization_servers: Option<Vec<String>>,
    scopes_supported: Option<Vec<String>>,
}

#[derive(Deserialize)]
pub(super) struct ServerMetadata {
    pub(super) issuer: String,
    pub(super) authorization_endpoint: String,
    pub(super) token_endpoint: String,
    pub(super) registration_endpoint: Option<String>,
    pub(super) revocation_endpoint: Option<String>,
    pub(super) scopes_supported: Option<Vec<String>>,
    pub(super) token_endpoint_auth_methods_supported: Option<Vec<String>>,
    pub(super) authorization_response_iss_parameter_supported: Option<bool>,
    code_challenge_methods_supported: Option<Vec<String>>,
}

impl ServerMetadata {
    /// Returns the metadata that `personal` configures, or `None` if it has no endpoints.
    fn from_account(personal: &PersonalAccount) -> Option<Self> {
        let mut server = Self {
            issuer: personal.issuer.as_ref()?.as_str().to_owned(),
            authorization_endpoint: personal.authorization_endpoint.as_ref()?.as_str().to_owned(),
            token_endpoint: personal.token_endpoint.as_ref()?.as_str().to_owned(),
            registration_endpoint: None,
            revocation_endpoint: None,
            scopes_supported: None,
            token_endpoint_auth_methods_supported: None,
            authorization_response_iss_parameter_supported: None,
            code_challenge_methods_supported: None,
        };
        // Entra ID issues a refresh token only for this scope.
        if server.detect_provider().is_some_and(KnownProvider::is_entra) {
            server.scopes_supported = Some(vec![OFFLINE_SCOPE.to_owned()]);
        }
        Some(server)
    }

    pub(super) fn detect_provider(&self) -> Option<KnownProvider> {
        KnownProvider::from_url(&self.issuer)
            .or_else(|| KnownProvider::from_url(&self.authorization_endpoint))
    }
}

impl super::AuthorizationServerClient {
    /// Returns whether the upstream at `url` responds with HTTP 401 and publishes OAuth metadata.
    pub async fn requires_oauth(&self, url: &Url) -> bool {
        let challenge = self.fetch_challenge(url.clone()).await.ok();
        let Some(challenge) = challenge.filter(|challenge| challenge.is_unauthorized) else {
            return false;
        };
        if challenge.resource_metadata.is_some() {
            return true;
        }
        for (url, key) in [
            (prepend_path(url, RESOURCE_METADATA_PATH), "resource"),
            (replace_path(url, RESOURCE_METADATA_PATH), "resource"),
            (replace_path(url, OAUTH_METADATA_PATH), "issuer"),
        ] {
            let target = DiscoveredUrl { url: &url, upstream_zone: challenge.upstream_zone };
            if self
                .fetch_metadata(target)
                .await
                .ok()
                .flatten()
                .is_some_and(|json| json.get(key).is_some())
            {
                return true;
            }
        }
        false
    }
}

impl PersonalAccounts {
    pub(super) async fn discover_server(
        &self,
        account: &Account,
        upstream: &Upstream,
    ) -> Result<DiscoveryResult, AuthorizationServerError> {
        let url = parse_http_url(get_upstream_url(upstream).unwrap_or_default())?;
        let challenge = self.server_client.fetch_challenge(url.clone()).await?;
        let upstream_zone = challenge.upstream_zone;
        let candidate_urls = match challenge.resource_metadata {
            Some(text) if parse_http_url(&text)?.origin() == url.origin() => vec![text],
            Some(text) => vec![self.parse_allowed_url(&text, upstream_zone).await?.into()],
            None => vec![
                prepend_path(&url, RESOURCE_METADATA_PATH),
                replace_path(&url, RESOURCE_METADATA_PATH),
            ],
        };
        // Before 2025-06-18 an upstream had no metadata, and was also the authorization server.
        let metadata = self.fetch_first_document(candidate_urls, upstream_zone).await?;
        let ResourceMetadata { resource, authorization_servers, scopes_supported } = metadata
            .unwrap_or_else(|| ResourceMetadata {
                resource: replace_path(&url, url.path()),
                authorization_servers: Some(vec![replace_path(&url, "")]),
                scopes_supported: None,
            });
        let is_resource_configured =
            iter_configured_parameters(account).any(|(name, _)| name == RESOURCE_PARAMETER);
        if !is_resource_configured && !contains_endpoint(&parse_http_url(&resource)?, &url) {
            return Err(AuthorizationServerError::ResourceMismatch { resource });
        }
        let advertised_issuer = authorization_servers.into_iter().flatten().next();
        let (server, upstream_zone) =
            self.resolve_server(account, advertised_issuer, upstream_zone).await?;
        let challenge_scopes =
            challenge.scope.map(|scope| scope.split_whitespace().map(Into::into).collect());
        Ok(DiscoveryResult {
            upstream_zone,
            resource,
            scopes: challenge_scopes.or(scopes_supported).unwrap_or_default(),
            server,
        })
    }

    /// Returns the server that `account` configures, or else `advertised_issuer`, with the zone that
    /// restricts the requests to it. A configured server may be private although the upstream is public.
    async fn resolve_server(
        &self,
        account: &Account,
        advertised_issuer: Option<String>,
        upstream_zone: NetworkZone,
    ) -> Result<(ServerMetadata, NetworkZone), AuthorizationServerError> {
        if let Some(server) =
            account.personal.as_ref().and_then(|personal| ServerMetadata::from_account(personal))
        {
            let zone =
                self.server_client.detect_zone(&parse_http_url(&server.token_endpoint)?).await;
            return Ok((server, zone));
        }
        let configured_issuer = get_configured_issuer(account);
        let (issuer, zone) = match configured_issuer {
            Some(issuer) => {
                (issuer.to_owned(), self.server_client.detect_zone(&parse_http_url(issuer)?).await)
            }
            None => {
                (advertised_issuer.ok_or(AuthorizationServerError::MissingIssuer)?, upstream_zone)
            }
        };
        let server = self.fetch_server_metadata(issuer, zone).await?;
        // Entra ID supports PKCE without advertising it, so a configured issuer may omit the list.
        let supports_pkce = match server.code_challenge_methods_supported.as_deref() {
            None => configured_issuer.is_some(),
            methods => contains_value(methods, "S256"),
        };
        if !supports_pkce {
            return Err(AuthorizationServerError::PkceNotSupported { issuer: server.issuer });
        }
        Ok((server, zone))
    }

    /// Fetches and validates the metadata of the authorization server `issuer`.
    async fn fetch_server_metadata(
        &self,
        issuer: String,
        upstream_zone: NetworkZone,
    ) -> Result<ServerMetadata, AuthorizationServerError> {
        let url = self.parse_allowed_url(&issuer, upstream_zone).await?;
        let issuer_path = url.path().trim_end_matches('/');
        let candidate_urls = vec![
            prepend_path(&url, OAUTH_METADATA_PATH),
            prepend_path(&url, OPENID_METADATA_PATH),
            replace_path(&url, &format!("{issuer_path}{OPENID_METADATA_PATH}")),
        ];
        let server = self.fetch_first_document::<ServerMetadata>(candidate_urls, upstream_zone);
        let Some(server) = server.await? else {
            return Err(AuthorizationServerError::MissingMetadata { issuer });
        };
        // An issuer without a path has the same metadata with and without a trailing slash.
        if server.issuer != issuer && !(url.path() == "/" && parse_http_url(&server.issuer)? == url)
        {
            let (expected, actual) = (issuer, server.issuer);
            return Err(AuthorizationServerError::IssuerMismatch { expected, actual });
        }
        let mut endpoints = vec![&server.authorization_endpoint, &server.token_endpoint];
        endpoints.extend(server.registration_endpoint.iter().chain(&server.revocation_endpoint));
        for endpoint in endpoints {
            self.parse_allowed_url(endpoint, upstream_zone).await?;
        }
        Ok(server)
    }

    /// Returns the document at the first of `urls` that has one.
    async fn fetch_first_document<T: DeserializeOwned>(
        &self,
        mut urls: Vec<String>,
        upstream_zone: NetworkZone,
    ) -> Result<Option<T>, AuthorizationServerError> {
        urls.dedup();
        for url in urls {
            let target = DiscoveredUrl { url: &url, upstream_zone };
            if let Some(json) = self.server_client.fetch_metadata(target).await? {
                return T::deserialize(json).map(Some).map_err(|error| {
                    AuthorizationServerError::InvalidMetadata { url, reason: error.to_string() }
                });
            }
        }
        Ok(None)
    }

    /// Parses `text`, and checks that `upstream_zone` allows its addresses.
    async fn parse_allowed_url(
        &self,
        text: &str,
        upstream_zone: NetworkZone,
    ) -> Result<Url, AuthorizationServerError> {
        let url = parse_http_url(text)?;
        self.server_client.validate_url(DiscoveredUrl { url: text, upstream_zone }).await?;
        Ok(url)
    }
}

pub(super) fn get_configured_issuer(account: &Account) -> Option<&str> {
    Some(account.personal.as_ref()?.issuer.as_ref()?.as_str())
}

fn get_upstream_url(upstream: &Upstream) -> Option<&str> {
    match &upstream.transport.value {
        Transport::Http(http) | Transport::Sse(http) | Transport::OpenApi(http, _) => {
            Some(http.url.as_str())
        }
        Transport::Stdio(_) | Transport::Drafts => None,
    }
}

/// Returns whether the optional metadata list `values` contains `expected`.
pub(super) fn contains_value(values: Option<&[String]>, expected: &str) -> bool {
    values.into_iter().flatten().any(|value| value == expected)
}

pub(super) fn parse_http_url(text: &str) -> Result<Url, AuthorizationServerError> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| AuthorizationServerError::InvalidMetadataUrl(text.to_owned()))
}

/// Returns whether `resource` is `endpoint`, or a parent path of it on the same origin.
fn contains_endpoint(resource: &Url, endpoint: &Url) -> bool {
    let path_suffix = endpoint.path().strip_prefix(resource.path().trim_end_matches('/'));
    resource.origin() == endpoint.origin()
        && resource.fragment().is_none()
        && resource.query().is_none_or(|query| endpoint.query() == Some(query))
        && path_suffix.is_some_and(|suffix| suffix.is_empty() || suffix.starts_with('/'))
}

/// Returns the origin of `url`, followed by `path`.
fn replace_path(url: &Url, path: &str) -> String {
    format!("{}://{}{path}", url.scheme(), &url[Position::BeforeHost..Position::AfterPort])
}

/// Returns the origin of `url`, followed by `prefix` and the path of `url`.
fn prepend_path(url: &Url, prefix: &str) -> String {
    replace_path(url, &format!("{prefix}{}", url.path().trim_end_matches('/')))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resource_contains_only_endpoints_under_its_path_and_origin() {
        let endpoint = "https://a.example/team/mcp?x=1".parse().unwrap();
        for (resource, expected) in [
            ("https://a.example/team/mcp", true),
            ("HTTPS://A.example:443/team/mcp/", true),
            ("https://a.example/team/mcp?x=1", true),
            ("https://a.example", true),
            ("https://a.example/team/mcp?x=2", false),
            ("https://a.example/team/mcp#x", false),
            ("https://a.example/team/mcp/more", false),
            ("https://a.example/tea", false),
            ("https://a.example/other", false),
            ("https://a.example:8443/team/mcp", false),
            ("http://a.example/team/mcp", false),
            ("https://b.example/team/mcp", false),
        ] {
            let actual = contains_endpoint(&resource.parse().unwrap(), &endpoint);
            assert_eq!(actual, expected, "{resource}");
        }
    }
}
