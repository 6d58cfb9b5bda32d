//! Bounds the chunks of an `aws-chunked` body, each of which s3s holds in memory whole.

use std::io;

use bytes::Bytes;
use futures::{StreamExt, stream};
use http_body_util::StreamBody;
use hyper::body::Frame;
use s3s::{Body, StdError};

pub const SIGNED_CHUNK_BYTES_MAX: u64 = 8 << 20;
const LINE_BYTES_MAX: usize = 256;

enum State {
    /// The line that starts a chunk.
    Size(Vec<u8>),
    /// With how much is left.
    Data(u64),
    LineEnd(u64),
    Trailers,
}

/// A chunk that is signed is refused if it is too long. One that is not is passed on in the pieces
/// in which it arrives, since some clients send a whole object as one.
struct Framing {
    is_signed: bool,
    state: State,
}

fn malformed(message: &str) -> StdError {
    io::Error::new(io::ErrorKind::InvalidData, message).into()
}

impl Framing {
    fn feed(&mut self, mut input: Bytes) -> Result<Vec<Bytes>, StdError> {
        let mut output = Vec::new();
        while !input.is_empty() {
            match &mut self.state {
                State::Size(line) => {
                    let end = memchr::memchr(b'\n', &input).map(|index| index + 1);
                    line.extend(input.split_to(end.unwrap_or(input.len()).min(LINE_BYTES_MAX + 1)));
                    if line.len() > LINE_BYTES_MAX {
                        return Err(malformed("a chunk's header is too long"));
                    }
                    if end.is_some() {
                        let line = std::mem::take(line);
                        let size = self.size_in(&line)?;
                        output.extend((self.is_signed || size == 0).then(|| line.into()));
                        self.state = if size == 0 { State::Trailers } else { State::Data(size) };
                    }
                }
                State::Data(left) => {
                    let data = input.split_to((input.len() as u64).min(*left) as usize);
                    *left -= data.len() as u64;
                    if *left == 0 {
                        self.state = State::LineEnd(2);
                    }
                    match self.is_signed {
                        true => output.push(data),
                        false => output.extend([
                            format!("{:x}\r\n", data.len()).into(),
                            data,
                            "\r\n".into(),
                        ]),
                    }
                }
                State::LineEnd(left) => {
                    let byte = input.split_to(1);
                    *left -= 1;
                    if byte[0] != if *left == 0 { b'\n' } else { b'\r' } {
                        return Err(malformed("a chunk is longer than its header says"));
                    }
                    if *left == 0 {
                        self.state = State::Size(Vec::new());
                    }
                    output.extend(self.is_signed.then_some(byte));
                }
                State::Trailers => output.push(std::mem::take(&mut input)),
            }
        }
        Ok(output)
    }

    fn size_in(&self, line: &[u8]) -> Result<u64, StdError> {
        let digits = line.split(|byte| matches!(byte, b';' | b'\r')).next().unwrap_or_default();
        let digits =
            str::from_utf8(digits).ok().filter(|it| it.bytes().all(|b| b.is_ascii_hexdigit()));
        // s3s reads eight digits, and would take a longer number for another.
        let digits = digits.filter(|digits| !self.is_signed || digits.len() <= 8);
        match digits.and_then(|digits| u64::from_str_radix(digits, 16).ok()) {
            Some(size) if self.is_signed && size > SIGNED_CHUNK_BYTES_MAX => {
                Err(malformed("a signed chunk may have 8 MiB: send smaller ones"))
            }
            size => size.ok_or_else(|| malformed("a chunk's size is malformed")),
        }
    }
}

pub fn bounded(body: Body, is_signed: bool) -> Body {
    let mut framing = Framing { is_signed, state: State::Size(Vec::new()) };
    let frames = body.flat_map(move |input| {
        stream::iter(match input.and_then(|input| framing.feed(input)) {
            Ok(pieces) => pieces.into_iter().map(|piece| Ok(Frame::data(piece))).collect(),
            Err(error) => vec![Err(error)],
        })
    });
    Body::http_body_unsync::<StreamBody<_>>(StreamBody::new(frames))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reframe(is_signed: bool, input: &[u8], step: usize) -> Result<Vec<u8>, StdError> {
        let (mut framing, mut output) =
            (Framing { is_signed, state: State::Size(Vec::new()) }, Vec::new());
        for piece in input.chunks(step) {
            output.extend(framing.feed(Bytes::copy_from_slice(piece))?.concat());
        }
        Ok(output)
    }

    #[test]
    fn signed_chunks_pass_unchanged_however_they_arrive() {
        let body = b"5;chunk-signature=a\r\nhello\r\n0;chunk-signature=b\r\n\r\n";
        for step in 1..body.len() {
            assert_eq!(reframe(true, body, step).unwrap(), body);
        }
    }

    #[test]
    fn an_unsigned_chunk_of_any_size_is_cut_up() {
        assert_eq!(reframe(false, b"140000000\r\nabcd", 13).unwrap(), b"2\r\nab\r\n2\r\ncd\r\n");
    }

    #[test]
    fn long_and_malformed_chunks_are_refused() {
        let long_line = [b'0'; 300];
        for body in [&b"800001;x\r\n"[..], b"ffffffff\r\n", b"+1\r\n", b"1\r\nab\r\n", &long_line] {
            assert!(reframe(true, body, 7).is_err(), "{}", body.escape_ascii());
        }
    }
}
