//! Where a policy or a catalog is read from: a file, `https://`, `git+` or `store:`.

mod file;
mod git;
mod https;

use std::ffi::{OsStr, OsString};
use std::path::{self, Path, PathBuf};
use std::time::Duration;
use std::{env, fmt, io};

use http::StatusCode;
use mcpizer_http_client::{HttpError, is_loopback};
use mcpizer_sandbox::{PathProtection, Sandbox};
use url::Url;

use git::GitFile;
use https::HttpFile;

pub use file::read_file;

/// The location of the policy that was last published.
pub const STORE: &str = "store:";

/// The location of a policy or a catalog. `Display` omits any user, password and query.
///
/// A remote location caches what it last read, so reuse the value while polling.
pub struct DocumentLocation(LocationKind);

enum LocationKind {
    File(PathBuf),
    Http(Box<HttpFile>),
    Git(Box<GitFile>),
    Store,
}

/// No message quotes the location, which may contain a password.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LocationError {
    #[error("write a path, an `https://` URL, `git+<repository>#<ref>:<path>` or `store:`")]
    Syntax,
    #[error("the URL must use `https://` unless the host is loopback")]
    Plaintext,
    #[error("write `git+<repository>#<ref>:<path>`, such as `git+.#main:policy.yaml`")]
    GitSyntax,
    #[error("the repository must be a directory, `https://…`, `ssh://…` or `user@host:path`")]
    GitRepository,
    #[error("the ref must be the name of one branch, tag or commit")]
    GitRef,
}

/// A location cannot be read.
#[derive(Debug, thiserror::Error)]
#[error("cannot read `{origin}`: {source}")]
pub struct ReadError {
    origin: String,
    source: ReadErrorKind,
}

impl ReadError {
    pub(crate) fn is_out_of_memory(&self) -> bool {
        matches!(&self.source, ReadErrorKind::Io(error) if error.kind() == io::ErrorKind::OutOfMemory)
    }
}

#[derive(Debug, thiserror::Error)]
enum ReadErrorKind {
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The message omits the URL, which [`ReadError`] shows.
    #[error("{}", .0.clone().into_message())]
    Http(#[from] HttpError),
    #[error("the server responded with {0}")]
    HttpStatus(StatusCode),
    #[error("`store:` can only be read through the store")]
    StoreRequired,
    #[error("cannot run the `git` program: {0}")]
    GitSpawn(#[source] io::Error),
    /// Holds the start of git's stderr, or else its exit status.
    #[error("git failed: {0}")]
    GitFailed(String),
    #[error("git timed out after {0:?}")]
    GitTimeout(Duration),
    #[error("the file is larger than {} MiB", max_bytes >> 20)]
    FileTooLarge { max_bytes: usize },
    #[error("the commit is larger than {} MiB", max_bytes >> 20)]
    CommitTooLarge { max_bytes: u64 },
    #[error("cannot create a temporary directory: {0}")]
    TemporaryDirectory(#[source] io::Error),
    #[error("the repository has no branch or tag `{revision}`")]
    RefNotFound { revision: String },
    /// git would prefer the tag, so anyone who may push a tag could override a protected branch.
    #[error(
        "`{revision}` names more than one ref; write `refs/heads/{revision}` or `refs/tags/{revision}`"
    )]
    AmbiguousRef { revision: String },
    #[error("the ref `{revision}` does not exist, or has no `{path}`")]
    ObjectNotFound { revision: String, path: String },
    #[error("`{path}` is not a file of the repository")]
    NotAFile { path: String },
}

impl DocumentLocation {
    pub fn parse(text: &OsStr) -> Result<Self, LocationError> {
        let lossy = text.to_string_lossy();
        if lossy == STORE {
            return Ok(Self(LocationKind::Store));
        }
        if is_mistyped_url(lossy.trim_start_matches("git+")) {
            return Err(LocationError::Syntax);
        }
        if let Some(rest) = lossy.strip_prefix("git+") {
            return Ok(Self(LocationKind::Git(Box::new(rest.parse()?))));
        }
        if !lossy.contains("://") {
            return Ok(Self(LocationKind::File(text.into())));
        }
        let url = Url::parse(&lossy).map_err(|_| LocationError::Syntax)?;
        Ok(Self(match url.scheme() {
            "http" if !is_loopback(&url) => return Err(LocationError::Plaintext),
            "http" | "https" => LocationKind::Http(Box::new(HttpFile::new(url))),
            "file" => LocationKind::File(url.to_file_path().map_err(|()| LocationError::Syntax)?),
            _ => return Err(LocationError::Syntax),
        }))
    }

    /// Returns the path of a local file, which can be watched, and read by [`read_file`] without an
    /// async runtime. Any other location must be polled.
    pub fn get_file_path(&self) -> Option<&Path> {
        match &self.0 {
            LocationKind::File(path) => Some(path),
            LocationKind::Http(_) | LocationKind::Git(_) | LocationKind::Store => None,
        }
    }

    /// Prevents stdio servers from modifying this location's content, and from reading its
    /// credentials.
    pub fn protect_files(&self, sandbox: &Sandbox) {
        match &self.0 {
            LocationKind::File(path) if path.is_file() => {
                sandbox.protect([path], PathProtection::Document);
            }
            LocationKind::Git(file) => file.protect_files(sandbox),
            _ => {}
        }
    }

    /// Returns whether this is `store:`, which [`Self::read_bytes`] cannot read.
    pub fn is_store(&self) -> bool {
        matches!(self.0, LocationKind::Store)
    }

    /// Returns the file name without its directory, which is all that callers are shown.
    pub fn get_file_name(&self) -> String {
        let path = match &self.0 {
            LocationKind::File(path) => path,
            LocationKind::Http(file) => Path::new(file.get_path()),
            LocationKind::Git(file) => Path::new(file.get_path()),
            LocationKind::Store => Path::new(""),
        };
        path.file_name().map_or("policy".into(), |name| name.to_string_lossy().into_owned())
    }

    /// Returns a name that is independent of the working directory and of credentials. Counters are
    /// stored under it, so its format must never change.
    pub fn get_stable_name(&self) -> OsString {
        let resolved = match &self.0 {
            LocationKind::File(path) => resolve_directory(path).map(Into::into),
            LocationKind::Git(file) => file.resolve_directory().map(Into::into),
            LocationKind::Http(_) | LocationKind::Store => None,
        };
        resolved.unwrap_or_else(|| self.to_string().into())
    }

    /// Returns the absolute path of a regular file with its symbolic links unresolved, which stays
    /// the same when a deploy repoints one of them.
    pub fn get_logical_path(&self) -> Option<PathBuf> {
        let path = self.get_file_path().filter(|path| path.is_file())?;
        // A shell keeps the unresolved working directory in `PWD`, which may be stale.
        let working_directory = env::current_dir().ok();
        let logical_directory = env::var_os("PWD").map(PathBuf::from).filter(|directory| {
            directory.is_absolute() && directory.canonicalize().ok() == working_directory
        });
        path::absolute(logical_directory.unwrap_or_default().join(path)).ok()
    }

    /// Reads the current content. Dropping the future kills any process that it started.
    pub async fn read_bytes(&self) -> Result<Vec<u8>, ReadError> {
        let result = match &self.0 {
            LocationKind::File(path) => return file::read_file_async(path).await,
            LocationKind::Http(file) => file.read_bytes().await,
            LocationKind::Git(file) => file.read_bytes().await,
            LocationKind::Store => Err(ReadErrorKind::StoreRequired),
        };
        result.map_err(|source| ReadError { origin: self.to_string(), source })
    }
}

/// Canonicalizes the directory of a regular file. The file name stays, since a deployment may
/// publish a policy by replacing a symbolic link. A pipe gives `None`, as it resolves differently
/// in every process.
fn resolve_directory(path: &Path) -> Option<PathBuf> {
    let path = path::absolute(path).ok().filter(|path| path.is_file())?;
    Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?))
}

/// Returns whether `text` is a malformed URL. Treated as a path, it would be displayed with its
/// password.
fn is_mistyped_url(text: &str) -> bool {
    let text = text.to_ascii_lowercase();
    let rest = text.strip_prefix("https").or_else(|| text.strip_prefix("http")).unwrap_or_default();
    (rest.starts_with(':') || rest.starts_with("//")) && !rest.starts_with("://")
}

impl fmt::Display for DocumentLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            LocationKind::File(path) => path.display().fmt(f),
            LocationKind::Http(file) => file.fmt(f),
            LocationKind::Git(file) => file.fmt(f),
            LocationKind::Store => f.write_str(STORE),
        }
    }
}

impl fmt::Debug for DocumentLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stable_name_matches_the_first_release() {
        let working_directory = std::env::current_dir().unwrap().display().to_string();
        for (text, name) in [
            ("src/.././Cargo.toml", &*format!("{working_directory}/Cargo.toml")),
            ("store:", "store:"),
            ("/dev/../dev/null", "/dev/../dev/null"),
            ("git+.#main:p.yaml", &format!("git+{working_directory}#main:p.yaml")),
            ("git+https://pw@a.example/r.git#v1:p.yaml", "git+https://a.example/r.git#v1:p.yaml"),
            ("https://me:pw@a.example/p.yaml?sig=1", "https://a.example/p.yaml"),
        ] {
            assert_eq!(DocumentLocation::parse(text.as_ref()).unwrap().get_stable_name(), name);
        }
    }

    #[test]
    fn display_omits_secrets_and_file_name_omits_directories() {
        for (text, expected) in [
            ("http/p.yaml", "http/p.yaml"),
            ("file:///etc/a%20b/p.yaml", "/etc/a b/p.yaml"),
            ("HTTPS://me:pw@a.example/etc/p.yaml?sig=s/t#f", "https://a.example/etc/p.yaml"),
            ("git+.#HEAD~1:p.yaml", "git+.#HEAD~1:p.yaml"),
            (
                "git+https://pw@a.example/r.git#v1:a:b/p.yaml",
                "git+https://a.example/r.git#v1:a:b/p.yaml",
            ),
            ("git+ssh://git@a.example/r#a/b:p.yaml", "git+ssh://git@a.example/r#a/b:p.yaml"),
            ("git+git@a.example:o/r.git#main:p.yaml", "git+git@a.example:o/r.git#main:p.yaml"),
        ] {
            let location = DocumentLocation::parse(text.as_ref()).unwrap();
            assert_eq!(
                (location.to_string(), location.get_file_name()),
                (expected.into(), "p.yaml".into())
            );
        }
    }

    #[test]
    fn parse_returns_the_error_for_each_invalid_location() {
        use LocationError::*;
        for (text, expected) in [
            ("s3://me:pw@bucket/p.yaml", Syntax),
            ("https://", Syntax),
            ("https:/me:pw@a.example/p.yaml", Syntax),
            ("HTTPS:/me:pw@a.example/p.yaml", Syntax),
            ("git+https//me:pw@a.example/r#main:p.yaml", Syntax),
            ("http://a.example/p.yaml", Plaintext),
            ("git+http://a.example/r#main:p.yaml", Plaintext),
            ("git+.", GitSyntax),
            ("git+.#main", GitSyntax),
            ("git+.#main:", GitSyntax),
            ("git+#main:p.yaml", GitSyntax),
            ("git+.#main:p.yaml\nmain:q.yaml", GitSyntax),
            ("git+git://a.example/r#main:p.yaml", GitRepository),
            ("git+ext::program#main:p.yaml", GitRepository),
            ("git+--option#main:p.yaml", GitRepository),
            ("git+ssh://-option/r#main:p.yaml", GitRepository),
            ("git+ssh://me:pw@a.example/r#main:p.yaml", GitRepository),
            ("git+me:pw@a.example/r#main:p.yaml", GitRepository),
            ("git+https://a.example/r?token=pw#main:p.yaml", GitRepository),
            ("git+https://me:a%0Ab@a.example/r#main:p.yaml", GitRepository),
            ("git+.#:p.yaml", GitRef),
            ("git+.#--option:p.yaml", GitRef),
            ("git+.#release/*:p.yaml", GitRef),
        ] {
            assert_eq!(DocumentLocation::parse(text.as_ref()).err(), Some(expected), "{text}");
        }
    }
}
