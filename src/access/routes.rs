use axum::extract::{Path, State};
use axum::routing::{delete, get};
use axum::{Json, Router};
use coppice_access::{Token, TokenId};

use crate::api::{ApiError, Code, NewToken, Revoked, TokenRequest};
use crate::host::Host;

pub fn routes() -> Router<Host> {
    Router::new()
        .route("/v1/tokens", get(list).post(create))
        .route("/v1/tokens/{id}", delete(revoke))
}

async fn list(host: State<Host>) -> Result<Json<Vec<Token>>, ApiError> {
    Ok(Json(host.tokens().list().await?))
}

async fn create(
    host: State<Host>,
    Json(request): Json<TokenRequest>,
) -> Result<Json<NewToken>, ApiError> {
    let (token, credentials) = match request {
        TokenRequest { volume: Some(volume), read_only, admin: false } => {
            host.tokens().create_for(&volume, read_only).await?
        }
        TokenRequest { volume: None, read_only: false, admin: true } => {
            host.tokens().create_admin().await?
        }
        _ => {
            let message = "give either `volume`, with or without `read_only`, or `admin` alone";
            return Err(ApiError::new(Code::Invalid, message));
        }
    };
    tracing::info!(id = %token.id, scope = ?token.scope, "made a token");
    Ok(Json(NewToken { about: token, credentials }))
}

async fn revoke(host: State<Host>, Path(id): Path<String>) -> Result<Json<Revoked>, ApiError> {
    let id: TokenId = id.parse()?;
    host.tokens().revoke(id).await?;
    tracing::info!(%id, "revoked a token");
    Ok(Json(Revoked { revoked: id }))
}
