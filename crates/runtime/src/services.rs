//! The services that last as long as the process.

mod discovery;
mod static_secrets;

use std::env;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use mcpizer_audit::StderrSink;
use mcpizer_audit::store::StoreSink;
use mcpizer_credentials::delegation::AssertionSigner;
use mcpizer_credentials::personal::PersonalAccounts;
use mcpizer_credentials::protected_files::{create_sandbox, find_state_root};
use mcpizer_credentials::secrets::{GoogleClient, SecretSources};
use mcpizer_credentials::{CredentialProvider, SecretSource};
use mcpizer_drafts::Drafts;
use mcpizer_gateway::SnapshotReader;
use mcpizer_gateway::ports::BuiltinUpstream as _;
use mcpizer_identity::{IdentityRecords, ProviderRegistry};
use mcpizer_mcp_client::transports::{ConnectionPools, DefaultTransportFactory, StateDirectories};
use mcpizer_mcp_client::{DiscoveryScope, UpstreamDependencies, Upstreams};
use mcpizer_policy_engine::CompiledPolicy;
use mcpizer_sandbox::Sandbox;
use mcpizer_store::Storage;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio_util::task::TaskTracker;

pub use discovery::{build_discovery_error, needs_personal_credential};
pub use static_secrets::StaticSecrets;

use crate::error::{ErrorCode, RuntimeError};
use crate::logging::redirect_log;
use crate::signals::{ShutdownSignals, handle_file_size_signal};
use crate::sources::DocumentLocation;
use crate::workers::{WorkerRuntimes, build_runtime};

/// The services that commands share while the async runtime runs.
pub struct RuntimeServices {
    /// The only writer of stderr while the runtime runs.
    pub log: Arc<StderrSink>,
    pub secrets: Arc<dyn SecretSource>,
    pub google: Arc<GoogleClient>,
    /// The identity providers and their cached keys, which survive a policy reload.
    pub providers: ProviderRegistry,
    pub drafts: Arc<Drafts>,
    /// Bound to the gateway once that is assembled.
    pub(crate) snapshot_reader: SnapshotReader,
    /// Set while the gateway is assembled, if it has an audit store.
    pub(crate) audit_store_sink: OnceLock<Arc<StoreSink>>,
    /// Set while the gateway is assembled, if it has a public URL.
    pub(crate) assertion_signer: OnceLock<Arc<AssertionSigner>>,
    pub sandbox: Arc<Sandbox>,
    /// The directory of a policy that is a local file, at which a relative `spec` starts.
    policy_directory: OnceLock<PathBuf>,
    pub signals: ShutdownSignals,
    pub worker_runtimes: Arc<WorkerRuntimes>,
    /// Applies to discovery outside a gateway.
    pub discovery_scope: DiscoveryScope,
    refresh_tasks: TaskTracker,
    identity_records: OnceLock<IdentityRecords>,
}

/// Runs `command` on a new async runtime, and then flushes the log.
pub fn run_with_services<T, E: From<RuntimeError>>(
    command: impl AsyncFnOnce(RuntimeServices) -> Result<T, E>,
) -> Result<T, E> {
    raise_descriptor_limit();
    let runtime = build_runtime().map_err(build_start_error)?;
    let worker_runtimes = Arc::<WorkerRuntimes>::default();
    let log = runtime.block_on(async { StderrSink::spawn() }).map_err(build_start_error)?;
    let _redirect = redirect_log(log.clone());
    let result = runtime.block_on(async {
        handle_file_size_signal().map_err(build_start_error)?;
        let snapshot_reader = SnapshotReader::default();
        let (google, refresh_tasks) = (Arc::default(), TaskTracker::new());
        let result = command(RuntimeServices {
            log: Arc::clone(&log),
            secrets: Arc::new(SecretSources::new(Arc::clone(&google))),
            google,
            providers: ProviderRegistry::default(),
            drafts: Arc::new(Drafts::new(snapshot_reader.clone())),
            snapshot_reader,
            audit_store_sink: OnceLock::new(),
            assertion_signer: OnceLock::new(),
            sandbox: Arc::new(create_sandbox(find_state_root())),
            policy_directory: OnceLock::new(),
            signals: ShutdownSignals::register().map_err(build_start_error)?,
            worker_runtimes: Arc::clone(&worker_runtimes),
            discovery_scope: DiscoveryScope::default(),
            refresh_tasks: refresh_tasks.clone(),
            identity_records: OnceLock::new(),
        })
        .await;
        refresh_tasks.close();
        refresh_tasks.wait().await;
        let _ = log.flush().await;
        result
    });
    worker_runtimes.shut_down_runtimes(runtime);
    result
}

pub fn build_start_error(error: impl std::fmt::Display) -> RuntimeError {
    RuntimeError::new(ErrorCode::CannotStart, format!("cannot start: {error}"))
}

/// Returns the absolute path of the running executable.
pub fn get_executable_path() -> Result<String, RuntimeError> {
    let path = env::current_exe().map_err(build_start_error)?.into_os_string();
    path.into_string().map_err(|_| build_start_error("this program's path is not UTF-8"))
}

/// Raises the soft limit on file descriptors. It is usually 1,024, and an open call holds two
/// sockets.
fn raise_descriptor_limit() {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    for target_limit in [65_536, 10_240]
        .map(|target_limit| maximum.map_or(target_limit, |maximum| maximum.min(target_limit)))
    {
        if current.is_none_or(|current| current >= target_limit)
            || setrlimit(Resource::Nofile, Rlimit { current: Some(target_limit), maximum }).is_ok()
        {
            return;
        }
    }
}

impl RuntimeServices {
    /// Registers the location of the policy that the process works on: stdio servers cannot modify
    /// it, and relative paths in it start at its directory.
    pub fn register_policy(&self, location: &DocumentLocation) {
        location.protect_files(&self.sandbox);
        if let Some(directory) = location.get_file_path().and_then(Path::parent) {
            self.policy_directory.get_or_init(|| directory.to_owned());
        }
    }

    /// Returns the cached API keys and blocks of `storage`, which must be the process's only one.
    pub(crate) fn get_identity_records(&self, storage: &Storage) -> IdentityRecords {
        self.identity_records.get_or_init(|| IdentityRecords::new(storage.clone())).clone()
    }

    pub fn build_accounts(&self, storage: &Storage) -> PersonalAccounts {
        PersonalAccounts::new(
            storage.clone(),
            Arc::clone(&self.secrets),
            self.refresh_tasks.clone(),
        )
    }

    /// Builds the upstreams of a policy. Without `storage`, no personal account can be used.
    pub fn build_upstreams(
        &self,
        compiled_policy: Arc<CompiledPolicy>,
        max_result_bytes: usize,
        storage: Option<&Storage>,
        state_directories: StateDirectories,
    ) -> Upstreams {
        let sandbox = Arc::clone(&self.sandbox);
        self.build_sandboxed_upstreams(
            sandbox,
            compiled_policy,
            max_result_bytes,
            storage,
            state_directories,
        )
    }

    /// As [`Self::build_upstreams`], with another `sandbox` than the process's.
    pub(crate) fn build_sandboxed_upstreams(
        &self,
        sandbox: Arc<Sandbox>,
        compiled_policy: Arc<CompiledPolicy>,
        max_result_bytes: usize,
        storage: Option<&Storage>,
        state_directories: StateDirectories,
    ) -> Upstreams {
        let transports = DefaultTransportFactory {
            max_message_bytes: max_result_bytes,
            state_directories: Arc::new(state_directories),
            sandbox,
            connection_pools: ConnectionPools::default(),
            policy_directory: self.policy_directory.get().cloned().unwrap_or_default(),
        };
        let ports = UpstreamDependencies {
            credential_provider: CredentialProvider::new(
                Arc::clone(&self.secrets),
                storage.map(|storage| self.build_accounts(storage)),
            )
            .with_assertion_signer(self.assertion_signer.get().cloned()),
            transports: Arc::new(transports),
            builtin_tools: Some(self.drafts.get_tool_definitions().into()),
        };
        Upstreams::new(compiled_policy, ports)
    }
}
