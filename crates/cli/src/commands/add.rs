//! `mcpizer add`

use std::fmt::{self, Display, Formatter};
use std::path::PathBuf;

use annotate_snippets::renderer::Style;
use clap::{ArgGroup, ValueHint};
use mcpizer_authoring::{AddedUpstream, MappingItem, ServerSource, add_upstream};
use mcpizer_policy::{IssuerKind, Printable, Quoted};
use mcpizer_runtime::{CatalogInspection, RuntimeError, StoreConfig};
use serde::Serialize;

use crate::error::{CommandResult, ExitStatus};
use crate::input::compile_or_report;
use crate::output;
use crate::progress::create_import_observer;
use crate::render::setup::{ConnectSteps, wrap_names};
use crate::render::style::{BOLD, DIM, SUCCESS, WARNING};
use crate::render::table::TextTable;

/// Add one upstream to a policy and its catalog, and grant nothing
// clap parses no value that may hold a secret, because its errors would print it.
#[derive(clap::Args)]
#[command(group(ArgGroup::new("source").required(true).multiple(true).args(["url", "openapi", "registry", "command"])))]
pub(crate) struct AddArgs {
    /// The policy's file
    #[arg(value_hint = ValueHint::FilePath)]
    policy: PathBuf,
    /// The new upstream's id
    id: String,
    /// The catalog's file [default: catalog.yaml in the policy's directory]
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    catalog: Option<PathBuf>,
    /// The endpoint of a remote server; with --openapi, the API's base URL [default: the spec's first server]
    #[arg(long, value_name = "URL", conflicts_with_all = ["registry", "command"])]
    url: Option<String>,
    /// The OpenAPI spec of a REST API: a file or a URL
    #[arg(long, value_name = "SPEC", value_hint = ValueHint::FilePath, conflicts_with_all = ["registry", "command"])]
    openapi: Option<String>,
    /// A header for --url or --openapi, in which `${NAME}` is an environment variable; repeat for several
    #[arg(long = "header", value_name = "NAME: VALUE", conflicts_with_all = ["registry", "command"])]
    headers: Vec<String>,
    /// A server.json file in the format of the MCP registry
    #[arg(long, value_name = "SERVER_JSON", value_hint = ValueHint::FilePath, conflicts_with = "command")]
    registry: Option<PathBuf>,
    /// A value that the server.json asks for, by default from that environment variable; repeat for several
    #[arg(long = "input", value_name = "NAME[=VALUE]", conflicts_with_all = ["url", "openapi", "command"])]
    inputs: Vec<String>,
    /// A variable for COMMAND, by default from the environment; repeat for several
    #[arg(long, value_name = "NAME[=VALUE]", conflicts_with_all = ["url", "openapi", "registry"])]
    env: Vec<String>,
    /// The upstream's `timeout`, which also limits this discovery [default: 5m]
    #[arg(long, value_name = "DURATION")]
    timeout: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// The program of a stdio server, and its arguments
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct AddReport<'a> {
    policy: &'a str,
    catalog: &'a str,
    upstream: &'a str,
    account: &'a str,
    personal: bool,
    plaintext: bool,
    mappings: &'a [MappingItem],
    unmapped: &'a [String],
    covering_pattern: Option<&'a str>,
    variables: Vec<RequiredVariable<'a>>,
    /// The principal in the commands that connect a personal account.
    #[serde(skip)]
    principal: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct RequiredVariable<'a> {
    name: &'a str,
    found_in: &'a str,
}

impl AddArgs {
    fn to_source(&self) -> Result<ServerSource, RuntimeError> {
        let split_assignment = |text: &String| match text.split_once('=') {
            Some((name, value)) => (name.to_owned(), Some(value.to_owned())),
            None => (text.clone(), None),
        };
        if let Some(path) = self.registry.clone() {
            return Ok(ServerSource::Registry {
                path,
                inputs: self.inputs.iter().map(split_assignment).collect(),
            });
        }
        if self.url.is_none() && self.openapi.is_none() {
            let env = self.env.iter().map(split_assignment).map(|(name, value)| {
                let value = value.unwrap_or_else(|| format!("${{env:{name}}}"));
                (name, value)
            });
            return Ok(ServerSource::Command { words: self.command.clone(), env: env.collect() });
        }
        let headers = self.headers.iter().map(|header| {
            let (name, value) = header
                .split_once(':')
                .filter(|(name, _)| name.trim().parse::<http::HeaderName>().is_ok())?;
            Some((name.trim().to_owned(), value.trim().to_owned()))
        });
        let headers = headers.collect::<Option<_>>();
        let headers = headers.ok_or_else(|| {
            RuntimeError::new_usage_error("--header must have the form `Name: value`")
        })?;
        let url = self.url.clone();
        Ok(match self.openapi.clone() {
            Some(spec) => ServerSource::OpenApi { spec, url, headers },
            None => ServerSource::Url { url: url.unwrap_or_default(), headers },
        })
    }
}

pub(super) fn run_command(args: &AddArgs) -> CommandResult {
    let source = args.to_source()?;
    let catalog_path =
        args.catalog.clone().unwrap_or_else(|| args.policy.with_file_name("catalog.yaml"));
    for (label, path, hint) in [
        ("policy", &args.policy, "`add` edits a local file; `mcpizer init` writes a first policy"),
        (
            "catalog",
            &catalog_path,
            "name it with --catalog, or create it with `mcpizer catalog POLICY --output FILE`",
        ),
    ] {
        if !path.is_file() {
            // The path is not quoted, since a URL may contain a password.
            return Err(RuntimeError::new_usage_error(format!(
                "the {label} is not an existing file"
            ))
            .with_hint(hint)
            .into());
        }
    }
    let store =
        StoreConfig { url: None, master_keys: Vec::new(), test_mode: false, in_memory: false };
    let inspection = CatalogInspection::read_documents(&args.policy, Some(&catalog_path), store)?;
    let compiled_policy = compile_or_report(&inspection.documents, args.json)?;
    let Some((compiled_policy, catalog)) = compiled_policy.zip(inspection.get_pinned_catalog())
    else {
        return Ok(ExitStatus::Findings);
    };
    let policy = &inspection.documents.policy;
    let AddedUpstream { server, mappings, unmapped, covering_pattern } = add_upstream(
        (policy, &compiled_policy),
        catalog,
        &args.id,
        source,
        args.timeout.as_deref(),
        &create_import_observer(),
    )?;
    let variables = server
        .secrets
        .iter()
        .map(|secret| RequiredVariable { name: &secret.variable, found_in: &secret.found_in });
    let local_principal = (compiled_policy.issuers().iter())
        .filter(|issuer| issuer.kind.value == IssuerKind::Local)
        .find_map(|issuer| Some(format!("{}:{}", issuer.id, issuer.get_fixed_subject()?)));
    let report = AddReport {
        principal: local_principal.unwrap_or_else(|| "ISSUER:SUBJECT".into()),
        policy: &policy.origin,
        catalog: &catalog.0.origin,
        upstream: &server.id,
        account: &server.account,
        personal: server.is_personal,
        plaintext: server.is_plaintext(),
        mappings: &mappings,
        unmapped: &unmapped,
        covering_pattern: covering_pattern.as_deref(),
        variables: variables.collect(),
    };
    output::print_report(args.json, &report, &report)?;
    Ok(ExitStatus::Success)
}

impl Display for AddReport<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { policy, catalog, upstream, account, .. } = *self;
        writeln!(
            f,
            "{SUCCESS}Added{SUCCESS:#} {BOLD}{upstream}{BOLD:#} to {} and {}",
            Printable(policy),
            Printable(catalog)
        )?;
        let mut table = TextTable::default();
        for capability in ["read", "write"].map(|action| format!("{upstream}.{action}")) {
            let mappings = self.mappings.iter().filter(|mapping| mapping.capability == capability);
            table.add_field(&capability, wrap_names(mappings.map(|mapping| mapping.name.clone())));
        }
        table.add_field("not mapped", wrap_names(self.unmapped.iter().cloned()));
        table.add_field(
            "warning",
            self.plaintext.then_some("the upstream uses unencrypted plain http"),
        );
        write!(f, "{table}")?;
        if !self.variables.is_empty() {
            let mut table = TextTable::default();
            for RequiredVariable { name, found_in } in &self.variables {
                table.add_row([(Style::new(), name), (DIM, found_in)]);
            }
            write!(
                f,
                "\n{BOLD}Set these variables{BOLD:#} for the gateway. Their values were not copied.\n{table}"
            )?;
        }
        if self.personal {
            write!(
                f,
                "\n{}",
                ConnectSteps { policy, catalog, upstream, account, principal: &self.principal }
            )?;
        }
        writeln!(
            f,
            "\n{BOLD}Nothing is granted.{BOLD:#} Tools are classified by their annotations, which may be wrong."
        )?;
        // A capability is declared only if it has a mapping, or will get one after `connect`.
        let capabilities = (["read", "write"].map(|action| format!("{upstream}.{action}")))
            .into_iter()
            .filter(|id| self.personal || self.mappings.iter().any(|item| item.capability == *id))
            .map(|id| format!("`{id}`"))
            .collect::<Vec<_>>()
            .join(" or ");
        match self.covering_pattern {
            Some(pattern) => writeln!(
                f,
                "{WARNING}A grant of {} would cover this upstream{WARNING:#}, so its capabilities and mappings are not enabled.",
                Quoted(pattern)
            ),
            None if capabilities.is_empty() => Ok(()),
            None => writeln!(f, "After a review, grant {capabilities} with `using: {account}`."),
        }
    }
}
