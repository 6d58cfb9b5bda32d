//! The calls whose bodies have no bound: import, export and diff.

use std::io;

use axum::body::Body;
use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::{Method, Request, Response};
use tokio::io::{AsyncBufRead, AsyncBufReadExt};
use tokio_util::io::StreamReader;

use super::{Client, ClientError, Result, bad_request, parse_json, query, read_json, request};
use crate::api::{self, Description, DiffLine, Reference, VolumeName, frames};

type BodyReader = Box<dyn AsyncBufRead + Unpin>;

/// A piece of an image on its way to the host.
pub enum Piece {
    Data {
        offset: u64,
        data: Bytes,
    },
    /// Without this the host discards the import.
    End,
}

pub struct Export {
    pub size_bytes: u64,
    pub frames: frames::Reader<BodyReader>,
}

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

impl Client {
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
        let chunks = pieces.map(encode).flat_map(stream::iter).map(io::Result::Ok);
        let path = format!("/v1/volumes/{name}/image?{}", query(import)?);
        let request = request(Method::PUT, &path, frames::CONTENT_TYPE, Body::from_stream(chunks))?;
        read_json(self.send(request).await?).await
    }

    pub async fn reuse(
        &mut self,
        name: &VolumeName,
        import: &api::ImportRequest,
    ) -> Result<Option<Description>> {
        self.post(&format!("/v1/volumes/{name}/reuse"), import).await
    }

    pub async fn export(&mut self, reference: &Reference) -> Result<Export> {
        let response = self.get(&format!("/v1/volumes/{reference}/image")).await?;
        let header = response.headers().get(api::SIZE_HEADER);
        let size_bytes = parse_json(header.map_or(&[], |size| size.as_bytes()))?;
        Ok(Export { size_bytes, frames: frames::Reader::new(body_reader(response)) })
    }

    pub async fn diff(&mut self, from: &Reference, to: &Reference) -> Result<Diff> {
        let response = self.get(&format!("/v1/volumes/{from}/diff/{to}")).await?;
        let is_of_files =
            response.headers().get(api::KIND_HEADER).is_some_and(|kind| kind == "files");
        Ok(Diff { is_of_files, body: body_reader(response), line: Vec::new() })
    }

    async fn get(&mut self, path: &str) -> Result<Response<Incoming>> {
        self.send(Request::get(path).body(Body::empty()).map_err(bad_request)?).await
    }
}

fn body_reader(response: Response<Incoming>) -> BodyReader {
    Box::new(StreamReader::new(response.into_body().into_data_stream().map_err(io::Error::other)))
}
