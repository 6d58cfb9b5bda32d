//! From a mount's call to its reply. A mount is trusted no further than its token.

use bytes::Bytes;
use coppice_network::Message;
use tokio::time::Instant;

use super::Owner;
use crate::FilesError;
use crate::protocol::{Ask, Call, Orders, Space, success};

/// Far from overflow, and beyond any real count.
const OPERATIONS_MAX: u64 = 1 << 62;

impl Owner {
    /// Poll this to its end.
    pub async fn answer(
        &self,
        call: Call,
        body: Bytes,
        may_write: bool,
    ) -> Result<Message, FilesError> {
        let Call { ticket, tenure, after, ask } = call;
        let plain = Vec::new();
        if after > OPERATIONS_MAX {
            return Err(FilesError::Protocol("an impossible number"));
        }
        let (session, ask) = match ask {
            Ask::Join(join) if join.read_only || may_write || self.volume.is_frozen() => {
                return Ok(success(self.join(ticket, after, join).await?, plain));
            }
            Ask::Join(_) => return Err(FilesError::ReadOnly),
            Ask::Watch(_) if self.session(&ticket).is_err() => {
                // The session may have begun on a host that has taken the volume from this one.
                self.volume.verify_claim().await?;
                return Err(FilesError::Fenced);
            }
            ask => (self.session(&ticket)?, ask),
        };
        if !may_write && !session.record.read_only {
            return Err(FilesError::ReadOnly);
        }
        match ask {
            Ask::Watch(watch) => {
                self.confirm_claim().await?;
                let orders = session.watch((tenure == self.tenure).then_some(watch)).await?;
                let (tenure, continuity) = (self.tenure, self.identity.continuity);
                let is_alone = orders.is_delegated;
                let is_delegated = is_alone && self.mirror().is_none();
                let orders = Orders { tenure, continuity, is_delegated, is_alone, ..orders };
                return Ok(success(orders, plain));
            }
            Ask::Vanish => {
                session.update(|now| (now.expiry, now.has_exited) = (Instant::now(), true));
                return Ok(success((), plain));
            }
            Ask::Vouch => return session.check().map(|()| success((), plain)),
            _ if tenure != self.tenure => return Err(FilesError::NewTenure),
            _ => session.await_turn(after).await?,
        }
        // A delegate is never kept waiting: others may be waiting for what it has answered.
        if matches!(ask, Ask::Perform(_) | Ask::Fetch(_) | Ask::Read { .. })
            && !session.look(|now| now.is_delegated)
            && !self.volume.throttle(1, body.len() as u64).await
        {
            return Err(FilesError::Throttled);
        }
        let reply = match ask {
            Ask::Stream { steps, syncs } => {
                self.stream(&session, after, steps, body).await?;
                if syncs {
                    self.volume.barrier().await?;
                }
                return Ok(success((), plain));
            }
            Ask::Perform(step) => {
                return Ok(success(
                    self.perform(&session, after, step, may_write, body).await?,
                    plain,
                ));
            }
            Ask::Fetch(fetch) => {
                let (facts, body) = self.fetch(&session, fetch).await?;
                success(facts, body)
            }
            Ask::Read { inode, bytes } => {
                // Before the read, so that no write slips between the two.
                session.note(|now| now.lease(inode..inode.saturating_add(1)));
                let body = self.read(inode, bytes).await?;
                success((), body)
            }
            Ask::AwaitLock { inode, lock } => success(self.await_lock(inode, &lock).await?, plain),
            Ask::TestLock { inode, lock } => {
                success(self.live_obstacle(inode, &lock).await?, plain)
            }
            Ask::Space => {
                let room_bytes = self.volume.shown_room_bytes().await;
                let spare_bytes = self.volume.spare_bytes()?.min(room_bytes.unwrap_or(u64::MAX));
                success(Space { used_bytes: self.volume.data_bytes(), spare_bytes }, plain)
            }
            Ask::Leave => success(self.leave(&session).await?, plain),
            Ask::Join(_) | Ask::Watch(_) | Ask::Vanish | Ask::Vouch => {
                unreachable!("they are answered above")
            }
        };
        self.volume.spend(0, reply.body.iter().map(|part| part.len() as u64).sum());
        // All that a delegate can see is durable, or its own to send again.
        if !session.look(|now| now.is_delegated) || self.mirror().is_some() {
            self.stand_by_reads().await?;
        }
        Ok(reply)
    }
}
