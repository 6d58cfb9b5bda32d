use std::sync::Arc;

use coppice_catalog::MemoryStore;
use coppice_log::MasterKey;

use super::*;

fn tokens() -> Tokens {
    let catalog = Catalog::new(Arc::new(MemoryStore::default()));
    let keys = Keyring::new(catalog.clone(), MasterKey::new([1; 32]));
    Tokens::new(catalog, Runtime::seeded(1), &keys)
}

async fn is_refused(tokens: &Tokens, token: &str) -> bool {
    matches!(tokens.authenticate(token).await, Err(AccessError::Unauthenticated))
}

#[tokio::test]
async fn every_character_of_a_token_counts() {
    let tokens = tokens();
    let (_, credentials) = tokens.create_admin(&Grant::OWNER, None).await.unwrap();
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
    let (token, _) = tokens.create_admin(&Grant::OWNER, None).await.unwrap();
    let keys = Keyring::new(tokens.catalog.clone(), MasterKey::new([2; 32]));
    let other = Tokens::new(tokens.catalog.clone(), Runtime::seeded(1), &keys);
    let proofs = other.proofs(token.id, &other.record(token.id).await.unwrap()).await.unwrap();
    assert!(is_refused(&tokens, Credentials::new(token.id, &proofs).token.reveal()).await);
}

#[tokio::test]
async fn an_edited_record_does_not_widen_a_token() {
    let (tokens, name) = (tokens(), "disk".parse().unwrap());
    tokens.catalog.commit(NAMES.put(&name, &VolumeId(7))).await.unwrap();
    let (token, credentials) = tokens.create_for(&name, true, &Grant::OWNER, None).await.unwrap();
    let widened = Record::new(Terms::default(), tokens.record(token.id).await.unwrap().salt, 0);
    tokens.catalog.commit(TOKENS.put(&token.id, &widened)).await.unwrap();
    assert!(is_refused(&tokens, credentials.token.reveal()).await);
}

#[tokio::test]
async fn the_signing_key_is_recomputed_until_the_token_is_revoked() {
    let tokens = tokens();
    let (token, keys) = tokens.create_admin(&Grant::OWNER, None).await.unwrap();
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
        tokens.create_for(&name, false, &Grant::OWNER, None).await.unwrap();
    }
    tokens.catalog.commit(NAMES.put(&name, &VolumeId(8))).await.unwrap();
    let (kept, _) = tokens.create_for(&name, false, &Grant::OWNER, None).await.unwrap();
    assert_eq!(tokens.list().await.unwrap(), [kept]);
    assert_eq!(tokens.catalog.list(&TOKENS).await.unwrap().len(), 1);
}

#[tokio::test]
async fn an_edited_record_does_not_prolong_a_token_or_free_it_of_its_maker() {
    let tokens = tokens();
    let (_, maker) = tokens.create_admin(&Grant::OWNER, None).await.unwrap();
    let maker = tokens.authenticate(maker.token.reveal()).await.unwrap();
    let (token, keys) = tokens.create_admin(&maker, Some(Duration::from_secs(1))).await.unwrap();
    let record = tokens.record(token.id).await.unwrap();
    let prolonged = Terms { expires_unix_ms: Some(2000), ..record.terms() };
    for terms in [prolonged, Terms { makers: Vec::new(), ..record.terms() }, Terms::default()] {
        let edited = Record::new(terms, record.salt, 0);
        tokens.catalog.commit(TOKENS.put(&token.id, &edited)).await.unwrap();
        assert!(is_refused(&tokens, keys.token.reveal()).await);
    }
}

#[tokio::test]
async fn a_line_of_tokens_has_one_expiry_a_bounded_length_and_ends_from_where_it_is_revoked() {
    let (tokens, mut maker, mut line) = (tokens(), Grant::OWNER, Vec::new());
    for seconds in 1..=MAKERS_MAX as u64 + 1 {
        let life = Some(Duration::from_secs(seconds));
        let (token, credentials) = tokens.create_admin(&maker, life).await.unwrap();
        assert_eq!((token.expires_unix_ms, token.made_by), (Some(1000), maker.token()));
        maker = tokens.authenticate(credentials.token.reveal()).await.unwrap();
        line.push(maker.clone());
    }
    assert!(matches!(tokens.create_admin(&maker, None).await, Err(AccessError::TooManyMakers)));
    tokens.revoke(line[5].token().unwrap()).await.unwrap();
    for (index, grant) in line.iter().enumerate() {
        assert_eq!(tokens.confirm(grant).await.is_ok(), index < 5);
    }
    assert_eq!(tokens.list().await.unwrap().len(), 5);
    assert_eq!(tokens.catalog.list(&TOKENS).await.unwrap().len(), 5);
}

#[tokio::test]
async fn a_former_master_key_derives_only_the_tokens_of_its_time() {
    let (tokens, next) = (tokens(), MasterKey::new([2; 32]));
    let (early, early_credentials) = tokens.create_admin(&Grant::OWNER, None).await.unwrap();
    let former = tokens.keys.current().derive("coppice 2027 token secrets");
    tokens.keys.offer(next.clone());
    tokens.catalog.commit(tokens.keys.rotate_to(&next, &tokens.runtime).unwrap()).await.unwrap();
    let (late, late_credentials) = tokens.create_admin(&Grant::OWNER, None).await.unwrap();
    for credentials in [early_credentials, late_credentials] {
        assert!(!is_refused(&tokens, credentials.token.reveal()).await);
    }
    assert_eq!(tokens.under_former_keys().await.unwrap(), [early.id]);
    let derived = tokens.record(late.id).await.unwrap().proofs(late.id, &former);
    assert!(is_refused(&tokens, Credentials::new(late.id, &derived).token.reveal()).await);
}
