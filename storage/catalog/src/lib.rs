//! The small, strongly consistent state of an installation, as typed tables over an ordered
//! key-value store with conditional transactions.

mod catalog;
#[cfg(feature = "contract")]
pub mod contract;
mod error;
mod memory;
mod rocks;
mod store;
mod table;

pub use catalog::{Catalog, InstallationId};
pub use error::CatalogError;
pub use memory::MemoryStore;
pub use rocks::RocksStore;
pub use store::{Row, Span, Store, Transaction};
pub use table::{Key, Table};
