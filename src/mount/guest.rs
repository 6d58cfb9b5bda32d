//! The process that serves one mount of a sandbox. Its standard input is the guest's port.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use clap::Args;
use coppice_client::Address;
use coppice_mount::Session;
use coppice_runtime::Runtime;
use coppice_vm::Offer;
use coppice_vm::files::{ABSENT, READY, Relay, hold_folder};
use tokio::runtime::Handle;

use super::link::HostLink;
use super::process::OUTAGE_MAX;
use super::{MountCommandError, Source};

const MEMORY_BYTES: usize = 64 << 20;

#[derive(Args)]
pub struct GuestOptions {
    source: Source,
    path: String,
    sandbox: String,
    volume_id: u64,
    /// It tells a checkpoint from an earlier one of its name.
    created_unix_ms: u64,
    #[arg(long)]
    read_only: bool,
}

pub async fn serve_guest(address: Address, options: GuestOptions) -> Result<(), MountCommandError> {
    let _held = hold_folder()?;
    let session = join(address, &options).await.inspect_err(complain)?;
    let served = serve(&session, options).await.inspect_err(complain);
    served.and(session.leave().await.map_err(Into::into))
}

fn complain(error: &MountCommandError) {
    let is_absent = matches!(error, MountCommandError::Fuse(coppice_fuse::Error::NoSubtree(_)));
    say(format_args!("{}{error}", if is_absent { ABSENT } else { "" }));
}

/// The host reads only the first line, and may be gone.
fn say(line: impl std::fmt::Display) {
    let _ = writeln!(io::stdout(), "{line}");
}

impl GuestOptions {
    fn is_frozen(&self) -> bool {
        self.source.reference.label.is_some()
    }

    fn is_read_only(&self) -> bool {
        self.read_only || self.is_frozen()
    }
}

async fn join(address: Address, options: &GuestOptions) -> Result<Session, MountCommandError> {
    let link = HostLink::connect(address, options.source.reference.clone()).await?;
    let joining = coppice_mount::Options {
        read_only: options.is_read_only(),
        is_exclusive: false,
        place: format!("sandbox {}:{}", options.sandbox, options.path),
        memory_bytes: MEMORY_BYTES,
        outage_max: OUTAGE_MAX,
    };
    Ok(Session::join(Runtime::system(), Arc::new(link), joining).await?)
}

/// Returns when the guest has gone.
async fn serve(session: &Session, options: GuestOptions) -> Result<(), MountCommandError> {
    let (identity, is_frozen, read_only) =
        (session.identity(), options.is_frozen(), options.is_read_only());
    if identity.volume_id != options.volume_id {
        return Err(MountCommandError::Replaced(options.source.reference));
    }
    let offer = Offer {
        server: session.id().to_string(),
        identity: format!(
            "{} {} {}",
            identity.volume_id, identity.lineage, options.created_unix_ms
        ),
        volume: options.source.to_string(),
        read_only,
        path: options.path,
    };
    let (relay, device) = Relay::new(UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?))?;
    let subtree = options.source.subtree;
    let mounting = coppice_fuse::Options { subtree, read_only, is_frozen, ..Default::default() };
    coppice_fuse::serve_guest(session.clone(), device, mounting).await?;
    say(READY);
    let (session, runtime) = (session.clone(), Handle::current());
    let sync = move || runtime.block_on(session.sync()).map_err(io::Error::other);
    Ok(tokio::task::spawn_blocking(move || relay.run(&offer, sync))
        .await
        .map_err(io::Error::other)??)
}
