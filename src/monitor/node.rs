//! What a storage node shows.

use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use coppice_engine::node_protocol;
use coppice_network::{Message, Service};

use super::{Meter, Page, Subject};

/// The node's directory.
pub struct NodeSubject(pub PathBuf);

#[async_trait]
impl Subject for NodeSubject {
    fn fault(&self) -> Option<&'static str> {
        std::fs::read_dir(&self.0).is_err().then_some("its directory cannot be read")
    }

    /// Hosts go on using a node while etcd is down or its disk is full.
    fn hindrance(&self) -> Option<&'static str> {
        None
    }

    async fn describe(&self, page: &mut Page) {
        describe_disk(&self.0, page);
    }
}

pub fn describe_disk(directory: &std::path::Path, page: &mut Page) {
    let Ok(disk) = rustix::fs::statvfs(directory) else { return };
    page.gauge("coppice_disk_size_bytes", "The file system of the data directory.")
        .set(disk.f_blocks.saturating_mul(disk.f_frsize));
    page.gauge("coppice_disk_available_bytes", "What is free there.")
        .set(disk.f_bavail.saturating_mul(disk.f_frsize));
}

pub struct MeteredNode(pub Arc<dyn Service>);

#[async_trait]
impl Service for MeteredNode {
    async fn handle(&self, message: Message) -> Message {
        let bytes = |message: &Message| message.body.iter().map(|part| part.len()).sum::<usize>();
        let begun = Meter::of("replica", node_protocol::operation(&message)).begin();
        let received = bytes(&message);
        let reply = self.0.handle(message).await;
        begun.end(node_protocol::is_refusal(&reply), received + bytes(&reply));
        reply
    }
}
