//! `redis[s]://[[user]:password@]host[:port][/database]`

use std::fmt;
use std::str::FromStr;

use percent_encoding::percent_decode_str;
use redis::RedisConnectionInfo;
use url::Url;

use crate::error::RedisUrlError;

const DEFAULT_PORT: u16 = 6379;

/// The address and credentials of a Redis server. `Display` and errors omit the password.
#[derive(Clone)]
pub struct RedisUrl {
    pub(crate) host: String,
    pub(crate) port: u16,
    pub(crate) uses_tls: bool,
    pub(crate) settings: RedisConnectionInfo,
    redacted_url: String,
}

impl FromStr for RedisUrl {
    type Err = RedisUrlError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let url = Url::parse(text).map_err(|_| RedisUrlError::Malformed)?;
        let host =
            url.host_str().filter(|host| !host.is_empty()).ok_or(RedisUrlError::Malformed)?;
        if !matches!(url.scheme(), "redis" | "rediss") || url.fragment().is_some() {
            return Err(RedisUrlError::Malformed);
        }
        if url.query().is_some() {
            return Err(RedisUrlError::HasQuery);
        }
        let database: u32 = match url.path().trim_matches('/') {
            "" => 0,
            number => number.parse().map_err(|_| RedisUrlError::Malformed)?,
        };
        let decode =
            |text| percent_decode_str(text).decode_utf8().map_err(|_| RedisUrlError::Malformed);
        let settings = RedisConnectionInfo::default().set_db(database.into());
        let settings = match (url.username(), url.password()) {
            ("", None) => settings,
            ("", Some(password)) => settings.set_password(decode(password)?),
            (_, None) => return Err(RedisUrlError::UserWithoutPassword),
            (user, Some(password)) => {
                settings.set_username(decode(user)?).set_password(decode(password)?)
            }
        };
        let port = url.port().unwrap_or(DEFAULT_PORT);
        Ok(Self {
            host: host.trim_matches(['[', ']']).to_owned(),
            port,
            uses_tls: url.scheme() == "rediss",
            settings,
            redacted_url: format!("{}://{host}:{port}/{database}", url.scheme()),
        })
    }
}

impl fmt::Display for RedisUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.redacted_url)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_common_url_forms() {
        for (text, redacted_url, password) in [
            ("redis://cache", "redis://cache:6379/0", None),
            (" REDIS://cache:7000/\n", "redis://cache:7000/0", None),
            ("rediss://ana:a%2Fb@[::1]/3", "rediss://[::1]:6379/3", Some("a/b")),
            ("redis://:a@b:c+d=@cache", "redis://cache:6379/0", Some("a@b:c+d=")),
        ] {
            let url: RedisUrl = text.parse().unwrap();
            assert_eq!((&*url.to_string(), url.settings.password()), (redacted_url, password));
        }
    }

    /// With lenient parsing, most of these would expose part of the password as the host or the
    /// path.
    #[test]
    fn rejects_ambiguous_urls() {
        for text in [
            "redis://",
            "redis:cache",
            "redis://word@cache",
            "redis://:wo/rd@cache",
            "redis://ana:12/34@cache",
            "redis://ana:12#34@cache",
            "redis://ana:12?34@cache",
            "redis://cache/-1",
            "rediss://cache#insecure",
        ] {
            assert!(text.parse::<RedisUrl>().is_err(), "{text}");
        }
    }
}
