//! Random operations, on so few names that they meet.

use bytes::Bytes;
use coppice_posix::{
    AttributeChange, FileKind, NewInode, Operation, ROOT, RenameMode, Site, XattrMode,
};
use coppice_volume::keyed::Blob;

use super::tree::Tree;
use crate::Dice;

pub(super) const NAMES: [&[u8]; 5] = [b"a", b"a.b", b"c", b"\xff", &[b'n'; 255]];

pub(super) fn new_inode(kind: FileKind) -> NewInode {
    let target = if kind == FileKind::Symlink { "../target".into() } else { Blob::default() };
    NewInode { kind, permissions: 0o644, uid: 1, gid: 1, device: 0, target }
}

pub(super) fn write(dice: &Dice, inode: u64, offset: Option<u64>) -> (Operation, Bytes) {
    let length = dice.within(1..dice.one_of([20, 20, 20, 300, 5000, 12_000]));
    let data = vec![dice.within(1..=255); length as usize].into();
    (Operation::Write { inode, offset, length, clears_set_id: false }, data)
}

/// On inodes that have a name or are `held`. `None` if there is nothing to do it to.
pub(super) fn random(dice: &Dice, tree: &Tree, held: &[u64]) -> Option<(Operation, Bytes)> {
    use FileKind::*;
    let pick = |wanted: fn(FileKind) -> bool| {
        let known = tree.0.iter().filter(|(inode, node)| node.links > 0 || held.contains(inode));
        dice.pick(known.filter(|(_, node)| wanted(node.kind)).map(|(inode, _)| *inode))
    };
    let (file, any) = (|| pick(|kind| kind == File), || pick(|_| true));
    let directory = || pick(|kind| kind == Directory).filter(|_| !dice.one_in(3)).unwrap_or(ROOT);
    let site = || Site::new(directory(), dice.one_of(NAMES));
    let taken = || {
        let Site { directory, name } = site();
        Site::new(directory, dice.pick(tree.0[&directory].entries.keys().cloned()).unwrap_or(name))
    };
    // Now and then past the size up to which a file comes with its neighbours.
    let offset = || dice.within(0..if dice.one_in(30) { 400_000 } else { dice.one_of([50, 9000]) });
    let range = || Some(offset()).map(|start| start..start + 1 + offset());
    let clears_set_id = false;
    let operation = match dice.within(0..26) {
        0..5 => {
            let kind = dice.one_of([File, File, File, File, Directory, Directory, Symlink, Fifo]);
            Operation::Create { site: site(), new: new_inode(kind) }
        }
        5 => Operation::CreateUnnamed { directory: directory(), new: new_inode(File) },
        6 => Operation::Link { inode: any()?, site: site() },
        7..10 => Operation::Unlink { site: taken(), is_directory: dice.one_in(4) },
        10..13 => {
            use RenameMode::*;
            let whiteout = Whiteout { may_replace: true };
            let mode = dice.one_of([Replace, Replace, Replace, NoReplace, Exchange, whiteout]);
            Operation::Rename { from: taken(), to: site(), mode }
        }
        13 => {
            let permissions = Some(dice.within(0..0o777));
            let change = AttributeChange { permissions, ..Default::default() };
            Operation::SetAttributes { inode: any()?, change }
        }
        14 => {
            let change = AttributeChange { size: Some(offset()), ..Default::default() };
            Operation::SetAttributes { inode: file()?, change }
        }
        15 | 16 => {
            let value = vec![dice.within(0..=255); dice.one_of([0, 9, 9, 3000])];
            Operation::SetXattr {
                inode: any()?,
                name: dice.one_of(["user.a", "user.b"]).into(),
                value: (!dice.one_in(4)).then(|| value[..].into()),
                mode: dice.one_of([XattrMode::Any, XattrMode::Create, XattrMode::Replace]),
            }
        }
        17 => {
            let (punches, grows) = (!dice.one_in(4), dice.one_in(2));
            Operation::Allocate { inode: file()?, bytes: range()?, punches, grows, clears_set_id }
        }
        18 | 19 => {
            let (from, to) = (file()?, file()?);
            Operation::Copy { from, bytes: range()?, to, offset: offset(), clears_set_id }
        }
        _ => return Some(write(dice, file()?, dice.one_in(2).then(offset))),
    };
    Some((operation, Bytes::new()))
}
