//! The S3 gateway beside MinIO.

mod large;
mod servers;
mod small;

use crate::runner::{Case, case};

pub fn cases() -> Vec<Case> {
    vec![
        case("s3/small", small::requests),
        case("s3/large", large::transfers),
        case("s3/million-keys", small::million_keys),
    ]
}
