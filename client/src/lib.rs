//! A client of a Coppice host's HTTP API. The `coppice` command makes every call through it.
//!
//! [`Client`] has a method for each route, and [`api`] what they take and give.
//!
//! ```no_run
//! use coppice_client::api::{Code, CreateRequest, VolumeName};
//! use coppice_client::{Client, Remote};
//!
//! # async fn example(token: &str) -> Result<(), Box<dyn std::error::Error>> {
//! // On the host's own machine: `Client::connect("/var/lib/coppice")`, with no token.
//! let remote = Remote::new("https://store.example.com:7000", token, None)?;
//! let mut client = Client::connect_remote(remote).await?;
//!
//! let base: VolumeName = "base".parse()?;
//! match client.create(CreateRequest::block(base.clone(), 10 << 30)).await {
//!     Err(error) if error.code() == Some(Code::Exists) => {}
//!     other => drop(other?),
//! }
//! let clean = client.checkpoint(&base, "clean".parse()?).await?;
//! // Repeating this call gives the same reply, and makes no second branch.
//! client.with_key("branch-for-job-1").branch(&clean.reference, "job-1".parse()?).await?;
//! for volume in client.list().await? {
//!     println!("{}", volume.description.reference);
//! }
//! # Ok(())
//! # }
//! ```

mod address;
pub mod api;
mod calls;
mod client;
mod error;
pub mod pem;
mod remote;
pub mod socket;

pub use address::Address;
pub use calls::{Diff, Export, Piece};
pub use client::Client;
pub use error::ClientError;
pub use remote::{Remote, RemoteError};
