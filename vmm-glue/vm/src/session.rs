use coppice_agent::{Command, Frame, Kind, PAYLOAD_BYTES_MAX};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::OwnedSemaphorePermit;

use crate::Error;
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
        let Channel { id, incoming, outgoing, image, .. } = &mut self.channel;
        let to_guest = async {
            let mut allowed = &[Kind::Run][..];
            while let Ok(mut frame) = read_frame(&mut reader).await
                && allowed.contains(&frame.kind)
            {
                if frame.kind == Kind::Run {
                    frame.payload = image.complete(Command::decode(&frame.payload)).encode();
                }
                if frame.payload.len() > PAYLOAD_BYTES_MAX {
                    return Err(Error::CommandTooLong(PAYLOAD_BYTES_MAX));
                }
                if outgoing.send(Frame { channel: *id, ..frame }).await.is_err() {
                    break;
                }
                allowed = &[Kind::Input, Kind::Credit, Kind::Signal, Kind::Resize];
            }
            Ok(())
        };
        let to_client = async {
            while let Some(frame) = incoming.recv().await
                && writer.write_all(&frame.encode()).await.is_ok()
            {}
        };
        let outcome = tokio::select! {
            outcome = to_guest => outcome,
            () = to_client => Ok(()),
        };
        if let Err(error) = outcome {
            let message = format!("coppice: {error}\n").into_bytes();
            for (kind, payload) in [(Kind::ErrorOutput, message), (Kind::Exit, vec![1])] {
                let _ = writer.write_all(&Frame { kind, channel: *id, payload }.encode()).await;
            }
        }
        drop((reader, writer));
        // If the link is down, the agent kills the command by itself.
        let _ = outgoing.send(Frame::empty(Kind::Kill, *id)).await;
    }
}
