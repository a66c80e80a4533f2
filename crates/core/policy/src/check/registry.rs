//! Indexes the entries of a policy list by id, and resolves references to them.

use std::collections::hash_map::Entry;
use std::ops::Deref;

use foldhash::{HashMap, HashSet};

use crate::diagnostic::{Diagnostic, DiagnosticCode};
use crate::document::{
    Account, Capability, Filter, FlowRule, Grant, GrantAccounts, Group, Issuer, Upstream, Webhook,
};
use crate::formatting::Quoted;
use crate::location::{SourceLocation, Spanned};
use crate::read::{List, Map};
use crate::report::DiagnosticCollector;

pub(super) trait HasId {
    /// Returns the entry's id and its location. The id is empty if it could not be parsed.
    fn get_id(&self) -> Option<(&str, &SourceLocation)>;
}

macro_rules! impl_has_id {
    ($($entry:ty),+) => {$(
        impl HasId for $entry {
            fn get_id(&self) -> Option<(&str, &SourceLocation)> {
                Some((&self.id, &self.id.location))
            }
        }
    )+};
}
impl_has_id!(Account, Capability, Filter, FlowRule, Group, Issuer, Upstream, Webhook);

impl HasId for Box<Grant> {
    fn get_id(&self) -> Option<(&str, &SourceLocation)> {
        let is_placeholder =
            self.using.value == GrantAccounts::default() && self.capabilities.is_empty();
        let placeholder_id = is_placeholder.then_some(("", &self.using.location));
        self.id.as_ref().map(|id| (id.as_str(), &id.location)).or(placeholder_id)
    }
}

pub(super) struct IdRegistry<'p, T> {
    kind_name: &'static str,
    entries: HashMap<&'p str, RegistryEntry<'p, T>>,
    /// Whether every id was parsed. If not, unknown references are not reported.
    is_complete: bool,
    /// The ids that were referenced, or suggested for a misspelled reference.
    referenced_ids: HashSet<&'p str>,
    suggestions: HashMap<&'p str, Option<&'p str>>,
}

struct RegistryEntry<'p, T> {
    entry: &'p T,
    id: &'p SourceLocation,
    is_duplicate: bool,
}

impl<'p, T: HasId> IdRegistry<'p, T> {
    pub(super) fn new(
        kind_name: &'static str,
        list: &'p List<T>,
        report: &mut DiagnosticCollector,
    ) -> Self {
        let mut entries = HashMap::default();
        let mut is_complete = is_readable(list);
        for entry in list.iter() {
            let Some((id, location)) = entry.get_id() else { continue };
            is_complete &= !id.is_empty();
            match entries.entry(id) {
                _ if id.is_empty() => {}
                Entry::Vacant(slot) => {
                    slot.insert(RegistryEntry {
                        entry: &entry.value,
                        id: location,
                        is_duplicate: false,
                    });
                }
                Entry::Occupied(mut first) => {
                    first.get_mut().is_duplicate = true;
                    let message = format!("the {kind_name} {} is declared twice", Quoted(id));
                    let diagnostic =
                        Diagnostic::new(DiagnosticCode::DuplicateId, location, message);
                    report.add_diagnostic(
                        diagnostic.with_related(first.get().id, "first declared here"),
                    );
                }
            }
        }
        Self {
            kind_name,
            entries,
            is_complete,
            referenced_ids: HashSet::default(),
            suggestions: HashMap::default(),
        }
    }

    /// Returns the unique entry that `name` refers to. If there is none, marks `name` invalid.
    pub(super) fn resolve_id(
        &mut self,
        name: &'p Spanned<impl Deref<Target = str>>,
        code: DiagnosticCode,
        report: &mut DiagnosticCollector,
    ) -> Option<&'p T> {
        self.referenced_ids.insert(name);
        if !self.entries.contains_key(&*name.value) && self.is_complete && name.is_valid() {
            let known_ids = self.entries.keys().copied();
            let suggestion = *self
                .suggestions
                .entry(name)
                .or_insert_with(|| report.suggester.find_closest(name, known_ids));
            self.referenced_ids.extend(suggestion);
            let message = format!("there is no {} {}", self.kind_name, Quoted(name));
            report.add_diagnostic(
                Diagnostic::new(code, &name.location, message).with_suggestion(suggestion),
            );
        }
        let entry = self.get(name);
        if entry.is_none() {
            name.location.mark_invalid();
        }
        entry
    }

    pub(super) fn get(&self, id: &str) -> Option<&'p T> {
        self.entries
            .get(id)
            .filter(|registered| !registered.is_duplicate)
            .map(|registered| registered.entry)
    }

    /// Iterates over the unreferenced ids. Yields nothing if a reference could not be parsed.
    pub(super) fn iter_unreferenced(&self) -> impl Iterator<Item = (&'p str, &'p SourceLocation)> {
        let is_unreferenced =
            |id: &str| !self.referenced_ids.contains(id) && !self.referenced_ids.contains("");
        self.entries
            .iter()
            .filter(move |(id, _)| is_unreferenced(id))
            .map(|(id, registered)| (*id, registered.id))
    }
}

/// Returns whether `list` has an element, possibly a placeholder, for every entry in the source.
pub(super) fn is_readable<T>(list: &List<T>) -> bool {
    list.is_valid() || !list.is_empty()
}

/// The keys that one capability or issuer declares.
pub(super) struct DeclaredKeys<'p, T> {
    pub(super) map: &'p Spanned<Map<T>>,
    pub(super) code: DiagnosticCode,
    /// The owner's kind, the owner's id and the key's kind, such as `("capability", "read",
    /// "parameter")`.
    pub(super) labels: (&'static str, &'p str, &'static str),
}

impl<'p, T> DeclaredKeys<'p, T> {
    /// Returns the valid declaration of `name`. If there is none, marks `location` invalid.
    pub(super) fn resolve_key(
        &self,
        name: &str,
        location: &SourceLocation,
        report: &mut DiagnosticCollector,
    ) -> Option<&'p Spanned<T>> {
        let declared = self.map.get(name);
        if declared.is_none() && (self.map.is_valid() || !self.map.is_empty()) {
            let (owner_kind, id, kind_name) = self.labels;
            let message =
                format!("the {owner_kind} {} declares no {kind_name} {}", Quoted(id), Quoted(name));
            let suggestion = report.suggester.find_closest(name, self.map.keys());
            let hint = format!("add the {kind_name} to the {owner_kind}'s `{kind_name}s`");
            report.add_diagnostic(
                Diagnostic::new(self.code, location, message)
                    .with_hint(hint)
                    .with_suggestion(suggestion),
            );
        }
        let declared = declared.filter(|declared| declared.is_valid());
        if declared.is_none() {
            location.mark_invalid();
        }
        declared
    }
}
