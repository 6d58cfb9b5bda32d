//! Writes an image from the host to a file, which gets its name only when it is whole and synced.

use std::fmt;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use coppice_client::{Client, ClientError, Export};
use serde::Serialize;
use tempfile::NamedTempFile;

use super::output::{Measure, progress};
use super::{CliError, size};
use crate::api::Reference;
use crate::signals::StopSignals;

/// The disk starts on each stretch of this size at once, so the last sync has little left to do.
const WRITEBACK_BYTES: u64 = 8 << 20;

#[derive(Serialize)]
pub struct Exported {
    reference: Reference,
    file: String,
    size_bytes: u64,
    data_bytes: u64,
}

impl fmt::Display for Exported {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [size, data] = [self.size_bytes, self.data_bytes].map(size::show);
        write!(formatter, "exported {} to {} ({data} of {size})", self.reference, self.file)
    }
}

pub async fn run(
    client: &mut Client,
    reference: Reference,
    path: &Path,
) -> Result<Exported, CliError> {
    // Caught so that the temporary file is removed.
    let mut signals = StopSignals::listen().map_err(CliError::System)?;
    let export = async {
        let target = Target::create(path)?;
        let image = client.export(&reference).await?;
        let size_bytes = image.size_bytes;
        let data_bytes = target.fill(image).await?;
        target.publish().map_err(|error| CliError::Write(path.to_owned(), error))?;
        Ok(Exported { reference, file: path.display().to_string(), size_bytes, data_bytes })
    };
    tokio::select! {
        exported = export => exported,
        () = signals.next() => Err(CliError::Interrupted),
    }
}

struct Target {
    path: PathBuf,
    directory: PathBuf,
    file: NamedTempFile,
}

impl Target {
    fn create(given: &Path) -> Result<Self, CliError> {
        let failed = |error| CliError::Write(given.to_owned(), error);
        let (path, mode) = match fs::metadata(given) {
            // A link stays a link, and a private file stays private.
            Ok(old) if old.is_file() => (given.canonicalize(), old.permissions()),
            Ok(_) => return Err(CliError::NotRegularFile(given.to_owned())),
            Err(_) => (std::path::absolute(given), Permissions::from_mode(0o666)),
        };
        let path = path.map_err(failed)?;
        let directory = path.parent().unwrap_or(&path).to_owned();
        let mut builder = tempfile::Builder::new();
        let file = builder.prefix(".coppice-export-").permissions(mode).tempfile_in(&directory);
        Ok(Self { path, directory, file: file.map_err(failed)? })
    }

    /// Returns how many bytes were data.
    async fn fill(&self, mut image: Export) -> Result<u64, CliError> {
        let failed = |error| CliError::Write(self.path.clone(), error);
        let file = self.file.as_file();
        file.set_len(image.size_bytes).map_err(failed)?;
        let bar = progress("exporting", Measure::BytesOf(image.size_bytes));
        let (mut data_bytes, mut started_bytes) = (0, 0);
        while let Some(batch) = image.frames.next_batch().await.map_err(ClientError::from)? {
            for (offset, data) in batch.frames() {
                file.write_all_at(data, offset).map_err(failed)?;
                data_bytes += data.len() as u64;
                bar.set_position(offset);
            }
            if data_bytes - started_bytes >= WRITEBACK_BYTES {
                start_writeback(file);
                started_bytes = data_bytes;
            }
        }
        Ok(data_bytes)
    }

    fn publish(self) -> io::Result<()> {
        self.file.as_file().sync_all()?;
        self.file.persist(&self.path)?;
        File::open(&self.directory)?.sync_all()
    }
}

/// Only a hint: the last sync reports any failure.
fn start_writeback(file: &File) {
    // SAFETY: the call takes no pointer, and `file` keeps the descriptor open.
    unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
}
