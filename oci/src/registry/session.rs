//! Requests to one repository: authenticated, and tried again when that may help.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use serde::Deserialize;
use ureq::http::{Response, StatusCode, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::credentials::{self, Login};
use crate::reference::is_loopback;
use crate::{Error, Reference, Result, parse, read_document, shown};

pub(super) const ATTEMPTS: u32 = 5;
const FIRST_DELAY: Duration = Duration::from_millis(200);
const STEP_TIMEOUT: Duration = Duration::from_secs(30);
/// A write that the kernel takes part of starts the wait again, so a stall lasts about three of these.
const WRITE_TIMEOUT: Duration = Duration::from_secs(60);
/// For an answer, or a body. A download that has moved by then goes on in another request.
const LONG_TIMEOUT: Duration = Duration::from_secs(300);

pub(super) type Answer = Result<Response<Body>, ureq::Error>;

pub(super) struct Session {
    pub reference: Reference,
    /// The scheme and the server.
    pub origin: String,
    agent: Agent,
    scope: String,
    authorization: Mutex<Option<String>>,
}

#[derive(Deserialize)]
struct Grant {
    token: Option<String>,
    access_token: Option<String>,
}

pub(super) fn header<'a>(response: &'a Response<Body>, name: &str) -> &'a str {
    response.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

pub(super) fn back_off(attempt: u32) {
    std::thread::sleep(FIRST_DELAY * (1 << attempt));
}

/// The scheme of a `WWW-Authenticate` header, in lower case, and its parameters.
fn challenge(text: &str) -> (String, HashMap<String, &str>) {
    let (scheme, mut rest) = text.trim().split_once(' ').unwrap_or((text, ""));
    let mut parameters = HashMap::new();
    while let Some((name, after)) = rest.split_once('=') {
        let (after, end) = after.strip_prefix('"').map_or((after, ','), |quoted| (quoted, '"'));
        let (value, after) = after.split_once(end).unwrap_or((after, ""));
        parameters.insert(name.trim_matches([',', ' ']).to_lowercase(), value);
        rest = after;
    }
    (scheme.to_lowercase(), parameters)
}

/// For `tests/fuzz`: any header is read, and no value is made up.
#[doc(hidden)]
pub fn fuzz_challenge(text: &str) {
    assert!(challenge(text).1.values().all(|value| text.contains(value)));
}

impl Session {
    pub(super) fn new(reference: Reference, writing: bool) -> Self {
        let local = is_loopback(&reference.host);
        let mut config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .http_status_as_error(false)
            .user_agent(concat!("forkd/", env!("CARGO_PKG_VERSION")))
            .timeout_resolve(Some(STEP_TIMEOUT))
            .timeout_connect(Some(STEP_TIMEOUT))
            .timeout_per_write(Some(WRITE_TIMEOUT))
            .timeout_recv_response(Some(LONG_TIMEOUT))
            .timeout_recv_body(Some(LONG_TIMEOUT));
        if local {
            config = config.proxy(None);
        }
        let agent = config.build().new_agent();
        // As in Docker, only a registry on this machine may do without TLS unasked.
        let has_tls = || !local || agent.get(format!("https://{}/v2/", reference.server())).call().is_ok();
        let scheme = reference.scheme.unwrap_or_else(|| if has_tls() { "https" } else { "http" });
        let scope =
            format!("repository:{}:{}", reference.repository, if writing { "pull,push" } else { "pull" });
        Self {
            origin: format!("{scheme}://{}", reference.server()),
            reference,
            agent,
            scope,
            authorization: Mutex::default(),
        }
    }

    pub(super) fn url(&self, rest: &str) -> String {
        format!("{}/v2/{}/{rest}", self.origin, self.reference.repository)
    }

    pub(super) fn failure(&self, what: &str, cause: impl ToString) -> Error {
        Error::Registry { what: format!("{what} {}", self.reference), cause: shown(&cause.to_string()) }
    }

    /// Runs `send`, which adds a body to the request that it is given, until the answer is a success or
    /// a 404.
    pub(super) fn call(
        &self,
        what: &str,
        (method, url): (&str, &str),
        mut send: impl FnMut(&Agent, ureq::http::request::Builder) -> Answer,
    ) -> Result<Response<Body>> {
        let (mut attempt, mut logged_in) = (0, false);
        // Uploads can be sent on to a storage service, which must not see the login.
        let ours = url.strip_prefix(&self.origin).is_some_and(|path| path.starts_with('/'));
        loop {
            let mut request = ureq::http::Request::builder().method(method).uri(url);
            if let Some(authorization) =
                self.authorization.lock().ok().and_then(|value| value.clone()).filter(|_| ours)
            {
                request = request.header("Authorization", authorization);
            }
            let (cause, passing) = match send(&self.agent, request) {
                Ok(response)
                    if response.status().is_success() || response.status() == StatusCode::NOT_FOUND =>
                {
                    return Ok(response);
                }
                Ok(response) if response.status() == StatusCode::UNAUTHORIZED && ours && !logged_in => {
                    self.log_in(header(&response, "www-authenticate"))?;
                    logged_in = true;
                    continue;
                }
                Ok(response) => {
                    let status = response.status();
                    (complaint(response), status.is_server_error() || matches!(status.as_u16(), 408 | 429))
                }
                Err(error) => (
                    error.to_string(),
                    matches!(
                        error,
                        ureq::Error::Io(_)
                            | ureq::Error::Timeout(_)
                            | ureq::Error::Protocol(_)
                            | ureq::Error::ConnectionFailed
                    ),
                ),
            };
            attempt += 1;
            if !passing || attempt == ATTEMPTS {
                return Err(self.failure(what, cause));
            }
            back_off(attempt - 1);
        }
    }

    fn log_in(&self, asked: &str) -> Result<()> {
        let (login, (scheme, parameters)) = (credentials::find(&self.reference.host)?, challenge(asked));
        let authorization = match (scheme.as_str(), parameters.get("realm"), login) {
            ("bearer", Some(realm), login) => Some(format!(
                "Bearer {}",
                self.token(realm, parameters.get("service").unwrap_or(&""), login)?
            )),
            (_, _, Some(Login::Basic(value))) => Some(value),
            _ => None,
        };
        let _ = self.authorization.lock().map(|mut value| *value = authorization);
        Ok(())
    }

    fn token(&self, realm: &str, service: &str, login: Option<Login>) -> Result<String> {
        let failed = |cause: String| self.failure("log in to", cause);
        let uri: Uri = realm.parse().map_err(|_| failed("its token service has no valid address".into()))?;
        if uri.scheme_str() != Some("https") && self.origin.starts_with("https") {
            return Err(failed("its token service does not use TLS".into()));
        }
        let what = [("service", service), ("scope", &self.scope)];
        let ask = |agent: &Agent, _| match &login {
            Some(Login::Refresh(token)) => {
                let grant =
                    [("grant_type", "refresh_token"), ("client_id", "forkd"), ("refresh_token", token)];
                agent.post(realm).send_form(what.into_iter().chain(grant))
            }
            Some(Login::Basic(value)) => {
                agent.get(realm).query_pairs(what).header("Authorization", value).call()
            }
            None => agent.get(realm).query_pairs(what).call(),
        };
        // With no address of its own, a refusal is not answered by another login.
        let answer =
            read_document(self.call("log in to", ("GET", "/"), ask)?.into_body().into_reader(), "a token")?;
        let grant = serde_json::from_slice::<Grant>(&answer)
            .ok()
            .and_then(|grant| grant.token.or(grant.access_token));
        grant.ok_or_else(|| failed("its token service gave no token".into()))
    }
}

fn complaint(response: Response<Body>) -> String {
    let status = response.status();
    let body = read_document(response.into_body().into_reader(), "an answer")
        .and_then(|body| parse::<serde_json::Value>(&body, "it"));
    let said = body
        .ok()
        .and_then(|body| Some(format!(" ({})", body["errors"][0]["message"].as_str()?)))
        .unwrap_or_default();
    let fix = if matches!(status.as_u16(), 401 | 403) {
        "; check the name, and your login in Docker's config.json"
    } else {
        ""
    };
    format!("the answer was {status}{said}{fix}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_challenge_may_quote_commas_or_quote_nothing() {
        let (scheme, parameters) =
            challenge(r#"Bearer Realm="https://a.example/t?x=1", scope="r:a:pull,push",service=s"#);
        assert_eq!(
            (&*scheme, parameters["realm"], parameters["scope"], parameters["service"]),
            ("bearer", "https://a.example/t?x=1", "r:a:pull,push", "s")
        );
        assert!(challenge("").1.is_empty() && challenge("Basic realm=\"").1["realm"].is_empty());
    }
}
