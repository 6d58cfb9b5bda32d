//! Reads a file back from a tar file's tree, for archives that hold container images.

use std::io::{self, Read};
use std::os::unix::fs::FileExt;

use super::{Data, Kind, Root, SYMLINKS_FOLLOWED_MAX, Source, split};

impl Root {
    /// The regular file at `path`. `docker save` stores a layer that comes twice as a link.
    pub fn file(&self, path: &[u8]) -> Option<&Data> {
        let mut pending: Vec<&[u8]> = split(path).ok()?.into_iter().rev().collect();
        let (mut ancestors, mut followed) = (Vec::new(), 0);
        while let Some(name) = pending.pop() {
            if name == b".." {
                ancestors.pop();
                continue;
            }
            let child = self.child(ancestors.last().copied().unwrap_or(Self::TOP), name)?;
            match &self[child].kind {
                Kind::File(data) if pending.is_empty() => return Some(data),
                Kind::Directory(_) => ancestors.push(child),
                Kind::Symlink(target) if followed < SYMLINKS_FOLLOWED_MAX => {
                    followed += 1;
                    ancestors.retain(|_| !target.starts_with(b"/"));
                    pending.extend(split(target).ok()?.into_iter().rev());
                }
                _ => return None,
            }
        }
        None
    }
}

impl Data {
    pub fn reader(&self) -> impl Read + '_ {
        Reader { data: self, position: 0 }
    }
}

struct Reader<'a> {
    data: &'a Data,
    position: u64,
}

impl Read for Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (Data { size_bytes, runs, source }, position) = (self.data, self.position);
        let next = runs.get(runs.partition_point(|run| run.offset + run.length <= position));
        let (end, source_offset) = match next {
            Some(run) if run.offset <= position => {
                (run.offset + run.length, Some(run.source_offset + (position - run.offset)))
            }
            _ => (next.map_or(*size_bytes, |run| run.offset), None),
        };
        let length = (end - position).min(buffer.len() as u64) as usize;
        let part = &mut buffer[..length];
        match (source_offset, source) {
            (None, _) => part.fill(0),
            (Some(offset), Source::Spool(file)) => file.read_exact_at(part, offset)?,
            (Some(offset), Source::Path(path)) => {
                Source::open(path)?.read_exact_at(part, offset)?
            }
        }
        self.position += length as u64;
        Ok(length)
    }
}
