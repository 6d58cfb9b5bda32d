use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use bytes::{Buf, BufMut};

const FIXED_NEWSTYLE_NO_ZEROES: u32 = 3;
const OPTION_EXPORT_NAME: u32 = 1;
const REQUEST_MAGIC: u32 = 0x2560_9513;
const SIMPLE_REPLY_MAGIC: u32 = 0x6744_6698;
const EXPORT_READ_ONLY: u16 = 2;

/// A request's flags and type, as they go on the wire.
#[derive(Clone, Copy, Debug)]
#[repr(u32)]
pub enum NbdCommand {
    Read = 0,
    Write = 1,
    Flush = 3,
    Trim = 4,
    WriteZeroes = 6,
    WriteFua = 1 << 16 | 1,
}

/// An NBD client with simple replies. The server's refusal is an error's `raw_os_error`.
pub struct Nbd {
    stream: UnixStream,
    pub size_bytes: u64,
    pub is_read_only: bool,
}

impl Nbd {
    pub fn connect(socket: &Path) -> io::Result<Self> {
        let mut stream = UnixStream::connect(socket)?;
        stream.set_read_timeout(Some(super::PATIENCE))?;
        let mut greeting = [0; 18];
        stream.read_exact(&mut greeting)?;
        assert_eq!(&greeting[..16], b"NBDMAGICIHAVEOPT");
        let mut option = Vec::new();
        option.put_u32(FIXED_NEWSTYLE_NO_ZEROES);
        option.put_slice(b"IHAVEOPT");
        option.put_u32(OPTION_EXPORT_NAME);
        option.put_u32(0);
        stream.write_all(&option)?;
        let mut export = [0; 10];
        stream.read_exact(&mut export)?;
        let mut export = export.as_slice();
        let size_bytes = export.get_u64();
        Ok(Self { stream, size_bytes, is_read_only: export.get_u16() & EXPORT_READ_ONLY != 0 })
    }

    pub fn read(&mut self, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        self.call(NbdCommand::Read, offset, length as u64, &[])?;
        self.receive_data(length)
    }

    pub fn write(&mut self, offset: u64, data: &[u8]) -> io::Result<()> {
        self.call(NbdCommand::Write, offset, data.len() as u64, data)
    }

    pub fn write_fua(&mut self, offset: u64, data: &[u8]) -> io::Result<()> {
        self.call(NbdCommand::WriteFua, offset, data.len() as u64, data)
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.call(NbdCommand::Flush, 0, 0, &[])
    }

    pub fn trim(&mut self, offset: u64, length: u64) -> io::Result<()> {
        self.call(NbdCommand::Trim, offset, length, &[])
    }

    pub fn write_zeroes(&mut self, offset: u64, length: u64) -> io::Result<()> {
        self.call(NbdCommand::WriteZeroes, offset, length, &[])
    }

    fn call(
        &mut self,
        command: NbdCommand,
        offset: u64,
        length: u64,
        data: &[u8],
    ) -> io::Result<()> {
        self.send(command, 0, offset, length, data)?;
        self.receive().map(drop)
    }

    /// Sends a request without waiting for its reply.
    pub fn send(
        &mut self,
        command: NbdCommand,
        cookie: u64,
        offset: u64,
        length: u64,
        data: &[u8],
    ) -> io::Result<()> {
        let mut request = Vec::with_capacity(28 + data.len());
        request.put_u32(REQUEST_MAGIC);
        request.put_u32(command as u32);
        request.put_u64(cookie);
        request.put_u64(offset);
        request.put_u32(length.try_into().unwrap());
        request.put_slice(data);
        self.stream.write_all(&request)
    }

    /// The cookie of the next reply. After a read's, call [`Self::receive_data`].
    pub fn receive(&mut self) -> io::Result<u64> {
        let reply = self.receive_data(16)?;
        let mut reply = reply.as_slice();
        assert_eq!(reply.get_u32(), SIMPLE_REPLY_MAGIC);
        match reply.get_i32() {
            0 => Ok(reply.get_u64()),
            errno => Err(io::Error::from_raw_os_error(errno)),
        }
    }

    pub fn receive_data(&mut self, length: usize) -> io::Result<Vec<u8>> {
        let mut data = vec![0; length];
        self.stream.read_exact(&mut data)?;
        Ok(data)
    }
}
