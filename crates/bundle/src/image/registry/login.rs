//! Finds the user's login for a registry, where Docker keeps it.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use docker_credential::{CredentialRetrievalError, DockerCredential};

use crate::image::name::DOCKER_HUB;

pub enum Login {
    /// The value of an `Authorization` header.
    Basic(String),
    /// It is exchanged for an access token.
    RefreshToken(String),
    None,
    /// A public image needs no login, so the problem only shows if access is denied.
    Unreadable(String),
}

impl Login {
    pub fn find(registry: &str) -> Self {
        let Some(path) = configuration_path() else {
            return Self::None;
        };
        let unreadable = |problem: &str| Self::Unreadable(format!("{}: {problem}", path.display()));
        let configuration = match fs::read(&path) {
            Ok(configuration) => configuration,
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Self::None,
            Err(cause) => return unreadable(&cause.to_string()),
        };
        let key = match registry {
            DOCKER_HUB => "https://index.docker.io/v1/",
            _ => registry,
        };
        match docker_credential::get_credential_from_reader(&configuration[..], key) {
            Ok(DockerCredential::UsernamePassword(user, password)) => Self::Basic(format!(
                "Basic {}",
                STANDARD.encode(format!("{user}:{password}"))
            )),
            Ok(DockerCredential::IdentityToken(token)) => Self::RefreshToken(token),
            Err(CredentialRetrievalError::NoCredentialConfigured) => Self::None,
            Err(CredentialRetrievalError::HelperFailure { stdout, .. })
                if stdout.contains("credentials not found") =>
            {
                Self::None
            }
            // A helper's output is not shown, for it may have a secret.
            Err(CredentialRetrievalError::HelperFailure { helper, .. }) => {
                unreadable(&format!("{helper} failed"))
            }
            Err(cause) => unreadable(&cause.to_string().to_lowercase()),
        }
    }

    /// Completes "the registry denies access".
    pub fn describe(&self) -> String {
        match self {
            Self::Basic(_) | Self::RefreshToken(_) => "with the stored login".into(),
            Self::None => "without a login".into(),
            Self::Unreadable(problem) => format!("without a login ({problem})"),
        }
    }
}

fn configuration_path() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
    let directory = match variable("DOCKER_CONFIG") {
        Some(directory) => PathBuf::from(directory),
        None => Path::new(&variable("HOME")?).join(".docker"),
    };
    Some(directory.join("config.json"))
}
