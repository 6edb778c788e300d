//! Makes requests, and decides where plain HTTP, proxies and credentials may go.

use std::collections::HashMap;
use std::io::Read;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ureq::config::Config;
use ureq::http::header::{ACCEPT, AUTHORIZATION, LOCATION};
use ureq::http::{Response, Uri};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::unversioned::resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{DefaultConnector, NextTimeout};
use ureq::{Agent, Body};

use crate::image::blob::Explained;
use crate::image::error::{Error, Result};

const MOST_REDIRECTS: usize = 10;

pub struct Http {
    registry: String,
    /// Whether the registry is on this machine.
    pub is_local: bool,
    stall_timeout: Duration,
    agents: HashMap<Route, Agent>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Route {
    is_secure: bool,
    is_loopback: bool,
}

#[derive(Default)]
pub struct Request<'a> {
    pub url: &'a str,
    pub query: &'a [(&'a str, &'a str)],
    /// With any fields, the request is a POST.
    pub form: &'a [(&'a str, &'a str)],
    pub accept: Option<&'a str>,
    pub authorization: Option<&'a str>,
}

pub struct Answer {
    response: Response<Body>,
    pub is_redirected: bool,
    host: String,
    stall_timeout: Duration,
}

impl Http {
    pub fn new(registry: &str, stall_timeout: Duration) -> Self {
        let uri = format!("http://{registry}/").parse();
        Self {
            registry: registry.into(),
            is_local: uri.is_ok_and(|uri| is_loopback(&uri)),
            stall_timeout,
            agents: HashMap::new(),
        }
    }

    /// Follows redirects itself, so that each is checked, and none gets the credentials.
    pub fn send(&mut self, request: &Request) -> Result<Answer> {
        let mut uri = self.check(request.url)?;
        let mut answer = self.send_once(&uri, request)?;
        for _ in 0..MOST_REDIRECTS {
            let is_redirect = matches!(answer.status(), 301..=303 | 307 | 308);
            let Some(location) = answer.header(LOCATION.as_str()).filter(|_| is_redirect) else {
                return Ok(answer);
            };
            uri = self.check(&join(&uri, location))?;
            let redirected = Request {
                accept: request.accept,
                ..Request::default()
            };
            answer = self.send_once(&uri, &redirected)?;
            answer.is_redirected = true;
        }
        Err(self.useless("redirects without end".into()))
    }

    fn check(&self, url: &str) -> Result<Uri> {
        let uri = url.parse::<Uri>().ok();
        // A user and password in a URL would be sent as credentials.
        let has_host = |uri: &Uri| {
            uri.authority()
                .is_some_and(|host| !host.as_str().contains('@'))
        };
        let Some(uri) = uri.filter(has_host) else {
            return Err(self.useless("points to a malformed address".into()));
        };
        match uri.scheme_str() {
            Some("https") => Ok(uri),
            Some("http") if self.is_local && is_loopback(&uri) => Ok(uri),
            _ => Err(self.useless(format!("points to {} without HTTPS", host(&uri)))),
        }
    }

    fn send_once(&mut self, uri: &Uri, request: &Request) -> Result<Answer> {
        let stall_timeout = self.stall_timeout;
        let route = Route {
            is_secure: uri.scheme_str() == Some("https"),
            is_loopback: is_loopback(uri),
        };
        let agents = self.agents.entry(route);
        let agent = agents.or_insert_with(|| new_agent(route, stall_timeout));
        let result = if request.form.is_empty() {
            let mut get = agent.get(uri).query_pairs(request.query.iter().copied());
            for (name, value) in [
                (ACCEPT, request.accept),
                (AUTHORIZATION, request.authorization),
            ] {
                if let Some(value) = value {
                    get = get.header(name, value);
                }
            }
            get.call()
        } else {
            agent.post(uri).send_form(request.form.iter().copied())
        };
        let host = host(uri);
        Ok(Answer {
            response: result.map_err(|cause| failed(&host, stall_timeout, cause))?,
            is_redirected: false,
            host,
            stall_timeout,
        })
    }

    pub fn useless(&self, problem: String) -> Error {
        Error::Registry {
            registry: self.registry.clone(),
            problem,
        }
    }
}

impl Answer {
    pub fn status(&self) -> u16 {
        self.response.status().as_u16()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers(name).next()
    }

    pub fn headers<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a str> + use<'a> {
        let values = self.response.headers().get_all(name).into_iter();
        values.filter_map(|value| value.to_str().ok())
    }

    pub fn into_reader(self) -> impl Read {
        let body = self.response.into_body().into_reader();
        Explained(body, move |cause: std::io::Error| {
            failed(&self.host, self.stall_timeout, cause.into())
        })
    }
}

fn new_agent(route: Route, stall_timeout: Duration) -> Agent {
    let mut config = Agent::config_builder()
        .user_agent(concat!("tallyvm/", env!("CARGO_PKG_VERSION")))
        .http_status_as_error(false)
        .max_redirects(0)
        .timeout_connect(Some(stall_timeout))
        .timeout_per_read(Some(stall_timeout))
        .timeout_per_write(Some(stall_timeout));
    if route.is_loopback {
        config = config.proxy(None);
    }
    if route.is_secure {
        let roots = rustls_native_certs::load_native_certs().certs;
        let roots = roots
            .iter()
            .map(|root| Certificate::from_der(root).to_owned());
        #[allow(
            deprecated,
            reason = "ring has no post-quantum key exchange, but is far lighter than aws-lc"
        )]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(Arc::new(provider))
            .root_certs(RootCerts::Specific(Arc::new(roots.collect())));
        config = config.tls_config(tls.build());
    }
    Agent::with_parts(config.build(), DefaultConnector::new(), BlockingResolver)
}

/// Given a deadline, the default resolver starts a thread, which may outlive the pull. The C
/// library has timeouts of its own.
#[derive(Debug)]
struct BlockingResolver;

impl Resolver for BlockingResolver {
    fn resolve(
        &self,
        uri: &Uri,
        config: &Config,
        _: NextTimeout,
    ) -> std::result::Result<ResolvedSocketAddrs, ureq::Error> {
        DefaultResolver::default().resolve(uri, config, NextTimeout::default())
    }
}

fn failed(host: &str, stall_timeout: Duration, cause: ureq::Error) -> Error {
    let host = host.into();
    match cause {
        ureq::Error::Timeout(_) => Error::Stalled {
            host,
            after: stall_timeout,
        },
        ureq::Error::Io(cause) => Error::Connection {
            host,
            cause: cause.into(),
        },
        cause => Error::Connection {
            host,
            cause: cause.into(),
        },
    }
}

/// Messages show only this of a URL, because the rest may be a signature that grants access.
fn host(uri: &Uri) -> String {
    uri.authority().map(ToString::to_string).unwrap_or_default()
}

fn is_loopback(uri: &Uri) -> bool {
    let host = uri.host().unwrap_or_default();
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host == "localhost" || address.is_ok_and(|address| address.is_loopback())
}

/// Resolves a redirect's location, which may be relative.
fn join(base: &Uri, location: &str) -> String {
    let scheme = base.scheme_str().unwrap_or_default();
    let first = location.split(['/', '?']).next().unwrap_or_default();
    if first.ends_with(':') {
        return location.into();
    }
    if location.starts_with("//") {
        return format!("{scheme}:{location}");
    }
    let path = base.path();
    let kept = match location.chars().next() {
        Some('/') => "",
        Some('?') | None => path,
        Some(_) => path.trim_end_matches(|character| character != '/'),
    };
    format!("{scheme}://{}{kept}{location}", host(base))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_http_is_only_for_a_loopback_registry_on_loopback() {
        let allows = |registry, url| Http::new(registry, Duration::MAX).check(url).is_ok();
        for url in [
            "http://localhost:1/",
            "http://127.0.0.2/",
            "http://[::1]:1/",
        ] {
            assert!(allows("localhost:5000", url));
            assert!(!allows("registry.example", url));
        }
        for url in [
            "http://localhost.example/",
            "ftp://localhost/",
            "https://u:p@localhost/",
            "/a",
        ] {
            assert!(!allows("localhost:5000", url), "{url}");
        }
        assert!(allows("registry.example", "https://blobs.example/a"));
    }

    #[test]
    fn locations_may_be_relative() {
        let base = "https://h:1/a/b?c".parse().unwrap();
        for (location, url) in [
            ("https://x/y", "https://x/y"),
            ("//x/y", "https://x/y"),
            ("/y?u=http://z", "https://h:1/y?u=http://z"),
            ("sha256:0", "https://h:1/a/sha256:0"),
            ("?d", "https://h:1/a/b?d"),
        ] {
            assert_eq!(join(&base, location), url);
        }
    }
}
