//! Reads tar streams, each once and in order, into a [`Root`].

mod acl;
mod member;
mod pax;
mod sparse;
mod spool;

use std::io::{self, Read};
use std::path::Path;

pub use member::is_header;

use self::member::{Member, Members};
use self::spool::Spool;
use crate::error::EntryError;
use crate::root::{Attributes, Entries, Kind, Node, Root};
use crate::{Error, Progress, Result};

/// In a layer, a name with this prefix stands for the removal of the name that follows it.
const WHITEOUT: &[u8] = b".wh.";
/// After that prefix, this stands for all that the directory held.
const OPAQUE: &[u8] = b".wh..opq";

pub fn read(path: &Path, stream: impl Read, progress: Progress<'_>) -> Result<Root> {
    let (mut unpacker, mut members) = (Unpacker::new()?, Members::new(stream));
    while let Some(entry) = unpacker.next_entry(path, &mut members, progress)? {
        unpacker.place(entry)?;
    }
    unpacker.finish()
}

pub struct Unpacker {
    root: Root,
    spool: Spool,
    acls: acl::Deferred,
}

struct Entry {
    member: Member,
    /// Absent for a hard link.
    node: Option<Node>,
}

impl Unpacker {
    pub fn new() -> Result<Self> {
        Ok(Self { root: Root::new(), spool: Spool::new()?, acls: acl::Deferred::default() })
    }

    /// Applies a container image's layer. The caller must check the stream's digest.
    pub fn add_layer(&mut self, name: &Path, stream: impl Read) -> Result<()> {
        let mut members = Members::new(stream).with_optional_end();
        // A whiteout hides only what lower layers hold, wherever in its own layer it stands.
        let mut additions = Vec::new();
        while let Some(entry) = self.next_entry(name, &mut members, &|_| {})? {
            let path: Vec<&[u8]> = entry.member.path.split(|&byte| byte == b'/').collect();
            let Some(index) = path.iter().position(|name| name.starts_with(WHITEOUT)) else {
                additions.push(entry);
                continue;
            };
            let hidden = Some(&path[index][WHITEOUT.len()..]).filter(|&name| name != OPAQUE);
            self.root.remove(&path[..index], hidden);
        }
        additions.into_iter().try_for_each(|entry| self.place(entry))
    }

    /// Adds a file that anyone may read, in a directory of the top that is made if need be.
    pub fn add_file(&mut self, directory: &str, name: &str, contents: &[u8]) -> Result<()> {
        let node = |mode, kind| Node { attributes: Attributes { mode, ..<_>::default() }, kind };
        let file = node(0o644, Kind::File(self.spool.put(contents)?));
        let parent = node(0o755, Kind::Directory(Entries::new()));
        for (path, node) in [(directory.to_owned(), parent), (format!("{directory}/{name}"), file)]
        {
            self.root.insert(path.as_bytes(), node).map_err(Error::entry(path.as_bytes()))?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Root> {
        self.spool.finish()?;
        self.acls.apply(&mut self.root)?;
        Ok(self.root)
    }

    fn next_entry(
        &mut self,
        archive: &Path,
        members: &mut Members<impl Read>,
        progress: Progress<'_>,
    ) -> Result<Option<Entry>> {
        let damaged = Error::damaged(archive);
        let Some(member) = members.next().map_err(&damaged)? else { return Ok(None) };
        let kind = match member.type_flag() {
            b'1' => return Ok(Some(Entry { member, node: None })),
            b'2' => Kind::Symlink(member.link.clone()),
            b'3' => Kind::CharacterDevice(member.device().map_err(&damaged)?),
            b'4' => Kind::BlockDevice(member.device().map_err(&damaged)?),
            b'5' | b'D' => Kind::Directory(Entries::new()),
            b'6' => Kind::Fifo,
            // The oldest format has no type for directories.
            b'0' | 0 if member.path.ends_with(b"/") => Kind::Directory(Entries::new()),
            b'0' | 0 | b'7' | b'S' => {
                Kind::File(self.spool.take(archive, &member, members.payload(), progress)?)
            }
            other => return Err(Error::entry(&member.path)(EntryError::Type(other.into()))),
        };
        let node = Node { attributes: member.attributes().map_err(damaged)?, kind };
        Ok(Some(Entry { member, node: Some(node) }))
    }

    fn place(&mut self, Entry { member, node }: Entry) -> Result<()> {
        let refused = Error::entry(&member.path);
        let Some(node) = node else {
            return self.root.hard_link(&member.path, &member.link).map_err(refused);
        };
        let id = self.root.insert(&member.path, node).map_err(refused)?;
        self.acls.note(&member, id, &self.root[id].attributes);
        Ok(())
    }
}

fn malformed(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
}

fn decimal<T: std::str::FromStr>(text: &[u8]) -> io::Result<T> {
    let number = str::from_utf8(text).ok().and_then(|text| text.parse().ok());
    number.ok_or_else(|| malformed("a bad number"))
}
