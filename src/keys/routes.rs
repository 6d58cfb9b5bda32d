use axum::Json;
use axum::extract::State;

use crate::access::Needs;
use crate::api::{KeyReport, KeyStatus};
use crate::host::Host;
use crate::server::Reply;
use crate::server::route::{Route, get, post};

pub fn routes() -> Vec<Route> {
    vec![
        get("/v1/key", Needs::Admin, status)
            .about("key_status", "Show the master key's id, and what former keys still open"),
        post("/v1/key/rotate", Needs::Admin, rotate)
            .about("rotate_key", "Make the next key, which every running host has, the master key"),
        post("/v1/key/reencrypt", Needs::Admin, reencrypt)
            .about("reencrypt", "Rewrite what a former key can read, and wait for that"),
    ]
}

async fn status(host: State<Host>) -> Reply<KeyReport> {
    report(&host, host.engine().key_status().await?).await
}

async fn rotate(host: State<Host>) -> Reply<KeyReport> {
    report(&host, host.engine().rotate_key().await?).await
}

async fn reencrypt(host: State<Host>) -> Reply<KeyReport> {
    report(&host, host.until_stopped(host.engine().reencrypt()).await?).await
}

async fn report(host: &Host, status: KeyStatus) -> Reply<KeyReport> {
    let old_tokens = host.tokens().under_former_keys().await?;
    Ok(Json(KeyReport { status, old_tokens: old_tokens.into_iter().map(String::from).collect() }))
}
