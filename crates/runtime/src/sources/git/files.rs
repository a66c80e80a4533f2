//! The files that decide what git reads as the policy, and the credentials that it uses.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{env, fs};

use mcpizer_sandbox::{PathProtection, Sandbox, create_directory};

/// The user's configuration files that existed when git was first run.
static GLOBAL_CONFIGURATION_FILES: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    let get_path = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let directory = get_path("XDG_CONFIG_HOME").or_else(|| join_to_home(&[".config"]).next());
    let defaults =
        join_to_home(&[".gitconfig"]).chain(directory.map(|path| path.join("git/config")));
    let files = get_path("GIT_CONFIG_GLOBAL").map_or_else(|| defaults.collect(), |file| vec![file]);
    files.into_iter().filter(|file: &PathBuf| file.is_file()).collect()
});

/// A commit to a local repository changes the policy, so its git directory is read-only.
pub(super) fn protect_repository(sandbox: &Sandbox, directory: &Path) {
    let read_path = |file: &Path, prefix: &str| {
        let text = fs::read_to_string(file).ok()?;
        Some(file.with_file_name(text.strip_prefix(prefix)?.trim()))
    };
    let is_git_directory =
        |path: &Path| path.join("HEAD").is_file() || path.ends_with(".git") && path.is_file();
    let canonical = directory.canonicalize().unwrap_or_default();
    let mut candidates =
        canonical.ancestors().flat_map(|path| [path.join(".git"), path.to_owned()]);
    let Some(found) = candidates.find(|path| is_git_directory(path)) else { return };
    // In a linked worktree or a submodule, `.git` is a file that points to the directory.
    let linked = read_path(&found, "gitdir:");
    let common = linked.as_ref().and_then(|linked| read_path(&linked.join("commondir"), ""));
    // The path as given may lead through links, which must be protected too.
    let unresolved = Some(directory.join(".git")).filter(|path| path.exists());
    sandbox.protect(
        [Some(found), linked, common, unresolved].into_iter().flatten(),
        PathProtection::ReadOnly,
    );
}

pub(super) fn protect_credentials(sandbox: &Sandbox, address: &str) {
    let names: &[&str] = if address.starts_with("http") {
        &[".git-credentials", ".config/git/credentials", ".netrc"]
    } else if let Some(path) = address.strip_prefix("file://") {
        return protect_repository(sandbox, path.as_ref());
    } else {
        // A server could otherwise create it, with a configuration that runs a program.
        join_to_home(&[".ssh"]).for_each(|directory| drop(create_directory(&directory)));
        &[".ssh"]
    };
    sandbox.protect(join_to_home(names), PathProtection::HiddenIfPresent);
}

/// git's configuration can redirect a fetch, and name programs for git to run.
pub(super) fn protect_configuration(sandbox: &Sandbox) {
    let paths = GLOBAL_CONFIGURATION_FILES.iter().cloned().chain(["/etc/gitconfig".into()]);
    sandbox.protect(paths, PathProtection::ReadOnlyIfPresent);
}

/// Returns the value of `GIT_CONFIG_GLOBAL` that keeps git from reading a file that a stdio server
/// has created since the start. It is `None` if both of git's default files existed.
pub(super) fn find_global_configuration() -> Option<&'static Path> {
    match GLOBAL_CONFIGURATION_FILES.as_slice() {
        [] => Some(Path::new("/dev/null")),
        [file] => Some(file),
        _ => None,
    }
}

fn join_to_home(names: &[&str]) -> impl Iterator<Item = PathBuf> {
    names.iter().filter_map(|name| Some(env::home_dir()?.join(name)))
}
