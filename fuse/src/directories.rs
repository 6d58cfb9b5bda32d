//! Requests about names and attributes.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use bytes::Bytes;
use coppice_mount::Stamp;
use coppice_posix::layout::Listed;
use coppice_posix::{FileKind, Inode, Operation, Outcome, Site, query};
use fuser::{Errno, FileAttr, Generation, ReplyDirectoryPlus};

use crate::FileSystem;
use crate::caches::Timeouts;
use crate::translate::{Answer, Fault, file_type};

/// Offsets 0 and 1 are those of `.` and `..`.
const FIRST_OFFSET: u64 = 2;
/// What an entry takes in a reply, at the least.
const ENTRY_BYTES_MIN: usize = 160;
/// The kernel keeps an inode for each entry that comes with attributes.
const ENTRIES_WITH_ATTRIBUTES_MAX: u64 = 100_000;

pub struct Entry {
    pub inode: u64,
    pub attributes: FileAttr,
    pub timeouts: Timeouts,
}

impl FileSystem {
    pub async fn operate(&self, operation: Operation) -> Answer<Outcome> {
        let outcome = self.session.operate(operation, Bytes::new()).await?;
        if let Outcome::Orphaned(inode) = outcome {
            self.caches.unlinked(inode);
        }
        Ok(outcome)
    }

    /// The kernel must be sent it.
    fn entry(&self, site: Option<&Site>, number: u64, inode: &Inode, stamp: Stamp) -> Entry {
        let timeouts = self.caches.tell(site, Some(number), || self.trust(stamp));
        Entry { inode: number, attributes: self.numbering.attributes(number, inode), timeouts }
    }

    /// A missing name is an entry with the number 0, so that the kernel can cache that too.
    pub async fn look_up(&self, site: Site) -> Answer<Entry> {
        let mut doubted = None;
        loop {
            let stamp = self.session.stamp();
            let Some(named) = query::find(&self.session, &site).await? else {
                let timeouts = self.caches.tell(Some(&site), None, || self.trust(stamp));
                let nothing = Inode::new(FileKind::File, 0, Default::default());
                return Ok(Entry {
                    inode: 0,
                    attributes: self.numbering.attributes(0, &nothing),
                    timeouts,
                });
            };
            match query::try_inode(&self.session, named.inode).await? {
                Some(inode) => return Ok(self.entry(Some(&site), named.inode, &inode, stamp)),
                None if doubted.replace(named) != Some(named) => self.session.doubt(named.inode),
                None if query::find(&self.session, &site).await? == Some(named) => {
                    return Err(Fault(Errno::EIO));
                }
                // Another mount has removed it meanwhile.
                None => {}
            }
        }
    }

    /// Runs an operation that gives an inode a name, or makes one without.
    pub async fn make(&self, operation: Operation) -> Answer<Entry> {
        let stamp = self.session.stamp();
        let (site, linked) = match &operation {
            Operation::Create { site, .. } => (Some(site.clone()), 0),
            Operation::Link { site, inode } => (Some(site.clone()), *inode),
            _ => (None, 0),
        };
        let number =
            if let Outcome::Created(new) = self.operate(operation).await? { new } else { linked };
        Ok(self.entry(site.as_ref(), number, &query::inode(&self.session, number).await?, stamp))
    }

    pub async fn attributes(&self, number: u64) -> Answer<(Duration, FileAttr)> {
        self.caches.used(number, false);
        let stamp = self.session.stamp();
        let attributes =
            self.numbering.attributes(number, &query::inode(&self.session, number).await?);
        Ok((self.trust(stamp).attributes, attributes))
    }

    /// Up to `count` entries from `offset` on, each with the offset of the next.
    pub async fn list(
        &self,
        directory: u64,
        offset: u64,
        count: usize,
    ) -> Answer<Vec<(u64, Listed)>> {
        self.caches.used(directory, true);
        let mut listed = Vec::new();
        if offset < FIRST_OFFSET {
            let above = query::site_of(&self.session, directory)
                .await?
                .filter(|_| directory != self.numbering.root);
            let dots =
                [(1, directory, "."), (2, above.map_or(directory, |site| site.directory), "..")];
            let dot = |(next, inode, name): (u64, u64, &str)| {
                (next, Listed { inode, kind: FileKind::Directory, name: name.into() })
            };
            listed.extend(dots.into_iter().skip(offset as usize).map(dot));
        }
        let entries =
            query::entries(&self.session, directory, offset.saturating_sub(FIRST_OFFSET), count)
                .await?;
        listed
            .extend(entries.into_iter().map(|(cookie, entry)| (cookie + FIRST_OFFSET + 1, entry)));
        Ok(listed)
    }

    /// What [`Self::fill_listing`] needs. Nothing is noted yet, so it may be dropped.
    pub async fn list_with_inodes(
        &self,
        directory: u64,
        offset: u64,
        reply_bytes: usize,
    ) -> Answer<Listing> {
        let stamp = self.session.stamp();
        let listed = self.list(directory, offset, reply_bytes / ENTRY_BYTES_MIN).await?;
        // Attributes are of no use with a name that the kernel may not keep.
        let wants_inodes = !self.trust(stamp).names.is_zero()
            && query::inode(&self.session, directory).await?.size <= ENTRIES_WITH_ATTRIBUTES_MAX;
        let mut entries = Vec::with_capacity(listed.len());
        for (next, entry) in listed {
            let is_wanted = wants_inodes && next > FIRST_OFFSET;
            let inode =
                if is_wanted { query::try_inode(&self.session, entry.inode).await? } else { None };
            entries.push((next, entry, inode));
        }
        Ok(Listing { directory, stamp, entries })
    }

    pub fn fill_listing(
        &self,
        Listing { directory, stamp, entries }: Listing,
        mut reply: ReplyDirectoryPlus,
    ) {
        for (next, Listed { inode: number, kind, name }, inode) in entries {
            let site = Site { directory, name };
            let name = OsStr::from_bytes(&site.name);
            let is_full = match &inode {
                None => {
                    reply.add_without_attr(self.numbering.node(number), next, file_type(kind), name)
                }
                Some(inode) => {
                    let Entry { attributes, timeouts, .. } =
                        self.entry(Some(&site), number, inode, stamp);
                    reply.add_with_ttls(
                        next,
                        name,
                        &timeouts.0,
                        &timeouts.1,
                        &attributes,
                        Generation(0),
                    )
                }
            };
            if is_full {
                self.caches.forget(number, inode.is_some().into());
                break;
            }
        }
        reply.ok();
    }
}

pub struct Listing {
    directory: u64,
    stamp: Stamp,
    entries: Vec<(u64, Listed, Option<Inode>)>,
}
