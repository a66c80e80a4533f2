//! Compiles the patterns of a content filter, and parses the references of its hook.

use std::sync::Arc;

use mcpizer_inspection::{Detector, InspectionRule, Pattern, PatternError};
use mcpizer_policy::{
    self as document, DetectorKind, Diagnostic, DiagnosticCode, MemoryError, Name, Spanned,
};

use super::PolicyLinker;
use super::estimates::BYTES_PER_PATTERN;
use crate::filter::Filter;

impl PolicyLinker<'_> {
    pub(super) fn link_filter(
        &mut self,
        filter: Spanned<document::Filter>,
    ) -> Result<Arc<Filter>, MemoryError> {
        let detectors = filter.iter_detectors().map(|kind| match kind {
            DetectorKind::Secret => Detector::Secret,
            DetectorKind::PaymentCard => Detector::PaymentCard,
            DetectorKind::Iban => Detector::Iban,
            DetectorKind::Email => Detector::Email,
        });
        let mut patterns = Vec::new();
        for source in filter.iter_patterns() {
            self.budget.reserve_temporary(BYTES_PER_PATTERN)?;
            let Some(pattern) = self.compile_pattern(source) else { continue };
            self.budget.reserve_retained(pattern.get_memory_usage())?;
            patterns.push(pattern);
        }
        let rule = InspectionRule { detectors: detectors.collect(), patterns };
        let hook = filter.hook.as_ref();
        Ok(Arc::new(Filter {
            url_reference: hook.and_then(|hook| self.link_url_reference(&hook.url)),
            key_reference: self.link_secret(hook.map(|hook| &hook.secret)),
            location: self.build_location(&filter.location),
            rule,
            capability_ids: (filter.capabilities.as_ref())
                .map(|list| list.iter().map(|id| id.as_str().to_owned()).collect()),
            declared: filter.value,
        }))
    }

    fn compile_pattern(&mut self, source: &Spanned<Name>) -> Option<Arc<Pattern>> {
        let report_error = |error: &PatternError| {
            let (code, location) = (DiagnosticCode::InvalidPattern, &source.location);
            self.diagnostics.push(Diagnostic::new(code, location, error.to_string()));
        };
        let result = source.is_valid().then(|| Pattern::compile(source))?;
        result.inspect_err(report_error).ok().map(Arc::new)
    }
}
