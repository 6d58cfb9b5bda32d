//! QEMU's machine protocol. No wait here has a time limit: QEMU may be waiting for the disk, and
//! would carry out later what was given up on. Callers watch for QEMU's end.

use std::io;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::sleep;

use crate::Error;
use crate::error::failed_to;
use crate::files::MOUNTS_MAX;
use crate::folder::{self, Folder};
use crate::qemu::{MONITOR_SOCKET, mount_socket};
use crate::saved::DEVICE_BYTES_MAX;

/// The devices' state passes through a socket, so that none of it reaches a disk unencrypted.
const STATE_SOCKET: &str = "state.sock";
const LINE_BYTES_MAX: u64 = 64 << 10;
const POLL_INTERVAL: Duration = Duration::from_millis(1);

pub(crate) struct Monitor<'a> {
    folder: &'a Folder,
    stream: BufReader<UnixStream>,
}

impl<'a> Monitor<'a> {
    /// Waits for QEMU to listen.
    pub async fn connect(folder: &'a Folder) -> Result<Self, Error> {
        let stream = BufReader::new(folder.connect(MONITOR_SOCKET).await);
        let mut monitor = Self { folder, stream };
        monitor.call("qmp_capabilities", json!({})).await?;
        Ok(monitor)
    }

    /// Returns when the processors stand still and the disk has no request in flight.
    pub async fn stop(&mut self) -> Result<(), Error> {
        self.call("stop", json!({})).await.map(drop)
    }

    /// Lets the guest run, whatever step of a save it was left in.
    pub async fn proceed(&mut self) -> Result<(), Error> {
        self.call("migrate_cancel", json!({})).await?;
        self.migration_end().await?;
        while self.call("query-status", json!({})).await?["status"] == "finish-migrate" {
            sleep(POLL_INTERVAL).await;
        }
        self.call("cont", json!({})).await?;
        self.repeat_hang_ups().await
    }

    /// A guest may not hear of a mount's server that ended while it was stopped, and would wait for
    /// that for ever. So each such port is opened and closed again.
    async fn repeat_hang_ups(&mut self) -> Result<(), Error> {
        let connections = self.connections().await?;
        let names = connections.as_array().into_iter().flatten().map(|each| &each["filename"]);
        let names = Vec::from_iter(names.filter_map(Value::as_str));
        for socket in (0..MOUNTS_MAX).map(mount_socket) {
            if names.iter().any(|name| name.starts_with(&format!("disconnected:unix:{socket},"))) {
                drop(UnixStream::connect(self.folder.path(&socket)).await);
            }
        }
        Ok(())
    }

    /// Differs once a peer has come to, or gone from, one of QEMU's sockets.
    pub async fn connections(&mut self) -> Result<Value, Error> {
        self.call("query-chardev", json!({})).await
    }

    /// All of a stopped guest but its memory.
    pub async fn save_devices(&mut self) -> Result<Vec<u8>, Error> {
        let failed = || failed_to::<io::Error>("receive the guest's devices from QEMU");
        let path = self.folder.path(STATE_SOCKET);
        let listener = folder::remove(&path).and_then(|()| UnixListener::bind(&path));
        let listener = listener.map_err(failed())?;
        self.begin_migration("migrate").await?;
        let receive = async {
            let mut state = Vec::new();
            let stream = listener.accept().await.map_err(failed())?.0;
            stream.take(DEVICE_BYTES_MAX + 1).read_to_end(&mut state).await.map_err(failed())?;
            if state.len() as u64 > DEVICE_BYTES_MAX {
                return Err(failed()(io::ErrorKind::FileTooLarge.into()));
            }
            Ok(state)
        };
        // The monitor is never left in mid-reply, for it must still let the guest go on.
        let (mut receive, mut state) = (Box::pin(receive), None);
        let mut completed = Box::pin(self.migration_success());
        loop {
            tokio::select! {
                received = &mut receive, if state.is_none() => state = Some(received),
                outcome = &mut completed => break outcome?,
            }
        }
        match state {
            Some(state) => state,
            None => receive.await,
        }
    }

    /// Leaves the guest stopped.
    pub async fn load_devices(&mut self, state: &[u8]) -> Result<(), Error> {
        self.begin_migration("migrate-incoming").await?;
        let send = async {
            let mut stream = UnixStream::connect(self.folder.path(STATE_SOCKET)).await?;
            stream.write_all(state).await
        };
        send.await.map_err(failed_to("give QEMU the guest's devices"))?;
        self.migration_success().await
    }

    async fn begin_migration(&mut self, command: &'static str) -> Result<(), Error> {
        let without_memory = json!([{ "capability": "x-ignore-shared", "state": true }]);
        self.call("migrate-set-capabilities", json!({ "capabilities": without_memory })).await?;
        self.call(command, json!({ "uri": format!("unix:{STATE_SOCKET}") })).await.map(drop)
    }

    async fn migration_success(&mut self) -> Result<(), Error> {
        loop {
            let end = self.migration_end().await?;
            match end["status"].as_str() {
                Some("completed") => return Ok(()),
                Some("failed" | "cancelled") => return Err(refusal("migrate", &end["error-desc"])),
                // An incoming one that has not begun.
                _ => sleep(POLL_INTERVAL).await,
            }
        }
    }

    /// Waits until no migration is under way, and describes the last.
    async fn migration_end(&mut self) -> Result<Value, Error> {
        loop {
            let migration = self.call("query-migrate", json!({})).await?;
            let status = migration["status"].as_str();
            if matches!(status, None | Some("none" | "completed" | "failed" | "cancelled")) {
                return Ok(migration);
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    async fn call(&mut self, command: &'static str, arguments: Value) -> Result<Value, Error> {
        // It tells the reply from events, and from one to a host process that died.
        let id = rand::random::<u32>();
        let request = json!({ "execute": command, "arguments": arguments, "id": id }).to_string();
        self.stream.write_all(request.as_bytes()).await.map_err(|_| Error::Disconnected)?;
        loop {
            let mut line = Vec::new();
            let read = (&mut self.stream).take(LINE_BYTES_MAX).read_until(b'\n', &mut line).await;
            read.ok().filter(|length| *length > 0).ok_or(Error::Disconnected)?;
            let mut reply: Value = serde_json::from_slice(&line).unwrap_or_default();
            if reply["id"] == id {
                let result = reply.get_mut("return").map(Value::take);
                return result.ok_or_else(|| refusal(command, &reply["error"]["desc"]));
            }
        }
    }
}

fn refusal(command: &'static str, reason: &Value) -> Error {
    Error::Monitor { command, reason: reason.as_str().unwrap_or("it gave no reason").to_owned() }
}
