//! Describes approvers, publishers and administrators.

use std::fmt;

use mcpizer_access::{Audience, Capability, Grant, Id, Selector};
use serde::Serialize;

use super::SelectorSummary;
use crate::compiled_policy::{Account, CompiledPolicy};
use crate::reason::PolicyLocation;

/// The `approval` requirement of one grant or flow rule.
#[derive(Clone, Debug, Serialize)]
pub struct Approval<'a> {
    pub by: GranteeList<'a>,
    /// The account that the call uses once it is approved.
    pub account: &'a Account,
    #[serde(flatten)]
    pub location: &'a PolicyLocation,
}

/// A union of selectors and groups.
#[derive(Clone, Debug, Serialize)]
pub struct GranteeList<'a>(Vec<GranteeEntry<'a>>);

#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
enum GranteeEntry<'a> {
    Group { group: &'a str },
    Selector(SelectorSummary<'a>),
}

/// One selector of `publishers` or `administrators`, or of a group there.
#[derive(Debug, Serialize)]
pub struct Publisher<'a> {
    #[serde(flatten)]
    pub selector: SelectorSummary<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<&'a str>,
    /// The suspended subjects that the selector would otherwise match.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub except: Vec<&'a str>,
    /// Whether the issuer supports sign-in, which publishing and the console's pages require.
    pub login: bool,
}

impl CompiledPolicy {
    pub fn list_publishers(&self) -> Vec<Publisher<'_>> {
        self.list_role_members(&self.rules.publishers)
    }

    pub fn list_administrators(&self) -> Vec<Publisher<'_>> {
        self.list_role_members(&self.rules.administrators)
    }

    fn list_role_members<'a>(&'a self, audiences: &'a [Id<Audience>]) -> Vec<Publisher<'a>> {
        let members = audiences.iter().flat_map(|id| {
            self.rules.audiences[*id].0.iter().map(move |selector| Publisher {
                selector: self.describe_selector(selector),
                group: self.groups.get(id).map(String::as_str),
                except: self.list_suspended_subjects(selector),
                login: self.issuers[selector.issuer()].get_login().is_some(),
            })
        });
        members.collect()
    }

    pub(crate) fn describe_approval(
        &self,
        id: Id<Grant>,
        capability: Id<Capability>,
    ) -> Option<Approval<'_>> {
        let (location, rule) =
            (self.grants[id].details.approval_location.as_deref()?, &self.rules.grants[id]);
        Some(Approval {
            by: self.describe_audiences(&rule.approvers),
            account: &self.accounts[rule.get_account(capability)],
            location,
        })
    }

    pub(super) fn describe_audiences(&self, audiences: &[Id<Audience>]) -> GranteeList<'_> {
        let entries = audiences.iter().filter_map(|id| match self.groups.get(id) {
            Some(group) => Some(GranteeEntry::Group { group }),
            None => self.rules.audiences[*id]
                .0
                .first()
                .map(|selector| GranteeEntry::Selector(self.describe_selector(selector))),
        });
        GranteeList(entries.collect())
    }

    pub(super) fn describe_selector<'a>(&'a self, selector: &'a Selector) -> SelectorSummary<'a> {
        let issuer = &self.issuers[selector.issuer()].id;
        SelectorSummary { issuer, attributes: selector.attributes(), subjects: selector.subjects() }
    }

    pub(super) fn list_suspended_subjects(&self, selector: &Selector) -> Vec<&str> {
        let suspended = self.issuers[selector.issuer()].suspended.iter().map(|name| name.as_str());
        suspended.filter(|subject| selector.accepts_subject(subject)).collect()
    }
}

impl fmt::Display for GranteeList<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries = self.0.iter().map(|entry| match entry {
            GranteeEntry::Group { group } => format!("group {group}"),
            GranteeEntry::Selector(summary) => summary.to_string(),
        });
        let text = entries.collect::<Vec<_>>().join(" or ");
        f.write_str(if text.is_empty() { "nobody" } else { &text })
    }
}
