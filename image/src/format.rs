//! Tells what a source is by its content, so that no known format is ever taken for a raw disk.

use std::fs::File;
use std::io::{self, BufReader, Cursor, Read};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::Path;

use crate::root::Root;
use crate::{Error, Result, archive};

const HEAD_BYTES: usize = 512;
const READ_BUFFER_BYTES: usize = 128 << 10;
/// The largest window that `zstd --long` uses.
const ZSTD_WINDOW_LOG_MAX: u32 = 31;

/// Offset and magic, and the format's name in qemu-img.
const VM_FORMATS: &[(usize, &[u8], &str)] = &[
    (0, b"QFI\xfb\0\0\0\x01", "qcow"),
    (0, b"QFI\xfb", "qcow2"),
    (0, b"QED\0", "qed"),
    (0, b"KDMV", "vmdk"),
    (0, b"COWD", "vmdk"),
    (0, b"# Disk DescriptorFile", "vmdk"),
    (0, b"vhdxfile", "vhdx"),
    (0, b"conectix", "vpc"),
    (0x40, b"\x7f\x10\xda\xbe", "vdi"),
    (0, b"WithoutFreeSpace", "parallels"),
    (0, b"WithouFreSpacExt", "parallels"),
    (0, b"Bochs Virtual HD Image", "bochs"),
    (0, b"#!/bin/sh\n#V2.0 Format", "cloop"),
];

/// The same for formats that only their last sector gives away.
const VM_FOOTERS: &[(usize, &[u8], &str)] =
    &[(0, b"conectix", "vpc"), (0, b"koly\0\0\0\x04", "dmg")];

/// Magic, what it means, and the command that unpacks it.
const PACKED_FORMATS: &[(&[u8], &str, &str)] = &[
    (b"BZh", "compressed with bzip2", "bunzip2 -k"),
    (b"\x04\x22\x4d\x18", "compressed with lz4", "lz4 -d"),
    (b"LZIP\x01", "compressed with lzip", "lzip -dk"),
    (b"\x89LZO\0", "compressed with lzop", "lzop -d"),
    (b"\x5d\0\0\x80\0", "compressed with lzma", "unlzma -k"),
    (b"PK\x03\x04", "a zip archive", "unzip"),
    (b"7z\xbc\xaf\x27\x1c", "a 7z archive", "7z x"),
    (b"Rar!\x1a\x07", "a rar archive", "unrar x"),
    (b"07070", "a cpio archive", "cpio -idm -F"),
    (b"\x3a\xff\x26\xed", "an Android sparse image", "simg2img"),
];

const DISK_EXTENSIONS: [&str; 7] = [".raw", ".img", ".qcow2", ".vmdk", ".vhd", ".vhdx", ".vdi"];

pub enum Format<'a> {
    Directory,
    Raw,
    /// The archive from its first byte, decompressed.
    Tar(Box<dyn Read + 'a>),
}

impl<'a> Format<'a> {
    pub fn detect(path: &Path, file: &'a File) -> Result<Self> {
        let metadata = file.metadata().map_err(Error::reading(path))?;
        if metadata.is_dir() {
            return Ok(Self::Directory);
        }
        let stream = BufReader::with_capacity(READ_BUFFER_BYTES, file);
        let (head, stream) = peek(stream).map_err(Error::reading(path))?;
        if head.is_empty() {
            return Err(Error::Empty(path.to_owned()));
        }
        // First, because a member's name can look like any magic.
        if archive::is_header(&head) {
            return Ok(Self::Tar(stream));
        }
        let decoder = decompress(&head, stream).map_err(Error::reading(path))?;
        if let (Some(tool), stream) = decoder {
            let (head, stream) = peek(stream).map_err(Error::reading(path))?;
            if archive::is_header(&head) {
                return Ok(Self::Tar(stream));
            }
            let command = format!("{tool} -dc {} > disk.img", quote(path));
            let format = format!("compressed with {tool} and holds no tar file");
            return Err(convert_first(path, &format, &command));
        }
        if let Some((_, format, tool)) = PACKED_FORMATS.iter().find(|row| head.starts_with(row.0)) {
            return Err(convert_first(path, format, &format!("{tool} {}", quote(path))));
        }
        refuse_vm_format(path, &head, VM_FORMATS)?;
        if let Some(offset) = metadata.len().checked_sub(HEAD_BYTES as u64) {
            let mut footer = [0; HEAD_BYTES];
            file.read_exact_at(&mut footer, offset).map_err(Error::reading(path))?;
            refuse_vm_format(path, &footer, VM_FOOTERS)?;
        }
        if !metadata.is_file() && !metadata.file_type().is_block_device() {
            let way_out = "save a raw image to a file, and import that";
            return Err(unsupported(path, "a stream that holds no tar file", way_out));
        }
        Ok(Self::Raw)
    }
}

/// A stream that is known to hold a tar file, decompressed if need be.
pub fn open_tar<'a>(stream: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let (head, stream) = peek(BufReader::with_capacity(READ_BUFFER_BYTES, stream))?;
    if archive::is_header(&head) { Ok(stream) } else { Ok(decompress(&head, stream)?.1) }
}

/// A stream's first bytes, and the stream with them put back.
fn peek<'a>(mut stream: impl Read + 'a) -> io::Result<(Vec<u8>, Box<dyn Read + 'a>)> {
    let mut head = Vec::new();
    stream.by_ref().take(HEAD_BYTES as u64).read_to_end(&mut head)?;
    Ok((head.clone(), Box::new(Cursor::new(head).chain(stream))))
}

/// The stream's contents, and the tool that they were compressed with, if any. Each decoder reads on
/// through concatenated streams, which parallel compressors write.
fn decompress<'a>(
    head: &[u8],
    stream: Box<dyn Read + 'a>,
) -> io::Result<(Option<&'static str>, Box<dyn Read + 'a>)> {
    let (tool, decoder): (_, Box<dyn Read>) = match head {
        [0x1f, 0x8b, 8, ..] => ("gzip", Box::new(flate2::read::MultiGzDecoder::new(stream))),
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => {
            ("xz", Box::new(liblzma::read::XzDecoder::new_multi_decoder(stream)))
        }
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            let mut decoder = zstd::Decoder::new(stream)?;
            decoder.window_log_max(ZSTD_WINDOW_LOG_MAX)?;
            ("zstd", Box::new(decoder))
        }
        _ => return Ok((None, stream)),
    };
    Ok((Some(tool), Box::new(BufReader::with_capacity(READ_BUFFER_BYTES, decoder))))
}

fn refuse_vm_format(path: &Path, sector: &[u8], formats: &[(usize, &[u8], &str)]) -> Result<()> {
    let has = |offset, magic| sector.get(offset..).is_some_and(|at: &[u8]| at.starts_with(magic));
    let Some((.., name)) = formats.iter().find(|(offset, magic, _)| has(*offset, magic)) else {
        return Ok(());
    };
    let command = format!("qemu-img convert -f {name} -O raw {} disk.raw", quote(path));
    Err(convert_first(path, &format!("a {name} image"), &command))
}

/// Cloud images and OVA files are tar files that hold a disk and no directory.
pub fn refuse_archived_disk(path: &Path, root: &Root) -> Result<()> {
    let is_disk = |name: &&[u8]| DISK_EXTENSIONS.iter().any(|end| name.ends_with(end.as_bytes()));
    let Some(disk) = root.names_if_flat().into_iter().find(is_disk) else { return Ok(()) };
    let format = format!("a tar file of the disk image {:?}", String::from_utf8_lossy(disk));
    Err(convert_first(path, &format, &format!("tar -xSf {}", quote(path))))
}

fn convert_first(path: &Path, format: &str, command: &str) -> Error {
    unsupported(path, format, &format!("run `{command}` and import the result"))
}

fn unsupported(path: &Path, format: &str, way_out: &str) -> Error {
    Error::Unsupported { path: path.to_owned(), format: format.into(), way_out: way_out.into() }
}

/// A path as a shell takes it. One that could be opened has no NUL, which is all that fails here.
fn quote(path: &Path) -> String {
    let path = Path::new(".").join(path);
    shlex::try_quote(&path.to_string_lossy()).unwrap_or_default().into_owned()
}
