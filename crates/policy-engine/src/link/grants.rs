//! Links grants: their audiences and conditions.

use std::collections::BTreeSet;
use std::hash::BuildHasher as _;
use std::sync::Arc;

use foldhash::HashMap;
use mcpizer_access::{
    self as access, Audience, Condition, ConditionOperator, DecimalNumber, DirectoryPath,
    EmailDomain, HostPattern, Id, IdTable, ParameterValue, Selector, ValidityPeriod, ValueSet,
};
use mcpizer_policy::{
    self as document, ConditionLiteral, Diagnostic, DiagnosticCode, GrantAccounts, Grantee, Group,
    List, MemoryError, Quoted, SourceLocation, Spanned,
};

use super::estimates::estimate_declaration;
use super::{PolicyLinker, convert_attributes, convert_limits, index_by_name};
use crate::compiled_policy::{Grant, GrantDetails};

/// The names that grants and flow rules reference, in addition to those in `NameIndex`.
pub(super) struct GrantScope {
    grants: HashMap<String, Id<access::Grant>>,
    groups: HashMap<String, Option<Id<Audience>>>,
    /// The audience of each selector outside a group, by the selector's hash.
    selectors: HashMap<u64, Id<Audience>>,
    /// The audience of a selector or group with an error.
    empty_audience: Id<Audience>,
}

/// One capability of a grant, or one partition of it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct GrantedCapability<'a> {
    capability: Id<access::Capability>,
    pattern: Option<&'a Arc<str>>,
    /// `None` unless `using` is a mapping.
    account: Option<Id<access::Account>>,
}

impl PolicyLinker<'_> {
    pub(super) fn link_grants(
        &mut self,
        grants: List<Box<document::Grant>>,
        publishers: &[Spanned<Grantee>],
        administrators: &[Spanned<Grantee>],
        groups: &[Spanned<Group>],
    ) -> Result<(IdTable<access::Grant, Grant>, GrantScope), MemoryError> {
        let locations = (publishers.iter().chain(administrators).map(|entry| &entry.location))
            .chain(groups.iter().map(|group| &group.location));
        self.budget.reserve_retained(locations.map(estimate_declaration).sum())?;
        self.budget.reserve_retained(size_of::<access::Grant>() * grants.len())?;
        self.declared.grants = Vec::with_capacity(grants.len()).into();
        let mut scope = GrantScope {
            grants: index_by_name(
                grants.iter().map(|grant| grant.id.as_ref().map(|id| id.as_str())),
            ),
            groups: groups
                .iter()
                .rev()
                .map(|group| (group.id.to_string(), self.link_group(group)))
                .collect(),
            selectors: HashMap::default(),
            empty_audience: self.declared.audiences.push(Audience(Vec::new())),
        };
        self.declared.publishers = self.link_audiences(publishers, &mut scope);
        self.declared.administrators = self.link_audiences(administrators, &mut scope);
        let mut linked = self.link_entries(grants.value, |linker, _, grant| {
            linker.reserve_covered_capabilities(&grant.capabilities)?;
            Ok(linker.link_grant(&grant, &mut scope))
        })?;
        self.remove_shared_predecessors(&mut linked);
        Ok((linked, scope))
    }

    fn link_group(&mut self, group: &Spanned<Group>) -> Option<Id<Audience>> {
        let members = group.members.iter().map(|member| self.link_selector(member));
        let members = members.collect::<Option<_>>().filter(|_| group.members.is_valid())?;
        let audience = self.declared.audiences.push(Audience(members));
        self.groups.insert(audience, group.id.to_string());
        Some(audience)
    }

    fn link_selector(&self, selector: &document::Selector) -> Option<Selector> {
        let issuer = *self.names.issuers.get(selector.issuer.as_str())?;
        let subjects = selector
            .subjects
            .as_ref()
            .map(|subjects| subjects.iter().map(ToString::to_string).collect());
        Some(Selector::new(issuer, subjects, convert_attributes(&selector.attributes)))
    }

    fn link_audience(&mut self, to: &Grantee, scope: &mut GrantScope) -> Option<Id<Audience>> {
        match to {
            Grantee::Group(name) => *scope.groups.get(name.as_str())?,
            Grantee::Selector(selector) => {
                let audience = Audience(vec![self.link_selector(selector)?]);
                let hash = scope.selectors.hasher().hash_one(&audience);
                let existing = scope.selectors.get(&hash).copied();
                let id = existing.filter(|id| self.declared.audiences[*id] == audience);
                let id = id.unwrap_or_else(|| self.declared.audiences.push(audience));
                scope.selectors.insert(hash, id);
                Some(id)
            }
        }
    }

    pub(super) fn link_audiences(
        &mut self,
        grantees: &[Spanned<Grantee>],
        scope: &mut GrantScope,
    ) -> Vec<Id<Audience>> {
        let audiences = grantees
            .iter()
            .map(|grantee| self.link_audience(grantee, scope).unwrap_or(scope.empty_audience));
        audiences.collect::<BTreeSet<_>>().into_iter().collect()
    }

    fn link_grant(
        &mut self,
        grant: &Spanned<Box<document::Grant>>,
        scope: &mut GrantScope,
    ) -> Grant {
        let conditions = self.link_conditions(&grant.when);
        let mut granted = self.link_granted_capabilities(grant);
        let default_account = match &grant.using.value {
            GrantAccounts::Single(name) => self.names.accounts.get(name.as_str()).copied(),
            GrantAccounts::ByUpstream(_) => Some(Id::new(0)),
        };
        let audiences = self.link_audiences(&grant.to, scope);
        let is_valid = grant.is_comparable()
            && conditions.is_some()
            && default_account.is_some()
            && !audiences.contains(&scope.empty_audience);
        // An id that is listed explicitly sorts before its matches of patterns, and replaces them.
        granted.sort_unstable();
        granted.dedup_by_key(|entry| entry.capability);
        let to_timestamp = |date: &Option<Box<Spanned<_>>>| date.as_ref().map(|date| date.value);
        let approval = grant.approval.as_ref();
        let mut rule = access::Grant {
            approvers: self
                .link_audiences(approval.map_or(&[], |approval| &approval.by), scope)
                .into(),
            audiences: audiences.into_iter().filter(|_| is_valid).collect(),
            default_account: default_account.unwrap_or(Id::new(0)),
            capabilities: granted.iter().map(|entry| entry.capability).collect(),
            capability_accounts: collect_with_exact_capacity(
                granted.iter().filter_map(|entry| Some((entry.capability, entry.account?))),
            ),
            requires_confirmation: grant.confirm.value,
            limits: convert_limits(&grant.limits).into(),
            counter: access::CounterIdentity::default(),
            conditions: conditions.map_or_default(Vec::into_boxed_slice),
            period: ValidityPeriod {
                from: to_timestamp(&grant.from),
                until: to_timestamp(&grant.until),
            },
            supersedes: collect_with_exact_capacity(
                grant.supersedes.iter().filter_map(|id| scope.grants.get(id.as_str())).copied(),
            ),
        };
        let linked = Grant {
            id: grant.id.as_ref().map(|id| id.as_str().into()),
            is_valid,
            location: self.build_grant_location(&grant.location),
            details: self.link_grant_details(grant, &granted),
            condition_locations: grant
                .when
                .iter()
                .map(|(_, c)| self.build_grant_location(&c.location))
                .collect(),
            declared_limits: self.link_counters(grant, &mut rule),
        };
        self.declared.grants.push(rule);
        linked
    }

    fn link_grant_details(
        &self,
        grant: &document::Grant,
        granted: &[GrantedCapability<'_>],
    ) -> Arc<GrantDetails> {
        let build_location = |source| Box::new(self.build_grant_location(source));
        let details = GrantDetails {
            from_location: grant.from.as_ref().map(|from| build_location(&from.location)),
            until_location: grant.until.as_ref().map(|until| build_location(&until.location)),
            approval_location: (grant.approval.as_ref())
                .map(|approval| build_location(&approval.location)),
            confirm_location: grant.confirm.value.then(|| build_location(&grant.confirm.location)),
            patterns: collect_with_exact_capacity(
                granted
                    .iter()
                    .filter_map(|entry| Some((entry.capability, Arc::clone(entry.pattern?)))),
            ),
        };
        if details.is_empty() { Arc::clone(&self.empty_grant_details) } else { Arc::new(details) }
    }

    /// Returns the capabilities of `grant`, unsorted and with duplicates. If `using` is a mapping, a
    /// capability that no upstream maps has no account, and is omitted.
    fn link_granted_capabilities<'a>(
        &self,
        grant: &'a document::Grant,
    ) -> Vec<GrantedCapability<'a>> {
        let mut granted = Vec::new();
        for (name, pattern) in grant.capabilities.iter_with_patterns() {
            let Some(capability) = self.find_capability(name) else { continue };
            let build_entry =
                |capability, account| GrantedCapability { capability, pattern, account };
            let routes = self.routes.get_routes(capability).iter();
            match &grant.using.value {
                GrantAccounts::Single(_) => {
                    granted.push(build_entry(capability, None));
                    granted.extend(routes.map(|route| build_entry(route.partition, None)));
                }
                GrantAccounts::ByUpstream(accounts) => granted.extend(routes.filter_map(|route| {
                    let name = accounts.get(&route.upstream_name)?;
                    let account = *self.names.accounts.get(name.as_str())?;
                    Some(build_entry(route.partition, Some(account)))
                })),
            }
        }
        granted
    }

    /// Returns `None` if any condition has an error. Each error is reported.
    pub(super) fn link_conditions(
        &mut self,
        conditions: &document::Map<document::Condition>,
    ) -> Option<Vec<Condition>> {
        let mut linked = Vec::with_capacity(conditions.len());
        linked.extend(conditions.iter().filter_map(|(name, c)| self.link_condition(name, c)));
        (linked.len() == conditions.len()).then_some(linked)
    }

    fn link_condition(
        &mut self,
        parameter: &str,
        declared_condition: &Spanned<document::Condition>,
    ) -> Option<Condition> {
        let document::Condition {
            one_of,
            not_in,
            prefix,
            suffix,
            under,
            domain,
            host,
            min,
            max,
            above,
            below,
            attribute,
            optional,
        } = declared_condition.is_valid().then_some(&declared_condition.value)?;
        let mut operators = Vec::new();
        if let Some(allowed_values) = one_of {
            operators.push(ConditionOperator::In(self.link_literals(allowed_values)?));
        }
        if let Some(excluded_values) = not_in {
            operators.push(ConditionOperator::NotIn(self.link_literals(excluded_values)?));
        }
        operators.extend(prefix.iter().map(|prefix| ConditionOperator::Prefix(prefix.to_string())));
        operators.extend(suffix.iter().map(|suffix| ConditionOperator::Suffix(suffix.to_string())));
        if let Some(names) = domain {
            let reason = "is not a domain name, such as `acme.example`";
            let domains = self.link_names(names, EmailDomain::parse, reason)?;
            operators.push(ConditionOperator::Domain(domains));
        }
        if let Some(names) = host {
            let reason = "is not a host, such as `acme.example`, `*.acme.example` or `192.0.2.1`";
            let patterns = self.link_names(names, HostPattern::parse, reason)?;
            operators.push(ConditionOperator::Host(patterns));
        }
        if let Some(directories) = under {
            let mut directories: Vec<_> = directories
                .iter()
                .map(|directory| self.link_directory(directory))
                .collect::<Option<_>>()?;
            directories.sort_unstable();
            directories.dedup();
            operators.push(ConditionOperator::Under(directories));
        }
        if let Some(min) = min {
            operators.push(ConditionOperator::Min(self.link_number(min, &min.location)?));
        }
        if let Some(bound) = above {
            operators.push(ConditionOperator::Above(self.link_number(bound, &bound.location)?));
        }
        if let Some(bound) = below {
            operators.push(ConditionOperator::Below(self.link_number(bound, &bound.location)?));
        }
        if let Some(max) = max {
            operators.push(ConditionOperator::Max(self.link_number(max, &max.location)?));
        }
        operators
            .extend(attribute.iter().map(|name| ConditionOperator::Attribute(name.to_string())));
        operators.shrink_to_fit();
        Some(Condition { parameter: parameter.to_owned(), operators, is_optional: *optional })
    }

    /// Parses `names` into a sorted set. Reports each name that `parse` rejects, with `reason`.
    fn link_names<T: Ord>(
        &mut self,
        names: &[Spanned<document::Name>],
        parse: fn(&str) -> Option<T>,
        reason: &str,
    ) -> Option<Vec<T>> {
        let link_name = |name: &Spanned<document::Name>| {
            parse(name).or_else(|| self.report_invalid_value(name, &name.location, reason))
        };
        let results: Vec<_> = names.iter().map(link_name).collect();
        let mut parsed_names = results.into_iter().collect::<Option<Vec<_>>>()?;
        parsed_names.sort_unstable();
        parsed_names.dedup();
        Some(parsed_names)
    }

    fn link_literals(&mut self, literals: &[Spanned<ConditionLiteral>]) -> Option<ValueSet> {
        literals.iter().map(|literal| self.link_literal(literal)).collect()
    }

    fn link_literal(
        &mut self,
        literal: &Spanned<ConditionLiteral>,
    ) -> Option<ParameterValue<'static>> {
        match &literal.value {
            ConditionLiteral::String(text) => Some(ParameterValue::Text(text.clone().into())),
            ConditionLiteral::Number(number) => {
                self.link_number(number, &literal.location).map(ParameterValue::Number)
            }
            ConditionLiteral::Boolean(boolean) => Some(ParameterValue::Boolean(*boolean)),
        }
    }

    fn link_number(
        &mut self,
        number: &document::NumberLiteral,
        source: &SourceLocation,
    ) -> Option<DecimalNumber> {
        DecimalNumber::parse(number.as_str()).or_else(|| {
            self.report_invalid_value(
                number.as_str(),
                source,
                "has an exponent that exceeds 32 bits",
            )
        })
    }

    fn link_directory(
        &mut self,
        directory: &Spanned<document::DirectoryPath>,
    ) -> Option<DirectoryPath> {
        DirectoryPath::parse(directory).or_else(|| {
            self.report_invalid_value(
                directory,
                &directory.location,
                "contains an encoded `..` segment or a NUL",
            )
        })
    }

    fn report_invalid_value<T>(
        &mut self,
        text: &str,
        source: &SourceLocation,
        reason: &str,
    ) -> Option<T> {
        let message = format!("{} {reason}", Quoted(text));
        self.diagnostics.push(Diagnostic::new(DiagnosticCode::SchemaViolation, source, message));
        None
    }
}

/// Collects `items` without the spare capacity that an iterator of unknown length leaves.
fn collect_with_exact_capacity<T>(items: impl Iterator<Item = T> + Clone) -> Box<[T]> {
    let mut collected = Vec::with_capacity(items.clone().count());
    collected.extend(items);
    collected.into()
}
