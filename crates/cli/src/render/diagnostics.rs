//! Renders diagnostics as text.

use std::collections::HashSet;
use std::fmt::{self, Display, Formatter};

use annotate_snippets::{Level, Renderer};
use mcpizer_policy::{Diagnostic, Printable, Severity, SourceLocation};
use mcpizer_runtime::format_diagnostic_count;

use super::PolicyDiagnostics;
use super::excerpt::{build_excerpt, build_origin};
use super::style::{BOLD, ERROR, SUCCESS, WARNING};

/// Diagnostics beyond this count take one line each, without a source excerpt.
const MAX_EXCERPT_COUNT: usize = 100;

/// Each diagnostic with its source line, related locations and hint.
pub(crate) struct DiagnosticsReport<'a>(pub(crate) PolicyDiagnostics<'a>);

impl Display for DiagnosticsReport<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let PolicyDiagnostics { documents, diagnostics } = self.0;
        let get_line_key =
            |location: &SourceLocation| (location.get_file(), location.get_position().line);
        let secret_lines: HashSet<_> = diagnostics
            .iter()
            .filter(|diagnostic| diagnostic.may_show_secret())
            .map(|diagnostic| get_line_key(&diagnostic.location))
            .collect();
        // An omitted diagnostic may be the one that marks a line as secret.
        let is_truncated = diagnostics.iter().any(Diagnostic::is_truncation_notice);
        let build_element = |location: &SourceLocation| {
            if is_truncated || secret_lines.contains(&get_line_key(location)) {
                build_origin(documents, location)
            } else {
                build_excerpt(documents, location)
            }
        };

        for Diagnostic { code, message, location, hint, related } in
            diagnostics.iter().take(MAX_EXCERPT_COUNT)
        {
            let level =
                if code.get_severity() == Severity::Error { Level::ERROR } else { Level::WARNING };
            let main =
                level.primary_title(message).id(code.as_str()).element(build_element(location));
            let mut report = vec![main.elements(hint.iter().map(|hint| Level::HELP.message(hint)))];
            report.extend(related.iter().map(|related| {
                Level::NOTE
                    .secondary_title(&related.message)
                    .element(build_element(&related.location))
            }));
            writeln!(f, "{}\n", Renderer::styled().render(&report))?;
        }
        for Diagnostic { code, message, location, .. } in diagnostics.iter().skip(MAX_EXCERPT_COUNT)
        {
            let severity = code.get_severity();
            let style = if severity == Severity::Error { ERROR } else { WARNING };
            writeln!(
                f,
                "{}: {style}{severity}[{code}]{style:#}: {message}",
                documents.format_location(location)
            )?;
        }
        Ok(())
    }
}

/// The last line: whether the policy is valid, and the numbers of errors and warnings.
pub(crate) struct ValidationSummary<'a> {
    pub(crate) policy_diagnostics: PolicyDiagnostics<'a>,
    pub(crate) has_failed: bool,
}

impl Display for ValidationSummary<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let PolicyDiagnostics { documents, diagnostics } = self.policy_diagnostics;
        let severities = [Severity::Error, Severity::Warning].into_iter();
        let counts: Vec<_> = severities
            .filter_map(|severity| format_diagnostic_count(diagnostics, severity))
            .collect();

        let (style, status_text) =
            match (self.has_failed, diagnostics.iter().any(Diagnostic::is_error)) {
                (false, _) => (SUCCESS, "is valid"),
                (true, false) => (ERROR, "fails --strict"),
                (true, true) => (ERROR, "is not valid"),
            };
        write!(
            f,
            "{BOLD}{}{BOLD:#} {style}{status_text}{style:#}",
            Printable(&documents.policy.origin)
        )?;
        if counts.is_empty() { writeln!(f) } else { writeln!(f, ": {}", counts.join(", ")) }
    }
}
