//! A root file system as a tree in memory. File data stays in the source or in a spool file.
//!
//! Paths are resolved inside the tree as under `chroot`, so `..` and symbolic links cannot lead out.
//! Entries are applied one after another, and a later one replaces an earlier one.

mod contents;
mod directory;

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::{Index, IndexMut};
use std::path::PathBuf;
use std::sync::Arc;

use crate::error::EntryError;

const NAME_BYTES_MAX: usize = 255;
const SYMLINKS_FOLLOWED_MAX: usize = 40;
const LOST_AND_FOUND: &[u8] = b"lost+found";

pub type Name = Vec<u8>;
pub type Entries = BTreeMap<Name, NodeId>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NodeId(usize);

/// Nodes that were replaced stay in the list, but nothing leads to them.
pub struct Root(Vec<Node>);

pub struct Node {
    pub attributes: Attributes,
    pub kind: Kind,
}

#[derive(Default)]
pub struct Attributes {
    /// Without the file's type.
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
    pub modified: Time,
    pub accessed: Time,
    /// Names and values as `getxattr` gives them.
    pub extended: BTreeMap<Name, Vec<u8>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Time {
    pub seconds: i64,
    pub nanoseconds: u32,
}

pub enum Kind {
    Directory(Entries),
    File(Data),
    Symlink(Vec<u8>),
    CharacterDevice(DeviceNumber),
    BlockDevice(DeviceNumber),
    Fifo,
    Socket,
}

#[derive(Clone, Copy)]
pub struct DeviceNumber {
    pub major: u32,
    pub minor: u32,
}

pub struct Data {
    pub size_bytes: u64,
    /// In order and apart. The rest of the file is holes.
    pub runs: Vec<Run>,
    pub source: Source,
}

pub struct Run {
    pub offset: u64,
    pub length: u64,
    pub source_offset: u64,
}

pub enum Source {
    Path(PathBuf),
    Spool(Arc<File>),
}

impl Node {
    fn implied_directory(mode: u16) -> Self {
        let attributes = Attributes { mode, ..Attributes::default() };
        Self { attributes, kind: Kind::Directory(Entries::new()) }
    }

    pub fn entries(&self) -> Option<&Entries> {
        if let Kind::Directory(entries) = &self.kind { Some(entries) } else { None }
    }
}

impl Root {
    pub const TOP: NodeId = NodeId(0);

    pub fn new() -> Self {
        Self(vec![Node::implied_directory(0o755)])
    }

    /// Puts `node` at `path`. A directory over a directory keeps what is in it.
    pub fn insert(&mut self, path: &[u8], node: Node) -> Result<NodeId, EntryError> {
        let (parent, name) = self.resolve(path)?;
        let old = name.map_or(Some(parent), |name| self.child(parent, name));
        if let Some(old) = old.filter(|&old| self[old].entries().and(node.entries()).is_some()) {
            self[old].attributes = node.attributes;
            return Ok(old);
        }
        Ok(self.add(parent, name.ok_or(EntryError::ReplacesParent)?, node))
    }

    pub fn hard_link(&mut self, path: &[u8], target: &[u8]) -> Result<(), EntryError> {
        let (directory, name) = self.resolve(target)?;
        let target = name.and_then(|name| self.child(directory, name));
        let target = target.filter(|&target| self[target].entries().is_none());
        let target = target.ok_or(EntryError::HardLinkTarget)?;
        let (parent, name) = self.resolve(path)?;
        self.link(parent, name.ok_or(EntryError::ReplacesParent)?, target);
        Ok(())
    }

    /// Removes one name of a directory, or all. As in an overlay mount, no link is followed: a layer
    /// that turns a link into a directory must not empty what the link led to.
    pub fn remove(&mut self, directory: &[&[u8]], name: Option<&[u8]>) {
        let mut ancestors = vec![Self::TOP];
        for &step in directory {
            match step {
                b"" | b"." => {}
                b".." => ancestors.truncate(1.max(ancestors.len() - 1)),
                _ => match self.child(ancestors[ancestors.len() - 1], step) {
                    Some(child) => ancestors.push(child),
                    None => return,
                },
            }
        }
        if let Kind::Directory(entries) = &mut self[ancestors[ancestors.len() - 1]].kind {
            match name {
                Some(name) => drop(entries.remove(name)),
                None => entries.clear(),
            }
        }
    }

    /// Makes whichever directories of `path` are missing.
    pub fn make_directories(&mut self, path: &[u8]) -> Result<(), EntryError> {
        self.resolve(&[path, b"/.."].concat()).map(drop)
    }

    /// `e2fsck` expects it.
    pub fn add_lost_and_found(&mut self) {
        if self.child(Self::TOP, LOST_AND_FOUND).is_none() {
            self.add(Self::TOP, LOST_AND_FOUND, Node::implied_directory(0o700));
        }
    }

    /// Whether the top directory has this name.
    pub fn has(&self, name: &str) -> bool {
        self.child(Self::TOP, name.as_bytes()).is_some()
    }

    /// The top directory's names, or none if any is a directory.
    pub fn names_if_flat(&self) -> Vec<&[u8]> {
        let entries = self[Self::TOP].entries().into_iter().flatten();
        let names = entries.map(|(name, &id)| self[id].entries().is_none().then_some(&name[..]));
        names.collect::<Option<_>>().unwrap_or_default()
    }

    /// The directory that holds `path`, made if need be, and the last name. That name is not
    /// followed if it is a link, and is absent if the path ends in `..` or names the top.
    fn resolve<'a>(&mut self, path: &'a [u8]) -> Result<(NodeId, Option<&'a [u8]>), EntryError> {
        let mut names = split(path)?;
        let last = names.pop_if(|name| *name != b"..");
        let mut pending: Vec<Name> = names.into_iter().rev().map(Name::from).collect();
        let mut ancestors = Vec::new();
        let mut followed = 0;
        let innermost = |ancestors: &[NodeId]| ancestors.last().copied().unwrap_or(Self::TOP);
        while let Some(name) = pending.pop() {
            if name == b".." {
                ancestors.pop();
                continue;
            }
            let parent = innermost(&ancestors);
            let child = self.child(parent, &name);
            let child =
                child.unwrap_or_else(|| self.add(parent, &name, Node::implied_directory(0o755)));
            match &self[child].kind {
                Kind::Directory(_) => ancestors.push(child),
                Kind::Symlink(target) if followed < SYMLINKS_FOLLOWED_MAX => {
                    followed += 1;
                    if target.starts_with(b"/") {
                        ancestors.clear();
                    }
                    pending.extend(split(target)?.into_iter().rev().map(Name::from));
                }
                Kind::Symlink(_) => return Err(EntryError::LinkLoop),
                _ => return Err(EntryError::NotDirectory),
            }
        }
        Ok((innermost(&ancestors), last))
    }

    fn child(&self, parent: NodeId, name: &[u8]) -> Option<NodeId> {
        self[parent].entries()?.get(name).copied()
    }

    fn add(&mut self, parent: NodeId, name: &[u8], node: Node) -> NodeId {
        let id = NodeId(self.0.len());
        self.0.push(node);
        self.link(parent, name, id);
        id
    }

    fn link(&mut self, parent: NodeId, name: &[u8], child: NodeId) {
        if let Kind::Directory(entries) = &mut self[parent].kind {
            entries.insert(name.to_owned(), child);
        }
    }
}

fn split(path: &[u8]) -> Result<Vec<&[u8]>, EntryError> {
    let names = path.split(|&byte| byte == b'/').filter(|name| !matches!(name, [] | [b'.']));
    let is_valid = |name: &[u8]| name.len() <= NAME_BYTES_MAX && !name.contains(&0);
    names.map(|name| is_valid(name).then_some(name).ok_or(EntryError::Name)).collect()
}

impl Index<NodeId> for Root {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.0[id.0]
    }
}

impl IndexMut<NodeId> for Root {
    fn index_mut(&mut self, id: NodeId) -> &mut Node {
        &mut self.0[id.0]
    }
}
