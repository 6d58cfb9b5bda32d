//! One connection to a guest's agent, shared by all commands and requests.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use coppice_agent::{
    CHUNK_BYTES, Frame, HEADER_BYTES, Header, Kind, RESET_BYTES, WINDOW_FRAMES, Wake,
};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::{OwnedMutexGuard, mpsc};

use crate::Error;
use crate::image::Image;

/// The most that an honest agent has on its way: a window of output, the credits for a window of
/// input, and the exit status. A channel that is sent more is closed.
const CHANNEL_FRAMES_MAX: usize = 2 * WINDOW_FRAMES + 1;
const OUTGOING_FRAMES_MAX: usize = 16;

/// By channel. `None` once the connection has ended.
type Routes = Arc<Mutex<Option<HashMap<u64, mpsc::Sender<Frame>>>>>;

pub(crate) struct Link {
    outgoing: mpsc::Sender<Frame>,
    routes: Routes,
    next_channel: AtomicU64,
    /// Passed by the sending task after each [`Kind::Hold`].
    gate: Arc<tokio::sync::Mutex<()>>,
    image: Arc<Image>,
}

/// Nothing passes the link, and the guest's commands are frozen, until this is dropped.
pub(crate) type Hold = OwnedMutexGuard<()>;

/// The frames of one command or request.
pub(crate) struct Channel {
    pub id: u64,
    pub incoming: mpsc::Receiver<Frame>,
    pub outgoing: mpsc::Sender<Frame>,
    pub image: Arc<Image>,
    routes: Routes,
}

impl Link {
    /// Returns when the agent answers. What an earlier connection left in the port is discarded,
    /// unless there was none: that takes an emulated guest a while.
    pub async fn greet(stream: UnixStream, host_name: &str, is_first: bool) -> io::Result<Self> {
        // Channels count up from a random number, so late frames of old commands match none.
        let nonce = rand::random::<u64>() >> 1;
        let hello = Frame::empty(Kind::Hello, nonce).encode();
        let greeting = [&vec![0; if is_first { 0 } else { RESET_BYTES }][..], &hello].concat();
        let (reader, mut writer) = stream.into_split();
        let mut reader = BufReader::new(reader);
        tokio::try_join!(writer.write_all(&greeting), skip_past(&mut reader, &hello))?;
        // Only now, since the time in it must be fresh.
        writer.write_all(&wake(nonce, host_name)).await?;
        let image = loop {
            let frame = read_frame(&mut reader).await?;
            if frame.channel == nonce {
                break Arc::new(Image::parse(&frame.payload));
            }
        };

        let routes = Arc::new(Mutex::new(Some(HashMap::new())));
        let (outgoing, mut queued) = mpsc::channel::<Frame>(OUTGOING_FRAMES_MAX);
        let (gate, next_channel) = (Arc::<tokio::sync::Mutex<()>>::default(), (nonce + 1).into());
        let link =
            Self { outgoing, routes: routes.clone(), next_channel, gate: gate.clone(), image };
        let host_name = host_name.to_owned();
        tokio::spawn(async move {
            let send = async {
                while let Some(frame) = queued.recv().await {
                    writer.write_all(&frame.encode()).await?;
                    if frame.kind == Kind::Hold {
                        drop(gate.lock().await);
                        writer.write_all(&wake(nonce, &host_name)).await?;
                    }
                }
                io::Result::Ok(())
            };
            tokio::select! {
                _ = send => {}
                () = deliver(reader, &routes) => {}
            }
            routes.lock().take();
        });
        Ok(link)
    }

    pub fn channel(&self) -> Result<Channel, Error> {
        let id = self.next_channel.fetch_add(1, Ordering::Relaxed);
        let (sender, incoming) = mpsc::channel(CHANNEL_FRAMES_MAX);
        self.routes.lock().as_mut().ok_or(Error::Disconnected)?.insert(id, sender);
        let (outgoing, routes) = (self.outgoing.clone(), self.routes.clone());
        Ok(Channel { id, incoming, outgoing, image: self.image.clone(), routes })
    }

    /// Returns when the agent has read all that was sent, and has fallen silent.
    pub async fn hold(&self) -> Result<Hold, Error> {
        let hold = self.gate.clone().lock_owned().await;
        if self.channel()?.ask(Kind::Hold).await? == [1] { Err(Error::MountLost) } else { Ok(hold) }
    }
}

fn wake(channel: u64, host_name: &str) -> Vec<u8> {
    let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let wake = Wake { since_epoch, seed: rand::random(), host_name: host_name.to_owned() };
    Frame { kind: Kind::Wake, channel, payload: wake.encode() }.encode()
}

impl Channel {
    /// Sends a request and gives the payload of its echo.
    pub async fn ask(mut self, kind: Kind) -> Result<Vec<u8>, Error> {
        let request = Frame::empty(kind, self.id);
        self.outgoing.send(request).await.map_err(|_| Error::Disconnected)?;
        self.incoming.recv().await.map(|echo| echo.payload).ok_or(Error::Disconnected)
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        if let Some(routes) = self.routes.lock().as_mut() {
            routes.remove(&self.id);
        }
    }
}

pub(crate) async fn read_frame(reader: &mut (impl AsyncRead + Unpin)) -> io::Result<Frame> {
    let mut header = [0; HEADER_BYTES];
    reader.read_exact(&mut header).await?;
    let header = Header::parse(header)?;
    let mut body = vec![0; header.body_bytes()];
    reader.read_exact(&mut body).await?;
    header.with_body(body)
}

/// Ends with the stream, or at the first malformed frame. It never waits for a receiver.
async fn deliver(mut reader: impl AsyncRead + Unpin, routes: &Routes) {
    while let Ok(frame) = read_frame(&mut reader).await
        && (frame.payload.len() <= CHUNK_BYTES || frame.kind == Kind::Wake)
    {
        let id = frame.channel;
        if let Some(routes) = routes.lock().as_mut()
            && routes.get(&id).is_some_and(|route| route.try_send(frame).is_err())
        {
            routes.remove(&id);
        }
    }
}

async fn skip_past(reader: &mut (impl AsyncRead + Unpin), marker: &[u8]) -> io::Result<()> {
    let mut recent = VecDeque::from(vec![0; marker.len()]);
    while recent != marker {
        recent.pop_front();
        recent.push_back(reader.read_u8().await?);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A link to a scripted guest, whose port still holds half of an old frame.
    async fn connected() -> (Link, UnixStream) {
        let (host, mut guest) = UnixStream::pair().unwrap();
        let answer = async {
            guest.write_all(&Frame::empty(Kind::Output, 1).encode()[..7]).await.unwrap();
            guest.read_exact(&mut vec![0; RESET_BYTES]).await.unwrap();
            for kind in [Kind::Hello, Kind::Wake] {
                let frame = read_frame(&mut guest).await.unwrap();
                assert_eq!(frame.kind, kind);
                guest.write_all(&Frame::empty(kind, frame.channel).encode()).await.unwrap();
            }
        };
        let (link, ()) = tokio::join!(Link::greet(host, "box", false), answer);
        (link.unwrap(), guest)
    }

    #[tokio::test]
    async fn a_flooded_channel_is_closed_and_the_others_carry_on() {
        let (link, mut guest) = connected().await;
        let (mut flooded, mut other) = (link.channel().unwrap(), link.channel().unwrap());
        let flood = Frame::empty(Kind::Output, flooded.id).encode().repeat(10_000);
        guest.write_all(&flood).await.unwrap();
        guest.write_all(&Frame::empty(Kind::Exit, other.id).encode()).await.unwrap();
        assert_eq!(other.incoming.recv().await.unwrap().kind, Kind::Exit);
        assert!(flooded.incoming.is_closed());
        assert_eq!(flooded.incoming.recv_many(&mut Vec::new(), 10_000).await, CHANNEL_FRAMES_MAX);
    }

    #[tokio::test]
    async fn a_hold_keeps_frames_back_and_is_followed_by_a_wake() {
        let (link, mut guest) = connected().await;
        let echo = async {
            let frame = read_frame(&mut guest).await.unwrap();
            guest.write_all(&frame.encode()).await.unwrap();
        };
        let (hold, ()) = tokio::join!(link.hold(), echo);
        link.outgoing.send(Frame::empty(Kind::Sync, 1)).await.unwrap();
        tokio::task::yield_now().await;
        assert!(guest.try_read(&mut [0]).is_err());
        drop(hold.unwrap());
        for kind in [Kind::Wake, Kind::Sync] {
            assert_eq!(read_frame(&mut guest).await.unwrap().kind, kind);
        }
    }

    #[tokio::test]
    async fn garbage_or_an_oversized_frame_ends_the_link() {
        let oversized = Frame { kind: Kind::Output, channel: 0, payload: vec![0; CHUNK_BYTES + 1] };
        for bytes in [vec![0xee; 64], oversized.encode()] {
            let (link, mut guest) = connected().await;
            let mut channel = link.channel().unwrap();
            guest.write_all(&bytes).await.unwrap();
            assert_eq!(channel.incoming.recv().await, None);
            assert!(link.channel().is_err());
        }
    }
}
