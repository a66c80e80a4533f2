//! Reports changes that affect no decision: upstream, secret, issuer and audit settings.

use std::collections::{BTreeMap, BTreeSet};

use mcpizer_access::{BeforeAfter, PolicyVersion, QuotedIfNeeded};
use mcpizer_policy::{
    AttributeSource, CallerValue, InstructionsOverride, IssuerKind, Login, Name, OAuthScope,
    PolicyDuration, SourceLocation, Spanned, Transport, TransportSetting,
};

use super::{ChangeDirection, ChangeKind, PolicyChange, PolicyDiffer};
use crate::compiled_policy::{Account, CompiledPolicy, Issuer, Upstream};

/// The settings of one entity, by key.
type SettingMap = BTreeMap<String, SettingValue>;

/// A setting's canonical value, and its display text if that differs.
#[derive(Default)]
struct SettingValue {
    canonical: String,
    text: Option<String>,
    /// The permitted values, for a setting that narrows when values are removed.
    members: Option<BTreeSet<String>>,
    /// Whether it affects only grants or mappings, so that adding or removing it is not reported.
    is_optional: bool,
    /// Whether a change to this value widens access, and a change from it narrows access.
    is_permissive: bool,
}

impl<T: ToString> From<T> for SettingValue {
    fn from(canonical: T) -> Self {
        Self { canonical: canonical.to_string(), ..Self::default() }
    }
}

impl PolicyDiffer<'_> {
    pub(super) fn compare_settings(&mut self) {
        self.compare_entities(
            ChangeKind::Upstream,
            "upstream",
            CompiledPolicy::upstreams,
            |u| &u.id,
            collect_upstream_settings,
        );
        self.compare_sandboxes();
        self.compare_entities(
            ChangeKind::Secret,
            "account",
            CompiledPolicy::accounts,
            |a| &a.id,
            |_, a| collect_account_settings(a),
        );
        self.compare_entities(
            ChangeKind::Issuer,
            "issuer",
            CompiledPolicy::issuers,
            |i| &i.id,
            collect_issuer_settings,
        );
        self.compare_audited_names("attributes", |policy| &policy.audited.attributes);
        self.compare_audited_names("parameters", |policy| &policy.audited.parameters);
        self.compare_names();
    }

    /// Replacing a `name` selects another namespace. Adding or removing a `name` preserves the
    /// namespace.
    fn compare_names(&mut self) {
        let names =
            BeforeAfter::from_fn(|version| self.policies[version].name().map(str::to_owned));
        let (direction, subject) = match (&names.before, &names.after) {
            (before, after) if before == after => return,
            (Some(_), Some(_)) => (
                ChangeDirection::Widens,
                "name of the policy, which resets its default namespace: counters, receipts and state files",
            ),
            _ => (ChangeDirection::Changes, "name of the policy"),
        };
        self.changes.push(PolicyChange::from_setting(
            direction,
            ChangeKind::Name,
            subject.into(),
            names,
        ));
    }

    /// Compares the audited names. Recording fewer reduces visibility, so it is not reported as
    /// narrowing.
    fn compare_audited_names(
        &mut self,
        key: &str,
        names: fn(&CompiledPolicy) -> &BTreeSet<String>,
    ) {
        let text = BeforeAfter::from_fn(|version| {
            Some(
                SettingValue::from_set(
                    names(self.policies[version]).iter().map(|n| QuotedIfNeeded(n).to_string()),
                )
                .canonical,
            )
        });
        if text.before != text.after {
            let subject = format!("{key} in audit records");
            self.changes.push(PolicyChange::from_setting(
                ChangeDirection::Changes,
                ChangeKind::Audit,
                subject,
                text,
            ));
        }
    }

    fn compare_entities<T>(
        &mut self,
        kind: ChangeKind,
        kind_name: &str,
        get_entities: fn(&CompiledPolicy) -> &[T],
        id: fn(&T) -> &str,
        settings: fn(&CompiledPolicy, &T) -> SettingMap,
    ) {
        let mut entities = BTreeMap::<_, BeforeAfter<Option<&T>>>::new();
        for version in PolicyVersion::BOTH {
            for entity in get_entities(self.policies[version]) {
                *entities.entry(id(entity)).or_default().get_mut(version) = Some(entity);
            }
        }
        for (id, entity) in entities {
            let settings = BeforeAfter::from_fn(|version| {
                entity[version].map(|entity| settings(self.policies[version], entity))
            });
            if let Some((before, after)) = settings.before.as_ref().zip(settings.after.as_ref()) {
                for key in before.keys().chain(after.keys()).collect::<BTreeSet<_>>() {
                    let setting_value =
                        BeforeAfter { before: before.get(key), after: after.get(key) };
                    let subject = || format!("{key} of {kind_name} {id}");
                    self.changes.extend(classify_change(setting_value).map(|direction| {
                        PolicyChange::from_setting(
                            direction,
                            kind,
                            subject(),
                            BeforeAfter::from_fn(|version| {
                                setting_value[version].map(SettingValue::to_display_text)
                            }),
                        )
                    }));
                }
            } else if kind != ChangeKind::Secret {
                // An added or removed account has an effect only through the grants that use it.
                let direction = if entity.after.is_some() {
                    ChangeDirection::Changes
                } else {
                    ChangeDirection::Narrows
                };
                let text = BeforeAfter::from_fn(|version| {
                    settings[version].as_ref().map(summarize_settings)
                });
                self.changes.push(PolicyChange::from_setting(
                    direction,
                    kind,
                    format!("{kind_name} {id}"),
                    text,
                ));
            }
        }
    }
}

fn classify_change(setting_value: BeforeAfter<Option<&SettingValue>>) -> Option<ChangeDirection> {
    match (setting_value.before, setting_value.after) {
        (Some(before), Some(after)) if before.canonical == after.canonical => None,
        (Some(value), None) | (None, Some(value)) if value.is_optional => None,
        (Some(_), Some(after)) if after.is_permissive => Some(ChangeDirection::Widens),
        (Some(before), Some(_)) if before.is_permissive => Some(ChangeDirection::Narrows),
        (
            Some(SettingValue { members: Some(before), .. }),
            Some(SettingValue { members: Some(after), .. }),
        ) if after.is_subset(before) => Some(ChangeDirection::Narrows),
        _ => Some(ChangeDirection::Changes),
    }
}

fn summarize_settings(settings: &SettingMap) -> String {
    let identifying_keys = ["kind", "url", "command", "args", "discovery", "project", "subject"];
    identifying_keys
        .iter()
        .filter_map(|key| settings.get(*key))
        .map(SettingValue::to_display_text)
        .collect::<Vec<_>>()
        .join(" ")
}

impl SettingValue {
    fn to_display_text(&self) -> String {
        self.text.clone().unwrap_or_else(|| self.canonical.clone())
    }

    fn from_period(period: PolicyDuration) -> Self {
        Self { text: Some(period.to_string()), ..period.to_duration().as_secs().into() }
    }

    fn from_set(members: impl Iterator<Item = String>) -> Self {
        let members: BTreeSet<_> = members.collect();
        let canonical = format!("[{}]", members.iter().cloned().collect::<Vec<_>>().join(", "));
        Self { members: Some(members), ..canonical.into() }
    }

    /// Displays only `prefix` if the value appears to be a literal secret. The full value is still
    /// compared.
    fn redact_secret(
        self,
        policy: &CompiledPolicy,
        location: &SourceLocation,
        prefix: &str,
    ) -> Self {
        let is_secret = policy.literal_secret_positions.contains(&location.get_position());
        Self { text: is_secret.then(|| format!("{prefix}[redacted]")), ..self }
    }

    fn from_setting(policy: &CompiledPolicy, setting: &Spanned<TransportSetting>) -> Self {
        match &setting.value {
            TransportSetting::Literal(text) => {
                Self::from(QuotedIfNeeded(text)).redact_secret(policy, &setting.location, "")
            }
            TransportSetting::Secret { name, prefix } if prefix.is_empty() => {
                format!("{{secret: {}}}", QuotedIfNeeded(name)).into()
            }
            TransportSetting::Secret { name, prefix } => {
                format!("{{secret: {}, prefix: {}}}", QuotedIfNeeded(name), QuotedIfNeeded(prefix))
                    .into()
            }
            TransportSetting::Basic { user, password } => {
                format!("{{basic: [{}, {}]}}", QuotedIfNeeded(user), QuotedIfNeeded(password))
                    .into()
            }
            TransportSetting::Caller(CallerValue::PrincipalId) => "{principal: id}".into(),
            TransportSetting::Caller(CallerValue::Attribute(name)) => {
                format!("{{attribute: {}}}", QuotedIfNeeded(name)).into()
            }
            TransportSetting::StateFile(name) => {
                format!("{{stateFile: {}}}", QuotedIfNeeded(name)).into()
            }
        }
    }
}

fn collect_upstream_settings(policy: &CompiledPolicy, upstream: &Upstream) -> SettingMap {
    let mut settings = collect_transport_settings(policy, &upstream.transport);
    let mut add_setting = |key: &str, setting_value| settings.insert(key.to_owned(), setting_value);
    add_setting("timeout", SettingValue::from_period(*upstream.timeout));
    add_setting("idle", SettingValue::from_period(*upstream.idle));
    add_setting("client", SettingValue::from_set(upstream.client.iter().map(ToString::to_string)));
    add_setting("isolation", upstream.isolation.value.into());
    let max_processes = upstream.max_processes.as_ref();
    add_setting("maxProcesses", max_processes.map_or("default".into(), |limit| limit.value.into()));
    upstream.discover_as.as_ref().map(|account| add_setting("discoverAs", account.into()));
    upstream.transport.get_protocol().map(|protocol| add_setting("protocol", protocol.into()));
    add_setting("instructions", describe_instructions(upstream.instructions.as_ref()));
    for tool in upstream.tools.iter() {
        let requirement =
            if upstream.requires_idempotency_key(tool) { "required" } else { "optional" };
        let key = format!("idempotency of tool {}", QuotedIfNeeded(tool.get_local_name()));
        add_setting(&key, SettingValue { is_optional: true, ..requirement.into() });
    }
    settings
}

fn describe_instructions(instructions: Option<&InstructionsOverride>) -> SettingValue {
    match instructions {
        None => "the server's own".into(),
        Some(InstructionsOverride::Disabled) => "false".into(),
        Some(InstructionsOverride::Text(text)) => serde_json::Value::from(text.as_str()).into(),
    }
}

fn collect_transport_settings(policy: &CompiledPolicy, transport: &Transport) -> SettingMap {
    let mut settings = SettingMap::new();
    let mut add_setting = |key: &str, setting_value| settings.insert(key.to_owned(), setting_value);
    match transport {
        Transport::Http(http) | Transport::Sse(http) | Transport::OpenApi(http, _) => {
            let mut kind =
                if matches!(transport, Transport::Sse(_)) { "mcp-sse" } else { "mcp-http" };
            if let Transport::OpenApi(_, spec) = transport {
                let text = QuotedIfNeeded(spec.as_str());
                let prefix = spec.as_str().split_inclusive('?').next().unwrap_or_default();
                add_setting(
                    "spec",
                    SettingValue::from(text).redact_secret(policy, &spec.location, prefix),
                );
                kind = "openapi";
            }
            add_setting("kind", kind.into());
            let url = http.url.as_str();
            let prefix = url.split_inclusive('?').next().unwrap_or_default();
            add_setting(
                "url",
                SettingValue::from(url).redact_secret(policy, &http.url.location, prefix),
            );
            add_setting("plaintext", http.plaintext.value.into());
            for (name, value) in http.query.iter() {
                add_setting(
                    &format!("query parameter {}", QuotedIfNeeded(name)),
                    SettingValue::from_setting(policy, value),
                );
            }
            for (name, value) in http.headers.iter() {
                add_setting(
                    &format!("header {}", QuotedIfNeeded(&name.to_lowercase())),
                    SettingValue::from_setting(policy, value),
                );
            }
        }
        Transport::Drafts => {
            add_setting("kind", "drafts".into());
        }
        Transport::Stdio(stdio) => {
            add_setting("kind", "mcp-stdio".into());
            add_setting("command", QuotedIfNeeded(&stdio.command).into());
            let (mut canonical_values, mut texts) = (Vec::new(), Vec::new());
            for argument in &stdio.args {
                let setting_value = SettingValue::from_setting(policy, argument);
                texts.push(setting_value.to_display_text());
                canonical_values.push(setting_value.canonical);
            }
            add_setting(
                "args",
                SettingValue {
                    text: Some(format!("[{}]", texts.join(", "))),
                    ..canonical_values.join(" ").into()
                },
            );
            stdio.cwd.as_ref().map(|cwd| add_setting("cwd", QuotedIfNeeded(cwd).into()));
            for (name, value) in stdio.env.iter() {
                add_setting(
                    &format!("variable {}", QuotedIfNeeded(name)),
                    SettingValue::from_setting(policy, value),
                );
            }
        }
    }
    settings
}

fn collect_account_settings(account: &Account) -> SettingMap {
    let secrets = account
        .iter_secret_references()
        .map(|(name, text)| (format!("secret {}", QuotedIfNeeded(name)), text.into()));
    let personal = account.personal.iter().map(|personal| {
        let secret = personal.secret.as_ref().map(|secret| &secret.reference);
        let parts = [format!("kind: {}", personal.kind)].into_iter();
        let parts =
            parts.chain(describe_oauth_client(personal.client.as_ref(), secret, &personal.scopes));
        let urls = [
            ("issuer", personal.issuer.as_ref().map(|issuer| issuer.as_str())),
            (
                "authorizationEndpoint",
                personal.authorization_endpoint.as_ref().map(|url| url.as_str()),
            ),
            ("tokenEndpoint", personal.token_endpoint.as_ref().map(|url| url.as_str())),
        ];
        let urls = urls
            .into_iter()
            .filter_map(|(key, url)| Some(format!("{key}: {}", QuotedIfNeeded(url?))));
        let params = personal.params.iter().map(|(name, value)| format_parameter(name, value));
        ("personal".to_owned(), format_mapping(parts.chain(urls).chain(params)).into())
    });
    let exchange = account.exchange.iter().map(|exchange| {
        let secret = exchange.secret.as_ref().map(|secret| &secret.reference);
        let endpoint = QuotedIfNeeded(exchange.token_endpoint.as_str());
        let parts = [format!("kind: {}", exchange.kind), format!("tokenEndpoint: {endpoint}")];
        let client = describe_oauth_client(Some(&exchange.client), secret, &exchange.scopes);
        let audience =
            exchange.audience.iter().map(|name| format!("audience: {}", QuotedIfNeeded(name)));
        (
            "exchange".to_owned(),
            format_mapping(parts.into_iter().chain(client).chain(audience)).into(),
        )
    });
    let assertion = account.assertion.iter().map(|assertion| {
        let names = assertion.attributes.iter().map(|name| QuotedIfNeeded(name).to_string());
        let parts = [
            format!("audience: {}", QuotedIfNeeded(&assertion.audience)),
            format!("attributes: {}", SettingValue::from_set(names).canonical),
        ];
        ("assertion".to_owned(), format_mapping(parts.into_iter()).into())
    });
    secrets.chain(personal).chain(exchange).chain(assertion).collect()
}

/// Describes `login`. Disabling it is the only change that is known to narrow.
fn describe_login(login: Option<&Login>) -> SettingValue {
    let canonical = login.map(|Login { client, secret, scopes, params, api_key }| {
        let secret = secret.as_ref().map(|secret| &secret.reference);
        let key = api_key.iter().map(|key| format!("apiKey: {}", QuotedIfNeeded(key)));
        let params = params.iter().map(|(name, value)| format_parameter(name, value));
        let text = format_mapping(
            describe_oauth_client(client.as_ref(), secret, scopes).chain(key).chain(params),
        );
        if text == "{}" { "true".to_owned() } else { text }
    });
    let members = Some(canonical.iter().cloned().collect());
    SettingValue { members, ..canonical.as_deref().unwrap_or("false").into() }
}

fn format_parameter(name: &str, value: &str) -> String {
    format!("{}={}", QuotedIfNeeded(name), QuotedIfNeeded(value))
}

fn describe_oauth_client(
    client: Option<&Spanned<Name>>,
    secret: Option<&Spanned<Name>>,
    scopes: &[Spanned<OAuthScope>],
) -> impl Iterator<Item = String> + use<> {
    let scopes = (!scopes.is_empty()).then(|| {
        SettingValue::from_set(scopes.iter().map(|scope| QuotedIfNeeded(scope).to_string()))
            .canonical
    });
    let quote_name = |name: &Spanned<Name>| QuotedIfNeeded(name).to_string();
    [("client", client.map(quote_name)), ("secret", secret.map(quote_name)), ("scopes", scopes)]
        .into_iter()
        .filter_map(|(key, value)| Some(format!("{key}: {}", value?)))
}

fn format_mapping(entries: impl Iterator<Item = String>) -> String {
    format!("{{{}}}", entries.collect::<Vec<_>>().join(", "))
}

/// Collects the issuer's settings. Literal attributes, `require` and `suspended` are covered by the
/// comparison of decisions.
fn collect_issuer_settings(policy: &CompiledPolicy, issuer: &Issuer) -> SettingMap {
    let mut settings = SettingMap::new();
    let mut add_setting = |key: &str, setting_value| settings.insert(key.to_owned(), setting_value);
    add_setting("kind", issuer.kind.value.into());
    match issuer.kind.value {
        IssuerKind::Oidc | IssuerKind::Firebase => add_setting(
            "subject",
            format!("claim:{}", QuotedIfNeeded(issuer.get_subject_claim())).into(),
        ),
        _ => issuer
            .subject
            .as_ref()
            .and_then(|subject| add_setting("subject", QuotedIfNeeded(subject).into())),
    };
    issuer.discovery.as_ref().map(|url| add_setting("discovery", url.as_str().into()));
    if issuer.get_audience_claim() != "aud" {
        add_setting("audienceClaim", QuotedIfNeeded(issuer.get_audience_claim()).into());
    }
    if !issuer.scopes.is_empty() {
        let scopes = issuer.scopes.iter().map(|scope| QuotedIfNeeded(scope).to_string());
        // Advertising fewer scopes does not narrow access.
        add_setting("scopes", SettingValue::from_set(scopes).canonical.into());
    }
    issuer.jwks.as_ref().map(|jwks| add_setting("jwks", QuotedIfNeeded(jwks.as_str()).into()));
    issuer.ca.as_ref().map(|path| add_setting("ca", QuotedIfNeeded(path.as_str()).into()));
    issuer.project.as_ref().map(|project| add_setting("project", project.into()));
    add_setting(
        "public",
        SettingValue { is_permissive: issuer.public.value, ..issuer.public.value.into() },
    );
    add_setting("login", describe_login(issuer.get_login()));
    issuer
        .audience
        .as_ref()
        .map(|audience| add_setting("audience", QuotedIfNeeded(audience).into()));
    issuer.secret.as_ref().map(|secret| add_setting("secret", (&secret.reference).into()));
    for (name, source) in issuer.iter_attribute_sources() {
        let is_sent = policy.is_attribute_sent(name);
        let source = match source {
            AttributeSource::Literal(values) if is_sent => {
                SettingValue::from_set(values.iter().map(|value| QuotedIfNeeded(value).to_string()))
                    .canonical
            }
            AttributeSource::Claim(claim) => format!("claim:{}", QuotedIfNeeded(claim)),
            AttributeSource::Dn(component) => format!("dn:{}", QuotedIfNeeded(component)),
            AttributeSource::Key(name) => format!("key:{}", QuotedIfNeeded(name)),
            AttributeSource::Literal(_) => continue,
        };
        let is_optional = !is_sent && !policy.audited.attributes.contains(name);
        add_setting(
            &format!("attribute {}", QuotedIfNeeded(name)),
            SettingValue { is_optional, ..source.into() },
        );
    }
    settings
}
