//! The fixed newstyle handshake.

mod guarded;
#[cfg(test)]
mod guarded_tests;

use coppice_device::{BLOCK_BYTES, SECTOR_BYTES};

pub use self::guarded::{GuardedNegotiation, Screened, TlsState};
use super::{
    ALLOCATION_CONTEXT_ID, Export, Features, OPTION_BYTES_MAX, PAYLOAD_BYTES_MAX, Violation, field,
};

/// The server's first words: two magic numbers, then the flags FIXED_NEWSTYLE and NO_ZEROES.
pub const GREETING: &[u8] = b"NBDMAGICIHAVEOPT\x00\x03";
pub const OPTION_HEADER_BYTES: usize = 16;

const OPTION_REPLY_MAGIC: u64 = 0x0003_e889_0455_65a9;
const CLIENT_FIXED_NEWSTYLE: u32 = 1 << 0;
const CLIENT_NO_ZEROES: u32 = 1 << 1;

const OPT_EXPORT_NAME: u32 = 1;
const OPT_ABORT: u32 = 2;
const OPT_LIST: u32 = 3;
const OPT_STARTTLS: u32 = 5;
const OPT_INFO: u32 = 6;
const OPT_GO: u32 = 7;
const OPT_STRUCTURED_REPLY: u32 = 8;
const OPT_LIST_META_CONTEXT: u32 = 9;
const OPT_SET_META_CONTEXT: u32 = 10;

const REP_ACK: u32 = 1;
const REP_SERVER: u32 = 2;
const REP_INFO: u32 = 3;
const REP_META_CONTEXT: u32 = 4;

const INFO_EXPORT: [u8; 2] = 0u16.to_be_bytes();
const INFO_NAME: [u8; 2] = 1u16.to_be_bytes();
const INFO_BLOCK_SIZE: [u8; 2] = 3u16.to_be_bytes();

const FLAG_HAS_FLAGS: u16 = 1 << 0;
const FLAG_READ_ONLY: u16 = 1 << 1;
const FLAG_SEND_FLUSH: u16 = 1 << 2;
const FLAG_SEND_FUA: u16 = 1 << 3;
const FLAG_SEND_TRIM: u16 = 1 << 5;
const FLAG_SEND_WRITE_ZEROES: u16 = 1 << 6;
const FLAG_SEND_DF: u16 = 1 << 7;
const FLAG_CAN_MULTI_CONN: u16 = 1 << 8;
const FLAG_SEND_CACHE: u16 = 1 << 10;
const FLAG_SEND_FAST_ZERO: u16 = 1 << 11;

const ALLOCATION_CONTEXT: &[u8] = b"base:allocation";

#[derive(Clone, Copy, Debug)]
pub struct OptionHeader {
    pub option: u32,
    pub data_bytes: u32,
}

impl OptionHeader {
    pub fn parse(header: &[u8; OPTION_HEADER_BYTES]) -> Result<Self, Violation> {
        if !header.starts_with(b"IHAVEOPT") {
            return Err(Violation::Magic);
        }
        let data_bytes = u32::from_be_bytes(field(header, 12));
        if data_bytes > OPTION_BYTES_MAX {
            return Err(Violation::OptionTooLong(data_bytes));
        }
        Ok(Self { option: u32::from_be_bytes(field(header, 8)), data_bytes })
    }
}

/// What follows the answer to an option.
#[derive(Clone, Copy, Debug)]
pub enum Next {
    Option,
    Transmission(Features),
    Close,
}

/// An option that is answered with an error, after which the handshake goes on.
#[derive(Clone, Debug, thiserror::Error)]
enum Rejection {
    #[error("this option is not supported")]
    Unsupported,
    #[error("the option's data does not match its length")]
    Malformed,
    #[error("negotiate structured replies first")]
    NeedsStructuredReplies,
    #[error("no such export: give the volume's name, or none")]
    UnknownExport,
    #[error("this address needs TLS: connect with nbds://")]
    NeedsTls,
    #[error("TLS is already in use")]
    TlsTwice,
    #[error("{0}")]
    Policy(String),
}

impl Rejection {
    fn reply_type(&self) -> u32 {
        let number = match self {
            Self::Unsupported => 1,
            Self::Policy(_) => 2,
            Self::Malformed | Self::NeedsStructuredReplies | Self::TlsTwice => 3,
            Self::NeedsTls => 5,
            Self::UnknownExport => 6,
        };
        1 << 31 | number
    }
}

/// The server's side of one handshake.
#[derive(Debug)]
pub struct Negotiation {
    omit_padding: bool,
    /// False if the caller finds each export by the name that the client gave.
    checks_names: bool,
    offers_multi_conn: bool,
    features: Features,
}

impl Negotiation {
    /// Starts from the client's answer to [`GREETING`].
    pub fn new(client_flags: [u8; 4]) -> Result<Self, Violation> {
        let flags = u32::from_be_bytes(client_flags);
        if flags & !(CLIENT_FIXED_NEWSTYLE | CLIENT_NO_ZEROES) != 0 {
            return Err(Violation::ClientFlags(flags));
        }
        Ok(Self {
            omit_padding: flags & CLIENT_NO_ZEROES != 0,
            checks_names: true,
            offers_multi_conn: true,
            features: Features::default(),
        })
    }

    /// The bytes that answer one option, and what follows them.
    pub fn answer(
        &mut self,
        option: u32,
        data: &[u8],
        export: Export<'_>,
    ) -> Result<(Vec<u8>, Next), Violation> {
        if option == OPT_EXPORT_NAME {
            self.check_name(data, export).map_err(|_| Violation::UnknownExport)?;
            let mut answer = self.size_and_flags(export);
            answer.resize(answer.len() + if self.omit_padding { 0 } else { 124 }, 0);
            return Ok((answer, Next::Transmission(self.features)));
        }
        let mut replies = Replies { option, bytes: Vec::new() };
        let outcome = self.apply(Fields(data), export, &mut replies);
        Ok(replies.finish(outcome))
    }

    fn apply(
        &mut self,
        fields: Fields<'_>,
        export: Export<'_>,
        replies: &mut Replies,
    ) -> Result<Next, Rejection> {
        match replies.option {
            OPT_ABORT => return Ok(Next::Close),
            OPT_LIST => {
                fields.finish()?;
                let name = export.name.as_bytes();
                replies.add(REP_SERVER, &[&(name.len() as u32).to_be_bytes(), name]);
            }
            OPT_INFO => self.describe(fields, export, replies)?,
            OPT_GO => {
                self.describe(fields, export, replies)?;
                return Ok(Next::Transmission(self.features));
            }
            OPT_STRUCTURED_REPLY => {
                fields.finish()?;
                self.features.structured_replies = true;
            }
            OPT_LIST_META_CONTEXT | OPT_SET_META_CONTEXT => {
                self.match_contexts(fields, export, replies)?;
            }
            _ => return Err(Rejection::Unsupported),
        }
        Ok(Next::Option)
    }

    fn describe(
        &self,
        mut fields: Fields<'_>,
        export: Export<'_>,
        replies: &mut Replies,
    ) -> Result<(), Rejection> {
        let name = fields.string()?;
        let mut wants_name = false;
        for _ in 0..u16::from_be_bytes(fields.array()?) {
            wants_name |= fields.array()? == INFO_NAME;
        }
        fields.finish()?;
        self.check_name(name, export)?;
        replies.add(REP_INFO, &[&INFO_EXPORT, &self.size_and_flags(export)]);
        if wants_name {
            replies.add(REP_INFO, &[&INFO_NAME, export.name.as_bytes()]);
        }
        let sizes = [SECTOR_BYTES as u32, BLOCK_BYTES as u32, PAYLOAD_BYTES_MAX];
        replies.add(REP_INFO, &[&INFO_BLOCK_SIZE, sizes.map(u32::to_be_bytes).as_flattened()]);
        Ok(())
    }

    fn match_contexts(
        &mut self,
        mut fields: Fields<'_>,
        export: Export<'_>,
        replies: &mut Replies,
    ) -> Result<(), Rejection> {
        let is_listing = replies.option == OPT_LIST_META_CONTEXT;
        if !is_listing {
            // Even a selection that fails replaces the one before it.
            self.features.block_status = false;
            if !self.features.structured_replies {
                return Err(Rejection::NeedsStructuredReplies);
            }
        }
        let name = fields.string()?;
        let query_count = u32::from_be_bytes(fields.array()?);
        let mut matches = is_listing && query_count == 0;
        for _ in 0..query_count {
            let query = fields.string()?;
            matches |= query == ALLOCATION_CONTEXT || (is_listing && query == b"base:");
        }
        fields.finish()?;
        self.check_name(name, export)?;
        if matches {
            let id = if is_listing { 0 } else { ALLOCATION_CONTEXT_ID };
            replies.add(REP_META_CONTEXT, &[&id.to_be_bytes(), ALLOCATION_CONTEXT]);
            self.features.block_status |= !is_listing;
        }
        Ok(())
    }

    fn size_and_flags(&self, export: Export<'_>) -> Vec<u8> {
        let mut flags = FLAG_HAS_FLAGS | FLAG_SEND_FLUSH | FLAG_SEND_FUA | FLAG_SEND_CACHE;
        if self.offers_multi_conn {
            flags |= FLAG_CAN_MULTI_CONN;
        }
        if export.is_read_only {
            flags |= FLAG_READ_ONLY;
        } else {
            flags |= FLAG_SEND_TRIM | FLAG_SEND_WRITE_ZEROES | FLAG_SEND_FAST_ZERO;
        }
        if self.features.structured_replies {
            flags |= FLAG_SEND_DF;
        }
        [&export.size_bytes.to_be_bytes()[..], &flags.to_be_bytes()].concat()
    }

    fn check_name(&self, name: &[u8], export: Export<'_>) -> Result<(), Rejection> {
        let is_known = !self.checks_names || name.is_empty() || name == export.name.as_bytes();
        is_known.then_some(()).ok_or(Rejection::UnknownExport)
    }
}

/// The unread part of an option's data.
struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn array<const N: usize>(&mut self) -> Result<[u8; N], Rejection> {
        self.0.split_off(..N).map(|bytes| field(bytes, 0)).ok_or(Rejection::Malformed)
    }

    fn string(&mut self) -> Result<&'a [u8], Rejection> {
        let length = u32::from_be_bytes(self.array()?) as usize;
        self.0.split_off(..length).ok_or(Rejection::Malformed)
    }

    fn finish(self) -> Result<(), Rejection> {
        self.0.is_empty().then_some(()).ok_or(Rejection::Malformed)
    }
}

/// The replies to one option.
struct Replies {
    option: u32,
    bytes: Vec<u8>,
}

impl Replies {
    fn finish(mut self, outcome: Result<Next, Rejection>) -> (Vec<u8>, Next) {
        match &outcome {
            Ok(_) => self.add(REP_ACK, &[]),
            Err(why) => self.add(why.reply_type(), &[why.to_string().as_bytes()]),
        }
        (self.bytes, outcome.unwrap_or(Next::Option))
    }

    fn add(&mut self, reply_type: u32, parts: &[&[u8]]) {
        let data = parts.concat();
        self.bytes.extend(OPTION_REPLY_MAGIC.to_be_bytes());
        let header = [self.option, reply_type, data.len() as u32];
        self.bytes.extend(header.map(u32::to_be_bytes).as_flattened());
        self.bytes.extend(data);
    }
}
