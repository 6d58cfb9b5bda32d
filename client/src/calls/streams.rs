//! The calls whose bodies have no bound: import, export and diff.

use std::io;

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::header::CONTENT_TYPE;
use hyper::upgrade::Upgraded;
use hyper::{Request, Response};
use tokio::io::{AsyncBufRead, AsyncBufReadExt};
use tokio_util::io::StreamReader;

use crate::api::{self, Description, DiffLine, Reference, VolumeName, frames};
use crate::client::{Body, parse_json, query, read_json};
use crate::error::Result;
use crate::{Client, ClientError};

type BodyReader = Box<dyn AsyncBufRead + Send + Unpin>;

/// A piece of an image on its way to the host.
pub enum Piece {
    Data {
        offset: u64,
        data: Bytes,
    },
    /// Without this the host discards the import.
    End,
}

/// An image on its way from the host. What no frame covers is a hole.
pub struct Export {
    pub size_bytes: u64,
    pub frames: frames::Reader<BodyReader>,
}

/// Changes, as they arrive.
pub struct Diff {
    pub is_of_files: bool,
    body: BodyReader,
    line: Vec<u8>,
}

impl Diff {
    pub async fn next(&mut self) -> Result<Option<DiffLine>> {
        self.line.clear();
        let read = self.body.read_until(b'\n', &mut self.line).await;
        if read.map_err(|error| ClientError::Connection(error.into()))? == 0 {
            return Ok(None);
        }
        match parse_json(&self.line)? {
            DiffLine::Failed(body) => Err(body.error.into()),
            change => Ok(Some(change)),
        }
    }
}

/// Images and diffs. Read a reply to its end, or drop it, before the next call.
impl Client {
    /// Makes a block volume from pieces of at most 1 MiB, in whole sectors of 512 bytes.
    pub async fn import(
        &mut self,
        name: &VolumeName,
        import: &api::ImportRequest,
        pieces: impl Stream<Item = Piece> + Send + 'static,
    ) -> Result<Description> {
        let encode = |piece| match piece {
            Piece::Data { offset, data } => {
                vec![frames::data_header(offset, data.len()).into(), data]
            }
            Piece::End => vec![frames::end()],
        };
        let chunks = pieces.map(encode).flat_map(stream::iter).map(|chunk| Ok(Frame::data(chunk)));
        let path = format!("/v1/volumes/{name}/image?{}", query(import)?);
        let head = Request::put(path).header(CONTENT_TYPE, frames::CONTENT_TYPE);
        read_json(self.send(head, StreamBody::new(chunks).boxed_unsync()).await?).await
    }

    /// Makes a volume that shares an earlier import of the container image, if there is one.
    pub async fn reuse(
        &mut self,
        name: &VolumeName,
        import: &api::ImportRequest,
    ) -> Result<Option<Description>> {
        self.post(&format!("/v1/volumes/{name}/reuse"), import).await
    }

    /// The data of a block volume as it is when the call begins.
    pub async fn export(&mut self, reference: &Reference) -> Result<Export> {
        let response = self.get(&format!("/v1/volumes/{reference}/image")).await?;
        let header = response.headers().get(api::SIZE_HEADER);
        let size_bytes = parse_json(header.map_or(&[], |size| size.as_bytes()))?;
        Ok(Export { size_bytes, frames: frames::Reader::new(body_reader(response)) })
    }

    /// The byte ranges or paths that differ between two states.
    pub async fn diff(&mut self, from: &Reference, to: &Reference) -> Result<Diff> {
        let response = self.get(&format!("/v1/volumes/{from}/diff/{to}")).await?;
        let is_of_files =
            response.headers().get(api::KIND_HEADER).is_some_and(|kind| kind == "files");
        Ok(Diff { is_of_files, body: body_reader(response), line: Vec::new() })
    }

    /// The connection of a mount, whose `protocol` is not public.
    pub async fn mount(
        mut self,
        reference: &Reference,
        protocol: &str,
        ticket: Option<String>,
    ) -> Result<Upgraded> {
        let mut head = Request::get(format!("/v1/volumes/{reference}/files"));
        if let Some(ticket) = ticket {
            head = head.header(api::TICKET_HEADER, ticket);
        }
        self.upgrade(head, protocol).await
    }

    async fn get(&mut self, path: &str) -> Result<Response<Incoming>> {
        self.send(Request::get(path), Body::default()).await
    }
}

fn body_reader(response: Response<Incoming>) -> BodyReader {
    Box::new(StreamReader::new(response.into_body().into_data_stream().map_err(io::Error::other)))
}
