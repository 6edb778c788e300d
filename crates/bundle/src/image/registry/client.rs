//! Fetches one repository's manifests and blobs, and logs in when the registry asks.

use std::io::Read;
use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::challenge::Challenge;
use super::http::{Answer, Http, Request};
use super::login::Login;
use crate::image::blob::{self, Blob, Source};
use crate::image::digest::{Digest, Verifier};
use crate::image::error::{Error, Result};
use crate::image::manifest::{MANIFEST, MEDIA_TYPES, Plan};
use crate::image::name::{DOCKER_HUB, Name, Version};

pub struct Registry<'a> {
    name: &'a Name,
    http: Http,
    scheme: &'static str,
    /// It is looked up when the registry first asks, since a credential helper may prompt.
    login: Option<Login>,
    authorization: Option<String>,
}

#[derive(Deserialize)]
struct Token {
    token: Option<String>,
    access_token: Option<String>,
}

#[derive(Deserialize)]
struct Tags {
    tags: Vec<String>,
}

#[derive(Deserialize)]
struct Complaints {
    errors: Vec<Complaint>,
}

#[derive(Deserialize)]
struct Complaint {
    message: String,
}

impl<'a> Registry<'a> {
    pub fn new(name: &'a Name, stall_timeout: Duration) -> Self {
        let http = Http::new(&name.registry, stall_timeout);
        Self {
            name,
            scheme: if http.is_local { "http" } else { "https" },
            http,
            login: None,
            authorization: None,
        }
    }

    pub fn plan(&mut self) -> Result<Plan> {
        let answer = self.get_first(&format!("manifests/{}", self.name.version))?;
        if answer.status() == 404 {
            return Err(Error::MissingTag {
                place: format!("{}/{}", self.name.registry, self.name.repository),
                tag: self.name.version.to_string(),
                present: self.tags().unwrap_or_default(),
            });
        }
        let answer = self.expect_success(answer)?;
        let expected = match &self.name.version {
            Version::Digest(digest) => Some(digest.clone()),
            // The digest of a schema 1 manifest leaves out its signature.
            Version::Tag(_) => answer
                .header("docker-content-digest")
                .filter(|_| {
                    answer
                        .header("content-type")
                        .is_some_and(|kind| MEDIA_TYPES.contains(&kind))
                })
                .and_then(Digest::parse),
        };
        let mut input = Verifier::new(answer.into_reader(), expected.as_ref());
        let document = blob::read_document(MANIFEST, &mut input)?;
        input.verify(MANIFEST)?;
        Plan::from_document(self, document)
    }

    /// A registry on loopback may want HTTPS too. It then refuses plain HTTP, or hangs up.
    fn get_first(&mut self, path: &str) -> Result<Answer> {
        let first = self.get(path);
        let is_refused = match &first {
            Ok(answer) => answer.status() == 400,
            Err(error) => matches!(error, Error::Connection { .. }),
        };
        if !self.http.is_local || !is_refused {
            return first;
        }
        self.scheme = "https";
        match self.get(path) {
            Err(Error::Connection { .. }) if first.is_err() => first,
            second => second,
        }
    }

    fn tags(&mut self) -> Option<Vec<String>> {
        let mut tags = read_json::<Tags>(self.get("tags/list").ok()?).ok()??.tags;
        tags.sort();
        Some(tags)
    }

    /// A token may expire during a pull, so any request may have to log in.
    fn get(&mut self, path: &str) -> Result<Answer> {
        let answer = self.get_once(path)?;
        // Only the registry itself may say where the login goes.
        if answer.status() != 401 || answer.is_redirected {
            return Ok(answer);
        }
        let challenge = answer
            .headers("www-authenticate")
            .find_map(Challenge::parse);
        let Some(challenge) = challenge else {
            return Ok(answer);
        };
        let login = self
            .login
            .get_or_insert_with(|| Login::find(&self.name.registry));
        self.authorization = Some(match (challenge, login) {
            (Challenge::Bearer { realm, service }, _) => {
                self.fetch_token(&realm, service.as_deref())?
            }
            (Challenge::Basic, Login::Basic(header)) => header.clone(),
            (Challenge::Basic, _) => return Ok(answer),
        });
        self.get_once(path)
    }

    fn get_once(&mut self, path: &str) -> Result<Answer> {
        let host = match self.name.registry.as_str() {
            DOCKER_HUB => "registry-1.docker.io",
            host => host,
        };
        let accept = path
            .starts_with("manifests/")
            .then(|| MEDIA_TYPES.join(", "));
        self.http.send(&Request {
            url: &format!(
                "{}://{host}/v2/{}/{path}",
                self.scheme, self.name.repository
            ),
            accept: accept.as_deref(),
            authorization: self.authorization.as_deref(),
            ..Request::default()
        })
    }

    /// Returns the value of an `Authorization` header.
    fn fetch_token(&mut self, realm: &str, service: Option<&str>) -> Result<String> {
        let scope = format!("repository:{}:pull", self.name.repository);
        let mut fields = vec![("scope", scope.as_str())];
        fields.extend(service.map(|service| ("service", service)));
        let mut request = Request {
            url: realm,
            ..Request::default()
        };
        if let Some(Login::RefreshToken(token)) = &self.login {
            fields.push(("grant_type", "refresh_token"));
            fields.push(("client_id", "tallyvm"));
            fields.push(("refresh_token", token));
            request.form = &fields;
        } else {
            request.query = &fields;
        }
        if let Some(Login::Basic(header)) = &self.login {
            request.authorization = Some(header);
        }
        let answer = self.http.send(&request)?;
        let token = read_json::<Token>(self.expect_success(answer)?)?
            .into_iter()
            .flat_map(|answer| [answer.token, answer.access_token])
            .flatten()
            .find(|token| !token.is_empty())
            .ok_or_else(|| self.http.useless("gave no token for the pull".into()))?;
        Ok(format!("Bearer {token}"))
    }

    fn expect_success(&self, answer: Answer) -> Result<Answer> {
        let registry = self.name.registry.clone();
        match answer.status() {
            200 => Ok(answer),
            401 | 403 => Err(Error::Denied {
                registry,
                repository: self.name.repository.clone(),
                login: match &self.login {
                    _ if answer.is_redirected => "after a redirect, which gets no login".into(),
                    Some(login) => login.describe(),
                    None => Login::None.describe(),
                },
            }),
            429 => Err(Error::RateLimited {
                registry,
                retry_after: answer
                    .header("retry-after")
                    .and_then(|seconds| seconds.parse().ok())
                    .map(Duration::from_secs),
            }),
            status => {
                let mut problem = format!("answered with status {status}");
                if let Ok(Some(Complaints { errors })) = read_json(answer)
                    && let Some(complaint) = errors.first()
                {
                    problem += &format!(" ({:.200})", complaint.message);
                }
                Err(self.http.useless(problem))
            }
        }
    }

    fn open_in(&mut self, kind: &str, blob: &Blob) -> Result<Box<dyn Read + '_>> {
        let digest = blob
            .digest
            .as_ref()
            .map(ToString::to_string)
            .unwrap_or_default();
        let answer = self.get(&format!("{kind}/{digest}"))?;
        if answer.status() == 404 {
            return Err(Error::damaged(
                self.name,
                format!("the registry lacks {digest}"),
            ));
        }
        Ok(Box::new(self.expect_success(answer)?.into_reader()))
    }
}

impl Source for Registry<'_> {
    fn open(&mut self, blob: &Blob) -> Result<Box<dyn Read + '_>> {
        self.open_in("blobs", blob)
    }

    fn open_manifest(&mut self, blob: &Blob) -> Result<Box<dyn Read + '_>> {
        self.open_in("manifests", blob)
    }
}

/// Returns `None` if the answer arrives but is something else.
fn read_json<T: DeserializeOwned>(answer: Answer) -> Result<Option<T>> {
    let document = blob::read_document("the registry's answer", answer.into_reader())?;
    Ok(serde_json::from_slice(&document).ok())
}
