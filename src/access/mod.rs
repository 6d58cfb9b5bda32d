//! Users on TCP: their tokens, the TLS that they get, and the API and NBD behind both.

mod cli;
mod guard;
mod http;
mod nbd;
mod routes;
mod s3;
mod tls;

pub use cli::{TokenCommand, report, run};
pub use coppice_client::pem;
pub use guard::{Door, Gate, Needs, guard};
pub use http::Api;
pub use nbd::serve_nbd;
pub use routes::{hand_over, routes};
pub use s3::S3;
pub use tls::{Certificates, TlsOptions, is_loopback};
