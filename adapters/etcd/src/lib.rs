//! The catalog on etcd.

mod connection;
mod error;
mod options;
mod store;

pub use connection::Etcd;
pub use error::EtcdError;
pub use options::EtcdOptions;
pub use store::EtcdStore;
