//! Validates issuers, groups and selectors.

use std::collections::BTreeMap;

use super::PolicyChecker;
use super::login::{check_login, check_scopes};
use super::providers::{check_entra_subject, check_public_selector};
use super::registry::DeclaredKeys;
use super::tokens::{check_jwks, check_scope_values};
use super::transport::build_plaintext_diagnostic;
use crate::diagnostic::{Diagnostic, DiagnosticCode};
use crate::document::{Issuer, IssuerKind, Name, Selector};
use crate::formatting::Quoted;
use crate::location::{SourceLocation, Spanned};
use crate::read::{Map, OneOrMany};

impl<'p> PolicyChecker<'p, '_> {
    pub(super) fn check_principals(&mut self) {
        let principals = &self.policy.principals;
        for issuer in principals.issuers.iter() {
            if issuer.kind.is_valid() {
                self.check_sources(issuer);
                self.check_required_keys(issuer);
                check_entra_subject(issuer, self.report);
                check_login(issuer, self.report);
                check_jwks(issuer, self.report);
            }
            if let Some(discovery) =
                issuer.discovery.as_ref().filter(|url| url.is_remote_plaintext())
            {
                self.report.add_diagnostic(build_plaintext_diagnostic(discovery, "use `https://`"));
            }
            self.check_attributes(issuer, &issuer.require);
            self.check_subjects(issuer, &issuer.suspended);
        }
        if principals.issuers.iter().any(|issuer| issuer.get_login().is_some()) {
            check_scopes(&self.policy.capabilities, self.report);
        }
        for group in principals.groups.iter() {
            let issuers = group.members.iter().filter_map(|member| self.check_selector(member));
            let issuers = collect_unique_issuers(issuers);
            self.group_issuers.insert(&group.id, issuers);
        }
    }

    pub(super) fn check_selector(&mut self, selector: &'p Selector) -> Option<&'p Issuer> {
        let issuer = self.check_selector_references(selector)?;
        check_public_selector(issuer, selector, self.report);
        Some(issuer)
    }

    /// Validates a selector that gives no access, and so may match every user of a public provider.
    pub(super) fn check_selector_references(
        &mut self,
        selector: &'p Selector,
    ) -> Option<&'p Issuer> {
        let issuer = self.issuers.resolve_id(
            &selector.issuer,
            DiagnosticCode::UnknownIssuerInGrant,
            self.report,
        )?;
        self.check_attributes(issuer, &selector.attributes);
        self.check_subjects(issuer, selector.subjects.as_ref().map_or(&[], |subjects| subjects));
        if !(issuer.kind.is_valid()
            && issuer.require.is_valid()
            && issuer.subject.iter().all(Spanned::is_valid))
        {
            // The set of selected principals depends on these keys.
            selector.issuer.location.mark_invalid();
        }
        Some(issuer)
    }

    pub(super) fn check_attributes(
        &mut self,
        issuer: &Issuer,
        attributes_used: &Map<OneOrMany<String>>,
    ) {
        for (name, values) in attributes_used.iter() {
            check_scope_values(issuer, name, values, self.report);
            get_declared_attributes(issuer).resolve_key(name, &name.location, self.report);
        }
    }

    /// Reports a subject with the issuer prefix. Audit records show `corp:ana`, which matches no
    /// subject if copied into `suspended`.
    fn check_subjects(&mut self, issuer: &Issuer, subjects: &[Spanned<Name>]) {
        for subject in subjects {
            if let Some((_, bare_subject)) =
                subject.split_once(':').filter(|(prefix, _)| *prefix == issuer.id.as_str())
            {
                let message = format!(
                    "{} has an issuer prefix, but only the subject is expected",
                    Quoted(subject)
                );
                let diagnostic =
                    Diagnostic::new(DiagnosticCode::SubjectNamesIssuer, &subject.location, message);
                self.report.add_diagnostic(diagnostic.with_suggestion(Some(bare_subject)));
            }
        }
    }

    /// Reports a literal where a claim reference is required, which would give the attribute to
    /// every token.
    fn check_sources(&mut self, issuer: &Issuer) {
        let Some(prefix) = issuer.kind.get_source_prefix() else { return };
        let mut check_source = |source: Option<&str>, location: &SourceLocation| {
            if source.and_then(|source| issuer.parse_source_field(source)).is_none() {
                let message =
                    format!("{} must name its source as `{prefix}NAME`", location.format_label());
                let name =
                    source.map(|source| source.strip_prefix(prefix).unwrap_or(source).trim());
                let suggestion =
                    name.filter(|name| !name.is_empty()).map(|name| format!("{prefix}{name}"));
                let diagnostic =
                    Diagnostic::new(DiagnosticCode::ClaimMappingExpected, location, message);
                self.report.add_diagnostic(diagnostic.with_suggestion(suggestion.as_deref()));
            }
        };
        for (_, values) in issuer.attributes.iter().filter(|(_, values)| values.is_valid()) {
            let single = values.first().filter(|_| values.len() == 1);
            check_source(single.map(|source| source.as_str()), &values.location);
        }
        let subject = issuer.subject.as_ref().filter(|_| issuer.kind.has_claims());
        if let Some(subject) = subject.filter(|subject| subject.is_valid()) {
            check_source(Some(subject), &subject.location);
        }
    }

    fn check_required_keys(&mut self, issuer: &Spanned<Issuer>) {
        let id = Quoted(&issuer.id);
        if issuer.kind.value == IssuerKind::Oidc && issuer.audience.is_none() {
            let message = format!(
                "the issuer {id} requires an `audience`, to reject tokens issued for other services"
            );
            let diagnostic =
                Diagnostic::new(DiagnosticCode::AudienceRequired, &issuer.location, message);
            self.report.add_diagnostic(diagnostic.with_hint(
                "set `audience` to the `aud` claim of the provider's tokens for this gateway",
            ));
        }
        let missing_keys = match (issuer.kind.value, &issuer.subject, &issuer.secret) {
            (IssuerKind::Oidc, ..) if issuer.discovery.is_none() => "`discovery`",
            (IssuerKind::Firebase, ..)
                if issuer.get_login().is_none() && issuer.sign_in.is_valid() =>
            {
                "`login`"
            }
            (IssuerKind::StaticKey, None, None) => "`subject` and `secret`",
            (IssuerKind::StaticKey, _, None) => "`secret`",
            (IssuerKind::StaticKey | IssuerKind::Local, None, _) => "`subject`",
            _ => return,
        };
        let message =
            format!("the issuer {id} cannot authenticate any caller without {missing_keys}");
        self.report.add_diagnostic(Diagnostic::new(
            DiagnosticCode::IssuerUnusable,
            &issuer.location,
            message,
        ));
    }
}

pub(super) fn get_declared_attributes(issuer: &Issuer) -> DeclaredKeys<'_, OneOrMany<String>> {
    DeclaredKeys {
        map: &issuer.attributes,
        code: DiagnosticCode::AttributeNotDeclared,
        labels: ("issuer", &issuer.id, "attribute"),
    }
}

/// Returns `issuers` sorted by id, without ever storing a duplicate.
pub(super) fn collect_unique_issuers<'p>(
    issuers: impl Iterator<Item = &'p Issuer>,
) -> Vec<&'p Issuer> {
    let mut issuers_by_id = BTreeMap::new();
    for issuer in issuers {
        issuers_by_id.insert(issuer.id.as_str(), issuer);
    }
    issuers_by_id.into_values().collect()
}
