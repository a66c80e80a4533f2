//! `mcpizer serve`

mod audit;
mod flags;
mod proxies;
mod rate_limit;
mod sign_in;
mod tls;

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use mcpizer_runtime::{Deployment, Reloader, RuntimeError, ServeConfig, WorkerPool, services};
use mcpizer_server::{ServeOptions, detach_stdin, serve_deployment};

pub(crate) use audit::AuditSinkArgs;
pub(crate) use flags::{ServeArgs, parse_duration};

use crate::error::{CommandResult, ExitStatus};
use crate::input::report_compile_errors;
use crate::{allocator, output};

pub(super) fn run_command(args: &ServeArgs) -> CommandResult {
    let config = &args.to_config();
    config.require_catalog_source()?;
    // Reading the documents may already read a secret, and so start a credential helper.
    let stdin = (!config.http).then(|| reserve_stdin(config)).transpose()?;
    let documents = config.read_or_seed_documents()?;
    let is_published = documents.policy.location.is_store();
    let result = services::run_with_services(async |mut services| -> CommandResult {
        let workers = if config.http {
            services.worker_runtimes.start_pool().map_err(services::build_start_error)?
        } else {
            WorkerPool::from_current_runtime()
        };
        workers.spawn_on_each(allocator::release_memory_periodically);
        let reloader = Reloader::new(&documents, &mut services.signals);
        let (compiled, catalog) = documents.compile_with_catalog()?;
        let Some(compiled_policy) = report_compile_errors(&documents, compiled, false)? else {
            return Ok(ExitStatus::Findings);
        };
        let deployment =
            Deployment::assemble(config, documents, Arc::new(compiled_policy), &services).await?;
        let options = ServeOptions { catalog, reloader, listener: None, stdin, workers };
        serve_deployment(deployment, options, |deployment, address| {
            deployment.log_startup_messages(address);
            Ok::<_, RuntimeError>(())
        })
        .await?;
        Ok(ExitStatus::Success)
    });
    if is_published && !matches!(result, Ok(ExitStatus::Success)) {
        let note = "if the published policy is the cause, export it with `mcpizer policy get`, fix it, and publish it with `policy set`";
        output::print_notice(format_args!("note: {note}\n"));
    }
    result
}

/// Detaches stdin for the MCP transport. Fails if `config` reads a document from it.
fn reserve_stdin(config: &ServeConfig) -> Result<File, RuntimeError> {
    let stdin_paths = ["/dev/stdin", "/dev/fd/0", "/proc/self/fd/0"].map(Path::new);
    let mut paths = config.catalog.iter().chain(&config.initial_policy).chain([&config.policy]);
    if let Some(path) = paths.find(|path| stdin_paths.contains(&path.as_path())) {
        let message = format!("cannot read `{}`: stdin carries MCP messages", path.display());
        return Err(RuntimeError::new_usage_error(message).with_hint("use a file, or add --http"));
    }
    detach_stdin().map_err(services::build_start_error)
}
