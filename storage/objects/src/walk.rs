//! The files and directories of a volume, in the byte order of their keys.

use std::collections::VecDeque;
use std::ops::Range;

use coppice_posix::layout::{Named, decode, inode as facet};
use coppice_posix::{FileKind, NAME_BYTES_MAX, ROOT};
use coppice_volume::keyed::{Item, Key};

use crate::{KEY_BYTES_MAX, Result, Tree};

const STEP_ENTRIES: Range<usize> = 16..256;

struct Level {
    /// The directory's key.
    path: String,
    unread: Range<Key>,
    entries: VecDeque<Item>,
    step: usize,
}

impl Level {
    fn new(path: String, inode: u64) -> Self {
        let unread = Key::of_facet(inode, facet::NAMES);
        Self { path, unread, entries: VecDeque::new(), step: STEP_ENTRIES.start }
    }

    async fn next(&mut self, tree: &impl Tree, from: &[u8]) -> Result<Option<Item>> {
        if self.entries.is_empty() {
            if let Some(rest) = from.strip_prefix(self.path.as_bytes()) {
                let name = rest.split_inclusive(|byte| *byte == b'/').next().unwrap_or_default();
                let name = &name[..name.len().min(NAME_BYTES_MAX + 1)];
                let first = Key::new(self.unread.start.object, facet::NAMES, 0).named(name);
                self.unread.start = first.max(self.unread.start.clone());
            }
            self.entries = tree.take(&mut self.unread, self.step).await?.into();
            self.step = (2 * self.step).min(STEP_ENTRIES.end);
        }
        Ok(self.entries.pop_front())
    }
}

pub(crate) struct Walk(Vec<Level>);

impl Walk {
    pub fn new() -> Self {
        Self(vec![Level::new(String::new(), ROOT)])
    }

    /// The next key that is not below `from`, which may only rise, and its inode. A directory comes
    /// before what it holds, and is not read if `from` then passes it.
    pub async fn next(&mut self, tree: &impl Tree, from: &[u8]) -> Result<Option<(String, u64)>> {
        while let Some(level) = self.0.last_mut() {
            let is_passed =
                level.path.as_bytes() < from && !from.starts_with(level.path.as_bytes());
            let entry = if is_passed { None } else { level.next(tree, from).await? };
            let Some(entry) = entry else {
                self.0.pop();
                continue;
            };
            let Ok(name) = str::from_utf8(&entry.key.name) else { continue };
            let Named { inode, kind, .. } = decode(entry.key.object, entry.value())?;
            let key = [&level.path, name].concat();
            match kind {
                _ if key.len() > KEY_BYTES_MAX => continue,
                FileKind::Directory => self.0.push(Level::new(key.clone(), inode)),
                FileKind::File => {}
                _ => continue,
            }
            if key.as_bytes() >= from {
                return Ok(Some((key, inode)));
            }
        }
        Ok(None)
    }
}
