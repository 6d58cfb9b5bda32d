//! Ancestry. Nothing here recurses or nests, since a chain of branches has no bound.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use crate::api::{Description, Reference};

/// Deeper rows are indented no further, and give their depth as a number.
const INDENT_DEPTH_MAX: usize = 16;

/// Rows in depth-first order.
#[derive(Serialize)]
pub struct Tree(Vec<Row>);

#[derive(Serialize)]
struct Row {
    reference: Reference,
    parent: Option<Reference>,
    depth: usize,
    /// Gone, but shown because something was branched from it.
    deleted: bool,
}

/// With the volume's id, a name that was used again is not taken for its earlier bearer.
type Key = (u64, Reference);

struct Node {
    parent: Option<Key>,
    created_unix_ms: u64,
    deleted: bool,
}

impl Tree {
    pub fn new(descriptions: impl Iterator<Item = Description>) -> Self {
        let mut nodes = BTreeMap::new();
        for Description { reference, volume_id, created_unix_ms, origin, .. } in descriptions {
            let key = (volume_id, reference);
            let origin = origin.map(|origin| (origin.volume_id, origin.reference));
            let mut ancestor = volume_of(&key).or(origin);
            nodes.insert(key, Node { parent: ancestor.clone(), created_unix_ms, deleted: false });
            // An ancestor counts as deleted until its own description turns up.
            while let Some(key) = ancestor {
                ancestor = volume_of(&key);
                let parent = ancestor.clone();
                nodes.entry(key).or_insert(Node { parent, created_unix_ms, deleted: true });
            }
        }
        let mut children: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (key, node) in &nodes {
            children.entry(node.parent.as_ref()).or_default().push((key, node));
        }
        let mut take_children = |parent, depth| {
            let mut found = children.remove(&parent).unwrap_or_default();
            found.sort_by_key(|(_, node)| node.created_unix_ms);
            found.into_iter().rev().map(move |(key, node)| (key, node, depth))
        };
        let mut pending: Vec<_> = take_children(None, 0).collect();
        let mut rows = Vec::new();
        while let Some((key, node, depth)) = pending.pop() {
            let parent = node.parent.as_ref().map(|(_, reference)| reference.clone());
            rows.push(Row { reference: key.1.clone(), parent, depth, deleted: node.deleted });
            pending.extend(take_children(Some(key), depth + 1));
        }
        Self(rows)
    }
}

/// The volume that a checkpoint belongs to.
fn volume_of((volume_id, reference): &Key) -> Option<Key> {
    let volume = Reference { volume: reference.volume.clone(), label: None };
    reference.label.is_some().then_some((*volume_id, volume))
}

impl fmt::Display for Tree {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, Row { reference, depth, deleted, .. }) in self.0.iter().enumerate() {
            let newline = if index == 0 { "" } else { "\n" };
            write!(formatter, "{newline}{}", "  ".repeat(*depth.min(&INDENT_DEPTH_MAX)))?;
            if *depth > INDENT_DEPTH_MAX {
                write!(formatter, "[{depth}] ")?;
            }
            write!(formatter, "{reference}{}", if *deleted { " (deleted)" } else { "" })?;
        }
        Ok(())
    }
}
