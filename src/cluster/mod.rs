//! The commands and options that only a cluster has.

mod address;
mod etcd;
mod init;
mod node;
mod report;

pub use address::{advertised, bind};
pub use etcd::{CATALOG, EtcdOptions, PRESENCE, keep_compacting};
pub use init::ClusterCommand;
pub use node::{NodeOptions, run_node};
pub use report::report;
