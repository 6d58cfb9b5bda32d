//! The life of a `coppice node` process. Doc comments on options are help text.

use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;
use coppice_engine::StorageNode;
use coppice_network::Role;
use coppice_tls::{NodeServer, Secrets};

use super::{CATALOG, EtcdOptions};
use crate::access::{Certificates, TlsOptions};
use crate::config;
use crate::daemon::{self, LogOptions, ServeError};
use crate::monitor::{MeteredNode, MonitorOptions, NodeSubject};
use crate::signals::StopSignals;

#[derive(Args)]
#[command(arg = config::argument(), after_help = config::HELP)]
#[command(mut_arg("endpoints", |etcd| etcd.required(true)))]
pub struct NodeOptions {
    /// The nodes of one zone may fail together
    #[arg(long)]
    zone: String,
    /// Answer hosts on this TCP address, as HOST:PORT
    #[arg(long, value_name = "ADDR")]
    listen: String,
    /// Where hosts reach this node, as HOST or HOST:PORT [default: the --listen address]
    #[arg(long, value_name = "ADDR")]
    advertise: Option<String>,
    /// The directory with ca.crt, node.crt and node.key from `coppice cluster init`
    #[arg(long, value_name = "DIR")]
    secrets: PathBuf,
    #[command(flatten)]
    monitor: MonitorOptions,
    #[command(flatten)]
    tls: TlsOptions,
    #[command(flatten)]
    pub log: LogOptions,
    #[command(flatten)]
    etcd: EtcdOptions,
}

/// Runs a node until SIGTERM or SIGINT.
pub async fn run_node(
    directory: PathBuf,
    options: &NodeOptions,
    json: bool,
) -> Result<(), ServeError> {
    let mut signals = StopSignals::listen()?;
    let secrets = Secrets::load(&options.secrets, Role::Node)?;
    let certificates = Certificates::of_node(&options.tls, &options.secrets)?;
    let monitor = options.monitor.start(&certificates).await?;
    // First: registering at an address retires the node that had it, which must not be running.
    let listener = super::bind(&options.listen).await?;
    let bound = listener.local_addr()?;
    let address = super::advertised(bound, options.advertise.as_deref())?;
    let catalog = Arc::new(options.etcd.connect().await?.store(CATALOG));
    let node = StorageNode::open(&directory, catalog, options.zone.trim(), &address).await?;
    let server = NodeServer::start(listener, &secrets, Arc::new(MeteredNode(node.service.clone())));
    monitor.note_started(NodeSubject(directory));
    tracing::info!(id = node.id, zone = options.zone, address, "registered");
    daemon::announce(
        &Vec::from_iter([("listen", bound.to_string())].into_iter().chain(monitor.place())),
        json,
    );

    signals.next().await;
    monitor.note_stopping();
    server.stop().await;
    tracing::info!("stopped");
    Ok(())
}
