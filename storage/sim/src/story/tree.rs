//! The model of a file system. It shares no code with the rules that it checks.

use std::collections::BTreeMap;
use std::sync::Arc;

use coppice_posix::{FileKind, Operation, Outcome, ROOT, Refusal, RenameMode, Site, XattrMode};
use coppice_volume::keyed::Blob;

#[derive(Clone, PartialEq)]
pub(super) struct Node {
    pub kind: FileKind,
    pub permissions: u16,
    pub links: u32,
    /// Or the target of a link.
    pub data: Arc<Vec<u8>>,
    pub xattrs: BTreeMap<Blob, Blob>,
    pub entries: BTreeMap<Blob, u64>,
}

impl std::fmt::Debug for Node {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let runs = Vec::from_iter(self.data.chunk_by(u8::eq).map(|run| (run[0], run.len())));
        let Self { kind, permissions, links, xattrs, entries, .. } = self;
        let xattrs = Vec::from_iter(xattrs.iter().map(|(name, it)| (name, it.first(), it.len())));
        write!(out, "{kind:?} {permissions:o} x{links} {runs:?} {xattrs:?} {entries:?}")
    }
}

impl Node {
    fn new(kind: FileKind, permissions: u16, data: &[u8]) -> Self {
        let (xattrs, entries, data) = (BTreeMap::new(), BTreeMap::new(), Arc::new(data.into()));
        Self { kind, permissions, links: 0, data, xattrs, entries }
    }

    pub fn is_directory(&self) -> bool {
        self.kind == FileKind::Directory
    }

    fn write(&mut self, offset: u64, bytes: &[u8]) {
        let (data, place) = (Arc::make_mut(&mut self.data), offset as usize);
        data.extend_from_slice(&vec![0; (place + bytes.len()).saturating_sub(data.len())]);
        data[place..place + bytes.len()].copy_from_slice(bytes);
    }

    fn resize(&mut self, size: u64) {
        self.write(size, &[]);
        Arc::make_mut(&mut self.data).truncate(size as usize);
    }
}

/// By inode. Orphans stay in it.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Tree(pub BTreeMap<u64, Node>);

impl Default for Tree {
    fn default() -> Self {
        Self([(ROOT, Node { links: 2, ..Node::new(FileKind::Directory, 0o755, &[]) })].into())
    }
}

/// The inodes that an operation names.
pub(super) fn subjects(operation: &Operation) -> Vec<u64> {
    use Operation::*;
    match operation {
        Create { site, .. } | Unlink { site, .. } => vec![site.directory],
        CreateUnnamed { directory, .. } => vec![*directory],
        Link { inode, site } => vec![*inode, site.directory],
        Rename { from, to, .. } => vec![from.directory, to.directory],
        Copy { from, to, .. } => vec![*from, *to],
        SetAttributes { inode, .. } | SetXattr { inode, .. } | Write { inode, .. } => vec![*inode],
        Allocate { inode, .. } | Lock { inode, .. } => vec![*inode],
    }
}

impl Tree {
    pub fn named(&self) -> Self {
        Self(self.0.clone().into_iter().filter(|(_, node)| node.links > 0).collect())
    }

    /// With a slash at the end of a directory's.
    pub fn paths(&self) -> BTreeMap<Vec<u8>, u64> {
        let (mut paths, mut ahead) = (BTreeMap::new(), vec![(Vec::new(), ROOT)]);
        while let Some((mut path, inode)) = ahead.pop() {
            let node = &self.0[&inode];
            path.extend(node.is_directory().then_some(b'/'));
            ahead.extend(node.entries.iter().map(|(name, it)| ([&path, &**name].concat(), *it)));
            paths.insert(path, inode);
        }
        paths
    }

    /// All that has a name, without its inode numbers.
    pub fn shape(&self) -> Vec<(Vec<u8>, Node)> {
        let bare = |inode| Node { entries: BTreeMap::new(), ..self.0[&inode].clone() };
        self.paths().into_iter().map(|(path, inode)| (path, bare(inode))).collect()
    }

    fn at(&self, site: &Site) -> Option<u64> {
        self.0[&site.directory].entries.get(&site.name).copied()
    }

    fn node(&mut self, inode: u64) -> &mut Node {
        self.0.get_mut(&inode).unwrap_or_else(|| panic!("the model lacks inode {inode}"))
    }

    fn encloses(&self, outer: u64, inner: u64) -> bool {
        outer == inner || self.0[&outer].entries.values().any(|it| self.encloses(*it, inner))
    }

    fn removal_refusals(&self, victim: u64, as_directory: bool) -> Vec<(bool, Refusal)> {
        let victim = &self.0[&victim];
        vec![
            (victim.is_directory() && !as_directory, Refusal::IsDirectory),
            (!victim.is_directory() && as_directory, Refusal::NotDirectory),
            (!victim.entries.is_empty(), Refusal::NotEmpty),
        ]
    }

    /// Every reason to refuse it. Any of them may be given.
    pub fn refusals(&self, operation: &Operation) -> Vec<Refusal> {
        use Refusal::*;
        let gone = |directory| (self.0[directory].links == 0, NotFound);
        let taken = |site| (self.at(site).is_some(), Exists);
        let reasons = match operation {
            Operation::Create { site, .. } => vec![gone(&site.directory), taken(site)],
            Operation::CreateUnnamed { directory, .. } => vec![gone(directory)],
            Operation::Link { inode, site } => {
                vec![
                    gone(&site.directory),
                    taken(site),
                    (self.0[inode].is_directory(), NotPermitted),
                ]
            }
            Operation::Unlink { site, is_directory } => match self.at(site) {
                Some(victim) => self.removal_refusals(victim, *is_directory),
                None => return vec![NotFound],
            },
            Operation::Rename { from, to, mode } => {
                let Some(moved) = self.at(from) else { return vec![NotFound] };
                let mut reasons =
                    vec![gone(&to.directory), (self.encloses(moved, to.directory), Invalid)];
                reasons.extend(match (self.at(to), mode) {
                    (None, _) => vec![(*mode == RenameMode::Exchange, NotFound)],
                    (_, RenameMode::NoReplace) => vec![taken(to)],
                    (Some(other), _) if other == moved => Vec::new(),
                    (Some(other), RenameMode::Exchange) => {
                        vec![(self.encloses(other, from.directory), Invalid)]
                    }
                    (Some(other), _) => self.removal_refusals(other, self.0[&moved].is_directory()),
                });
                reasons
            }
            Operation::SetXattr { inode, name, value, mode } => {
                let exists = self.0[inode].xattrs.contains_key(name);
                let must_exist = value.is_none() || *mode == XattrMode::Replace;
                vec![
                    (exists && *mode == XattrMode::Create, Exists),
                    (must_exist && !exists, NoAttribute),
                ]
            }
            _ => Vec::new(),
        };
        reasons.into_iter().filter_map(|(applies, refusal)| applies.then_some(refusal)).collect()
    }

    fn attach(&mut self, site: &Site, inode: u64) {
        let is_directory = u32::from(self.0[&inode].is_directory());
        self.node(inode).links += 1 + is_directory;
        self.node(site.directory).links += is_directory;
        self.node(site.directory).entries.insert(site.name.clone(), inode);
    }

    fn detach(&mut self, site: &Site) -> Option<u64> {
        let inode = self.node(site.directory).entries.remove(&site.name)?;
        let is_directory = u32::from(self.0[&inode].is_directory());
        self.node(inode).links -= 1 + is_directory;
        self.node(site.directory).links -= is_directory;
        Some(inode)
    }

    fn add(&mut self, inode: u64, node: Node) {
        let old = self.0.insert(inode, node);
        assert!(old.is_none_or(|old| old.links == 0), "inode {inode} is given out twice");
    }

    fn rename(&mut self, from: &Site, to: &Site, mode: RenameMode, fresh: u64) -> Option<u64> {
        if self.at(from) == self.at(to) {
            return None;
        }
        let (moved, displaced) = (self.detach(from)?, self.detach(to));
        self.attach(to, moved);
        match (mode, displaced) {
            (RenameMode::Exchange, Some(other)) => self.attach(from, other),
            (RenameMode::Whiteout { .. }, _) => {
                self.add(fresh, Node::new(FileKind::CharacterDevice, 0, &[]));
                self.attach(from, fresh);
            }
            _ => {}
        }
        displaced
    }

    /// Carries out what is not refused. A new inode gets the number `fresh`.
    pub fn apply(&mut self, operation: &Operation, data: &[u8], fresh: u64) -> Outcome {
        let mut unlinked = None;
        match operation {
            Operation::Create { new, .. } | Operation::CreateUnnamed { new, .. } => {
                self.add(fresh, Node::new(new.kind, new.permissions, &new.target));
                if let Operation::Create { site, .. } = operation {
                    self.attach(site, fresh);
                }
                return Outcome::Created(fresh);
            }
            Operation::Link { inode, site } => self.attach(site, *inode),
            Operation::Unlink { site, .. } => unlinked = self.detach(site),
            Operation::Rename { from, to, mode } => unlinked = self.rename(from, to, *mode, fresh),
            Operation::SetAttributes { inode, change } => {
                let node = self.node(*inode);
                node.permissions = change.permissions.unwrap_or(node.permissions);
                change.size.into_iter().for_each(|size| node.resize(size));
            }
            Operation::SetXattr { inode, name, value, .. } => {
                self.node(*inode).xattrs.remove(name);
                self.node(*inode).xattrs.extend(value.clone().map(|value| (name.clone(), value)));
            }
            Operation::Write { inode, offset, .. } => {
                let offset = offset.unwrap_or(self.0[inode].data.len() as u64);
                self.node(*inode).write(offset, data);
                return Outcome::WrittenAt(offset);
            }
            Operation::Allocate { inode, bytes, punches, grows, .. } => {
                let node = self.node(*inode);
                let size = node.data.len() as u64;
                if *punches {
                    node.write(bytes.start, &vec![0; (bytes.end - bytes.start) as usize]);
                }
                node.resize(if *grows { size.max(bytes.end) } else { size });
            }
            Operation::Copy { from, bytes, to, offset, .. } => {
                let source = self.0[from].data.clone();
                let within = |offset: u64| source.len().min(offset as usize);
                let copied = &source[within(bytes.start)..within(bytes.end)];
                if !copied.is_empty() {
                    self.node(*to).write(*offset, copied);
                }
                return Outcome::CopiedBytes(copied.len() as u64);
            }
            Operation::Lock { .. } => {}
        }
        unlinked.filter(|inode| self.0[inode].links == 0).map_or(Outcome::Done, Outcome::Orphaned)
    }
}
