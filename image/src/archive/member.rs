//! The framing of a tar stream.
//!
//! The `tar` crate decodes headers here, but its reader is not used: it knows no pax sparse files,
//! and expands the holes of the others.

use std::io::{self, Read};

use tar::{GnuExtSparseHeader, GnuSparseHeader, Header};

use super::malformed;
use super::pax::Records;
use super::sparse::RANGES_MAX;
use crate::root::{Attributes, DeviceNumber, Time};

pub const BLOCK_BYTES: u64 = 512;
const CHECKSUM: std::ops::Range<usize> = 148..156;
/// For a long name or a pax header, which are held in memory.
const EXTENSION_BYTES_MAX: u64 = 16 << 20;

pub struct Member {
    pub header: Header,
    pub path: Vec<u8>,
    pub link: Vec<u8>,
    pub records: Records,
    /// The offsets and lengths, in turn, of a sparse member in GNU's own format.
    pub gnu_map: Vec<u64>,
}

pub struct Members<R> {
    /// Limited to what is left of the present member.
    payload: io::Take<R>,
    padding_bytes: u64,
    global_records: Records,
    is_end_optional: bool,
}

pub fn is_header(block: &[u8]) -> bool {
    if block.len() != BLOCK_BYTES as usize {
        return false;
    }
    let counted = |(index, &byte)| u32::from(if CHECKSUM.contains(&index) { b' ' } else { byte });
    let sum: u32 = block.iter().enumerate().map(counted).sum();
    Header::from_byte_slice(block).cksum().is_ok_and(|stored| stored == sum)
}

impl<R: Read> Members<R> {
    pub fn new(stream: R) -> Self {
        let (payload, global_records) = (stream.take(0), Records::default());
        Self { payload, padding_bytes: 0, global_records, is_end_optional: false }
    }

    /// For a stream that a digest vouches for. Some image builders leave out the closing blocks.
    pub fn with_optional_end(self) -> Self {
        Self { is_end_optional: true, ..self }
    }

    pub fn payload(&mut self) -> &mut io::Take<R> {
        &mut self.payload
    }

    pub fn next(&mut self) -> io::Result<Option<Member>> {
        let mut records = self.global_records.clone();
        let (mut long_path, mut long_link) = (None, None);
        while let Some(header) = self.next_header()? {
            let flag = header.as_old().linkflag[0];
            // Some writers give these a size, or leave it blank, but none gives them data.
            let is_header_only = matches!(flag, b'1'..=b'6' | b'V');
            self.begin_payload(if is_header_only { 0 } else { header.entry_size()? })?;
            match flag {
                b'L' => long_path = Some(self.read_name()?),
                b'K' => long_link = Some(self.read_name()?),
                b'x' | b'X' => records.parse(&self.read_extension()?)?,
                b'g' => {
                    let text = self.read_extension()?;
                    self.global_records.parse(&text)?;
                    records.parse(&text)?;
                }
                // The archive's label.
                b'V' => {}
                _ => {
                    let gnu_map = if flag == b'S' { self.read_map(&header)? } else { Vec::new() };
                    if let Some(size) = records.number("size")?.filter(|_| !is_header_only) {
                        self.begin_payload(size)?;
                    }
                    let path = records.get("GNU.sparse.name").or(records.get("path"));
                    let path = path.map(Vec::from).or(long_path);
                    let path = path.unwrap_or_else(|| header.path_bytes().into_owned());
                    let link = records.get("linkpath").map(Vec::from).or(long_link);
                    let link = link.or(header.link_name_bytes().map(Vec::from)).unwrap_or_default();
                    return Ok(Some(Member { header, path, link, records, gnu_map }));
                }
            }
        }
        Ok(None)
    }

    /// A stream that just stops is an error: it may have been cut between two members.
    fn next_header(&mut self) -> io::Result<Option<Header>> {
        self.payload.set_limit(self.payload.limit() + self.padding_bytes);
        io::copy(&mut self.payload, &mut io::sink())?;
        let mut header = Header::new_old();
        let (first, others) = header.as_mut_bytes().split_at_mut(1);
        if self.payload.get_mut().read(first)? == 0 && self.is_end_optional {
            return Ok(None);
        }
        self.payload.get_mut().read_exact(others)?;
        if is_header(header.as_bytes()) {
            return Ok(Some(header));
        }
        // Reading to the end also makes a decompressor verify its checksum.
        let mut rest = Vec::from(header.as_bytes());
        self.payload.get_mut().take(BLOCK_BYTES).read_to_end(&mut rest)?;
        if rest.iter().any(|&byte| byte != 0) {
            return Err(malformed("a header fails its checksum"));
        }
        io::copy(self.payload.get_mut(), &mut io::sink())?;
        Ok(None)
    }

    fn begin_payload(&mut self, size: u64) -> io::Result<()> {
        let padded = size.checked_next_multiple_of(BLOCK_BYTES);
        self.padding_bytes = padded.ok_or_else(|| malformed("an impossible size"))? - size;
        self.payload.set_limit(size);
        Ok(())
    }

    fn read_extension(&mut self) -> io::Result<Vec<u8>> {
        if self.payload.limit() > EXTENSION_BYTES_MAX {
            return Err(malformed("an extended header of over 16 MiB"));
        }
        let mut bytes = vec![0; self.payload.limit() as usize];
        self.payload.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    fn read_name(&mut self) -> io::Result<Vec<u8>> {
        Ok(self.read_extension()?.into_iter().take_while(|&byte| byte != 0).collect())
    }

    /// The map goes on in blocks after the header, which its size does not count.
    fn read_map(&mut self, header: &Header) -> io::Result<Vec<u64>> {
        let header =
            header.as_gnu().ok_or_else(|| malformed("a sparse member that is not GNU's"))?;
        let mut map = Vec::new();
        let mut add = |slots: &[GnuSparseHeader]| {
            for slot in slots.iter().filter(|slot| !slot.is_empty()) {
                map.extend([slot.offset()?, slot.length()?]);
            }
            if map.len() > 2 * RANGES_MAX { Err(malformed("too many holes")) } else { Ok(()) }
        };
        add(&header.sparse)?;
        let mut is_extended = header.is_extended();
        while is_extended {
            let mut block = GnuExtSparseHeader::new();
            self.payload.get_mut().read_exact(block.as_mut_bytes())?;
            add(block.sparse())?;
            is_extended = block.is_extended();
        }
        Ok(map)
    }
}

impl Member {
    pub fn type_flag(&self) -> u8 {
        self.header.as_old().linkflag[0]
    }

    pub fn device(&self) -> io::Result<DeviceNumber> {
        let numbers = self.header.device_major()?.zip(self.header.device_minor()?);
        let (major, minor) = numbers.ok_or_else(|| malformed("a device without numbers"))?;
        Ok(DeviceNumber { major, minor })
    }

    /// Owners go by number: names mean something else on this machine.
    pub fn attributes(&self) -> io::Result<Attributes> {
        let id = |key, in_header: io::Result<u64>| {
            let id = self.records.number(key)?.map_or(in_header, Ok)?;
            u32::try_from(id).map_err(|_| malformed("an owner beyond 32 bits"))
        };
        let modified = match self.records.time("mtime")? {
            Some(time) => time,
            None => Time { seconds: self.header.mtime()?.cast_signed(), nanoseconds: 0 },
        };
        Ok(Attributes {
            mode: self.header.mode()? as u16 & 0o7777,
            uid: id("uid", self.header.uid())?,
            gid: id("gid", self.header.gid())?,
            modified,
            accessed: self.records.time("atime")?.unwrap_or(modified),
            extended: self.records.extended_attributes(),
        })
    }
}
