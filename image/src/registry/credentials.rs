//! Finds what `docker login` has kept for a registry.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, fs};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;

use super::{Reference, RegistryError};
use crate::oci::documents::from_json;

/// The name that a credential helper gives with an identity token.
const TOKEN_USERNAME: &str = "<token>";

pub enum Credentials {
    Password {
        username: String,
        password: String,
    },
    /// Is traded for an access token.
    Identity(String),
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ConfigFile {
    auths: Option<BTreeMap<String, Login>>,
    cred_helpers: BTreeMap<String, String>,
    creds_store: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Login {
    auth: String,
    username: String,
    password: String,
    identitytoken: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct HelperReply {
    username: String,
    secret: String,
}

impl Credentials {
    pub fn find(reference: &Reference) -> Result<Option<Self>, RegistryError> {
        let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
        match ["COPPICE_REGISTRY_USERNAME", "COPPICE_REGISTRY_PASSWORD"].map(variable) {
            [Some(username), Some(password)] => return Ok(Some(Self::new(username, password))),
            [None, None] => {}
            _ => return Err(RegistryError::HalfLogin),
        }
        let directory = variable("DOCKER_CONFIG").map(PathBuf::from);
        let directory = directory.or_else(|| Some(env::home_dir()?.join(".docker")));
        let Some(path) = directory.map(|it| it.join("config.json")) else { return Ok(None) };
        let unusable = |cause: String| RegistryError::ConfigFile(path.clone(), cause);
        let file: ConfigFile = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            Err(error) => return Err(unusable(error.to_string())),
            Ok(json) if json.trim_ascii().is_empty() => return Ok(None),
            // The parser's own message can quote a value.
            Ok(json) => from_json(&json)
                .map_err(|error| unusable(format!("line {} is malformed", error.line())))?,
        };
        let own_helper = file.cred_helpers.into_iter().find(|(key, _)| reference.is_at(key));
        let helper = own_helper.map_or(file.creds_store, |(_, helper)| helper);
        if !helper.is_empty()
            && let Some(found) = ask_helper(&helper, reference.login_name())?
        {
            return Ok(Some(found));
        }
        let logins = file.auths.into_iter().flatten().filter(|(key, _)| reference.is_at(key));
        let found = logins.filter_map(|(_, login)| login.credentials().transpose()).next();
        found.transpose().map_err(|cause| unusable(cause.into()))
    }

    fn new(username: String, password: String) -> Self {
        match username.as_str() {
            TOKEN_USERNAME => Self::Identity(password),
            _ => Self::Password { username, password },
        }
    }

    /// The value of an `Authorization` header.
    pub fn basic(&self) -> Option<String> {
        let Self::Password { username, password } = self else { return None };
        Some(format!("Basic {}", BASE64_STANDARD.encode(format!("{username}:{password}"))))
    }
}

impl Login {
    fn credentials(self) -> Result<Option<Credentials>, &'static str> {
        if !self.identitytoken.is_empty() {
            return Ok(Some(Credentials::Identity(self.identitytoken)));
        }
        if self.auth.is_empty() {
            return Ok(
                (!self.username.is_empty()).then(|| Credentials::new(self.username, self.password))
            );
        }
        // `base64` breaks long lines, and `echo` adds a line break before it.
        let decoded = BASE64_STANDARD.decode(String::from_iter(self.auth.split_whitespace()));
        let text = decoded.ok().and_then(|bytes| String::from_utf8(bytes).ok()).unwrap_or_default();
        let pair = text.trim_end_matches(['\r', '\n']).split_once(':');
        let (username, password) = pair.ok_or("an `auth` is not NAME:PASSWORD in base64")?;
        Ok(Some(Credentials::new(username.into(), password.into())))
    }
}

fn ask_helper(helper: &str, login_name: &str) -> Result<Option<Credentials>, RegistryError> {
    let program = format!("docker-credential-{helper}");
    let failed = |cause: String| RegistryError::Helper(program.clone(), cause);
    let run = || {
        let mut command = Command::new(&program);
        let mut child = command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        // One that exits without reading says why itself.
        let _ = child.stdin.take().map(|mut input| input.write_all(login_name.as_bytes()));
        child.wait_with_output()
    };
    let output = run().map_err(|error: io::Error| failed(error.to_string()))?;
    if !output.status.success() {
        let message = String::from_utf8_lossy(&output.stdout).trim().to_owned();
        let is_unknown = message.contains("credentials not found");
        return if is_unknown { Ok(None) } else { Err(failed(message)) };
    }
    let reply: HelperReply =
        from_json(&output.stdout).map_err(|_| failed("its answer is malformed".into()))?;
    Ok((!reply.secret.is_empty()).then(|| Credentials::new(reply.username, reply.secret)))
}
