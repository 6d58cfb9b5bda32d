//! Replies of the transmission phase. Each is a single chunk.

use coppice_device::{Allocation, DeviceError};
use smallvec::SmallVec;

use super::{ALLOCATION_CONTEXT_ID, Command, Features, Refusal, Request};

const SIMPLE_MAGIC: u32 = 0x6744_6698;
const STRUCTURED_MAGIC: u32 = 0x668e_33ef;
const FLAG_DONE: u16 = 1;

const TYPE_OFFSET_DATA: u16 = 1;
const TYPE_BLOCK_STATUS: u16 = 5;
const TYPE_ERROR: u16 = 1 << 15 | 1;

const STATE_HOLE: u32 = 1 << 0;
const STATE_ZERO: u32 = 1 << 1;

const EPERM: u32 = 1;
const EIO: u32 = 5;
const EINVAL: u32 = 22;
const ENOSPC: u32 = 28;

/// All of a reply that comes before its data.
pub(crate) struct ReplyHeader(SmallVec<[u8; 32]>);

impl ReplyHeader {
    pub fn success(request: &Request, features: Features, data_bytes: usize) -> Self {
        match request.command {
            Command::Read if features.structured_replies => {
                Self::chunk(request, TYPE_OFFSET_DATA, &request.offset.to_be_bytes(), data_bytes)
            }
            Command::BlockStatus => {
                let context = ALLOCATION_CONTEXT_ID.to_be_bytes();
                Self::chunk(request, TYPE_BLOCK_STATUS, &context, data_bytes)
            }
            _ => Self::simple(request, 0),
        }
    }

    pub fn failure(request: &Request, features: Features, refusal: &Refusal) -> Self {
        let code = error_code(request.command, refusal);
        if !features.structured_replies {
            return Self::simple(request, code);
        }
        let message = match refusal {
            // The cause may name the host's files, which are none of a client's business.
            Refusal::Device(DeviceError::Io(_)) => "the volume failed: see the host's log".into(),
            _ => refusal.to_string(),
        };
        let message_bytes = (message.len() as u16).to_be_bytes();
        let fields = [&code.to_be_bytes()[..], &message_bytes, message.as_bytes()].concat();
        Self::chunk(request, TYPE_ERROR, &fields, 0)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    fn simple(request: &Request, code: u32) -> Self {
        Self::join(&[
            &SIMPLE_MAGIC.to_be_bytes(),
            &code.to_be_bytes(),
            &request.cookie.to_be_bytes(),
        ])
    }

    fn chunk(request: &Request, chunk_type: u16, fields: &[u8], data_bytes: usize) -> Self {
        Self::join(&[
            &STRUCTURED_MAGIC.to_be_bytes(),
            &FLAG_DONE.to_be_bytes(),
            &chunk_type.to_be_bytes(),
            &request.cookie.to_be_bytes(),
            &((fields.len() + data_bytes) as u32).to_be_bytes(),
            fields,
        ])
    }

    fn join(parts: &[&[u8]]) -> Self {
        let mut bytes = SmallVec::new();
        parts.iter().for_each(|part| bytes.extend_from_slice(part));
        Self(bytes)
    }
}

fn error_code(command: Command, refusal: &Refusal) -> u32 {
    match (refusal, command) {
        (Refusal::Device(DeviceError::OutOfRange), Command::Write | Command::WriteZeroes)
        | (Refusal::Device(DeviceError::NoSpace), _) => ENOSPC,
        (Refusal::Device(DeviceError::ReadOnly), _) => EPERM,
        (Refusal::Device(DeviceError::Io(_)), _) => EIO,
        _ => EINVAL,
    }
}

/// Fills `descriptors` with a block status reply's data. The stretches lie within one request, so
/// each length fits in 32 bits.
pub(crate) fn encode_allocations(allocations: &[Allocation], descriptors: &mut [[u8; 8]]) {
    for (allocation, descriptor) in allocations.iter().zip(descriptors) {
        let state = if allocation.is_data { 0 } else { STATE_HOLE | STATE_ZERO };
        *descriptor = (allocation.length << 32 | u64::from(state)).to_be_bytes();
    }
}
