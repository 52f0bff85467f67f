//! A user's login for a registry, from Docker's `config.json` or the helper that it names.

use std::collections::HashMap;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Deserialize;

use crate::reference::canonical_host;
use crate::{Error, Result};

/// It has no `Debug`, so that it cannot reach a message.
pub(super) enum Login {
    /// The value of an `Authorization` header.
    Basic(String),
    /// To be exchanged for a token.
    Refresh(String),
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Config {
    auths: HashMap<String, Entry>,
    cred_helpers: HashMap<String, String>,
    creds_store: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry {
    auth: String,
    #[serde(alias = "Username")]
    username: String,
    #[serde(alias = "Secret")]
    password: String,
    identitytoken: String,
}

impl Entry {
    fn login(self) -> Option<Login> {
        Some(match self {
            Self { identitytoken, .. } if !identitytoken.is_empty() => Login::Refresh(identitytoken),
            Self { username, password, .. } if username == "<token>" => Login::Refresh(password),
            Self { auth, .. } if !auth.is_empty() => Login::Basic(format!("Basic {}", auth.trim())),
            Self { username, .. } if username.is_empty() => return None,
            Self { username, password, .. } => {
                Login::Basic(format!("Basic {}", STANDARD.encode(format!("{username}:{password}"))))
            }
        })
    }
}

/// Keys may be whole URLs.
fn host_of(key: &str) -> &str {
    let rest = key.split_once("://").map_or(key, |(_, rest)| rest);
    canonical_host(rest.split('/').next().unwrap_or(rest))
}

pub(super) fn find(host: &str) -> Result<Option<Login>> {
    let failed = |cause| Error::Credentials { host: host.to_owned(), cause };
    let dir = std::env::var_os("DOCKER_CONFIG").filter(|dir| !dir.is_empty()).map(PathBuf::from);
    let Some(path) =
        dir.or_else(|| Some(std::env::home_dir()?.join(".docker"))).map(|dir| dir.join("config.json"))
    else {
        return Ok(None);
    };
    let text = match std::fs::read_to_string(&path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
        read => read.map_err(|error| failed(format!("{path:?}: {error}")))?,
    };
    // The parser's own message could quote a secret.
    let config = serde_json::from_str(text.trim_start_matches('\u{feff}'));
    let Config { auths, cred_helpers, creds_store } =
        config.map_err(|error| failed(format!("{path:?} is malformed at line {}", error.line())))?;
    let (key, entry) = auths
        .into_iter()
        .find(|(key, _)| host_of(key) == host)
        .unwrap_or_else(|| (host.to_owned(), Entry::default()));
    match cred_helpers.into_iter().find(|(key, _)| host_of(key) == host) {
        Some((key, helper)) => ask_helper(&helper, &key).map_err(failed),
        None => match entry.login() {
            // A store that is not installed must not stand in the way of public images.
            None if !creds_store.is_empty() => Ok(ask_helper(&creds_store, &key).ok().flatten()),
            login => Ok(login),
        },
    }
}

fn ask_helper(helper: &str, server: &str) -> Result<Option<Login>, String> {
    let program = format!("docker-credential-{helper}");
    let ask = || {
        let mut child = Command::new(&program)
            .arg("get")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()?;
        // One that does not read has still answered.
        let _ = child.stdin.take().map(|mut input| input.write_all(server.as_bytes()));
        child.wait_with_output()
    };
    let output = ask().map_err(|error| format!("cannot run {program}: {error}"))?;
    // It fails when it has no login for the server.
    Ok(serde_json::from_slice::<Entry>(&output.stdout)
        .ok()
        .filter(|_| output.status.success())
        .and_then(Entry::login))
}
