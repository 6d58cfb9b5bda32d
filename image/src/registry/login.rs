//! Answers a registry's challenge, with a password or with a token from its token service.

use std::io::Read;

use reqwest::header::{HeaderMap, WWW_AUTHENTICATE};
use serde::Deserialize;
use url::{Url, form_urlencoded};

use super::challenge::{self, Challenge};
use super::credentials::Credentials;
use super::http::is_loopback;
use super::{Registry, RegistryError};

const REPLY_BYTES_MAX: u64 = 1 << 20;

#[derive(Deserialize)]
struct TokenReply {
    token: Option<String>,
    access_token: Option<String>,
}

impl Registry {
    /// The `Authorization` for a registry that has refused a request with these headers.
    pub(super) fn log_in(&self, refusal: &HeaderMap) -> Result<String, RegistryError> {
        let headers = refusal.get_all(WWW_AUTHENTICATE).iter().filter_map(|it| it.to_str().ok());
        let challenges: Vec<_> = headers.flat_map(challenge::parse).collect();
        let credentials = Credentials::find(&self.reference)?;
        self.has_credentials.set(credentials.is_some());
        match challenges.iter().find(|challenge| challenge.scheme == "bearer") {
            Some(bearer) => Ok(format!("Bearer {}", self.fetch_token(bearer, credentials)?)),
            None => credentials.and_then(|it| it.basic()).ok_or_else(|| self.refusal()),
        }
    }

    fn fetch_token(
        &self,
        challenge: &Challenge,
        credentials: Option<Credentials>,
    ) -> Result<String, RegistryError> {
        let broken = |cause| RegistryError::Protocol { host: self.reference.host.clone(), cause };
        let realm = challenge.parameters.get("realm").and_then(|realm| Url::parse(realm).ok());
        let mut realm = realm.ok_or_else(|| broken("it names no token service"))?;
        let is_beside =
            realm.host() == self.base.host() || (is_loopback(&realm) && is_loopback(&self.base));
        if realm.scheme() != "https" && !(self.base.scheme() == "http" && is_beside) {
            return Err(broken("its token service has no TLS"));
        }
        let scope = format!("repository:{}:pull", self.reference.name);
        let mut fields = vec![("scope", scope.as_str())];
        fields.extend(challenge.parameters.get("service").map(|name| ("service", name.as_str())));
        let response = if let Some(Credentials::Identity(token)) = &credentials {
            fields.extend([("grant_type", "refresh_token"), ("client_id", "coppice")]);
            fields.push(("refresh_token", token));
            let form =
                form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish();
            self.http.post_form(&realm, &form)?
        } else {
            realm.query_pairs_mut().extend_pairs(fields);
            let basic = credentials.and_then(|it| it.basic());
            self.http.get(&realm, &HeaderMap::new(), basic.as_deref())?
        };
        let body = self.http.body(self.accept(response, "a token service")?);
        let reply = serde_json::from_reader::<_, TokenReply>(body.take(REPLY_BYTES_MAX)).ok();
        let mut tokens = reply.into_iter().flat_map(|it| [it.token, it.access_token]).flatten();
        tokens.find(|token| !token.is_empty()).ok_or_else(|| broken("it gave no token"))
    }
}
