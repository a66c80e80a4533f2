//! The colours. `{ERROR}` starts one and `{ERROR:#}` ends it.

use annotate_snippets::renderer::{AnsiColor, Style};

pub(crate) const BOLD: Style = Style::new().bold();
pub(crate) const ERROR: Style = AnsiColor::BrightRed.on_default().bold();
pub(crate) const WARNING: Style = AnsiColor::Yellow.on_default().bold();
pub(crate) const SUCCESS: Style = AnsiColor::BrightGreen.on_default().bold();
pub(crate) const HINT: Style = AnsiColor::BrightCyan.on_default().bold();
pub(crate) const DIM: Style = Style::new().dimmed();
