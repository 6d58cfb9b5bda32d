//! Users on TCP: their tokens, the TLS that they get, and the API and NBD behind both.

mod cli;
mod guard;
mod http;
mod nbd;
pub mod pem;
mod routes;
mod tls;

pub use cli::{TokenCommand, run};
pub use guard::{Door, guard};
pub use http::Api;
pub use nbd::serve_nbd;
pub use routes::routes;
pub use tls::{Certificates, TlsOptions, is_loopback};

/// On each of `--listen` and `--nbd`. Other hosts' connections do not count.
pub const CONNECTIONS_MAX: usize = 1024;
