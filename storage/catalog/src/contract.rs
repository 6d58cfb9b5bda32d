//! What every store must do.
#![allow(clippy::unwrap_used)]

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::{Catalog, CatalogError, Store, Table, Transaction};

const PAIRS: Table<(u64, String), u64> = Table::new("pair");
/// Its name begins with the other's.
pub const PAIRS_TOO: Table<u64, u64> = Table::new("pairs");

async fn conditions_decide_whole_transactions(catalog: &Catalog) {
    let (a, b) = ((1, "a".to_owned()), (1, "b".to_owned()));
    assert!(catalog.commit(PAIRS.insert(&a, &1)).await.unwrap());
    let revision = catalog.revision().await.unwrap();
    for failing in [PAIRS.require_absent(&a), PAIRS.require(&a, &2), PAIRS.require(&b, &1)] {
        assert!(!catalog.commit(failing.and(PAIRS.put(&b, &9))).await.unwrap());
    }
    assert_eq!(catalog.get(&PAIRS, &b).await.unwrap(), None);
    assert!(catalog.commit(PAIRS.remove(&a, &1).and(PAIRS.insert(&b, &2))).await.unwrap());
    assert_eq!(catalog.list_under(&PAIRS, &1).await.unwrap(), [("b".to_owned(), 2)]);
    assert_ne!(catalog.revision().await.unwrap(), revision);
}

async fn scans_are_ordered_and_stay_within_their_prefix(catalog: &Catalog) {
    let firsts = [254, 255, 256, u64::MAX];
    let keys =
        firsts.into_iter().flat_map(|first| (0..700).map(move |n| (first, format!("{n:04}"))));
    let puts = keys.rev().map(|key| PAIRS.put(&key, &key.0)).chain([PAIRS_TOO.put(&255, &0)]);
    assert!(catalog.commit_each(puts.collect()).await.unwrap());
    for first in firsts {
        let expected = Vec::from_iter((0..700).map(|n| (format!("{n:04}"), first)));
        assert_eq!(catalog.list_under(&PAIRS, &first).await.unwrap(), expected);
    }
    assert_eq!(catalog.list(&PAIRS).await.unwrap().len(), 2801);
}

async fn pages_stay_within_their_span_and_length(catalog: &Catalog) {
    let late = |first: u64| (first, "0698".to_owned());
    let spans = [
        PAIRS.span_from(&late(255)),
        PAIRS.span_between(&late(255), &256_u64),
        PAIRS.span_from(&late(u64::MAX)),
        PAIRS.span_between(&2_u64, &254_u64),
    ];
    let values =
        |rows| Vec::from_iter(PAIRS.decode_rows(rows).unwrap().into_iter().map(|row| row.1));
    let expected = [vec![255, 255, 256], vec![255; 2], vec![u64::MAX; 2], vec![]];
    assert_eq!(catalog.page(spans, 3).await.unwrap().map(values), expected);
}

/// Writers move units from one table to another, so each consistent scan has the same sum.
async fn racing_writers_lose_no_update_and_scans_are_consistent(catalog: &Catalog) {
    let source = || (0, String::new());
    assert!(catalog.commit(PAIRS.put(&source(), &40).and(PAIRS_TOO.put(&0, &0))).await.unwrap());
    let mover = |catalog: Catalog| async move {
        let mut moved = 0;
        while moved < 10 {
            let [from, to] = catalog.scan([PAIRS.prefix(), PAIRS_TOO.prefix()]).await.unwrap();
            let from = PAIRS.decode_rows(from).unwrap()[0].1;
            let to = PAIRS_TOO.decode_rows(to).unwrap()[0].1;
            assert_eq!(from + to, 40);
            let step =
                PAIRS.replace(&source(), &from, &(from - 1)).and(PAIRS_TOO.put(&0, &(to + 1)));
            moved += u32::from(catalog.commit(step).await.unwrap());
        }
    };
    for task in [(); 4].map(|()| tokio::spawn(mover(catalog.clone()))) {
        task.await.unwrap();
    }
    assert_eq!(catalog.get(&PAIRS_TOO, &0).await.unwrap(), Some(40));
}

async fn ids_are_never_given_twice(store: &Arc<dyn Store>) {
    let (mut seen, catalogs) = (BTreeSet::from([0]), [(); 2].map(|()| Catalog::new(store.clone())));
    for catalog in catalogs.iter().cycle().take(1500) {
        assert!(seen.insert(catalog.new_id().await.unwrap()));
    }
}

async fn a_newer_record_is_refused(catalog: &Catalog) {
    let mut newer: Transaction = PAIRS_TOO.put(&7, &7);
    newer.changes[0].1.as_mut().unwrap()[0] += 1;
    assert!(catalog.commit(newer).await.unwrap());
    let error = catalog.get(&PAIRS_TOO, &7).await.unwrap_err();
    assert!(matches!(error, CatalogError::NewerFormat { table: "pairs", version: 2 }), "{error}");
}

async fn the_last_change_to_a_key_wins(catalog: &Catalog) {
    let kept = [PAIRS_TOO.put(&8, &1), PAIRS_TOO.delete(&8), PAIRS_TOO.put(&8, &2)];
    let gone = [PAIRS_TOO.insert(&9, &1), PAIRS_TOO.insert(&9, &2), PAIRS_TOO.delete(&9)];
    assert!(catalog.commit(kept.into_iter().chain(gone).collect()).await.unwrap());
    assert_eq!(catalog.get(&PAIRS_TOO, &8).await.unwrap(), Some(2));
    assert_eq!(catalog.get(&PAIRS_TOO, &9).await.unwrap(), None);
}

/// Panics unless `store`, which starts empty, keeps the contract. Leaves 40 at 0 in [`PAIRS_TOO`].
pub async fn keeps_the_contract(store: Arc<dyn Store>) {
    let catalog = Catalog::new(store.clone());
    conditions_decide_whole_transactions(&catalog).await;
    scans_are_ordered_and_stay_within_their_prefix(&catalog).await;
    pages_stay_within_their_span_and_length(&catalog).await;
    racing_writers_lose_no_update_and_scans_are_consistent(&catalog).await;
    ids_are_never_given_twice(&store).await;
    the_last_change_to_a_key_wins(&catalog).await;
    a_newer_record_is_refused(&catalog).await;
}
