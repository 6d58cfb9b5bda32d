//! A nameless file that keeps the members' data until the file system is laid out.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::member::Member;
use super::sparse;
use crate::root::{Data, Run, Source};
use crate::{Error, Progress, Result};

const COPY_BYTES: usize = 128 << 10;

pub struct Spool {
    directory: PathBuf,
    writer: BufWriter<Arc<File>>,
    length: u64,
    buffer: Vec<u8>,
}

impl Spool {
    pub fn new() -> Result<Self> {
        // Not /tmp, which is often memory.
        let directory = std::env::var_os("TMPDIR").map_or("/var/tmp".into(), PathBuf::from);
        let file = tempfile::tempfile_in(&directory);
        let file = Arc::new(file.map_err(|error| Error::Spool(directory.clone(), error))?);
        let writer = BufWriter::with_capacity(COPY_BYTES, file);
        Ok(Self { directory, writer, length: 0, buffer: vec![0; COPY_BYTES] })
    }

    pub fn take(
        &mut self,
        archive: &Path,
        member: &Member,
        payload: &mut io::Take<impl Read>,
        progress: Progress<'_>,
    ) -> Result<Data> {
        let damaged = Error::damaged(archive);
        let (size_bytes, ranges) = sparse::layout(member, payload).map_err(&damaged)?;
        let mut runs = Vec::new();
        for Range { start, end } in ranges {
            runs.push(Run { offset: start, length: end - start, source_offset: self.length });
            for offset in (start..end).step_by(COPY_BYTES) {
                let part = &mut self.buffer[..(end - offset).min(COPY_BYTES as u64) as usize];
                payload.read_exact(part).map_err(&damaged)?;
                let written = self.writer.write_all(part);
                written.map_err(|error| Error::Spool(self.directory.clone(), error))?;
                self.length += part.len() as u64;
                progress(part.len() as u64);
            }
        }
        Ok(self.data(size_bytes, runs))
    }

    pub fn put(&mut self, contents: &[u8]) -> Result<Data> {
        let length = contents.len() as u64;
        let run = Run { offset: 0, length, source_offset: self.length };
        let written = self.writer.write_all(contents);
        written.map_err(|error| Error::Spool(self.directory.clone(), error))?;
        self.length += length;
        Ok(self.data(length, vec![run]))
    }

    pub fn finish(mut self) -> Result<()> {
        self.writer.flush().map_err(|error| Error::Spool(self.directory, error))
    }

    fn data(&self, size_bytes: u64, runs: Vec<Run>) -> Data {
        Data { size_bytes, runs, source: Source::Spool(self.writer.get_ref().clone()) }
    }
}
