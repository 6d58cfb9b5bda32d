//! The way from a mount to the hosts, which loses, delays, reorders and repeats its calls.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use coppice_engine::{Engine, Target};
use coppice_files::protocol;
use coppice_mount::{Lane, Link};
use coppice_network::Message;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::Weather;
use super::cluster::{Process, Traffic};

/// How soon a mount notices that a host is silent.
const SILENCE_MAX: Duration = Duration::from_secs(1);

/// What all links share.
pub struct Reach {
    pub weather: Weather,
    /// The latest life of each.
    pub hosts: Mutex<Vec<(Process, Engine)>>,
    pub traffic: Mutex<Traffic>,
}

pub struct SimulatedLink {
    reach: Arc<Reach>,
    target: Target,
    /// It moves on to the next host after each failure.
    host: Mutex<usize>,
    pub is_cut: Mutex<bool>,
}

impl Reach {
    pub fn new(weather: Weather, hosts: Vec<(Process, Engine)>) -> Arc<Self> {
        Arc::new(Self { weather, hosts: hosts.into(), traffic: Mutex::default() })
    }

    pub fn link(self: &Arc<Self>, target: Target) -> Arc<SimulatedLink> {
        let host = self.weather.dice().within(0..self.hosts.lock().len()).into();
        Arc::new(SimulatedLink { reach: self.clone(), target, host, is_cut: false.into() })
    }

    async fn carry(&self) -> Option<()> {
        let traffic = *self.traffic.lock();
        traffic.carry(&self.weather).await.then_some(())
    }

    async fn deliver(&self, host: (Process, Engine), to: Target, call: Message) -> Option<Message> {
        self.carry().await?;
        let (call, body) = protocol::open::<protocol::Call>(call).ok()?;
        let (session, after) = (call.ticket.session % 1000, call.after);
        self.weather.note(format_args!("session {session} after {after} asks {:?}", call.ask));
        let reply = host.0.run(Box::pin(host.1.call_files(&to, true, call, body))).await?;
        if let Ok(Err::<(), protocol::Failure>(failure)) = postcard::from_bytes(&reply.head) {
            self.weather.note(format_args!("session {session} after {after} is told: {failure}"));
        }
        self.carry().await.map(|()| reply)
    }
}

#[async_trait]
impl Link for SimulatedLink {
    async fn call(&self, _: Lane, call: Message) -> io::Result<Message> {
        let (index, weather) = (*self.host.lock(), &self.reach.weather);
        let host = self.reach.hosts.lock()[index].clone();
        let send = |call| {
            let (reach, host, target) = (self.reach.clone(), host.clone(), self.target.clone());
            tokio::spawn(async move { reach.deliver(host, target, call).await })
        };
        let repeated_one_in = self.reach.traffic.lock().repeated_one_in;
        if !*self.is_cut.lock() && weather.mishap(repeated_one_in, "repeated") {
            send(call.clone());
        }
        let mut delivery = (!*self.is_cut.lock()).then(|| send(call));
        while let Some(delivery) = &mut delivery {
            match timeout(SILENCE_MAX, delivery).await {
                Ok(Ok(Some(reply))) if !*self.is_cut.lock() => return Ok(reply),
                Err(_) if host.0.is_running() => {}
                _ => break,
            }
        }
        sleep(Duration::from_millis(weather.dice().within(1..300))).await;
        *self.host.lock() = (index + 1) % self.reach.hosts.lock().len();
        Err(io::ErrorKind::ConnectionReset.into())
    }
}
