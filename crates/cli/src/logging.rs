//! The logging flags.

use clap::ValueEnum;
use mcpizer_audit::logging::{LogConfig, LogFormat};
use tracing::Level;

#[derive(clap::Args)]
#[command(next_help_heading = "Logging")]
pub(crate) struct LogArgs {
    /// The most verbose level to log on stderr; audit records are not affected
    #[arg(
        long,
        env = "MCPIZER_LOG_LEVEL",
        value_name = "LEVEL",
        value_enum,
        default_value = "info"
    )]
    log_level: LevelArg,
    /// The format of log lines; audit records are always JSON
    #[arg(
        long,
        env = "MCPIZER_LOG_FORMAT",
        value_name = "FORMAT",
        value_enum,
        default_value = "text"
    )]
    log_format: FormatArg,
}

#[derive(Clone, Copy, ValueEnum)]
enum LevelArg {
    Error,
    Warn,
    Info,
    Debug,
    Trace,
}

#[derive(Clone, Copy, ValueEnum)]
enum FormatArg {
    Text,
    Json,
}

impl LogArgs {
    pub(crate) fn to_config(&self) -> LogConfig {
        let max_level = match self.log_level {
            LevelArg::Error => Level::ERROR,
            LevelArg::Warn => Level::WARN,
            LevelArg::Info => Level::INFO,
            LevelArg::Debug => Level::DEBUG,
            LevelArg::Trace => Level::TRACE,
        };
        let format = match self.log_format {
            FormatArg::Text => LogFormat::Text,
            FormatArg::Json => LogFormat::Json,
        };
        LogConfig { max_level, format }
    }
}
