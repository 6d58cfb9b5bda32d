//! An ordered copy-on-write tree whose nodes are records in segments, and the in-memory delta that
//! is folded into it.
//!
//! An entry covers a range of keys, so a long extent is one entry and clearing any range is one
//! change. Nodes are immutable: trees that have a node in common share all that lies under it.

mod builder;
mod delta;
mod diff;
mod entry;
mod error;
mod fold;
mod footprint;
mod lookup;
mod node;
mod nodes;

pub use delta::{Change, Delta};
pub use diff::Diff;
pub use entry::Entry;
pub use error::TreeError;
pub use lookup::{Found, Lookup};
pub use node::{Node, Subtree};
pub use nodes::Nodes;
