//! `coppice status` as text for people.

use coppice_engine::{HostStatus, NodeStatus};

use crate::api::Status;
use crate::cli::report::table;
use crate::cli::size;

pub fn report(status: &Status) -> String {
    let [hot, cold] = [status.hot_bytes, status.cold_bytes].map(size::show);
    let Status { segments, short_segments, .. } = status;
    let space = format!("{hot} sealed on disk, {cold} in the cold store");
    if status.hosts.is_empty() {
        return format!("one host, with no cluster\n{segments} segment(s); {space}");
    }
    let hosts = [["HOST", "ADDRESS", "STATE"].map(String::from)];
    let hosts = Vec::from_iter(hosts.into_iter().chain(status.hosts.iter().map(host_row)));
    let nodes = [["NODE", "ZONE", "ADDRESS", "FREE", "REPLICAS", "STATE"].map(String::from)];
    let nodes = Vec::from_iter(nodes.into_iter().chain(status.nodes.iter().map(node_row)));
    let (hosts, nodes) = (table(&hosts), table(&nodes));
    format!(
        "{hosts}\n\n{nodes}\n\n{segments} segment(s), {short_segments} short of replicas; {space}"
    )
}

fn host_row(host: &HostStatus) -> [String; 3] {
    let state = state(host.is_up, host.is_leader.then_some("leader"));
    [host.id.to_string(), host.address.clone(), state]
}

fn node_row(node: &NodeStatus) -> [String; 6] {
    [
        node.id.to_string(),
        node.zone.clone(),
        node.address.clone(),
        node.available_bytes.map_or_else(|| "-".to_owned(), size::show),
        format!("{} ({})", node.replicas, size::show(node.replica_bytes)),
        state(node.is_up, node.is_draining.then_some("draining")),
    ]
}

fn state(is_up: bool, remark: Option<&str>) -> String {
    Vec::from_iter([if is_up { "up" } else { "down" }].into_iter().chain(remark)).join(", ")
}
