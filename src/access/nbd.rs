//! NBD on a user's TCP connection. The export's name is `REF/TOKEN`.
//!
//! A writer shares an attachment with the other connections of its token. A reader gets a pinned
//! state and no attachment, so it stands in nobody's way, on this host or another.

use std::io;
use std::sync::Arc;

use coppice_access::{Action, Grant, Visitor};
use coppice_device::BlockDevice;
use coppice_engine::{BlockVolume, Pinned};
use coppice_nbd::{Exports, Offer, Ready, Tls};
use tokio::net::TcpStream;

use crate::api::{ApiError, Code, Reference};
use crate::host::{Host, Lease};
use crate::monitor::Metered;

pub async fn serve_nbd(
    host: Host,
    socket: TcpStream,
    tls: Tls,
    visitor: Visitor,
) -> io::Result<()> {
    let mut visit = Visit { host: host.clone(), visitor: &visitor, opened: None };
    let stop = async { _ = host.stopping().run_until_cancelled(visitor.dismissed()).await };
    let ready = coppice_nbd::greet(socket, &tls, &mut visit, stop).await;
    let Some(opened) = visit.opened else { return Ok(()) };
    let served = match ready {
        Some(ready) => opened.serve(&visit.host, ready).await,
        None => Ok(()),
    };
    opened.disk.close().await;
    served
}

struct Visit<'a> {
    host: Host,
    visitor: &'a Visitor,
    opened: Option<Opened>,
}

struct Opened {
    reference: Reference,
    grant: Grant,
    disk: Disk,
}

enum Disk {
    Pinned(Pinned),
    Attached(Lease),
}

impl Disk {
    fn device(&self) -> &BlockVolume {
        match self {
            Self::Pinned(pinned) => pinned.device(),
            Self::Attached(lease) => lease.device(),
        }
    }

    async fn detached(&self) {
        match self {
            Self::Pinned(_) => std::future::pending().await,
            Self::Attached(lease) => lease.recalled().await,
        }
    }

    async fn close(self) {
        if let Self::Attached(lease) = self {
            Box::pin(lease.give_back()).await;
        }
    }
}

impl Opened {
    async fn serve(&self, host: &Host, ready: Ready) -> io::Result<()> {
        let stop = async {
            tokio::select! {
                () = host.stopping().cancelled() => {}
                () = host.tokens().ended(&self.grant) => {}
                () = self.disk.detached() => {}
            }
        };
        let device = Metered::new("nbd-tcp", Arc::new(self.disk.device().clone()));
        let account = self.disk.device().account().clone();
        let buffers = host.engine().buffers().for_tenant(self.grant.tenant()).paced(account);
        ready.serve(&self.reference.to_string(), device, buffers, stop).await
    }
}

impl Exports for Visit<'_> {
    async fn find(&mut self, name: &str, will_use: bool) -> Result<Offer, String> {
        Box::pin(self.offer(name, will_use)).await.map_err(|error| error.message)
    }
}

impl Visit<'_> {
    async fn offer(&mut self, name: &str, will_use: bool) -> Result<Offer, ApiError> {
        // No error may repeat the name, in any part of which a token may stand.
        let parts = name.trim().split_once('/');
        let parts = parts.and_then(|(reference, token)| Some((reference.parse().ok()?, token)));
        let (reference, token): (Reference, _) = parts
            .ok_or_else(|| ApiError::new(Code::Unauthenticated, "name the export as REF/TOKEN"))?;
        let (host, is_checkpoint) = (&self.host, reference.label.is_some());
        let grant = host.tokens().authenticate(token).await?;
        grant.authorize(Action::Read(&reference.volume))?;
        let is_read_only =
            is_checkpoint || grant.authorize(Action::Change(&reference.volume)).is_err();
        let (name, is_shared) = (reference.to_string(), is_checkpoint || !is_read_only);
        if !will_use {
            let size_bytes = host.engine().describe(&reference).await?.size_bytes;
            host.tokens().confirm(&grant).await?;
            return Ok(Offer { name, size_bytes, is_read_only, is_shared });
        }
        self.visitor.seat(&grant).await?;
        let disk = match grant.token().filter(|_| !is_read_only) {
            Some(token) => Disk::Attached(Box::pin(host.lease(&reference, token)).await?),
            None => Disk::Pinned(host.engine().pin(&reference).await?),
        };
        if let Err(error) = host.tokens().confirm(&grant).await {
            disk.close().await;
            return Err(error.into());
        }
        let size_bytes = disk.device().size_bytes();
        self.opened = Some(Opened { reference, grant, disk });
        Ok(Offer { name, size_bytes, is_read_only, is_shared })
    }
}
