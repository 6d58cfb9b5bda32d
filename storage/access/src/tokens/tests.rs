use std::sync::Arc;

use coppice_catalog::MemoryStore;

use super::*;

fn tokens() -> Tokens {
    let catalog = Catalog::new(Arc::new(MemoryStore::default()));
    Tokens::new(catalog, Runtime::seeded(1), &MasterKey::new([1; 32]))
}

async fn is_refused(tokens: &Tokens, token: &str) -> bool {
    matches!(tokens.authenticate(token).await, Err(AccessError::Unauthenticated))
}

#[tokio::test]
async fn every_character_of_a_token_counts() {
    let tokens = tokens();
    let (_, credentials) = tokens.create_admin().await.unwrap();
    let token = credentials.token.reveal();
    tokens.authenticate(&format!(" {token}\r\n")).await.unwrap();
    for index in 0..token.len() {
        let mut wrong = token.to_owned();
        wrong.replace_range(index..=index, if &token[index..=index] == "0" { "1" } else { "0" });
        assert!(is_refused(&tokens, &wrong).await, "{index}");
        assert!(is_refused(&tokens, &token[..index]).await, "{index}");
    }
    assert!(!format!("{credentials:?}").contains(token));
}

#[tokio::test]
async fn the_catalog_is_no_use_without_the_master_key() {
    let tokens = tokens();
    let (token, _) = tokens.create_admin().await.unwrap();
    let other = Tokens::new(tokens.catalog.clone(), Runtime::seeded(1), &MasterKey::new([2; 32]));
    let proofs = other.proofs(token.id, &other.record(token.id).await.unwrap());
    assert!(is_refused(&tokens, Credentials::new(token.id, &proofs).token.reveal()).await);
}

#[tokio::test]
async fn an_edited_record_does_not_widen_a_token() {
    let (tokens, name) = (tokens(), "disk".parse().unwrap());
    tokens.catalog.commit(NAMES.put(&name, &VolumeId(7))).await.unwrap();
    let (token, credentials) = tokens.create_for(&name, true).await.unwrap();
    let widened = Record { reach: Reach::Admin, ..tokens.record(token.id).await.unwrap() };
    tokens.catalog.commit(TOKENS.put(&token.id, &widened)).await.unwrap();
    assert!(is_refused(&tokens, credentials.token.reveal()).await);
}

#[tokio::test]
async fn the_signing_key_is_recomputed_until_the_token_is_revoked() {
    let tokens = tokens();
    let (token, keys) = tokens.create_admin().await.unwrap();
    let is_ours = |key: &Secret| key.reveal() == keys.secret_access_key.reveal();
    let grant = tokens.authenticate_signature(&keys.access_key_id, is_ours).await.unwrap();
    assert_eq!(grant.token(), Some(token.id));
    tokens.authenticate_signature(&keys.access_key_id, |_| false).await.unwrap_err();
    assert!(!keys.token.reveal().contains(keys.secret_access_key.reveal()));
    tokens.revoke(token.id).await.unwrap();
    tokens.authenticate_signature(&keys.access_key_id, is_ours).await.unwrap_err();
    tokens.confirm(&grant).await.unwrap_err();
}

#[tokio::test]
async fn the_tokens_of_a_deleted_volume_leave_the_catalog() {
    let (tokens, name) = (tokens(), "disk".parse().unwrap());
    tokens.catalog.commit(NAMES.put(&name, &VolumeId(7))).await.unwrap();
    for _ in 0..200 {
        tokens.create_for(&name, false).await.unwrap();
    }
    tokens.catalog.commit(NAMES.put(&name, &VolumeId(8))).await.unwrap();
    let (kept, _) = tokens.create_for(&name, false).await.unwrap();
    assert_eq!(tokens.list().await.unwrap(), [kept]);
    assert_eq!(tokens.catalog.list(&TOKENS).await.unwrap().len(), 1);
}
