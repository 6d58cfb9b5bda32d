//! Which requests leave an audit line: those that make or delete a bucket, or change its settings.

use std::net::IpAddr;

use coppice_access::audit::{Attempt, Outcome};
use hyper::Method;
use s3s::S3ErrorCode;

use crate::Response;
use crate::address::{self, Address};
use crate::operations::SUBRESOURCES;

pub fn begin(method: &Method, address: &Address, peer: IpAddr) -> Option<Attempt> {
    let verb = match *method {
        _ if address.bucket.is_empty() || !address.key.is_empty() => return None,
        Method::PUT => "put",
        Method::DELETE => "delete",
        _ => return None,
    };
    let setting = SUBRESOURCES.split(' ').find(|name| address.parameter(name).is_some());
    let attempt = Attempt::begin(format!("s3_{verb}_{}", setting.unwrap_or("bucket")), Some(peer));
    address::reference(&address.bucket).into_iter().for_each(|bucket| attempt.concern(bucket));
    Some(attempt)
}

pub fn end(attempt: Attempt, response: &Response) {
    let code = response.extensions().get::<S3ErrorCode>().map(S3ErrorCode::as_str);
    match code {
        Some("SlowDown") => attempt.end(Outcome::Refused, code),
        _ => attempt.end(Outcome::of_status(response.status().as_u16()), code),
    }
}
