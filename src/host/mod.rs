//! A running host: the engine, and the front ends that serve its volumes.

mod attachments;
mod endpoint;
mod listener;
mod options;
mod peers;
mod root_disk;
mod serve;

use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use attachments::Lease;
use coppice_access::Tokens;
use coppice_access::ledger::Ledger;
use coppice_engine::Engine;
use coppice_runtime::Budget;
pub use listener::{Listener, Opened};
pub use options::ServeOptions;
pub use serve::{REPLY_TIME_MAX, serve};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::attachments::Attachments;
use crate::api::{self, ApiError, Code, Reference};
use crate::vm::Sandboxes;

/// Admins' imports and exports at once. Each holds a few MiB; the others wait their turn.
const TRANSFERS_MAX: usize = 4;
/// A family's exports and diffs at once. They take no turn of anyone else's, so they may be slow.
const TENANT_TRANSFERS_MAX: u64 = 2;

#[derive(Clone)]
pub struct Host(Arc<Shared>);

struct Shared {
    engine: Engine,
    directory: PathBuf,
    attachments: Attachments,
    sandboxes: Sandboxes,
    tokens: Tokens,
    ledger: Ledger,
    transfers: Semaphore,
    tenant_transfers: Budget,
    stopping: CancellationToken,
    tasks: TaskTracker,
}

impl Host {
    /// Returns when every attachment serves again or is marked as failed.
    async fn open(engine: Engine, directory: PathBuf) -> Result<Self, ApiError> {
        let attachments = Attachments::recover(engine.clone()).await?;
        let tokens = Tokens::new(engine.catalog().clone(), engine.runtime().clone(), engine.keys());
        let host = Self(Arc::new(Shared {
            tokens,
            ledger: Ledger::new(
                engine.catalog().clone(),
                engine.runtime().clone(),
                engine.keys().clone(),
            ),
            engine,
            sandboxes: Sandboxes::new(&directory),
            directory,
            attachments,
            transfers: Semaphore::new(TRANSFERS_MAX),
            tenant_transfers: Budget::new(u64::MAX),
            stopping: CancellationToken::new(),
            tasks: TaskTracker::new(),
        }));
        crate::vm::recover(&host).await?;
        host.answer_other_hosts();
        let swept = host.clone();
        let sweeping = async move {
            tokio::join!(swept.tokens().clone().keep_sweeping(), swept.ledger().keep_sweeping())
        };
        host.tasks().spawn(host.stopping().clone().run_until_cancelled_owned(sweeping));
        Ok(host)
    }

    pub fn engine(&self) -> &Engine {
        &self.0.engine
    }

    /// The data directory, as an absolute path.
    pub fn directory(&self) -> &Path {
        &self.0.directory
    }

    pub fn sandboxes(&self) -> &Sandboxes {
        &self.0.sandboxes
    }

    pub fn tokens(&self) -> &Tokens {
        &self.0.tokens
    }

    pub fn ledger(&self) -> &Ledger {
        &self.0.ledger
    }

    /// Fires when the host is told to stop.
    pub fn stopping(&self) -> &CancellationToken {
        &self.0.stopping
    }

    /// The work that a stopping host waits for.
    pub fn tasks(&self) -> &TaskTracker {
        &self.0.tasks
    }

    /// Runs long work, but drops it if the host is told to stop.
    pub async fn until_stopped<T, E: Into<ApiError>>(
        &self,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T, ApiError> {
        let outcome = self.stopping().run_until_cancelled(work).await;
        outcome.ok_or_else(stopping_error)?.map_err(Into::into)
    }

    /// Runs an import or export in its turn.
    pub async fn transfer(
        &self,
        work: impl Future<Output = Result<(), ApiError>>,
    ) -> Result<(), ApiError> {
        self.until_stopped(async {
            let _turn = self.0.transfers.acquire().await;
            work.await
        })
        .await
    }

    /// Runs a tenant's export or diff in its family's turn.
    pub async fn tenant_transfer(
        &self,
        tenant: u64,
        work: impl Future<Output = Result<(), ApiError>>,
    ) -> Result<(), ApiError> {
        self.until_stopped(async {
            let _turn =
                self.0.tenant_transfers.share(tenant, TENANT_TRANSFERS_MAX).reserve(1).await;
            work.await
        })
        .await
    }

    /// For changes on a caller's behalf: a token's name may pass to another volume at any moment.
    pub fn engine_for(&self, grant: &coppice_access::Grant) -> Engine {
        self.engine().confined_to(grant.volume_id())
    }

    /// Asking again for an attachment that serves changes nothing. Poll this to its end.
    pub async fn attach(
        &self,
        reference: &Reference,
        request: api::AttachRequest,
    ) -> Result<api::Attachment, ApiError> {
        if request.protocol == api::Protocol::NbdTcp {
            let message = "`nbd-tcp` needs no attach: connect to the host's --nbd address";
            return Err(ApiError::new(Code::Invalid, message));
        }
        if !request.read_only {
            self.let_tcp_writer_leave(reference).await?;
        }
        let is_boot = request.boot;
        let attachment =
            self.0.attachments.attach(reference, request, attachments::User::Client).await?;
        if is_boot {
            self.0.attachments.begin_boot(reference, &attachment.socket).await;
        }
        Ok(attachment)
    }

    /// Ends the attachment at `socket`, or all of the reference's, on whichever hosts they are.
    /// Poll this to its end.
    pub async fn detach(
        &self,
        reference: &Reference,
        socket: Option<&Path>,
    ) -> Result<Vec<api::Attachment>, ApiError> {
        // The directory of a failed attachment may be gone, and another host's is not here.
        let resolved = socket.and_then(|path| endpoint::resolve_socket(path).ok());
        let is_chosen = |path: &Path| {
            socket.is_none_or(|typed| typed == path) || resolved.as_deref() == Some(path)
        };
        let mut ended = self.0.attachments.detach(reference, |_, path| is_chosen(path)).await?;
        // A socket's path names one attachment, and this host's comes first.
        if socket.is_none() || ended.is_empty() {
            ended.extend(self.detach_elsewhere(reference, is_chosen).await?);
        }
        if ended.is_empty() {
            self.engine().describe(reference).await?;
            let place = socket.map(|path| format!(" at {}", path.display())).unwrap_or_default();
            let message = format!("{reference} is not attached{place}: see `coppice list`");
            return Err(ApiError::new(Code::NotFound, message));
        }
        Ok(ended)
    }

    /// Ends this host's attachment at exactly this path, if there is one.
    pub async fn detach_here(&self, reference: &Reference, socket: &Path) -> Result<(), ApiError> {
        self.0.attachments.detach(reference, |_, path| path == socket).await.map(drop)
    }
}

fn stopping_error() -> ApiError {
    ApiError::new(Code::Unavailable, "the host is stopping: try again when it is back")
}
