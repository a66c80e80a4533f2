//! Policy drafts: an agent drafts a change, and a user publishes it.

mod browser_needs_node_needs_chromium;
mod memory;
mod preflight;
mod publishing;
mod records;
mod repeated_forms;
mod source;
mod tools;
mod updating;
mod webhooks;

use std::sync::atomic::{AtomicU32, Ordering};

use mcpizer_test_stores::TestStore;

use crate::harness::*;

const DRAFTS_PATH: &str = "/connections/drafts";
const TOOLS: [&str; 8] = [
    "check_draft",
    "create_draft",
    "edit_draft",
    "get_draft",
    "list_drafts",
    "list_revisions",
    "restore_revision",
    "update_draft",
];
/// The edit that grants `administer` to Ana.
const POLICY_FIX: (&str, &str) = (
    "\"grants\": [",
    r#""grants": [{"to": {"issuer": "ana-key"}, "capabilities": ["administer"], "using": "service"},"#,
);
const DESCRIPTION_EDIT: (&str, &str) =
    (r#""id": "draft""#, r#""id": "draft", "description": "Propose""#);
/// Two edits that conflict, because both insert a line at the start of `grants`.
const ANA_GRANT_EDIT: (&str, &str) = (
    POLICY_FIX.0,
    concat!(
        "\"grants\": [\n",
        r#"{"to": {"issuer": "ana-key"}, "capabilities": ["administer"], "using": "service"},"#
    ),
);
const BO_GRANT_EDIT: (&str, &str) = (
    POLICY_FIX.0,
    concat!(
        "\"grants\": [\n",
        r#"{"to": {"issuer": "bo-key"}, "capabilities": ["administer"], "using": "service"},"#
    ),
);

/// Returns a deployment in which every caller can sign in and draft, and the admin can publish.
fn build_drafts_deployment(upstream: &Upstream) -> Deployment {
    let tools = TOOLS.map(|name| json!({"name": name, "capability": "draft"}));
    let deployment = Deployment::from_upstream(upstream)
        .with_upstream_entry(
            json!({"id": "policy", "transport": {"kind": "drafts"}, "tools": tools}),
        )
        .with_policy_value("/capabilities/-", json!({"id": "draft"}))
        .with_policy_value("/publishers", json!([{"issuer": "admin-key"}]))
        .with_sign_in()
        .with_discovery();
    (0..3).fold(deployment, |deployment, index| {
        deployment.with_policy_value(&format!("/grants/{index}/capabilities/-"), "draft")
    })
}

fn build_stored_policy_deployment(deployment: Deployment, store: &TestStore) -> Deployment {
    deployment
        .with_store(store)
        .with_policy_location("store:")
        .with_flags(&["--initial-policy", "policy.yaml"])
}

/// An MCP client that calls the draft tools.
struct DraftAgent(Client);

impl DraftAgent {
    fn new(gateway: &Gateway, caller: Caller) -> Self {
        Self(gateway.connect_client(caller, Modern))
    }

    #[track_caller]
    fn call_tool(&self, tool: &str, arguments: Value) -> Message {
        let mut params = json!({"name": format!("policy__{tool}")});
        params["arguments"] = arguments;
        self.0.send_request("tools/call", params)
    }

    #[track_caller]
    fn call_read_tool(&self, tool: &str, arguments: Value) -> Value {
        parse_result(&self.call_tool(tool, arguments))
    }

    /// Calls `tool` with a new idempotency key.
    #[track_caller]
    fn call_write_tool(&self, tool: &str, mut arguments: Value) -> Message {
        static NEXT_KEY: AtomicU32 = AtomicU32::new(0);
        arguments["idempotencyKey"] =
            json!(format!("k{}", NEXT_KEY.fetch_add(1, Ordering::Relaxed)));
        self.call_tool(tool, arguments)
    }

    #[track_caller]
    fn create_draft(&self, title: &str) -> String {
        let created = parse_result(&self.call_write_tool("create_draft", json!({"title": title})));
        created["draft"].as_str().unwrap().to_owned()
    }

    #[track_caller]
    fn edit_draft(&self, draft: &str, base_revision: u64, (old, new): (&str, &str)) -> Message {
        let edits = json!([{"old": old, "new": new}]);
        self.call_write_tool(
            "edit_draft",
            json!({"draft": draft, "baseRevision": base_revision, "edits": edits}),
        )
    }

    /// Creates a draft whose second revision applies `edit`, and returns its id.
    #[track_caller]
    fn propose_draft(&self, title: &str, edit: (&str, &str)) -> String {
        let draft = self.create_draft(title);
        parse_result(&self.edit_draft(&draft, 1, edit));
        draft
    }

    #[track_caller]
    fn read_draft_text(&self, draft: &str, revision: u64) -> String {
        let arguments = json!({"draft": draft, "revision": revision, "length": 4 << 20});
        self.call_read_tool("get_draft", arguments)["text"].as_str().unwrap().to_owned()
    }

    /// Saves a revision that adds the upstream `extra`, which maps `tool`.
    #[track_caller]
    fn add_upstream(&self, draft: &str, base_revision: u64, transport: &Value, tool: &str) {
        let tools = json!([{"name": tool, "capability": "use"}]);
        let upstream = json!({"id": "extra", "transport": transport, "tools": tools});
        // The indentation distinguishes the policy's `upstreams` from those of the account.
        let edits = [("  ", upstream), ("      ", json!("extra"))].map(|(indentation, entry)| {
            let key = format!("\n{indentation}\"upstreams\": [");
            json!({"old": key, "new": format!("{key}\n{entry},")})
        });
        let arguments = json!({"draft": draft, "baseRevision": base_revision, "edits": edits});
        parse_result(&self.call_write_tool("edit_draft", arguments));
    }

    /// Creates a draft whose second revision applies [`Self::add_upstream`], and returns its id.
    #[track_caller]
    fn propose_upstream(&self, transport: &Value, tool: &str) -> String {
        let draft = self.create_draft("");
        self.add_upstream(&draft, 1, transport, tool);
        draft
    }

    /// Returns the `list_drafts` entry of `draft`.
    #[track_caller]
    fn find_list_entry(&self, draft: &str) -> Value {
        let listed = self.call_read_tool("list_drafts", json!({}));
        let mut entries = listed["drafts"].as_array().unwrap().iter();
        entries.find(|entry| entry["draft"] == draft).unwrap().clone()
    }

    #[track_caller]
    fn check_draft(&self, draft: &str) -> Value {
        self.call_read_tool("check_draft", json!({"draft": draft}))
    }

    fn can_administer(&self) -> bool {
        !self.0.call_tool("up__wipe").is_failure()
    }
}

#[track_caller]
fn parse_result(reply: &Message) -> Value {
    assert!(!reply.is_failure(), "{reply:?}");
    reply.expect_result()["structuredContent"].clone()
}

/// Returns the form at `path` with `decision` set, even if the page has no such button.
#[track_caller]
fn build_button_form(browser_client: &BrowserClient, path: &str, decision: &str) -> HtmlForm {
    browser_client.get_page(path).find_form("name=\"revision\"").with_field("decision", decision)
}

/// Submits the latest revision of `draft`, and returns the path of its review page.
#[track_caller]
fn submit_draft(gateway: &Gateway, owner: Caller, draft: &str) -> String {
    let browser_client = gateway.create_signed_in_browser(owner);
    browser_client
        .submit_form(&build_button_form(
            &browser_client,
            &format!("{DRAFTS_PATH}/{draft}"),
            "submit",
        ))
        .get_location();
    let html = gateway.create_signed_in_browser(ADMIN).get_page(DRAFTS_PATH).html;
    let link = html.split('"').find(|link| link.contains("/submitted/") && link.ends_with(draft));
    link.unwrap().to_owned()
}

/// Submits and publishes the latest revision of `draft`.
#[track_caller]
fn publish_draft(gateway: &Gateway, owner: Caller, draft: &str) {
    let (review, admin) =
        (submit_draft(gateway, owner, draft), gateway.create_signed_in_browser(ADMIN));
    admin.submit_form(&build_button_form(&admin, &review, "publish")).get_location();
}

fn count_records(store: &TestStore, collection: &str) -> usize {
    store.dump_records().lines().filter(|line| line.starts_with(&format!("{collection}/"))).count()
}

/// Generates text that compresses to about half its size.
fn generate_random_text(byte_count: usize) -> String {
    (0..byte_count / 64).map(|index| mcpizer_store::compute_digest(index.to_le_bytes())).collect()
}
