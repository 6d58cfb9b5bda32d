use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use coppice_agent::MODULES_FOLDER;
use cpio::NewcBuilder;

const AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/agent"));
const MODE_FOLDER: u32 = 0o040_755;
const MODE_EXECUTABLE: u32 = 0o100_755;

/// Writes the agent as `/init`, and the modules under names that sort in their order. The archive
/// is not compressed, because unpacking would take an emulated guest longer than reading.
pub(crate) fn write(path: &Path, modules: &[PathBuf]) -> io::Result<()> {
    let mut archive = BufWriter::new(File::create(path)?);
    let mut add = |name: &str, mode, content: &[u8]| {
        let length = u32::try_from(content.len()).map_err(io::Error::other)?;
        let mut entry = NewcBuilder::new(name).mode(mode).write(&mut archive, length);
        entry.write_all(content)?;
        entry.finish().map(drop)
    };
    add("init", MODE_EXECUTABLE, AGENT)?;
    add(MODULES_FOLDER, MODE_FOLDER, &[])?;
    for (index, module) in modules.iter().enumerate() {
        let name = module.file_name().unwrap_or_default().display();
        add(&format!("{MODULES_FOLDER}/{index:04}-{name}"), MODE_EXECUTABLE, &fs::read(module)?)?;
    }
    cpio::newc::trailer(archive)?.flush()
}
