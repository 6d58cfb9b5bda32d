//! Tokens, and what each one allows.
//!
//! A front end turns a credential into a [`Grant`] with [`Tokens`], and asks [`Grant::authorize`]
//! before it acts. The catalog holds no secret: each is derived from the master key when needed.

pub mod audit;
mod credentials;
mod error;
mod grant;
pub mod ledger;
mod lobby;
mod record;
mod tokens;

pub use credentials::{Credentials, Secret, TokenId};
pub use error::AccessError;
pub use grant::{Action, Grant, Scope};
pub use lobby::{Lobby, Visitor};
pub use tokens::{Token, Tokens};
