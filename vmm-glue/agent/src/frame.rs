use std::io::{self, BufRead};

/// The kind (1 byte), the channel (8) and the payload's length (4), little-endian.
pub const HEADER_BYTES: usize = 13;
pub const PAYLOAD_BYTES_MAX: usize = 128 * 1024;
/// A host that died may have left half a frame in the port. Its successor starts with this many
/// zero bytes: they run past the end of that frame, where they cannot pass for its trailer.
pub const RESET_BYTES: usize = HEADER_BYTES + PAYLOAD_BYTES_MAX + 1;
const TRAILER: u8 = 0xff;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A new connection: the agent kills the commands of the old one and echoes the frame.
    Hello = 1,
    /// Starts the [`crate::Command`] in the payload.
    Run = 2,
    /// Standard input. An empty payload ends it.
    Input = 3,
    Output = 4,
    ErrorOutput = 5,
    /// The receiver has passed on one stream frame, so another may be sent.
    Credit = 6,
    /// The command's last frame. Its one byte is the exit status, as a shell would give it.
    Exit = 7,
    Kill = 8,
    /// Writes the guest's file systems to disk. Echoed when done.
    Sync = 9,
    /// Ends every process and unmounts the root. Echoed only if the root was left clean.
    Shutdown = 10,
    /// Sends the command's process group the signal whose number is the payload's one byte.
    Signal = 11,
    /// Gives the command's terminal the [`crate::Window`] in the payload.
    Resize = 12,
    /// Freezes all commands. After its echo neither side sends until the host's next frame, so the
    /// guest can be saved. If that frame comes on a new connection, the commands are kept.
    /// The echo's one byte is 1 if a mount could not make its writes durable.
    Hold = 13,
    /// Applies the [`crate::Wake`] in the payload and thaws the commands. It follows each `Hello`
    /// and `Hold`. The answer holds the root's [`crate::IMAGE_FILE`].
    Wake = 14,
}

impl Kind {
    fn from_code(code: u8) -> Option<Self> {
        use Kind::*;
        [Hello, Run, Input, Output, ErrorOutput, Credit, Exit, Kill, Sync, Shutdown]
            .into_iter()
            .chain([Signal, Resize, Hold, Wake])
            .find(|kind| *kind as u8 == code)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    pub kind: Kind,
    /// Chosen by the host for each command or request, and never used twice.
    pub channel: u64,
    pub payload: Vec<u8>,
}

impl Frame {
    pub fn empty(kind: Kind, channel: u64) -> Self {
        Self { kind, channel, payload: Vec::new() }
    }

    pub fn encode(&self) -> Vec<u8> {
        let length = (self.payload.len() as u32).to_le_bytes();
        let channel = self.channel.to_le_bytes();
        [&[self.kind as u8][..], &channel, &length, &self.payload, &[TRAILER]].concat()
    }

    /// Reads the next frame, passing over the zero bytes of a reset.
    pub fn read(reader: &mut impl BufRead) -> io::Result<Self> {
        loop {
            let zeros = reader.fill_buf()?.iter().take_while(|byte| **byte == 0).count();
            if zeros == 0 {
                break;
            }
            reader.consume(zeros);
        }
        let mut header = [0; HEADER_BYTES];
        reader.read_exact(&mut header)?;
        let header = Header::parse(header)?;
        let mut body = vec![0; header.body_bytes()];
        reader.read_exact(&mut body)?;
        header.with_body(body)
    }
}

/// The checked start of a frame.
pub struct Header {
    kind: Kind,
    channel: u64,
    payload_bytes: usize,
}

impl Header {
    pub fn parse(bytes: [u8; HEADER_BYTES]) -> io::Result<Self> {
        let [code, channel @ .., a, b, c, d] = bytes;
        let kind = Kind::from_code(code).ok_or_else(|| malformed("is of an unknown kind"))?;
        let payload_bytes = u32::from_le_bytes([a, b, c, d]) as usize;
        if payload_bytes > PAYLOAD_BYTES_MAX {
            return Err(malformed("is too long"));
        }
        Ok(Self { kind, channel: u64::from_le_bytes(channel), payload_bytes })
    }

    /// How many bytes of the frame follow the header.
    pub fn body_bytes(&self) -> usize {
        self.payload_bytes + 1
    }

    pub fn with_body(self, mut body: Vec<u8>) -> io::Result<Frame> {
        if body.pop() != Some(TRAILER) {
            return Err(malformed("was cut short"));
        }
        Ok(Frame { kind: self.kind, channel: self.channel, payload: body })
    }
}

fn malformed(fault: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("a frame {fault}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reset_drops_a_frame_cut_at_any_byte_and_keeps_the_next() {
        let hello = Frame::empty(Kind::Hello, u64::MAX);
        for payload_bytes in [0, 300, PAYLOAD_BYTES_MAX] {
            let payload = vec![TRAILER; payload_bytes];
            let whole = Frame { kind: Kind::Run, channel: 7, payload }.encode();
            for cut in (1..whole.len()).filter(|cut| *cut < 20 || *cut > whole.len() - 5) {
                let bytes = [&whole[..cut], &vec![0; RESET_BYTES], &hello.encode()].concat();
                let mut reader = bytes.as_slice();
                let error = Frame::read(&mut reader).unwrap_err();
                assert_eq!(error.kind(), io::ErrorKind::InvalidData, "cut at {cut}");
                assert_eq!(Frame::read(&mut reader).unwrap(), hello, "cut at {cut}");
            }
        }
    }

    #[test]
    fn an_unknown_kind_or_an_oversized_length_is_refused_from_the_header() {
        assert!(Header::parse([Kind::Output as u8; HEADER_BYTES]).is_err());
        assert!(Header::parse([200, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]).is_err());
    }
}
