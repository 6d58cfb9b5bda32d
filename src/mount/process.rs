//! The life of the process that serves one mount.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use coppice_client::Address;
use coppice_fuse::Mounted;
use coppice_mount::Session;
use coppice_runtime::Runtime;
use futures::FutureExt;
use tokio::net::UnixListener;
use tokio::time::timeout;
use tokio_util::task::TaskTracker;

use super::control::{self, Question, Verdict};
use super::link::HostLink;
use super::{MountCommandError, MountOptions};
use crate::daemon;
use crate::signals::StopSignals;

pub const OUTAGE_MAX: Duration = Duration::from_secs(600);
/// After an unmount the kernel hangs up at once, unless the mount lives on in a container.
const HANG_UP_TIME_MAX: Duration = Duration::from_secs(1);
const LAST_ANSWERS_TIME_MAX: Duration = Duration::from_secs(2);

pub async fn serve(
    address: Address,
    options: MountOptions,
    json: bool,
) -> Result<(), MountCommandError> {
    let mut signals = StopSignals::listen()?;
    let (runtime, directory) = (Runtime::system(), coppice_fuse::prepare(&options.directory)?);
    let control = format!("coppice-mount-{}", hex::encode(runtime.random_bytes::<16>()));
    let listener = control::listen(&control)?;
    let (reference, subtree) = (options.source.reference.clone(), options.source.subtree.clone());
    let is_frozen = reference.label.is_some();
    let read_only = options.read_only || is_frozen;

    let link = Arc::new(HostLink::connect(address, reference).await?);
    let machine = fs::read_to_string("/proc/sys/kernel/hostname")?;
    let joining = coppice_mount::Options {
        read_only,
        is_exclusive: options.exclusive,
        place: format!("{}:{}", machine.trim(), directory.display()),
        memory_bytes: options.memory as usize,
        outage_max: OUTAGE_MAX,
    };
    let session = Session::join(runtime, link, joining).await?;
    let (source, allows_others) = (options.source.to_string(), options.allow_other);
    let mounting =
        coppice_fuse::Options { source, subtree, read_only, is_frozen, allows_others, control };
    let mounted = match coppice_fuse::mount(session.clone(), &directory, mounting).await {
        Ok(mounted) => mounted,
        Err(error) => {
            _ = timeout(HANG_UP_TIME_MAX, session.leave()).await;
            return Err(error.into());
        }
    };
    daemon::announce(&[("directory", directory.display().to_string())], json);
    if options.detached {
        leave_the_terminal()?;
    }
    until_unmounted(session, mounted, listener, &mut signals, &directory).await
}

async fn until_unmounted(
    session: Session,
    mut mounted: Mounted,
    listener: UnixListener,
    signals: &mut StopSignals,
    directory: &Path,
) -> Result<(), MountCommandError> {
    let leave = session.clone();
    let leave = async move { leave.leave().await }.boxed().shared();
    let (askers, ended) = (TaskTracker::new(), mounted.ended().boxed().shared());
    let judge = {
        let (leave, ended) = (leave.clone(), ended.clone());
        move |question| {
            let (session, leave, ended) = (session.clone(), leave.clone(), ended.clone());
            async move {
                let is_over =
                    question == Question::Finish && timeout(HANG_UP_TIME_MAX, ended).await.is_ok();
                Verdict::from(if is_over { leave.await } else { session.sync().await })
            }
        }
    };
    loop {
        tokio::select! {
            biased;
            Ok((stream, _)) = listener.accept() => drop(askers.spawn(control::answer(stream, judge.clone()))),
            () = ended.clone() => break,
            () = signals.next() => {
                if let Err(error) = mounted.detach() {
                    tracing::warn!(%error, "cannot unmount");
                }
                _ = timeout(HANG_UP_TIME_MAX, ended.clone()).await;
                break;
            }
        }
    }
    let left = tokio::select! {
        left = leave => left.map_err(|error| error.to_string()),
        () = signals.next() => Err("the process was told to stop before the host had answered".to_owned()),
    };
    askers.close();
    _ = timeout(LAST_ANSWERS_TIME_MAX, askers.wait()).await;
    left.map_err(|cause| MountCommandError::Lost(directory.to_owned(), cause))
}

/// Lets go of the caller's pipes and directory. The log goes on in a file, if one can be made.
fn leave_the_terminal() -> io::Result<()> {
    let open_log = || {
        let state =
            std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|set| set.is_absolute());
        let folder =
            state.or_else(|| Some(std::env::home_dir()?.join(".local/state")))?.join("coppice");
        fs::create_dir_all(&folder).ok()?;
        File::options().create(true).append(true).open(folder.join("mounts.log")).ok()
    };
    let nowhere = File::options().write(true).open("/dev/null")?;
    for (file, stream) in [(&nowhere, 1), (open_log().as_ref().unwrap_or(&nowhere), 2)] {
        // SAFETY: both descriptors are open, and the standard streams stay so.
        if unsafe { libc::dup2(file.as_raw_fd(), stream) } < 0 {
            return Err(io::Error::last_os_error());
        }
    }
    std::env::set_current_dir("/")
}
