//! `mcpizer demo`

mod history;

use std::fmt::{self, Display, Formatter};
use std::net::SocketAddr;
use std::sync::Arc;

use annotate_snippets::renderer::Style;
use mcpizer_credentials::protected_files::{create_sandbox, find_state_root};
use mcpizer_protocol::json::quote_string;
use mcpizer_runtime::services::{self, StaticSecrets};
use mcpizer_runtime::{Deployment, ErrorCode, RuntimeError, ServeConfig, StoreConfig, WorkerPool};
use mcpizer_server::{CASHIER_TOKEN, READER_TOKEN, ServeOptions, bind_address, serve_deployment};
use serde::Serialize;
use serde_json::{Value, json};

use crate::error::{CommandResult, ExitStatus};
use crate::input::{PolicyDocuments, SourceDocument, report_compile_errors};
use crate::output;
use crate::render::style::{BOLD, DIM, ERROR, HINT, SUCCESS};
use crate::render::table::TextTable;
use history::SAMPLE_CLIENT;

// These are links to `examples/`, since a published crate contains only its own directory.
const POLICY: &str = include_str!("demo/policy.yaml");
const CATALOG: &str = include_str!("demo/catalog.yaml");
/// Appended to the example, so that its line numbers stay the same.
const ADDITIONS: &str = "
administrators:
  - { issuer: managers }

flows:
  - id: no-injected-refunds
    description: Customers write the notes on orders
    after: [untrusted]
    capabilities: [orders.refund]
    confirm: true
";
/// The example's capability to read orders, and its replacement with as many lines.
const ORDERS_CAPABILITY: &str = "id: orders.read\n    description: Look up orders";
const LABELLED_ORDERS_CAPABILITY: &str =
    "{ id: orders.read, labels: [untrusted],\n      description: Look up orders }";

/// Try the gateway on an example, with nothing to set up
#[derive(clap::Args)]
pub(crate) struct DemoArgs {
    /// The port to listen on, at 127.0.0.1; 0 selects an ephemeral port
    #[arg(long, value_name = "N", default_value_t = 8080)]
    port: u16,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(super) fn run_command(args: &DemoArgs) -> CommandResult {
    // The sample upstreams are this executable, which may not be on the PATH.
    let policy = [POLICY, ADDITIONS]
        .concat()
        .replace(ORDERS_CAPABILITY, LABELLED_ORDERS_CAPABILITY)
        .replace(
            "command: mcpizer",
            &format!("command: {}", quote_string(&services::get_executable_path()?)),
        );
    let documents = PolicyDocuments {
        policy: SourceDocument::from_embedded("policy.yaml", &policy)?,
        catalog: Some(SourceDocument::from_embedded("catalog.yaml", CATALOG)?),
    };
    let keys = ["ana", "bot", "max", "master"]
        .map(|name| format!("{name}-{:032x}", rand::random::<u128>()));
    let [ana, bot, max, master] = keys.each_ref().map(String::as_str);
    let secrets = [
        ("DEMO_ANA_KEY", ana),
        ("DEMO_HELPDESK_KEY", bot),
        ("DEMO_MAX_KEY", max),
        ("DEMO_MASTER_KEY", master),
        ("DEMO_READER_TOKEN", READER_TOKEN),
        ("DEMO_CASHIER_TOKEN", CASHIER_TOKEN),
    ];
    let secrets = secrets.map(|(variable, value)| (variable.to_owned(), value.to_owned()));
    services::run_with_services(async |mut services| -> CommandResult {
        services.secrets = Arc::new(StaticSecrets(secrets.into()));
        // The sandbox would create a missing state directory, and the demo must create no files.
        services.sandbox = Arc::new(create_sandbox(find_state_root().filter(|root| root.exists())));
        // Bind first, since the port is part of the public URL.
        let listener = bind_address("127.0.0.1", args.port, "--port").await?;
        let address = listener.local_addr().map_err(services::build_start_error)?;
        let config = ServeConfig {
            policy: documents.policy.origin.clone().into(),
            http: true,
            public_url: Some(
                format!("http://{address}").parse().map_err(services::build_start_error)?,
            ),
            store: StoreConfig {
                master_keys: vec!["env://DEMO_MASTER_KEY".to_owned()],
                in_memory: true,
                ..StoreConfig::default()
            },
            ..ServeConfig::default()
        };
        let (compiled, catalog) = documents.compile_with_catalog()?;
        let Some(compiled_policy) = report_compile_errors(&documents, compiled, false)? else {
            return Ok(ExitStatus::Findings);
        };
        let deployment =
            Deployment::assemble(&config, documents, Arc::new(compiled_policy), &services).await?;
        if let Some(audit_store) = deployment.audit_store() {
            let compiled_policy = deployment.gateway().get_compiled_policy();
            let appended = history::append_history(audit_store, &compiled_policy).await;
            appended
                .map_err(|error| RuntimeError::from_source(ErrorCode::AuditUnavailable, error))?;
        }
        let options = ServeOptions {
            catalog,
            reloader: None,
            listener: Some(listener),
            stdin: None,
            workers: WorkerPool::from_current_runtime(),
        };
        let instructions = DemoInstructions::new(address, [ana, bot, max]);
        serve_deployment(deployment, options, |_, _| {
            output::print_report(args.json, &instructions, &instructions)
        })
        .await?;
        Ok(ExitStatus::Success)
    })
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct DemoInstructions<'a> {
    url: String,
    panel: String,
    console: String,
    keys: [DemoCaller<'a>; 3],
    allowed: String,
    denied: String,
    #[serde(rename = "held")]
    needs_approval: String,
    /// The call whose result contains an instruction, and the call that obeys it.
    injection: [String; 2],
    client_configuration: Value,
}

#[derive(Serialize)]
struct DemoCaller<'a> {
    principal: &'static str,
    key: &'a str,
    #[serde(rename = "may")]
    permissions: &'static str,
}

impl<'a> DemoInstructions<'a> {
    fn new(address: SocketAddr, [ana, bot, max]: [&'a str; 3]) -> Self {
        let url = format!("http://{address}/mcp");
        let build_curl_command = |tool: &str, arguments: &str| {
            format!(
                r#"curl -sS -w '\n' --noproxy 127.0.0.1 {url} \
  -H 'Authorization: Bearer {ana}' \
  -H 'Content-Type: application/json' \
  -d '{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":
       {{"name":"{tool}","arguments":{{{arguments}}}}}}}'"#
            )
        };
        let headers = json!({ "Authorization": format!("Bearer {ana}") });
        let server = json!({ "type": "http", "url": url, "headers": headers });
        Self {
            keys: [
                DemoCaller {
                    principal: "staff:ana",
                    key: ana,
                    permissions: "read all, refund up to 100, cancel with approval",
                },
                DemoCaller {
                    principal: "bots:helpdesk",
                    key: bot,
                    permissions: "search the handbook",
                },
                DemoCaller {
                    principal: "managers:max",
                    key: max,
                    permissions: "approve cancellations, use the console",
                },
            ],
            allowed: build_curl_command("shop__refund_order", r#""id":"A-1001","amount":25"#),
            denied: build_curl_command("shop__refund_order", r#""id":"A-1001","amount":500"#),
            needs_approval: build_curl_command(
                "shop__cancel_order",
                r#""id":"A-1002","idempotencyKey":"first-try""#,
            ),
            injection: [
                build_curl_command("shop__get_order", r#""id":"A-1003""#),
                build_curl_command("shop__refund_order", r#""id":"A-1001","amount":100"#),
            ],
            panel: format!("http://{address}/connections"),
            console: format!("http://{address}/admin"),
            client_configuration: json!({ "mcpServers": { "mcpizer-demo": server } }),
            url,
        }
    }
}

impl Display for DemoInstructions<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self {
            url,
            panel,
            console,
            keys,
            allowed,
            denied,
            needs_approval,
            injection: [injected_read, injected_refund],
            client_configuration,
        } = self;
        let mut table = TextTable::default();
        for DemoCaller { principal, key, permissions } in keys {
            table.add_row([(BOLD, *principal), (Style::new(), *key), (DIM, *permissions)]);
        }
        writeln!(
            f,
            "{BOLD}A support desk is served at{BOLD:#} {HINT}{url}{HINT:#}\n\
             Its policy is examples/policy.yaml, and its panel is at {HINT}{panel}{HINT:#}\n\
             These keys last until it stops:\n\n\
             {table}\n\
             {SUCCESS}Allowed:{SUCCESS:#} Ana refunds 25, with the cashier's token, which she never sees.\n\n\
             {allowed}\n\n\
             {ERROR}Denied:{ERROR:#} Ana refunds 500. The response names the line of the policy that denies the call.\n\n\
             {denied}\n\n\
             {HINT}Held:{HINT:#} Ana cancels an order. Open the link in the response, sign in with Max's key and approve.\n\
             Run it again and it passes. Run it a third time, and its receipt is replayed without calling the shop.\n\n\
             {needs_approval}\n\n\
             {ERROR}Prompt injection:{ERROR:#} Ana's agent reads an order, whose customer has left it an instruction.\n\n\
             {injected_read}\n\n\
             The agent obeys. Ana's grant allows this refund, but a flow rule stops it, because the agent has read\n\
             untrusted text. Only Ana can confirm it, at the link in the response.\n\n\
             {injected_refund}\n\n\
             {BOLD}The console:{BOLD:#} sign in to the panel with Max's key, and choose Console ({HINT}{console}{HINT:#}).\n\
             The demo adds that rule, Max as an administrator, and a week of made-up calls from the client `{SAMPLE_CLIENT}`.\n\n\
             {BOLD}As Ana in a client:{BOLD:#} Claude Code's .mcp.json or Cursor's .cursor/mcp.json.\n\
             For VS Code's .vscode/mcp.json, write \"servers\" for \"mcpServers\".\n\n\
             {client_configuration:#}\n\n\
             {DIM}Every decision is logged below. Ctrl-C stops.{DIM:#}"
        )
    }
}
