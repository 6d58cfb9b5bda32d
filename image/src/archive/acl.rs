//! ACLs that a tar file holds only as text, turned into Linux's extended attributes.

use std::collections::HashMap;

use super::member::Member;
use crate::error::EntryError;
use crate::root::{Attributes, Name, NodeId, Root};
use crate::{Error, Result};

const ACCESS: &[u8] = b"system.posix_acl_access";
const DEFAULT: &[u8] = b"system.posix_acl_default";
const VERSION: u32 = 2;
const NO_ID: u32 = u32::MAX;
/// An access ACL with no more than owner, group and others says only what the mode says.
const PLAIN_ENTRIES: usize = 3;

/// The text names users and groups, whose numbers any member of the archive may give away.
#[derive(Default)]
pub struct Deferred {
    texts: HashMap<(NodeId, &'static [u8]), Text>,
    users: HashMap<Name, u32>,
    groups: HashMap<Name, u32>,
}

struct Text {
    path: Vec<u8>,
    acl: String,
}

impl Deferred {
    pub fn note(&mut self, member: &Member, node: NodeId, attributes: &Attributes) {
        let user = member.records.get("uname").or(member.header.username_bytes());
        let group = member.records.get("gname").or(member.header.groupname_bytes());
        self.users.extend(user.map(|name| (name.to_owned(), attributes.uid)));
        self.groups.extend(group.map(|name| (name.to_owned(), attributes.gid)));
        for (key, name) in [("SCHILY.acl.access", ACCESS), ("SCHILY.acl.default", DEFAULT)] {
            // A directory may come again, with other attributes.
            self.texts.remove(&(node, name));
            if let Some(acl) = member.records.get(key)
                && !attributes.extended.contains_key(name)
            {
                let acl = String::from_utf8_lossy(acl).into_owned();
                self.texts.insert((node, name), Text { path: member.path.clone(), acl });
            }
        }
    }

    pub fn apply(self, root: &mut Root) -> Result<()> {
        for (&(node, name), text) in &self.texts {
            let lines = text.acl.split([',', '\n']).filter(|line| !line.is_empty());
            let entries: Option<Vec<_>> = lines.map(|line| self.parse_entry(line)).collect();
            let mut entries = entries.ok_or_else(|| Error::entry(&text.path)(EntryError::Acl))?;
            if name == ACCESS && entries.len() <= PLAIN_ENTRIES {
                continue;
            }
            entries.sort_unstable();
            let mut value = Vec::from(VERSION.to_le_bytes());
            for (tag, id, permissions) in entries {
                value.extend([tag, permissions].map(u16::to_le_bytes).as_flattened());
                value.extend(id.to_le_bytes());
            }
            root[node].attributes.extended.insert(name.to_owned(), value);
        }
        Ok(())
    }

    /// `KIND:WHO:rwx`, which some writers follow with `:ID`, as tag, id and permissions.
    fn parse_entry(&self, line: &str) -> Option<(u16, u32, u16)> {
        let mut fields = line.split('#').next()?.trim().split(':');
        let (kind, who, permissions) = (fields.next()?, fields.next()?, fields.next()?);
        let number = fields.next().unwrap_or(who).parse().ok();
        let id = |known: &HashMap<Name, u32>| number.or(known.get(who.as_bytes()).copied());
        let (tag, id) = match (kind, who) {
            ("user", "") => (0x01, NO_ID),
            ("user", _) => (0x02, id(&self.users)?),
            ("group", "") => (0x04, NO_ID),
            ("group", _) => (0x08, id(&self.groups)?),
            ("mask", "") => (0x10, NO_ID),
            ("other", "") => (0x20, NO_ID),
            _ => return None,
        };
        let bits = [('r', 4), ('w', 2), ('x', 1)].into_iter();
        let granted = bits.filter(|(letter, _)| permissions.contains(*letter));
        Some((tag, id, granted.map(|(_, bit)| bit).sum()))
    }
}
