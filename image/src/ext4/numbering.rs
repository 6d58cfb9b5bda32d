//! Gives inode numbers to the nodes that a root still reaches, and counts their links.

use std::collections::HashMap;

use crate::root::{Name, NodeId, Root};

pub const ROOT_INODE: u64 = 2;
pub const JOURNAL_INODE: u64 = 8;
/// Those below are the format's own.
pub const FIRST_FREE_INODE: u64 = 11;

pub struct Numbered {
    pub node: NodeId,
    pub number: u64,
    pub links: u64,
    /// The first directory that names it, as an index in the list, and that name.
    parent: usize,
    name: Name,
}

/// In rising order, with each directory's entries next to each other.
pub struct Numbering {
    pub inodes: Vec<Numbered>,
    indexes: HashMap<NodeId, usize>,
}

impl Numbering {
    pub fn new(root: &Root) -> Self {
        let top =
            Numbered { node: Root::TOP, number: ROOT_INODE, links: 2, parent: 0, name: Vec::new() };
        let mut numbering = Self { inodes: vec![top], indexes: HashMap::from([(Root::TOP, 0)]) };
        let mut pending = vec![0];
        while let Some(parent) = pending.pop() {
            for (name, &node) in root[numbering.inodes[parent].node].entries().into_iter().flatten()
            {
                let index = *numbering.indexes.entry(node).or_insert(numbering.inodes.len());
                if index == numbering.inodes.len() {
                    let number = numbering.inode_count() + 1;
                    let name = name.clone();
                    numbering.inodes.push(Numbered { node, number, links: 0, parent, name });
                }
                numbering.inodes[index].links += 1;
                if root[node].entries().is_some() {
                    // Its `.` and `..`.
                    numbering.inodes[index].links += 1;
                    numbering.inodes[parent].links += 1;
                    pending.push(index);
                }
            }
        }
        numbering
    }

    /// The highest number in use.
    pub fn inode_count(&self) -> u64 {
        FIRST_FREE_INODE - 1 + (self.inodes.len() as u64 - 1)
    }

    pub fn number_of(&self, node: NodeId) -> u64 {
        self.inodes[self.indexes[&node]].number
    }

    pub fn parent_of(&self, inode: &Numbered) -> &Numbered {
        &self.inodes[inode.parent]
    }

    /// For errors.
    pub fn path_of(&self, inode: &Numbered) -> Vec<u8> {
        let ancestors = std::iter::successors(Some(inode), |&inode| {
            (inode.number != ROOT_INODE).then(|| self.parent_of(inode))
        });
        let mut names: Vec<&[u8]> = ancestors.map(|inode| inode.name.as_slice()).collect();
        names.reverse();
        names.join(&b'/')
    }
}
