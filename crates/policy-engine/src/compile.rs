//! Compiles policy source text.

use mcpizer_policy::{
    Catalog, Diagnostic, DiagnosticList, LoadMemoryBudget, MemoryError, Policy, compute_version,
};

use crate::compiled_policy::CompiledPolicy;
use crate::{check, link};

#[derive(Debug, Default)]
pub struct CompileOutput {
    /// A short digest of the policy's text.
    pub version: String,
    /// Sorted by position, and limited to `MAX_DIAGNOSTICS` errors and as many warnings.
    pub diagnostics: Vec<Diagnostic>,
    /// `None` if any diagnostic is an error.
    pub compiled_policy: Option<CompiledPolicy>,
}

/// Parses, links and validates `source`. `file` is the name shown in locations, and `catalog` only
/// adds diagnostics.
pub fn compile_source(
    source: impl AsRef<[u8]>,
    file: &str,
    catalog: Option<&Catalog>,
) -> CompileOutput {
    // An unlimited budget is never exhausted.
    compile_with_budget(source.as_ref(), file, catalog, LoadMemoryBudget::default())
        .unwrap_or_default()
}

/// As [`compile_source`], but fails before it would exceed `budget`.
pub fn compile_with_budget(
    source: &[u8],
    file: &str,
    catalog: Option<&Catalog>,
    budget: LoadMemoryBudget,
) -> Result<CompileOutput, MemoryError> {
    Ok(PendingCompilation::from_source(source, file, budget)?.finish_checks(catalog))
}

/// A policy that is compiled except for the checks that need its catalog.
///
/// The policy's document is already freed, so it is never in memory together with the catalog's.
#[derive(Debug)]
pub struct PendingCompilation {
    version: String,
    diagnostics: DiagnosticList,
    /// `None` if there are too many errors to link it.
    linked: Option<CompiledPolicy>,
}

impl PendingCompilation {
    /// Parses, links and validates `source`, but fails before it would exceed `budget`.
    pub fn from_source(
        source: &[u8],
        file: &str,
        mut budget: LoadMemoryBudget,
    ) -> Result<Self, MemoryError> {
        let version = compute_version(source);
        let (document, mut diagnostics) = Policy::parse_with_budget(source, &mut budget)?;
        if diagnostics.has_too_many_errors() {
            return Ok(Self { version, diagnostics, linked: None });
        }
        // Link an invalid policy too, skipping its invalid parts, so that one run reports every error.
        let linked = link::link_policy(document, file, &version, &mut diagnostics, &mut budget)?;
        budget.reserve_temporary(link::estimate_conflict_search(&linked.rules))?;
        check::check_grants(&linked, &mut diagnostics);
        check::check_approvers_and_publishers(&linked, &mut diagnostics);
        check::check_fixed_arguments(&linked, &mut diagnostics);
        Ok(Self { version, diagnostics, linked: Some(linked) })
    }

    /// Runs the remaining checks. `catalog` only adds diagnostics.
    pub fn finish_checks(self, catalog: Option<&Catalog>) -> CompileOutput {
        let Self { version, mut diagnostics, linked } = self;
        if let Some(linked) = &linked {
            if let Some(catalog) = catalog {
                check::check_catalog(linked, catalog, &mut diagnostics);
            }
            // An error could hide the rule or the condition that these warnings would miss.
            if !diagnostics.has_errors() {
                check::check_unguarded_flows(linked, &mut diagnostics);
                if let Some(catalog) = catalog {
                    check::check_destinations(linked, catalog, &mut diagnostics);
                }
            }
        }
        let compiled_policy = linked.filter(|_| !diagnostics.has_errors());
        CompileOutput { version, diagnostics: diagnostics.into_sorted(), compiled_policy }
    }
}
