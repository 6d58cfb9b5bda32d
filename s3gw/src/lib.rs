//! The S3 protocol, over file volumes.
//!
//! s3s checks signatures, decodes chunked bodies and parses XML. Requests are routed here, since an
//! operation that is unknown must not be taken for the one that it resembles, and a body's checksum
//! must be checked before it is parsed. What an operation means is in `coppice-objects`.

mod address;
mod audit;
mod buffers;
mod call;
mod checksum;
mod chunks;
mod cors;
mod details;
mod download;
mod error;
mod form;
mod gateway;
mod operations;
mod signature;
mod text;
mod upload;
mod xml;

pub use gateway::{Gateway, Options};
pub use s3s::Body;

type Response = hyper::Response<Body>;
type Result<T> = s3s::S3Result<T>;
