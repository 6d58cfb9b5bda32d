use std::sync::Arc;

use coppice_catalog::MemoryStore;
use coppice_log::MasterKey;

use super::*;

const RUNNING: Record = Record { fingerprint: [1; 32], progress: Progress::Running };

fn ledger() -> Ledger {
    let catalog = Catalog::new(Arc::new(MemoryStore::default()));
    let keys = Keyring::new(catalog.clone(), MasterKey::new([7; 32]));
    Ledger::new(catalog, Runtime::seeded(1), keys)
}

fn slot(caller: &str, number: usize) -> Slot {
    Slot { name: format!("{caller}/{number}"), units_max: TENANT_UNITS_MAX }
}

async fn takes(ledger: &Ledger, slot: &Slot) -> bool {
    ledger.claim(slot, &RUNNING).await.unwrap().is_none()
}

/// A seeded runtime's clock stands still, so the rows move instead.
async fn age(ledger: &Ledger, time: Duration) {
    for (name, mut row) in ledger.catalog.list(&REQUESTS).await.unwrap() {
        row.expires_unix_ms -= time.as_millis() as u64;
        ledger.catalog.commit(REQUESTS.put(&name, &row)).await.unwrap();
    }
}

#[tokio::test]
async fn a_key_is_held_for_an_hour_from_its_last_write() {
    let (ledger, slot) = (ledger(), slot("a", 0));
    assert!(takes(&ledger, &slot).await);
    age(&ledger, LIFE / 2).await;
    ledger.write(&slot, &RUNNING).await.unwrap();
    age(&ledger, LIFE - Duration::from_secs(1)).await;
    ledger.sweep().await.unwrap();
    assert!(!takes(&ledger, &slot).await);
    age(&ledger, Duration::from_secs(1)).await;
    assert!(takes(&ledger, &slot).await);
}

#[tokio::test]
async fn a_caller_has_a_bounded_share_which_the_sweep_gives_back() {
    let ledger = ledger();
    let body = Some(vec![0; 100 * UNIT_BYTES]);
    let long = Record { progress: Progress::Ended { status: 200, body }, ..RUNNING };
    for number in 0..TENANT_UNITS_MAX - 100 {
        assert!(takes(&ledger, &slot("a", number)).await);
    }
    ledger.write(&slot("a", 0), &long).await.unwrap();
    // The second round is as after a restart.
    for _ in 0..2 {
        let refusal = ledger.claim(&slot("a", usize::MAX), &RUNNING).await.err().unwrap();
        assert!(matches!(refusal, LedgerError::Full(TENANT_UNITS_MAX)));
        assert!(!takes(&ledger, &slot("a", 1)).await);
        ledger.units.lock().clear();
        ledger.sweep().await.unwrap();
    }
    assert!(takes(&ledger, &slot("b", 0)).await);
    age(&ledger, LIFE).await;
    ledger.sweep().await.unwrap();
    assert!(ledger.catalog.list(&REQUESTS).await.unwrap().is_empty());
    assert!(takes(&ledger, &slot("a", usize::MAX)).await);
}
