//! Buckets: bringing a request to the host that owns one, and what commands must respect of them.

use bytes::Bytes;
use coppice_catalog::Transaction;
use coppice_files::protocol::join;
use coppice_files::{FilesError, Target};
use coppice_network::Message;
use coppice_objects::{
    Answer, Ask, Gateway, ObjectError, Objects, Reply, Request, has_locks, is_empty,
};
use coppice_volume::keyed::Blob;
use coppice_volume::tables::{NAMES, VolumeId};
use futures::FutureExt;
use serde::{Deserialize, Serialize};

use crate::command::Command;
use crate::{Engine, Error, ErrorKind, HostId, Reference, VolumeError, VolumeName, cluster};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ObjectCall {
    target: Target,
    request: Request,
    gateway: Gateway,
}

/// What a command must find in a bucket before it discards its state.
pub(crate) struct Check<'a> {
    name: &'a VolumeName,
    id: VolumeId,
    must_be_empty: bool,
    /// The condition that the volume has never had Object Lock, if that is enough.
    lockless: Option<Transaction>,
}

/// What the owner says, unless it turns out not to be the owner.
type Verdict = Result<Reply, ObjectError>;

impl From<Error> for ObjectError {
    fn from(error: Error) -> Self {
        match (error.kind(), error) {
            (_, Error::NotEmpty(_)) => Self::NotEmpty,
            (ErrorKind::InUse, error) if !error.is_race() => Self::InUse(error.to_string()),
            (_, Error::Volume(error)) => error.into(),
            (ErrorKind::NotFound, _) => Self::NoSuchBucket,
            (_, error) => Self::Unavailable(error.to_string()),
        }
    }
}

impl Engine {
    pub fn objects(&self) -> &Objects {
        &self.0.objects
    }

    /// Answers on whichever host owns the bucket. Once begun, it finishes even if it is dropped.
    pub async fn ask_bucket<A: Ask>(
        &self,
        target: &Target,
        ask: A,
        bytes: Bytes,
    ) -> Result<(A::Reply, Vec<Bytes>), ObjectError> {
        let call =
            ObjectCall { target: target.clone(), request: ask.into(), gateway: self.gateway() };
        let mut work = self.clone().route_call(call, bytes).boxed();
        // A read of what is cached needs no task of its own.
        let (reply, bytes) = match work.as_mut().now_or_never() {
            Some(answer) => answer?,
            None => self.runtime().complete(work).await?,
        };
        Ok((A::reply(reply).ok_or(Error::Incompatible)?, bytes))
    }

    pub async fn delete_if_empty(&self, name: &VolumeName) -> Result<(), Error> {
        self.command(Command::DeleteIfEmpty(name.clone())).await
    }

    async fn route_call(self, call: ObjectCall, bytes: Bytes) -> Answer {
        let mut persistence = self.persistence();
        loop {
            let error = match self.0.files.open(&call.target).await {
                Ok(owner) => {
                    return self.0.objects.answer(&call.target, &owner, call.request, bytes).await;
                }
                Err(FilesError::Volume(VolumeError::OwnedElsewhere(host))) => {
                    match self.send_call(host, &call, &bytes).boxed().await {
                        Ok(answer) => return answer,
                        Err(error) => error,
                    }
                }
                Err(error) => error.into(),
            };
            self.0.files.forget_route(&call.target);
            persistence.after(error).await?;
        }
    }

    async fn send_call(
        &self,
        host: HostId,
        call: &ObjectCall,
        bytes: &Bytes,
    ) -> Result<Answer, Error> {
        let (is_repeatable, call) = (call.request.is_repeatable(), Box::new(call.clone()));
        if !is_repeatable {
            let reply = self.forward(host, &Command::Objects(call, bytes[..].into())).await?;
            let verdict: Verdict = postcard::from_bytes(&reply).map_err(|_| Error::Incompatible)?;
            return Ok(verdict.map(|reply| (reply, Vec::new())));
        }
        let cluster = self.0.cluster.as_ref().ok_or(Error::NotACluster)?;
        let reply = cluster.relay(host, cluster::Request::Objects(call), vec![bytes.clone()]).await;
        let Message { head, body } = reply.ok_or(Error::HostSilent(host))?;
        let verdict: Option<Verdict> =
            postcard::from_bytes(&head).map_err(|_| Error::Incompatible)?;
        Ok(verdict.ok_or(VolumeError::OwnedElsewhere(host))?.map(|reply| (reply, body)))
    }

    pub(crate) async fn answer_forwarded(
        &self,
        call: &ObjectCall,
        bytes: &Blob,
    ) -> Result<Verdict, Error> {
        let (owner, bytes) =
            (self.0.files.open(&call.target).await?, Bytes::copy_from_slice(bytes));
        let answer = self.0.objects.answer(&call.target, &owner, call.request.clone(), bytes).await;
        Ok(answer.map(|(reply, _)| reply))
    }

    pub(crate) async fn answer_repeatable(&self, call: ObjectCall, body: Vec<Bytes>) -> Message {
        let gateway = call.gateway;
        let answer = |engine: Self| async move {
            let ObjectCall { target, request, .. } = call;
            Some(match engine.0.files.open(&target).await.map_err(Error::from) {
                Ok(owner) => engine.0.objects.answer(&target, &owner, request, join(body)).await,
                Err(error) if error.is_race() => return None,
                Err(error) => Err(error.into()),
            })
        };
        let (verdict, body): (Option<Verdict>, _) = match self.complete(answer).await {
            Some(Ok((reply, body))) => {
                self.0.objects.note_gateway(&reply, gateway);
                (Some(Ok(reply)), body)
            }
            other => (other.and_then(Result::err).map(Err), Vec::new()),
        };
        Message { head: postcard::to_stdvec(&verdict).unwrap_or_default(), body }
    }

    pub(crate) fn gateway(&self) -> Gateway {
        Gateway { host: self.host_id(), life: self.0.life }
    }

    /// Nobody else would end them for minutes, and they keep the volume open.
    pub(crate) async fn end_stranded_transfers(&self, volume_id: u64) {
        for gateway in self.0.objects.gateways_of(volume_id) {
            let answer = self.inquire(gateway.host, &Command::Gateway).await;
            if answer.is_ok_and(|answer| answer != Some(gateway)) {
                self.0.objects.end_transfers_of(gateway);
            }
        }
    }

    /// `None` if the command discards no volume's state.
    pub(crate) async fn check_for<'a>(
        &'a self,
        command: &'a Command,
    ) -> Result<Option<Check<'a>>, Error> {
        let (name, must_be_empty) = match command {
            Command::DeleteIfEmpty(name) => (name, true),
            Command::Restore(name, _)
            | Command::Delete { reference: Reference { volume: name, label: None }, .. } => {
                (name, false)
            }
            _ => return Ok(None),
        };
        let id = self.0.volumes.confined_to(self.1).resolve(name).await?;
        let mut lockless = None;
        if must_be_empty {
            self.0.objects.end_downloads_if_empty(id.0).await?;
        } else {
            lockless = self.0.objects.while_lockless(id).await?;
        }
        // It would take back the configuration, which only an admin may change.
        if lockless.is_none() && matches!(command, Command::Restore(..)) && self.1.is_some() {
            return Err(Error::RestoreNeedsAdmin(name.clone()));
        }
        Ok(Some(Check { name, id, must_be_empty, lockless }))
    }

    /// Call it once the volume is closed. Returns the conditions under which the check stays true.
    pub(crate) async fn check_bucket(&self, check: &Check<'_>) -> Result<Transaction, Error> {
        let Check { name, id, must_be_empty, ref lockless } = *check;
        let is_named = NAMES.require(name, &id);
        if let Some(lockless) = lockless {
            return Ok(is_named.and(lockless.clone()));
        }
        let (volumes, head) = (self.0.volumes.confined_to(self.1), name.head());
        let is_unwritten = volumes.while_unattached(id).await?;
        let pinned = volumes.pin(|ticket| volumes.place_pin(&head, ticket)).await?;
        let state = pinned.keyed();
        let view = state.view().await;
        if must_be_empty && !is_empty(&view).await? {
            return Err(Error::NotEmpty(name.clone()));
        }
        if has_locks(&view, self.runtime().now().into()).await? {
            return Err(Error::Locked(name.clone()));
        }
        Ok(is_named.and(is_unwritten))
    }
}
