//! Translates the document into the tables of the other core crates.
//!
//! Each entry's handle is its index in the document. An invalid entry retains its index, but is
//! excluded from decisions.

mod counters;
mod estimates;
mod filters;
mod flows;
mod grants;
mod mappings;
mod partitions;

use std::sync::Arc;

use foldhash::HashMap;
use mcpizer_access::{self as access, AccessRules, Attributes, Id, RuleDeclarations};
use mcpizer_accounts::SecretRef;
use mcpizer_policy::{
    self as document, AttributeSource, Diagnostic, DiagnosticCode, DiagnosticList, IssuerKind,
    KnownProvider, LoadMemoryBudget, LocationCopier, Map, MemoryError, Name, OneOrMany, Policy,
    SourceLocation, Spanned,
};

use crate::arguments::ParameterBindings;
use crate::audit::AuditedNames;
use crate::compiled_policy::{
    Account, Capability, CompiledPolicy, GrantDetails, Issuer, NameIndex, Upstream,
};
use crate::filter::FilterIndex;
use crate::limit::CounterKey;
use crate::mapping::MappingOverrides;
use crate::principal::to_access_principal;
use crate::reason::PolicyLocation;
use crate::webhook::Webhook;
use counters::build_declared_limits;
pub(crate) use estimates::estimate_conflict_search;
use estimates::{BYTES_PER_LOCATION, estimate_declaration, estimate_indexes};
use partitions::CapabilityRoutes;

struct PolicyLinker<'a> {
    file: &'a str,
    names: NameIndex,
    declared: RuleDeclarations,
    groups: HashMap<Id<access::Audience>, String>,
    routes: CapabilityRoutes,
    /// The grants' documents are freed while they are linked, so their locations are copied.
    grant_locations: LocationCopier,
    empty_grant_details: Arc<GrantDetails>,
    empty_overrides: Arc<MappingOverrides>,
    diagnostics: &'a mut DiagnosticList,
    budget: &'a mut LoadMemoryBudget,
}

pub(crate) fn link_policy(
    policy: Policy,
    file: &str,
    version: &str,
    diagnostics: &mut DiagnosticList,
    budget: &mut LoadMemoryBudget,
) -> Result<CompiledPolicy, MemoryError> {
    let mut unrestricted_providers = find_unrestricted_providers(&policy).into_iter();
    let Policy {
        name,
        capabilities,
        upstreams,
        accounts,
        principals,
        grants,
        flows,
        label_ttl,
        publishers,
        administrators,
        audit,
        filters,
        webhooks,
        tests,
        ..
    } = policy;
    let names = NameIndex {
        issuers: index_by_name(principals.issuers.iter().map(|issuer| Some(issuer.id.as_str()))),
        upstreams: index_by_name(upstreams.iter().map(|upstream| Some(upstream.id.as_str()))),
        accounts: index_by_name(accounts.iter().map(|account| Some(account.id.as_str()))),
        capabilities: index_by_name(
            capabilities.iter().map(|capability| Some(capability.id.as_str())),
        ),
    };
    let (literal_secret_positions, literal_secret_ranges) =
        diagnostics.iter_literal_secrets().unzip();
    let has_readable_upstreams = upstreams.is_valid() || !upstreams.is_empty();
    let mut linker = PolicyLinker {
        file,
        names,
        declared: RuleDeclarations::default(),
        groups: HashMap::default(),
        routes: CapabilityRoutes::default(),
        grant_locations: LocationCopier::default(),
        empty_grant_details: Arc::default(),
        empty_overrides: Arc::default(),
        diagnostics,
        budget,
    };
    let capabilities_location = linker.build_location(&capabilities.location);
    let grants_location = linker.build_grant_location(&grants.location);
    let mut capabilities = linker
        .link_entries(capabilities.value, |linker, _, entry| Ok(linker.link_capability(entry)))?;
    let accounts =
        linker.link_entries(accounts.value, |linker, _, entry| Ok(linker.link_account(entry)))?;
    let issuers = linker.link_entries(principals.issuers.value, |linker, _, entry| {
        linker.link_issuer(entry, unrestricted_providers.next().unwrap_or_default())
    })?;
    let upstreams = linker.link_entries(upstreams.value, |linker, index, entry| {
        Ok(linker.link_upstream(Id::new(index), entry))
    })?;
    linker.partition_capabilities(&grants.value, &upstreams, &mut capabilities)?;
    let (grants, mut scope) =
        linker.link_grants(grants, &publishers, &administrators, &principals.groups)?;
    let flow_rules = linker
        .link_entries(flows.value, |linker, _, entry| linker.link_flow_rule(&entry, &mut scope))?;
    drop(scope);
    let mappings = linker.link_mappings(&upstreams, &capabilities)?;
    let publishers_location = linker.build_location(&publishers.location);
    let filters =
        linker.link_entries(filters.value, |linker, _, entry| linker.link_filter(entry))?;
    let webhooks =
        linker.link_entries(webhooks.value, |linker, _, entry| Ok(linker.link_webhook(entry)))?;
    let filters = FilterIndex::new(filters, &capabilities, linker.budget)?;
    linker.budget.reserve_retained(estimate_indexes(&linker.declared))?;
    Ok(CompiledPolicy {
        version: version.into(),
        reserved_bytes: linker.budget.get_retained_bytes(),
        name: name.map(|name| name.as_str().into()),
        has_readable_upstreams,
        literal_secret_positions,
        literal_secret_ranges,
        rules: AccessRules::new(linker.declared),
        groups: linker.groups,
        names: linker.names,
        audited: AuditedNames::new(&audit),
        filters,
        webhooks,
        tests: tests.value,
        labels: capabilities.as_slice().iter().flat_map(|c| &c.added_labels).cloned().collect(),
        label_ttl,
        flow_rules,
        mappings,
        upstreams,
        issuers,
        accounts,
        capabilities,
        grants,
        capabilities_location,
        grants_location,
        publishers_location,
    })
}

/// Returns, for each issuer, the public providers at which one of its selectors would match
/// external users. Behind a mirror or proxy, only a token's `iss` reveals the provider.
fn find_unrestricted_providers(policy: &Policy) -> Vec<Vec<KnownProvider>> {
    let mut selectors_by_issuer = HashMap::<_, Vec<_>>::default();
    for selector in policy.list_selectors() {
        selectors_by_issuer.entry(selector.issuer.as_str()).or_default().push(selector);
    }
    let find_providers = |issuer: &Spanned<document::Issuer>| {
        let selectors = selectors_by_issuer.get(issuer.id.as_str());
        let selectors =
            selectors.filter(|_| issuer.kind.has_claims()).map_or_default(Vec::as_slice);
        let is_unrestricted = |provider: &KnownProvider| {
            selectors.iter().any(|selector| provider.is_unrestricted(issuer, selector))
        };
        KnownProvider::PUBLIC.into_iter().filter(is_unrestricted).collect()
    };
    policy.principals.issuers.iter().map(find_providers).collect()
}

/// Maps each name to the handle of its first entry.
fn index_by_name<'a, T>(names: impl Iterator<Item = Option<&'a str>>) -> HashMap<String, Id<T>> {
    let mut handles = HashMap::default();
    for (index, name) in names.enumerate().filter_map(|(n, name)| Some((n, name?))) {
        handles.entry(name.to_owned()).or_insert(Id::new(index));
    }
    handles
}

impl PolicyLinker<'_> {
    fn build_location(&self, source: &SourceLocation) -> PolicyLocation {
        PolicyLocation::new(self.file, source)
    }

    fn build_grant_location(&self, source: &SourceLocation) -> PolicyLocation {
        self.build_location(&self.grant_locations.copy_location(source))
    }

    /// Links each of `entries` with `link_entry`, after reserving its memory.
    fn link_entries<D, L, C: From<Vec<L>>>(
        &mut self,
        entries: Vec<Spanned<D>>,
        mut link_entry: impl FnMut(&mut Self, usize, Spanned<D>) -> Result<L, MemoryError>,
    ) -> Result<C, MemoryError> {
        self.budget.reserve_retained(size_of::<L>() * entries.len())?;
        let mut linked = Vec::with_capacity(entries.len());
        for (index, entry) in entries.into_iter().enumerate() {
            self.budget.reserve_retained(estimate_declaration(&entry.location))?;
            linked.push(link_entry(self, index, entry)?);
        }
        Ok(linked.into())
    }

    fn link_capability(&mut self, capability: Spanned<document::Capability>) -> Capability {
        let handle = self.declared.capabilities.push(access::Capability::default());
        Capability {
            partitions: vec![handle],
            upstream: None,
            location: self.build_location(&capability.location),
            key: CounterKey::from_parts(["capability", &capability.id]),
            bindings: ParameterBindings::new(&capability, None),
            added_labels: flows::sort_labels(&capability.labels),
            declared: capability.value,
        }
    }

    fn link_account(&mut self, account: Spanned<document::Account>) -> Account {
        let handle = self.declared.accounts.push(access::Account {
            name: account.id.to_string(),
            disabled: account.disabled.value,
            limits: convert_limits(&account.limits),
        });
        let references = account.iter_secret_references();
        Account {
            handle,
            references: references
                .filter_map(|(n, r)| Some((n.to_owned(), self.parse_reference(r)?)))
                .collect(),
            client_secret: self.link_secret(
                (account.personal.as_ref().and_then(|personal| personal.secret.as_ref()))
                    .or_else(|| account.exchange.as_ref()?.secret.as_ref()),
            ),
            location: self.build_location(&account.location),
            disabled_location: self.build_location(&account.disabled.location),
            declared_limits: build_declared_limits(
                &account.limits,
                CounterKey::from_parts(["account", &account.id]),
                [None; 2],
            ),
            declared: account.value,
        }
    }

    fn link_issuer(
        &mut self,
        issuer: Spanned<document::Issuer>,
        unrestricted_providers: Vec<KnownProvider>,
    ) -> Result<Issuer, MemoryError> {
        let location_bytes = BYTES_PER_LOCATION + self.file.len();
        self.budget.reserve_retained(location_bytes * issuer.suspended.len())?;
        let has_fixed_principal =
            matches!(issuer.kind.value, IssuerKind::StaticKey | IssuerKind::Local);
        let attributes = issuer.iter_attribute_sources().map(|(name, source)| {
            let literals = if let AttributeSource::Literal(values) = source { values } else { &[] };
            (name.to_owned(), literals.iter().map(|value| value.value.clone()).collect())
        });
        let identities = mcpizer_principals::Issuer {
            id: issuer.id.to_string(),
            subject: issuer
                .subject
                .as_ref()
                .filter(|_| has_fixed_principal)
                .map(ToString::to_string),
            attributes: attributes.collect(),
        };
        let suspended = issuer.suspended.iter().enumerate().rev();
        let fixed_identity = identities.build_identity(None, []).ok().filter(|_| issuer.is_valid());
        let handle = self.declared.issuers.push(access::Issuer {
            name: issuer.id.to_string(),
            require: if issuer.require.is_valid() {
                convert_attributes(&issuer.require)
            } else {
                Attributes::default()
            },
            suspended: suspended.map(|(index, subject)| (subject.to_string(), index)).collect(),
            fixed_principal: fixed_identity.as_ref().map(to_access_principal),
        });
        Ok(Issuer {
            handle,
            identities,
            unrestricted_providers,
            key: self.link_secret(issuer.secret.as_ref()),
            login_secret: self
                .link_secret(issuer.get_login().and_then(|login| login.secret.as_ref())),
            location: self.build_location(&issuer.location),
            suspended_locations: issuer
                .suspended
                .iter()
                .map(|subject| self.build_location(&subject.location))
                .collect(),
            declared: issuer.value,
        })
    }

    fn link_upstream(
        &self,
        handle: Id<Upstream>,
        upstream: Spanned<document::Upstream>,
    ) -> Upstream {
        let account =
            upstream.discover_as.as_ref().and_then(|id| self.names.accounts.get(id.as_str()));
        let location = self.build_location(&upstream.location);
        Upstream { handle, discovery_account: account.copied(), location, declared: upstream.value }
    }

    fn link_webhook(&mut self, webhook: Spanned<document::Webhook>) -> Webhook {
        Webhook {
            url_reference: self.link_url_reference(&webhook.url),
            key_reference: self.link_secret(webhook.secret.as_ref()),
            location: self.build_location(&webhook.location),
            declared: webhook.value,
        }
    }

    fn link_url_reference(&mut self, url: &document::WebhookUrl) -> Option<SecretRef> {
        match url {
            document::WebhookUrl::Secret(secret) => self.parse_reference(&secret.reference),
            document::WebhookUrl::Literal(_) => None,
        }
    }

    fn link_secret(&mut self, secret: Option<&Spanned<document::Secret>>) -> Option<SecretRef> {
        self.parse_reference(&secret?.reference)
    }

    fn parse_reference(&mut self, text: &Spanned<Name>) -> Option<SecretRef> {
        let parsed = text.is_valid().then(|| text.parse::<SecretRef>())?;
        let report_error = |error: &mcpizer_accounts::SecretRefError| {
            let message = "`ref` is not a valid secret reference";
            let diagnostic =
                Diagnostic::new(DiagnosticCode::InvalidSecretRef, &text.location, message);
            self.diagnostics.push(diagnostic.with_hint(error.to_string()));
        };
        parsed.inspect_err(report_error).ok()
    }
}

fn convert_attributes(entries: &Map<OneOrMany<String>>) -> Attributes {
    let sets = entries.iter();
    sets.map(|(name, values)| (name.value.clone(), values.iter().map(|v| v.value.clone())))
        .collect()
}

fn convert_limits(entries: &[Spanned<document::Limit>]) -> Vec<access::RateLimit> {
    let limits = entries.iter();
    limits
        .map(|limit| access::RateLimit {
            calls: limit.calls,
            seconds: limit.per.to_duration().as_secs(),
        })
        .collect()
}
