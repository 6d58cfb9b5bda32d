//! Holds the samples against the tables and format versions that the source declares.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use coppice_catalog::{RocksStore, Store};
use coppice_runtime::Runtime;

use super::{cluster, copy};
use crate::support::files_under;

/// Every version of something stored. One that is new or raised needs samples of a new edition.
const VERSIONS: [(&str, &str); 8] = [
    ("storage/catalog/src/table.rs", "1"),
    ("storage/engine/src/directory/mod.rs", "1"),
    ("storage/engine/src/installation.rs", "2"),
    ("storage/log/src/record.rs", "1"),
    ("storage/posix/src/layout.rs", "1"),
    ("storage/tree/src/node.rs", "1"),
    ("storage/volume/src/keyed/edit.rs", "1"),
    ("vmm-glue/vm/src/saved.rs", "1"),
];
/// The tests of a store, the counts that are rebuilt if lost, and what ends with its machine's boot.
const NOT_KEPT: [&str; 5] = [
    "storage/catalog/src/contract.rs",
    "storage/sim/",
    "storage/reclaim/",
    "vmm-glue/vm/src/accelerator.rs",
    "vmm-glue/vm/src/sandbox/",
];

/// Each with the path of its file.
fn source_lines(root: &Path) -> Vec<(String, String)> {
    let mut lines = Vec::new();
    for file in ["src", "storage", "vmm-glue/vm"].iter().flat_map(|it| files_under(&root.join(it)))
    {
        let path = file.strip_prefix(root).unwrap().to_str().unwrap().to_owned();
        if path.ends_with(".rs") && !NOT_KEPT.iter().any(|start| path.starts_with(start)) {
            let text = fs::read_to_string(file).unwrap();
            lines.extend(text.lines().map(|line| (path.clone(), line.to_owned())));
        }
    }
    lines
}

fn sampled_tables(sample: &Path) -> BTreeSet<String> {
    // Opening it changes it.
    let scratch = tempfile::tempdir().unwrap();
    copy(&sample.join("embedded/catalog"), scratch.path());
    let embedded = tokio::runtime::Runtime::new().unwrap().block_on(async {
        let store = RocksStore::open(scratch.path(), Runtime::system()).await.unwrap();
        store.scan(vec![Vec::new()]).await.unwrap().concat()
    });
    let shared = cluster::rows(sample).into_values().flatten();
    let shared = shared.map(|(key, _)| hex::decode(key).unwrap());
    let table = |key: Vec<u8>| String::from_utf8_lossy(&key).split('/').next().unwrap().to_owned();
    embedded.into_iter().map(|(key, _)| key).chain(shared).map(table).collect()
}

pub fn check(sample: &Path) {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let (sampled, lines) = (sampled_tables(sample), source_lines(root));
    let manual = fs::read_to_string(root.join("docs/format.md")).unwrap();
    let (mut declared, mut versions) = (BTreeSet::new(), BTreeSet::new());
    for (path, line) in &lines {
        if let Some((_, rest)) = line.split_once("Table::new(") {
            declared
                .insert(rest.split('"').nth(1).expect("a table's name is spelt out").to_owned());
        }
        if let Some((declaration, value)) = line.split_once(" = ")
            && declaration.contains("const ")
            && ["_VERSION: u", "_FORMAT: u"].iter().any(|end| declaration.contains(end))
        {
            versions.insert((path.as_str(), value.trim_end_matches(';')));
        }
    }
    assert_eq!(sampled, declared, "give each table a row in tests/e2e/samples, and `make samples`");
    declared.retain(|table| !manual.contains(&format!("`{table}`")));
    assert!(declared.is_empty(), "docs/format.md lacks the tables {declared:?}");
    assert_eq!(versions, BTreeSet::from(VERSIONS));
}
