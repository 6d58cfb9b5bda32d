//! A scripted client. It shares no code with the server, and can break every rule.

use std::collections::HashMap;
use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use crate::fixture::PATIENCE;

pub const READ: u16 = 0;
pub const WRITE: u16 = 1;
pub const DISCONNECT: u16 = 2;
pub const FLUSH: u16 = 3;
pub const TRIM: u16 = 4;
pub const CACHE: u16 = 5;
pub const WRITE_ZEROES: u16 = 6;
pub const BLOCK_STATUS: u16 = 7;

pub const FUA: u16 = 1;
pub const NO_HOLE: u16 = 2;
pub const DF: u16 = 4;
pub const REQ_ONE: u16 = 8;
pub const FAST_ZERO: u16 = 16;

pub const OPT_GO: u32 = 7;
pub const OPT_STRUCTURED_REPLY: u32 = 8;
pub const OPT_SET_META_CONTEXT: u32 = 10;
pub const ACK: u32 = 1;

/// A reply's data, or its error number.
pub type Outcome = Result<Vec<u8>, u32>;

pub struct Client {
    pub stream: UnixStream,
    /// The offset and length of each read, by cookie.
    reads: HashMap<u64, (u64, usize)>,
    last_cookie: u64,
}

pub fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u32).to_be_bytes(), text.as_bytes()].concat()
}

/// The data of INFO or GO.
pub fn export_query(name: &str) -> Vec<u8> {
    [string(name), vec![0, 0]].concat()
}

pub fn context_query(name: &str, queries: &[&str]) -> Vec<u8> {
    let count = (queries.len() as u32).to_be_bytes().to_vec();
    [string(name), count, queries.iter().flat_map(|query| string(query)).collect()].concat()
}

impl Client {
    pub fn open(socket: &Path) -> Self {
        let stream = UnixStream::connect(socket).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        Self { stream, reads: HashMap::new(), last_cookie: 0 }
    }

    pub fn connect_with_flags(socket: &Path, flags: u32) -> Self {
        let mut client = Self::open(socket);
        assert_eq!(client.bytes(18), b"NBDMAGICIHAVEOPT\0\x03");
        client.send(&flags.to_be_bytes());
        client
    }

    pub fn connect(socket: &Path) -> Self {
        Self::connect_with_flags(socket, 3)
    }

    pub fn negotiate_all(mut self) -> Self {
        assert_eq!(self.verdict(OPT_STRUCTURED_REPLY, &[]), ACK);
        let query = context_query("", &["base:allocation"]);
        assert_eq!(self.verdict(OPT_SET_META_CONTEXT, &query), ACK);
        self.go()
    }

    pub fn go(mut self) -> Self {
        assert_eq!(self.verdict(OPT_GO, &export_query("")), ACK);
        self
    }

    pub fn send(&mut self, bytes: &[u8]) {
        self.stream.write_all(bytes).unwrap();
    }

    pub fn bytes(&mut self, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.stream.read_exact(&mut bytes).unwrap();
        bytes
    }

    pub fn number(&mut self, width_bytes: usize) -> u64 {
        self.bytes(width_bytes).iter().fold(0, |number, &byte| number << 8 | u64::from(byte))
    }

    /// Reads to the end of the stream, and fails if the server keeps it open.
    pub fn expect_end(&mut self) -> Vec<u8> {
        let mut rest = Vec::new();
        if let Err(error) = self.stream.read_to_end(&mut rest) {
            assert_eq!(error.kind(), ErrorKind::ConnectionReset);
        }
        rest
    }

    pub fn send_option(&mut self, option: u32, data: &[u8]) {
        let length = (data.len() as u32).to_be_bytes();
        self.send(&[b"IHAVEOPT", &option.to_be_bytes()[..], &length, data].concat());
    }

    /// The type and data of each reply, up to the final one.
    pub fn option(&mut self, option: u32, data: &[u8]) -> Vec<(u32, Vec<u8>)> {
        self.send_option(option, data);
        let mut replies = Vec::new();
        loop {
            assert_eq!((self.number(8), self.number(4)), (0x3e889045565a9, option.into()));
            let (kind, length) = (self.number(4) as u32, self.number(4));
            replies.push((kind, self.bytes(length as usize)));
            if kind == ACK || kind >> 31 == 1 {
                return replies;
            }
        }
    }

    pub fn verdict(&mut self, option: u32, data: &[u8]) -> u32 {
        self.option(option, data).pop().unwrap().0
    }

    /// A request's header. Cookies count from 1.
    pub fn header(&mut self, command: u16, flags: u16, offset: usize, length: usize) -> Vec<u8> {
        self.last_cookie += 1;
        if command == READ {
            self.reads.insert(self.last_cookie, (offset as u64, length));
        }
        let start = 0x2560_9513 << 32 | u64::from(flags) << 16 | u64::from(command);
        let words = [start, self.last_cookie, offset as u64].map(u64::to_be_bytes);
        [words.as_flattened(), &(length as u32).to_be_bytes()].concat()
    }

    pub fn write_message(&mut self, flags: u16, offset: usize, data: &[u8]) -> Vec<u8> {
        [&self.header(WRITE, flags, offset, data.len()), data].concat()
    }

    pub fn submit(&mut self, command: u16, flags: u16, offset: usize, length: usize) -> u64 {
        let header = self.header(command, flags, offset, length);
        self.send(&header);
        self.last_cookie
    }

    pub fn reply(&mut self) -> (u64, Outcome) {
        let (magic, word, cookie) = (self.number(4), self.number(4) as u32, self.number(8));
        let read = self.reads.remove(&cookie);
        if magic == 0x6744_6698 {
            let length = read.map_or(0, |(_, length)| length);
            return (cookie, if word == 0 { Ok(self.bytes(length)) } else { Err(word) });
        }
        assert_eq!((magic, word >> 16), (0x668e_33ef, 1), "a final chunk");
        let length = self.number(4) as usize;
        let outcome = match word as u16 {
            1 => {
                assert_eq!(Some((self.number(8), length - 8)), read);
                Ok(self.bytes(length - 8))
            }
            5 => Ok(self.bytes(length).split_off(4)),
            kind => {
                let (code, message_bytes) = (self.number(4), self.number(2) as usize);
                assert_eq!((kind, message_bytes), (0x8001, length - 6));
                assert!(!String::from_utf8(self.bytes(message_bytes)).unwrap().is_empty());
                Err(code as u32)
            }
        };
        (cookie, outcome)
    }

    /// The next `count` replies, in the order of their requests.
    pub fn replies(&mut self, count: usize) -> Vec<Outcome> {
        let mut replies: Vec<_> = (0..count).map(|_| self.reply()).collect();
        replies.sort_by_key(|&(cookie, _)| cookie);
        replies.into_iter().map(|(_, outcome)| outcome).collect()
    }

    pub fn call(&mut self, command: u16, flags: u16, offset: usize, length: usize) -> Outcome {
        self.submit(command, flags, offset, length);
        self.last_reply()
    }

    pub fn write(&mut self, flags: u16, offset: usize, data: &[u8]) -> Outcome {
        let message = self.write_message(flags, offset, data);
        self.send(&message);
        self.last_reply()
    }

    fn last_reply(&mut self) -> Outcome {
        let (cookie, outcome) = self.reply();
        assert_eq!(cookie, self.last_cookie);
        outcome
    }
}
