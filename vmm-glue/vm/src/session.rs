use coppice_agent::{Frame, Kind};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::OwnedSemaphorePermit;

use crate::link::{Channel, read_frame};

/// Room for one command in a sandbox.
pub struct Session {
    pub(crate) channel: Channel,
    pub(crate) _slot: OwnedSemaphorePermit,
}

impl Session {
    /// Passes frames between the agent and a client that calls [`crate::run_command`], until either
    /// goes away, and then kills the command. Credits travel end to end, so the client is read even
    /// while the command is stalled, and its departure is seen at once.
    pub async fn relay(mut self, client: impl AsyncRead + AsyncWrite) {
        let (reader, mut writer) = tokio::io::split(client);
        let mut reader = BufReader::new(reader);
        let Channel { id, incoming, outgoing, .. } = &mut self.channel;
        let to_guest = async {
            let mut allowed = &[Kind::Run][..];
            while let Ok(frame) = read_frame(&mut reader).await
                && allowed.contains(&frame.kind)
                && outgoing.send(Frame { channel: *id, ..frame }).await.is_ok()
            {
                allowed = &[Kind::Input, Kind::Credit];
            }
        };
        let to_client = async {
            while let Some(frame) = incoming.recv().await
                && writer.write_all(&frame.encode()).await.is_ok()
            {}
        };
        tokio::select! {
            () = to_guest => {}
            () = to_client => {}
        }
        drop((reader, writer));
        // If the link is down, the agent kills the command by itself.
        let _ = outgoing.send(Frame::empty(Kind::Kill, *id)).await;
    }
}
