//! Validates upstream mappings: capability references, and duplicate names and URIs.

use std::time::Duration;

use foldhash::HashMap;

use super::PolicyChecker;
use super::conditions::get_declared_parameters;
use super::registry::is_readable;
use super::transport::check_transport;
use crate::diagnostic::{Diagnostic, DiagnosticCode};
use crate::document::{Capability, Name, Upstream};
use crate::formatting::Quoted;
use crate::location::{SourceLocation, Spanned};

/// Model providers reject longer tool names.
const MAX_MODEL_NAME_LENGTH: usize = 64;
/// What Claude Code prepends to each tool name, if the gateway is configured as `mcpizer`.
const CLIENT_NAME_PREFIX: &str = "mcp__mcpizer__";
/// The maximum length of an exposed tool name that model providers accept with a client's prefix.
pub const MAX_PORTABLE_NAME_LENGTH: usize = MAX_MODEL_NAME_LENGTH - CLIENT_NAME_PREFIX.len();

impl<'p> PolicyChecker<'p, '_> {
    pub(super) fn check_upstreams(&mut self) {
        let upstreams = &self.policy.upstreams;
        for (index, upstream) in upstreams.iter().enumerate() {
            check_transport(upstream, self.report);
            self.check_bounds(upstream);
            self.check_mappings(index, upstream);
            self.check_names(
                upstream,
                "tool",
                upstream.tools.iter().map(|tool| tool.get_local_name()),
            );
            self.check_names(
                upstream,
                "prompt",
                upstream.prompts.iter().map(|prompt| prompt.get_local_name()),
            );
            self.check_portability(upstream);
            self.check_fixed_values(upstream);
        }
        self.check_resources();

        let is_parsed = |upstream: &Spanned<Upstream>| {
            is_readable(&upstream.tools)
                && is_readable(&upstream.prompts)
                && is_readable(&upstream.resources)
        };
        if is_readable(upstreams) && upstreams.iter().all(is_parsed) {
            for (id, location) in self.capabilities.iter_unreferenced() {
                let message =
                    format!("no tool, prompt or resource maps to the capability {}", Quoted(id));
                let diagnostic =
                    Diagnostic::new(DiagnosticCode::CapabilityNotRealized, location, message);
                self.report.add_diagnostic(
                    diagnostic
                        .with_hint("add a mapping under `upstreams`, or remove the capability"),
                );
            }
        }
    }

    fn check_bounds(&mut self, Upstream { timeout, max_processes, .. }: &Upstream) {
        if timeout.to_duration() > Duration::from_hours(1) {
            self.report.add_violation(
                &timeout.location,
                format!("`timeout` must be at most `1h`, not `{timeout}`"),
            );
        }
        if let Some(max_processes) = max_processes
            && max_processes.is_valid()
            && max_processes.value == 0
        {
            self.report.add_violation(
                &max_processes.location,
                "`maxProcesses` must be at least 1, not 0".to_owned(),
            );
        }
    }

    fn check_fixed_values(&mut self, upstream: &Upstream) {
        let arguments = upstream.tools.iter().flat_map(|tool| tool.fixed.iter());
        for (name, value) in arguments.filter(|(_, value)| value.is_likely_secret()) {
            let message = format!(
                "the fixed argument {} appears to contain a secret, which readers of the policy and approvers can see",
                Quoted(name)
            );
            self.report.add_diagnostic(
                Diagnostic::new(DiagnosticCode::LiteralSecret, &value.location, message)
                    .with_hint("send the secret from an account, through the transport"),
            );
        }
    }

    fn check_mappings(&mut self, index: usize, upstream: &'p Upstream) {
        for tool in upstream.tools.iter() {
            let Some(capability) = self.record_mapping(&tool.capability, index, None) else {
                continue;
            };
            for (name, _) in tool.parameters.iter() {
                get_declared_parameters(capability).resolve_key(name, &name.location, self.report);
            }
        }
        for prompt in upstream.prompts.iter() {
            self.record_mapping(&prompt.capability, index, Some(&prompt.location));
        }
        for resource in upstream.resources.iter() {
            self.record_mapping(&resource.capability, index, Some(&resource.location));
        }
    }

    fn record_mapping(
        &mut self,
        name: &'p Spanned<Name>,
        upstream_index: usize,
        non_tool_location: Option<&'p SourceLocation>,
    ) -> Option<&'p Capability> {
        let capability = self.capabilities.resolve_id(
            name,
            DiagnosticCode::UnknownCapabilityInTool,
            self.report,
        )?;
        let mappings = self.capability_mappings.entry(name).or_default();
        if mappings.upstreams.last() != Some(&upstream_index) {
            mappings.upstreams.push(upstream_index);
        }
        mappings.first_non_tool = mappings.first_non_tool.or(non_tool_location);
        Some(capability)
    }

    /// Reports duplicate exposed names. An upstream id has no `_`, so names can collide only within
    /// one upstream.
    fn check_names(
        &mut self,
        upstream: &Upstream,
        kind_name: &str,
        names: impl Iterator<Item = &'p Spanned<Name>>,
    ) {
        let mut seen = HashMap::default();
        for name in names.filter(|name| !name.is_empty()) {
            if let Some(first) = seen.get(name.as_str()) {
                let message = format!(
                    "two {kind_name}s are exposed as {}",
                    Quoted(&upstream.format_exposed_name(name))
                );
                self.report.add_diagnostic(
                    Diagnostic::new(DiagnosticCode::DuplicateMapping, &name.location, message)
                        .with_related(first, "the duplicate is here")
                        .with_hint("remove one mapping, or rename one with `as`"),
                );
            } else {
                seen.insert(name.as_str(), name.location.clone());
            }
        }
    }

    fn check_portability(&mut self, upstream: &Upstream) {
        let names = upstream.tools.iter().map(|tool| tool.get_local_name());
        for name in names.filter(|name| name.is_valid()) {
            let exposed = upstream.format_exposed_name(name);
            let reason = if name
                .contains(|c: char| !c.is_ascii_alphanumeric() && !matches!(c, '_' | '-'))
            {
                "has characters other than letters, digits, `_` and `-`".to_owned()
            } else if exposed.len() > MAX_PORTABLE_NAME_LENGTH {
                format!(
                    "has {} characters with a client's prefix such as `{CLIENT_NAME_PREFIX}`, over the limit of {MAX_MODEL_NAME_LENGTH}",
                    CLIENT_NAME_PREFIX.len() + exposed.len()
                )
            } else {
                continue;
            };
            let message =
                format!("some clients reject the name {}, which {reason}", Quoted(&exposed));
            let diagnostic =
                Diagnostic::new(DiagnosticCode::ExposedNameUnportable, &name.location, message);
            self.report.add_diagnostic(diagnostic.with_hint("rename the tool with `as`"));
        }
    }

    /// Reports overlapping resource mappings. URIs are not rewritten, so each must match one
    /// mapping across all upstreams.
    fn check_resources(&mut self) {
        let resources = self.policy.upstreams.iter().flat_map(|upstream| upstream.resources.iter());
        let mut uris: Vec<_> = resources
            .flat_map(|resource| [(&resource.uri_prefix, true), (&resource.uri, false)])
            .filter_map(|(uri, is_prefix)| {
                Some((uri.as_ref().filter(|uri| uri.is_valid())?, is_prefix))
            })
            .collect();
        uris.sort_by_key(|(uri, is_prefix)| (uri.as_str(), !is_prefix));

        // In sorted order, every prefix of a URI precedes it and is still on the stack.
        let mut prefix_stack: Vec<(&Spanned<Name>, bool)> = Vec::new();
        for (uri, is_prefix) in uris {
            while prefix_stack.pop_if(|(start, _)| !uri.starts_with(start.as_str())).is_some() {}
            let overlaps = |(other, is_prefix): &&(&Spanned<Name>, bool)| {
                other.len() == uri.len() || (*is_prefix && is_segment_prefix(other, uri))
            };
            match prefix_stack.iter().find(overlaps) {
                Some((other, _)) => self.report.add_diagnostic(
                    Diagnostic::new(
                        DiagnosticCode::DuplicateMapping,
                        &uri.location,
                        format!("{} is mapped twice", Quoted(uri)),
                    )
                    .with_related(&other.location, "this mapping also covers the URI")
                    .with_hint("each resource must belong to one mapping"),
                ),
                None => prefix_stack.push((uri, is_prefix)),
            }
        }
    }
}

/// Returns whether `prefix` ends at a segment boundary of `uri`: a slash or, in a URI without
/// slashes such as `urn:acme:7`, a colon.
fn is_segment_prefix(prefix: &str, uri: &str) -> bool {
    let separator = if prefix.contains('/') { '/' } else { ':' };
    prefix.ends_with(separator)
        || uri.strip_prefix(prefix).is_some_and(|rest| rest.starts_with('/'))
}
