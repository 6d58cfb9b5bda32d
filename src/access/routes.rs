use std::time::Duration;

use axum::extract::{Path, Query, State};
use axum::{Extension, Json};
use coppice_access::{Credentials, Grant, Scope, Token, TokenId};

use super::Needs;
use crate::api::{self, ApiError, Code, NewToken, Paging, Revoked, Secret, TokenRequest};
use crate::host::Host;
use crate::server::Reply;
use crate::server::paging::{Listing, Wanted};
use crate::server::route::{Route, delete, get, post};

const LIFE_SECONDS_MAX: u64 = 36_525 * 86_400;

pub fn routes() -> Vec<Route> {
    vec![
        get("/v1/tokens", Needs::Admin, list)
            .about("list_tokens", "List tokens, without their secrets"),
        post("/v1/tokens", Needs::Admin, create)
            .about("create_token", "Make a token, whose secrets only this reply shows"),
        delete("/v1/tokens/{id}", Needs::Admin, revoke).about(
            "revoke_token",
            "End a token, all that were made with it, and their connections",
        ),
    ]
}

fn describe(Token { id, scope, created_unix_ms, expires_unix_ms, made_by }: Token) -> api::Token {
    let scope = match scope {
        Scope::Admin => api::Scope::Admin,
        Scope::Volume { volume, volume_id, read_only } => {
            api::Scope::Volume { volume, volume_id, read_only }
        }
    };
    let made_by = made_by.map(String::from);
    api::Token { id: id.to_string(), scope, created_unix_ms, expires_unix_ms, made_by }
}

pub fn hand_over(token: Token, credentials: Credentials) -> NewToken {
    NewToken {
        about: describe(token),
        token: Secret::new(credentials.token.reveal()),
        access_key_id: credentials.access_key_id,
        secret_access_key: Secret::new(credentials.secret_access_key.reveal()),
    }
}

async fn list(host: State<Host>, paging: Query<Paging>) -> Result<Listing<api::Token>, ApiError> {
    let Some(wanted) = Wanted::parse(&paging)? else {
        return Ok(Listing::whole(host.tokens().list().await?.into_iter().map(describe).collect()));
    };
    let (tokens, next) = host.tokens().page(wanted.start, wanted.items_max).await?;
    Ok(wanted.reply("/v1/tokens?", tokens.into_iter().map(describe).collect(), next))
}

async fn create(
    host: State<Host>,
    grant: Extension<Grant>,
    Json(request): Json<TokenRequest>,
) -> Reply<NewToken> {
    if request.expires_in_seconds.is_some_and(|seconds| !(1..=LIFE_SECONDS_MAX).contains(&seconds))
    {
        let message =
            "a token may last from 1 second to 100 years: give a time such as 90s, 1h or 30d";
        return Err(ApiError::new(Code::Invalid, message));
    }
    let life = request.expires_in_seconds.map(Duration::from_secs);
    let (token, credentials) = match request {
        TokenRequest { volume: Some(volume), read_only, admin: false, .. } => {
            host.tokens().create_for(&volume, read_only, &grant, life).await?
        }
        TokenRequest { volume: None, read_only: false, admin: true, .. } => {
            host.tokens().create_admin(&grant, life).await?
        }
        _ => {
            let message = "give either `volume`, with or without `read_only`, or `admin` alone";
            return Err(ApiError::new(Code::Invalid, message));
        }
    };
    Ok(Json(hand_over(token, credentials)))
}

async fn revoke(host: State<Host>, Path(id): Path<String>) -> Reply<Revoked> {
    let id: TokenId = id.parse()?;
    host.tokens().revoke(id).await?;
    Ok(Json(Revoked { revoked: id.to_string() }))
}
