//! The policy, catalog, flags and environment of an `mcpizer` process.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use mcpizer_test_stores::TestStore;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::gateway::{ClientTransport, Gateway};
use super::process::{FIXTURE, Process, ProcessOutput};
use super::upstream::Upstream;

/// A principal's name and bearer credential. The issuer of a static key is `<name>-key`.
#[derive(Clone, Copy)]
pub(crate) struct Caller {
    pub(crate) name: &'static str,
    pub(crate) key: &'static str,
}

/// Is granted `use` by `/grants/0`.
pub(crate) const ANA: Caller = Caller { name: "ana", key: "key-of-ana-5b1c7e02d94f6a38" };
/// Is granted `use` by `/grants/1`.
pub(crate) const BO: Caller = Caller { name: "bo", key: "key-of-bo-e83a60c1f7254d9b" };
/// Is granted `use` and `administer` by `/grants/2`.
pub(crate) const ADMIN: Caller = Caller { name: "admin", key: "key-of-admin-29d7f04b8c6e1a53" };
/// The secret of the account `service`, which every grant uses.
pub(crate) const SECRET: &str = "service-token-71c9e4a0b3d85f26";

#[derive(Clone)]
pub(crate) struct Deployment {
    directory: Arc<TempDir>,
    policy: Value,
    catalog: Value,
    location: String,
    /// The flags that select the catalog source of `serve`.
    catalog_flags: Vec<&'static str>,
    flags: Vec<String>,
    /// A wrapper program and its arguments, prepended to the `mcpizer` command line.
    wrapper: Vec<String>,
    binary: PathBuf,
    pub(crate) env: BTreeMap<String, String>,
}

impl Deployment {
    /// Returns a deployment with three callers, one account and no upstream.
    pub(crate) fn new() -> Self {
        let directory = TempDir::new().unwrap();
        let format_variable_name =
            |caller: Caller| format!("KEY_OF_{}", caller.name.to_uppercase());
        let build_issuer = |caller: Caller| {
            let secret = json!({"ref": format!("env://{}", format_variable_name(caller))});
            json!({"id": format!("{}-key", caller.name), "kind": "static-key", "subject": caller.name, "secret": secret})
        };
        let build_grant = |caller: Caller, capabilities: &[&str]| json!({"to": {"issuer": format!("{}-key", caller.name)}, "capabilities": capabilities, "using": "service"});
        let deployment = Self {
            policy: json!({
                "version": 1,
                "capabilities": [{"id": "use"}, {"id": "administer"}],
                "upstreams": [],
                "accounts": [{"id": "service", "secret": {"ref": "env://SERVICE_TOKEN"}, "upstreams": []}],
                "principals": {"issuers": ([ANA, BO, ADMIN].map(build_issuer))},
                "grants": [build_grant(ANA, &["use"]), build_grant(BO, &["use"]), build_grant(ADMIN, &["use", "administer"])],
            }),
            catalog: json!({"version": 1, "tools": [], "prompts": [], "resources": [], "resourceTemplates": []}),
            location: "policy.yaml".into(),
            catalog_flags: vec!["--catalog", "catalog.yaml"],
            flags: Vec::new(),
            wrapper: Vec::new(),
            binary: find_binary(),
            env: [ANA, BO, ADMIN]
                .map(|caller| (format_variable_name(caller), caller.key.to_owned()))
                .into(),
            directory: Arc::new(directory),
        };
        let state_directory = deployment.get_path("state").display().to_string();
        let gcloud_directory = deployment.get_path(".config/gcloud").display().to_string();
        deployment
            .with_env("CLOUDSDK_CONFIG", &gcloud_directory)
            .with_env("PATH", &std::env::var("PATH").unwrap())
            .with_env("XDG_STATE_HOME", &state_directory)
            // An invalid host name, so that no test can reach a real metadata server by default.
            .with_env("GCE_METADATA_HOST", "none in tests")
            .with_env("AWS_EC2_METADATA_DISABLED", "true")
            .with_env("MCPIZER_SHUTDOWN_DELAY", "0")
            .with_env("SERVICE_TOKEN", SECRET)
            .with_env("MCPIZER_API_KEY", ANA.key)
    }

    /// Returns a deployment with `upstream` under the id `up`.
    pub(crate) fn from_upstream(upstream: &Upstream) -> Self {
        let resources = json!([
            {"uriPrefix": "note://public/", "capability": "use"},
            {"uriPrefix": "note://private/", "capability": "administer"},
        ]);
        Self::new()
            .with_upstream("up", upstream)
            .with_policy_value("/upstreams/0/resources", resources)
    }

    /// Adds a scripted upstream's tools and prompts to the policy, and its current definitions to
    /// the catalog.
    pub(crate) fn with_upstream(mut self, id: &str, upstream: &Upstream) -> Self {
        let profile = upstream.read_profile();
        let lists = [
            ("tools", profile.tools),
            ("prompts", profile.prompts),
            ("resources", profile.resources),
            ("resourceTemplates", profile.templates),
        ];
        for (list, definitions) in lists {
            for definition in definitions {
                let mut entry: Value = serde_json::from_str(&definition).unwrap();
                entry["upstream"] = json!(id);
                self.catalog[list].as_array_mut().unwrap().push(entry);
            }
        }
        self.with_upstream_entry(json!({
            "id": id,
            "transport": upstream.build_transport(),
            "tools": [{"name": "echo", "capability": "use"}, {"name": "wipe", "capability": "administer"}],
            "prompts": [{"name": "greet", "capability": "use"}, {"name": "confide", "capability": "administer"}],
        }))
    }

    /// Adds an upstream that may send every kind of input request, and maps its discovered tools
    /// and prompts and `uri_prefixes` to `use`.
    #[track_caller]
    pub(crate) fn with_discovered_upstream(
        self,
        id: &str,
        transport: Value,
        uri_prefixes: &[&str],
    ) -> Self {
        let mut entry =
            json!({"id": id, "client": ["elicitation", "sampling", "roots"], "tools": []});
        entry["transport"] = transport;
        let output = Self::new().with_upstream_entry(entry.clone()).run_command(&[
            "catalog",
            "policy.yaml",
            "--json",
        ]);
        let catalog: Value =
            serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
        for list in ["tools", "prompts"] {
            let definitions = catalog[list].as_array().into_iter().flatten();
            entry[list] = definitions
                .map(|definition| json!({"name": definition["name"], "capability": "use"}))
                .collect();
        }
        entry["resources"] = uri_prefixes
            .iter()
            .map(|prefix| json!({"uriPrefix": prefix, "capability": "use"}))
            .collect();
        self.with_upstream_entry(entry).with_discovery()
    }

    /// Returns a deployment whose upstream `up` is at `url`. Each caller calls `echo` with a
    /// personal OAuth account.
    pub(crate) fn from_protected_url(url: &str) -> Self {
        let (mut deployment, transport) = (Self::new(), json!({"kind": "mcp-http", "url": url}));
        deployment.catalog["tools"] =
            json!([{"upstream": "up", "name": "echo", "inputSchema": {"type": "object"}}]);
        let tools = json!([{"name": "echo", "capability": "use"}]);
        deployment
            .with_upstream_entry(json!({"id": "up", "transport": transport, "tools": tools}))
            .with_personal_account(json!({"kind": "oauth"}))
    }

    /// Appends `upstream` to the policy's `upstreams` and to those of the account `service`.
    pub(crate) fn with_upstream_entry(self, upstream: Value) -> Self {
        self.with_policy_value("/accounts/0/upstreams/-", upstream["id"].clone())
            .with_policy_value("/upstreams/-", upstream)
    }

    /// Sets the policy's value at the JSON `pointer`. A final `-` appends to an array, and null
    /// removes the key.
    #[track_caller]
    pub(crate) fn with_policy_value(mut self, pointer: &str, value: impl Into<Value>) -> Self {
        let (parent, key) = pointer.rsplit_once('/').unwrap();
        match (self.policy.pointer_mut(parent).unwrap(), value.into()) {
            (Value::Array(items), value) if key == "-" => items.push(value),
            (Value::Object(members), Value::Null) => drop(members.remove(key)),
            (parent, value) => parent[key] = value,
        }
        self
    }

    pub(crate) fn policy(&self) -> &Value {
        &self.policy
    }

    /// Sets the location from which `serve` reads the policy.
    pub(crate) fn with_policy_location(mut self, location: &str) -> Self {
        location.clone_into(&mut self.location);
        self
    }

    pub(crate) fn with_discovery(mut self) -> Self {
        self.catalog_flags = vec!["--discover"];
        self
    }

    /// Pins the current output of `mcpizer catalog` as the catalog.
    #[track_caller]
    pub(crate) fn with_pinned_catalog(mut self) -> Self {
        let output = self.run_command(&["catalog", "policy.yaml"]);
        assert_eq!(output.code, Some(0), "{output:?}");
        self.write_file("pinned.yaml", &output.stdout);
        self.catalog_flags = vec!["--catalog", "pinned.yaml"];
        self
    }

    pub(crate) fn with_flags(mut self, flags: &[&str]) -> Self {
        self.flags.extend(flags.iter().map(|flag| (*flag).to_owned()));
        self
    }

    /// Copies the binary to `name` in the deployment's directory, and runs it through the symlink
    /// `<name>-link`.
    pub(crate) fn with_copy_of_binary(self, name: &str) -> Self {
        let binary = self.get_path(name);
        // Copy in a child process: a concurrent fork would inherit the open descriptor and cause
        // `ETXTBSY`.
        let status = Command::new("install").arg("-D").arg(find_binary()).arg(&binary).status();
        assert!(status.unwrap().success());
        let link = self.get_path(&format!("{name}-link"));
        std::os::unix::fs::symlink(binary, &link).unwrap();
        Self { binary: link, ..self }
    }

    pub(crate) fn with_wrapper(self, wrapper: Vec<String>) -> Self {
        Self { wrapper, ..self }
    }

    /// Configures `store`, which must outlive the gateway.
    pub(crate) fn with_store(mut self, store: &TestStore) -> Self {
        self.flags.extend(store.get_flags());
        store
            .get_env()
            .into_iter()
            .fold(self, |deployment, (name, value)| deployment.with_env(name, &value))
    }

    pub(crate) fn with_env(mut self, name: &str, value: &str) -> Self {
        self.env.insert(name.to_owned(), value.to_owned());
        self
    }

    /// Removes `--port`, so that the gateway binds an ephemeral port. The public URL is unchanged.
    pub(crate) fn without_fixed_port(mut self) -> Self {
        if let Some(position) = self.flags.iter().position(|flag| flag == "--port") {
            self.flags.drain(position..position + 2);
        }
        self
    }

    pub(crate) fn without_env(mut self, name: &str) -> Self {
        self.env.remove(name);
        self
    }

    pub(crate) fn get_path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub(crate) fn write_file(&self, name: &str, contents: &str) {
        fs::write(self.get_path(name), contents).unwrap();
    }

    #[track_caller]
    pub(crate) fn serve(&self) -> Gateway {
        self.serve_on(ClientTransport::Http)
    }

    #[track_caller]
    pub(crate) fn serve_on(&self, client_transport: ClientTransport) -> Gateway {
        Gateway::attach(
            self.spawn_command(&self.build_serve_args(client_transport)),
            client_transport,
            self.clone(),
        )
    }

    /// Runs `serve` and waits for it to exit, for tests of startup errors.
    #[track_caller]
    pub(crate) fn serve_until_exit(&self, client_transport: ClientTransport) -> ProcessOutput {
        self.spawn_command(&self.build_serve_args(client_transport)).wait_for_exit()
    }

    #[track_caller]
    pub(crate) fn run_command(&self, args: &[&str]) -> ProcessOutput {
        self.spawn_command(args).wait_for_exit()
    }

    #[track_caller]
    pub(crate) fn spawn_command(&self, args: &[impl AsRef<std::ffi::OsStr>]) -> Process {
        self.write_files();
        let mut command_line = self.wrapper.iter().map(PathBuf::from).chain([self.binary.clone()]);
        Process::spawn(
            Command::new(command_line.next().unwrap())
                .args(command_line)
                .args(args)
                .current_dir(self.directory.path())
                .env_clear()
                .envs(&self.env),
        )
    }

    /// Returns a client's configuration entry that starts the gateway on stdio, with absolute
    /// paths.
    pub(crate) fn build_stdio_server_entry(&self) -> Value {
        self.write_files();
        let make_absolute = |arg: String| {
            if self.get_path(&arg).is_file() { json!(self.get_path(&arg)) } else { json!(arg) }
        };
        let args: Vec<_> =
            self.build_serve_args(ClientTransport::Stdio).into_iter().map(make_absolute).collect();
        json!({"command": find_binary(), "args": args, "env": self.env})
    }

    fn build_serve_args(&self, client_transport: ClientTransport) -> Vec<String> {
        let listener_flags: &[&str] = match client_transport {
            ClientTransport::Stdio => &[],
            ClientTransport::Http if self.flags.iter().any(|flag| flag == "--port") => &["--http"],
            ClientTransport::Http => &["--http", "--port", "0"],
        };
        let base_args =
            [&["serve", self.location.as_str()], &self.catalog_flags[..], listener_flags].concat();
        base_args.into_iter().map(str::to_owned).chain(self.flags.clone()).collect()
    }

    /// Writes the policy and the catalog, unless the test has replaced them with non-JSON content.
    pub(crate) fn write_files(&self) {
        for (name, document) in [("policy.yaml", &self.policy), ("catalog.yaml", &self.catalog)] {
            if fs::read(self.get_path(name)).ok().is_none_or(|contents| contents.starts_with(b"{"))
            {
                self.write_file(name, &format!("{document:#}"));
            }
        }
    }
}

/// Returns the binary that `MCPIZER` names, or else the one that was built with the tests.
#[track_caller]
fn find_binary() -> PathBuf {
    if let Some(binary) = std::env::var_os("MCPIZER").map(PathBuf::from) {
        assert!(
            binary.is_absolute() && binary.is_file(),
            "MCPIZER must be the absolute path of a file, but is `{}`",
            binary.display()
        );
        return binary;
    }
    let binary = Path::new(FIXTURE).with_file_name("mcpizer");
    assert!(
        binary.exists(),
        "{} is missing: run `cargo build --workspace` first",
        binary.display()
    );
    binary
}
