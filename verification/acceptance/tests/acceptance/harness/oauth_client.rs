//! A low-level OAuth client whose request parameters a test can override.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use url::Url;

use super::browser_client::{BrowserClient, HtmlPage, encode_form};
use super::deployment::Caller;
use super::gateway::Gateway;
use super::http::{HttpExchange, HttpRequest};

/// The code verifier from RFC 7636, appendix B.
pub(crate) const VERIFIER: &str = "dBjftJeZ4CVP-mB92K27uhbUJU1p1r_wW1gFWFOEjXk";
const CHALLENGE: &str = "E9Melhoa2OwvFrEMTJguCHaoeK1t8URWbuGJSstw-cM";

#[derive(Clone)]
pub(crate) struct OAuthClient {
    pub(crate) id: String,
    pub(crate) redirect_uri: String,
    port: u16,
}

/// A successful response of the token endpoint.
#[derive(Clone, Debug)]
pub(crate) struct OAuthTokens {
    pub(crate) access: &'static str,
    pub(crate) refresh: String,
    pub(crate) scope: String,
}

impl Gateway {
    pub(crate) fn register_client(&self, metadata: &Value) -> HttpExchange {
        self.build_request("POST", "/oauth/register").with_body(metadata.to_string()).send()
    }

    /// Registers a public client through dynamic client registration.
    #[track_caller]
    pub(crate) fn register_public_client(&self) -> OAuthClient {
        let redirect_uri = "http://localhost:7777/callback";
        let metadata = json!({"client_name": "Editor", "redirect_uris": [redirect_uri], "token_endpoint_auth_method": "none"});
        let registration = self.register_client(&metadata).read_body();
        self.get_registered_client(
            registration.json["client_id"].as_str().unwrap_or_else(|| panic!("{registration:?}")),
            redirect_uri,
        )
    }

    pub(crate) fn get_registered_client(&self, id: &str, redirect_uri: &str) -> OAuthClient {
        OAuthClient { id: id.to_owned(), redirect_uri: redirect_uri.to_owned(), port: self.port() }
    }
}

impl OAuthClient {
    /// Returns a copy of this client that sends its requests to `gateway`.
    pub(crate) fn with_gateway(&self, gateway: &Gateway) -> Self {
        self.with_port(gateway.port())
    }

    pub(crate) fn with_port(&self, port: u16) -> Self {
        Self { port, ..self.clone() }
    }

    /// Returns the authorization request's path. `overrides` replace the default parameters, and an
    /// empty value removes one.
    pub(crate) fn build_authorize_path(&self, overrides: &[(&str, &str)]) -> String {
        let defaults = [
            ("response_type", "code"),
            ("client_id", &self.id),
            ("redirect_uri", &self.redirect_uri),
            ("code_challenge", CHALLENGE),
            ("code_challenge_method", "S256"),
            ("state", "a b&c"),
        ];
        format!("/oauth/authorize?{}", encode_form(&override_parameters(&defaults, overrides)))
    }

    /// Sends the authorization request and follows one redirect, normally to the consent page.
    #[track_caller]
    pub(crate) fn request_consent(
        &self,
        browser_client: &BrowserClient,
        overrides: &[(&str, &str)],
    ) -> HtmlPage {
        browser_client.get_page(
            &browser_client.get_page(&self.build_authorize_path(overrides)).get_location(),
        )
    }

    /// Approves all preselected capabilities, and returns the authorization code.
    #[track_caller]
    pub(crate) fn obtain_code(
        &self,
        browser_client: &BrowserClient,
        overrides: &[(&str, &str)],
    ) -> String {
        let form = self
            .request_consent(browser_client, overrides)
            .find_form("decision")
            .with_field("decision", "approve");
        parse_query(&browser_client.submit_form(&form).get_location()).remove("code").unwrap()
    }

    pub(crate) fn redeem_code(&self, code: &str, overrides: &[(&str, &str)]) -> HttpExchange {
        self.build_token_request(code, overrides).send()
    }

    pub(crate) fn build_token_request(
        &self,
        code: &str,
        overrides: &[(&str, &str)],
    ) -> HttpRequest {
        let defaults = [
            ("grant_type", "authorization_code"),
            ("code", code),
            ("code_verifier", VERIFIER),
            ("redirect_uri", &self.redirect_uri),
        ];
        self.build_form_request("/oauth/token", &defaults, overrides)
    }

    /// Runs the authorization code flow, and returns the tokens.
    #[track_caller]
    pub(crate) fn connect(
        &self,
        browser_client: &BrowserClient,
        overrides: &[(&str, &str)],
    ) -> OAuthTokens {
        self.redeem_code(&self.obtain_code(browser_client, overrides), &[]).parse_tokens()
    }

    pub(crate) fn refresh_tokens(&self, token: &str, overrides: &[(&str, &str)]) -> HttpExchange {
        self.build_form_request(
            "/oauth/token",
            &[("grant_type", "refresh_token"), ("refresh_token", token)],
            overrides,
        )
        .send()
    }

    pub(crate) fn revoke_token(&self, token: &str) -> HttpExchange {
        self.build_form_request("/oauth/revoke", &[("token", token)], &[]).send()
    }

    fn build_form_request(
        &self,
        path: &str,
        defaults: &[(&str, &str)],
        overrides: &[(&str, &str)],
    ) -> HttpRequest {
        HttpRequest::new(self.port, "POST", path).with_form(&override_parameters(
            &[defaults, &[("client_id", &self.id)]].concat(),
            overrides,
        ))
    }
}

impl OAuthTokens {
    /// Returns a caller that authenticates with the access token.
    pub(crate) fn to_caller(&self) -> Caller {
        Caller { name: "connected", key: self.access }
    }
}

impl HttpExchange {
    #[track_caller]
    pub(crate) fn parse_tokens(&self) -> OAuthTokens {
        let body = self.read_body();
        assert_eq!(self.get_status(), 200, "{body:?}");
        let get_field = |name: &str| body.json[name].as_str().unwrap().to_owned();
        OAuthTokens {
            access: get_field("access_token").leak(),
            refresh: get_field("refresh_token"),
            scope: get_field("scope"),
        }
    }

    /// Asserts a JSON OAuth error response with `status` and `code`.
    #[track_caller]
    pub(crate) fn assert_error(&self, status: u16, code: &str) {
        let body = self.read_body();
        assert_eq!(
            (self.get_status(), body.json["error"].as_str()),
            (status, Some(code)),
            "{body:?}"
        );
        assert!(body.json["error_description"].is_string(), "{body:?}");
    }
}

/// Returns the query parameters of `url`.
pub(crate) fn parse_query(url: &str) -> BTreeMap<String, String> {
    Url::parse(url).unwrap().query_pairs().into_owned().collect()
}

fn override_parameters<'a>(
    defaults: &[(&'a str, &'a str)],
    overrides: &[(&'a str, &'a str)],
) -> Vec<(&'a str, &'a str)> {
    let retained = defaults
        .iter()
        .filter(|(name, _)| overrides.iter().all(|(overridden_name, _)| overridden_name != name));
    retained.chain(overrides.iter().filter(|(_, value)| !value.is_empty())).copied().collect()
}
