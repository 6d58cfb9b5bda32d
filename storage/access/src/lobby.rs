//! The connections on one port.
//!
//! A connection is a *stranger* until it shows a token, and then takes a *seat*. Strangers have places
//! of their own and yield them to newcomers, so no number of them keeps a token's holder out.

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use coppice_volume::VolumeError;
use coppice_volume::quota::{Connection, Quotas};
use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::{Instant, sleep, timeout_at};

use crate::{AccessError, Grant, Tokens};

const STRANGERS_MAX: usize = 1024;
/// Of each kind.
const SEATS_MAX: usize = 1024;
/// A family with no more connections than this may have a spare seat.
const MODEST_CONNECTIONS_MAX: u64 = 4;
/// Time enough to show a token, even when a great many connect at once.
const STRANGER_GRACE: Duration = Duration::from_secs(2);
/// Lets a connection whose token has ended finish its reply: it may have deleted its own volume.
const FAREWELL: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Lobby(Arc<Shared>);

struct Shared {
    tokens: Tokens,
    quotas: Quotas,
    /// By the address that they come from, oldest first.
    strangers: Mutex<BTreeMap<IpAddr, VecDeque<Stranger>>>,
    stranger_left: Notify,
    tenants_seats: Arc<Semaphore>,
    /// For when a few families have taken all of those.
    spare_seats: Arc<Semaphore>,
    admins_seats: Arc<Semaphore>,
}

struct Stranger {
    arrived: Instant,
    standing: watch::Sender<Standing>,
}

enum Standing {
    Stranger,
    Evicted,
    /// Another host.
    Peer,
    Seated {
        grant: Grant,
        _seat: OwnedSemaphorePermit,
        connection: Option<Connection>,
    },
}

/// One connection. It gives up its place when it is dropped.
pub struct Visitor {
    lobby: Lobby,
    address: IpAddr,
    standing: watch::Sender<Standing>,
}

impl Lobby {
    pub fn new(tokens: Tokens, quotas: Quotas) -> Self {
        let [tenants_seats, spare_seats, admins_seats] =
            [(); 3].map(|()| Arc::new(Semaphore::new(SEATS_MAX)));
        let (strangers, stranger_left) = Default::default();
        Self(Arc::new(Shared {
            tokens,
            quotas,
            strangers,
            stranger_left,
            tenants_seats,
            spare_seats,
            admins_seats,
        }))
    }

    /// Waits, for at most a stranger's grace, until there is a place. Call it from one task.
    pub async fn enter(&self, address: IpAddr) -> Visitor {
        while let Some(evictable_at) = self.make_room() {
            _ = timeout_at(evictable_at, self.0.stranger_left.notified()).await;
        }
        let standing = watch::Sender::new(Standing::Stranger);
        let stranger = Stranger { arrived: Instant::now(), standing: standing.clone() };
        self.0.strangers.lock().entry(address).or_default().push_back(stranger);
        Visitor { lobby: self.clone(), address, standing }
    }

    /// Evicts the oldest stranger of the address that has the most, or says when it can.
    fn make_room(&self) -> Option<Instant> {
        let mut strangers = self.0.strangers.lock();
        if strangers.values().map(VecDeque::len).sum::<usize>() < STRANGERS_MAX {
            return None;
        }
        let rank = |crowd: &&mut VecDeque<Stranger>| {
            (crowd.len(), crowd.front().map(|oldest| std::cmp::Reverse(oldest.arrived)))
        };
        let crowd = strangers.values_mut().max_by_key(rank)?;
        let evictable_at = crowd.front()?.arrived + STRANGER_GRACE;
        if Instant::now() < evictable_at {
            return Some(evictable_at);
        }
        crowd.pop_front()?.standing.send_replace(Standing::Evicted);
        None
    }
}

impl Visitor {
    pub fn address(&self) -> IpAddr {
        self.address
    }

    /// Call it for each request, once its token is checked.
    pub async fn seat(&self, grant: &Grant) -> Result<(), AccessError> {
        if matches!(&*self.standing.borrow(), Standing::Seated { grant: held, .. } if held.token == grant.token)
        {
            return Ok(());
        }
        let lobby = &self.lobby.0;
        let (seats, account) = match grant.tenant() {
            Some(tenant) => (&lobby.tenants_seats, Some(lobby.quotas.account(tenant).await?)),
            None => (&lobby.admins_seats, None),
        };
        let connection = account.map(|account| account.connect()).transpose();
        let connection = connection.map_err(VolumeError::from)?;
        let is_modest = connection.as_ref().is_some_and(|it| it.count() <= MODEST_CONNECTIONS_MAX);
        let mut choices = [seats].into_iter().chain(is_modest.then_some(&lobby.spare_seats));
        let seat = choices.find_map(|seats| seats.clone().try_acquire_owned().ok());
        let _seat = seat.ok_or(AccessError::PortFull)?;
        self.stand_as(Standing::Seated { grant: grant.clone(), _seat, connection });
        Ok(())
    }

    /// For a connection that passes to another protocol, and must go on counting for its family.
    pub fn take_connection(&self) -> Option<Connection> {
        let mut taken = None;
        self.standing.send_modify(|standing| {
            if let Standing::Seated { connection, .. } = standing {
                taken = connection.take();
            }
        });
        taken
    }

    /// For a host of the cluster, which needs no seat.
    pub fn welcome_peer(&self) {
        self.stand_as(Standing::Peer);
    }

    fn stand_as(&self, standing: Standing) {
        let mut strangers = self.lobby.0.strangers.lock();
        if let Some(crowd) = strangers.get_mut(&self.address) {
            crowd.retain(|other| !other.standing.same_channel(&self.standing));
            if crowd.is_empty() {
                strangers.remove(&self.address);
            }
        }
        self.standing.send_replace(standing);
        self.lobby.0.stranger_left.notify_one();
    }

    /// Returns when the connection must end: its place is needed, or its last token has ended.
    pub async fn dismissed(&self) {
        let mut changes = self.standing.subscribe();
        loop {
            let grant = match &*changes.borrow_and_update() {
                Standing::Evicted => return,
                Standing::Stranger | Standing::Peer => None,
                Standing::Seated { grant, .. } => Some(grant.clone()),
            };
            let ended = async {
                let Some(grant) = grant else { return std::future::pending().await };
                self.lobby.0.tokens.ended(&grant).await;
                sleep(FAREWELL).await;
            };
            tokio::select! {
                biased;
                _ = changes.changed() => {}
                () = ended => return,
            }
        }
    }
}

impl Drop for Visitor {
    fn drop(&mut self) {
        self.stand_as(Standing::Evicted);
    }
}
