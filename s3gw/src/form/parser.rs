//! Reads `multipart/form-data` as it arrives. s3s would hold the whole file in memory.

use bytes::{Buf, Bytes, BytesMut};
use memchr::memmem;
use s3s::{Body, S3Error};

use crate::error::{fault, invalid_argument};
use crate::{Result, upload};

/// Of all that comes before the file.
const FIELD_BYTES_MAX: usize = 64 << 10;

fn malformed() -> S3Error {
    fault(
        400,
        "MalformedPOSTRequest",
        "The body of your POST request is not well-formed multipart/form-data.",
    )
}

/// The value of `name=` in a header.
fn attribute<'a>(header: &'a str, name: &str) -> Option<&'a str> {
    let mut rest = header.split_once(';')?.1;
    loop {
        let (key, value) = rest.split_once('=')?;
        let (value, after) = match value.strip_prefix('"') {
            Some(quoted) => quoted.split_once('"')?,
            None => value.split_once(';').unwrap_or((value, "")),
        };
        if key.trim_matches([' ', '\t', ';']).eq_ignore_ascii_case(name) {
            return Some(value);
        }
        rest = after;
    }
}

pub struct Form {
    body: Body,
    buffer: BytesMut,
    delimiter: Vec<u8>,
    field_bytes: usize,
}

impl Form {
    pub fn new(content_type: &str, body: Body) -> Result<Self> {
        let boundary =
            attribute(content_type, "boundary").filter(|it| (1..=70).contains(&it.len()));
        let delimiter = [b"\r\n--", boundary.ok_or_else(malformed)?.as_bytes()].concat();
        // The first delimiter has no line before it.
        Ok(Self { body, buffer: b"\r\n"[..].into(), delimiter, field_bytes: 0 })
    }

    async fn fill(&mut self) -> Result<()> {
        let piece = upload::next_piece(&mut self.body).await?.ok_or_else(malformed)?;
        self.buffer.extend_from_slice(&piece);
        Ok(())
    }

    /// Takes the text before `end`, and `end`.
    async fn until(&mut self, end: &[u8]) -> Result<String> {
        loop {
            let found = memmem::find(&self.buffer, end);
            if self.field_bytes + found.unwrap_or(self.buffer.len()) > FIELD_BYTES_MAX {
                return Err(fault(
                    400,
                    "MaxPostPreDataLengthExceededError",
                    "the fields before the file may take 64 KiB",
                ));
            }
            if let Some(length) = found {
                let text = String::from_utf8(self.buffer.split_to(length).into());
                self.buffer.advance(end.len());
                self.field_bytes += length + end.len();
                return text.map_err(|_| malformed());
            }
            self.fill().await?;
        }
    }

    /// The fields before the file, with their names in lowercase, and the file's name.
    pub async fn fields(&mut self) -> Result<(Vec<(String, String)>, String)> {
        let (delimiter, mut fields) = (self.delimiter.clone(), Vec::new());
        self.until(&delimiter).await?;
        loop {
            while self.buffer.len() < 2 {
                self.fill().await?;
            }
            if self.buffer.starts_with(b"--") {
                return Err(invalid_argument("POST requires exactly one file upload per request."));
            }
            let head = self.until(b"\r\n\r\n").await?;
            let is_disposition =
                |line: &&str| line.to_ascii_lowercase().starts_with("content-disposition:");
            let disposition = head.lines().find(is_disposition).ok_or_else(malformed)?;
            let name = attribute(disposition, "name").ok_or_else(malformed)?.to_ascii_lowercase();
            if name == "file" {
                let path = attribute(disposition, "filename").unwrap_or_default();
                return Ok((
                    fields,
                    path.rsplit(['/', '\\']).next().unwrap_or_default().to_owned(),
                ));
            }
            fields.push((name, self.until(&delimiter).await?));
        }
    }

    /// The next bytes of the file. `None` at its end.
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        loop {
            let undecided = self.buffer.len().saturating_sub(self.delimiter.len());
            match memmem::find(&self.buffer, &self.delimiter) {
                Some(0) => return Ok(None),
                None if undecided == 0 => self.fill().await?,
                found => {
                    return Ok(Some(self.buffer.split_to(found.unwrap_or(undecided)).freeze()));
                }
            }
        }
    }
}
