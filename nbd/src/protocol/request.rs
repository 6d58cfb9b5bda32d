//! Requests of the transmission phase.

use coppice_device::{DeviceError, check_range};

use super::{Export, Features, PAYLOAD_BYTES_MAX, Violation, field};

/// The size of a request, less a write's data.
pub const REQUEST_BYTES: usize = 28;

const REQUEST_MAGIC: u32 = 0x2560_9513;

const FLAG_FUA: u16 = 1 << 0;
const FLAG_NO_HOLE: u16 = 1 << 1;
const FLAG_DF: u16 = 1 << 2;
const FLAG_REQ_ONE: u16 = 1 << 3;
const FLAG_FAST_ZERO: u16 = 1 << 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    Read,
    Write,
    Disconnect,
    Flush,
    Trim,
    Cache,
    WriteZeroes,
    BlockStatus,
    Unknown,
}

#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub command: Command,
    flags: u16,
    /// The client's name for this request, echoed in the reply.
    pub cookie: u64,
    pub offset: u64,
    pub length: u32,
}

/// Why a request is answered with an error. The connection goes on.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Refusal {
    #[error("this command is not supported")]
    UnknownCommand,
    #[error("a flag is unknown, was not negotiated or does not apply to this command")]
    Flags,
    #[error("select the metadata context base:allocation before asking for block status")]
    NoContext,
    #[error("the length must not be zero")]
    Empty,
    #[error("a read may have at most {PAYLOAD_BYTES_MAX} bytes")]
    ReadTooLong,
    #[error(transparent)]
    Device(#[from] DeviceError),
}

impl Request {
    pub fn parse(header: &[u8; REQUEST_BYTES]) -> Result<Self, Violation> {
        if u32::from_be_bytes(field(header, 0)) != REQUEST_MAGIC {
            return Err(Violation::Magic);
        }
        let command = match u16::from_be_bytes(field(header, 6)) {
            0 => Command::Read,
            1 => Command::Write,
            2 => Command::Disconnect,
            3 => Command::Flush,
            4 => Command::Trim,
            5 => Command::Cache,
            6 => Command::WriteZeroes,
            7 => Command::BlockStatus,
            _ => Command::Unknown,
        };
        let length = u32::from_be_bytes(field(header, 24));
        if command == Command::Write && length > PAYLOAD_BYTES_MAX {
            return Err(Violation::WriteTooLong(length));
        }
        Ok(Self {
            command,
            flags: u16::from_be_bytes(field(header, 4)),
            cookie: u64::from_be_bytes(field(header, 8)),
            offset: u64::from_be_bytes(field(header, 16)),
            length,
        })
    }

    /// How many bytes follow the header, even if the request is refused.
    pub fn payload_bytes(&self) -> usize {
        if self.command == Command::Write { self.length as usize } else { 0 }
    }

    /// Whether a flush must come between the change and its reply.
    pub fn must_be_durable(&self) -> bool {
        self.flags & FLAG_FUA != 0 && self.changes_data()
    }

    pub fn wants_one_extent(&self) -> bool {
        self.flags & FLAG_REQ_ONE != 0
    }

    fn changes_data(&self) -> bool {
        matches!(self.command, Command::Write | Command::Trim | Command::WriteZeroes)
    }

    /// Passes only what the device may be given.
    pub fn check(&self, export: Export<'_>, features: Features) -> Result<(), Refusal> {
        let own_flags = match self.command {
            Command::Unknown => return Err(Refusal::UnknownCommand),
            Command::BlockStatus if !features.block_status => return Err(Refusal::NoContext),
            Command::BlockStatus => FLAG_REQ_ONE,
            // Reads are never fragmented and zeroing is always fast, so these ask for nothing.
            Command::Read if features.structured_replies => FLAG_DF,
            Command::WriteZeroes => FLAG_NO_HOLE | FLAG_FAST_ZERO,
            _ => 0,
        };
        if self.flags & !(FLAG_FUA | own_flags) != 0 {
            return Err(Refusal::Flags);
        }
        match self.command {
            Command::Flush | Command::Disconnect => Ok(()),
            _ if self.changes_data() && export.is_read_only => Err(DeviceError::ReadOnly.into()),
            _ if self.length == 0 => Err(Refusal::Empty),
            Command::Read if self.length > PAYLOAD_BYTES_MAX => Err(Refusal::ReadTooLong),
            _ => Ok(check_range(export.size_bytes, self.offset, self.length.into()).map(drop)?),
        }
    }
}
