//! A message on the wire: the version, the head's length and the body's length, each as four
//! big-endian bytes, then the head and the body.

use std::io::{self, ErrorKind, IoSlice};

use coppice_network::{MESSAGE_BYTES_MAX, Message};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

const VERSION: u32 = 1;

/// A message that is small enough to send.
pub struct Frame<'a> {
    header: [[u8; 4]; 3],
    message: &'a Message,
}

impl<'a> Frame<'a> {
    pub fn new(message: &'a Message) -> io::Result<Self> {
        let (head_bytes, body_bytes) =
            (message.head.len(), message.body.iter().map(|part| part.len()).sum::<usize>());
        check_size(head_bytes + body_bytes, ErrorKind::InvalidInput)?;
        let header = [VERSION, head_bytes as u32, body_bytes as u32].map(u32::to_be_bytes);
        Ok(Self { header, message })
    }

    /// TLS gathers the parts as it encrypts them, so a small message is one record and one write.
    pub async fn write(&self, stream: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        let mut parts = Vec::with_capacity(2 + self.message.body.len());
        parts.extend([self.header.as_flattened(), &self.message.head].map(IoSlice::new));
        parts.extend(self.message.body.iter().map(|part| IoSlice::new(part)));
        let mut unsent = &mut parts[..];
        while !unsent.is_empty() {
            match stream.write_vectored(unsent).await? {
                0 => return Err(ErrorKind::WriteZero.into()),
                sent_bytes => IoSlice::advance_slices(&mut unsent, sent_bytes),
            }
        }
        stream.flush().await
    }
}

pub async fn read(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Message> {
    Header::read(stream).await?.read_message(stream).await
}

/// The start of a frame, for a reader that must find memory before it takes the rest.
pub struct Header {
    head_bytes: usize,
    body_bytes: usize,
}

impl Header {
    pub async fn read(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let mut header = [[0; 4]; 3];
        stream.read_exact(header.as_flattened_mut()).await?;
        let [version, head_bytes, body_bytes] = header.map(u32::from_be_bytes);
        if version != VERSION {
            let text = format!(
                "the peer speaks version {version} of the protocol and this process speaks version \
                 {VERSION}: upgrade the older one"
            );
            return Err(io::Error::new(ErrorKind::InvalidData, text));
        }
        let header = Self { head_bytes: head_bytes as usize, body_bytes: body_bytes as usize };
        check_size(header.message_bytes(), ErrorKind::InvalidData).map(|()| header)
    }

    pub fn message_bytes(&self) -> usize {
        self.head_bytes.saturating_add(self.body_bytes)
    }

    pub async fn read_message(self, stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Message> {
        let head = read_bytes(stream, self.head_bytes).await?;
        let body = read_bytes(stream, self.body_bytes).await?;
        Ok(Message { head, body: if body.is_empty() { Vec::new() } else { vec![body.into()] } })
    }
}

/// Unlike `read_exact`, this needs no zeroed memory.
async fn read_bytes(stream: &mut (impl AsyncRead + Unpin), length: usize) -> io::Result<Vec<u8>> {
    let (mut bytes, mut stream) = (Vec::with_capacity(length), stream.take(length as u64));
    while bytes.len() < length {
        if stream.read_buf(&mut bytes).await? == 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(bytes)
}

fn check_size(bytes: usize, kind: ErrorKind) -> io::Result<()> {
    if bytes > MESSAGE_BYTES_MAX {
        let text = format!("a message of {bytes} bytes is over the limit of {MESSAGE_BYTES_MAX}");
        return Err(io::Error::new(kind, text));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_bad_header_is_refused_before_its_message_is_read() {
        let cases = [
            ([2, 0, 0], "version 2"),
            ([1, 1, MESSAGE_BYTES_MAX as u32], "over the limit"),
            ([1, u32::MAX, u32::MAX], "over the limit"),
            ([1, 0, 1], "end of file"),
        ];
        for (header, complaint) in cases {
            let error = read(&mut header.map(u32::to_be_bytes).as_flattened()).await.unwrap_err();
            assert!(error.to_string().contains(complaint), "{error}");
        }
    }
}
