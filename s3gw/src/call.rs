//! An authenticated request, and the bucket that it may use.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use coppice_access::{Action, Grant};
use coppice_engine::Target;
use coppice_objects::request::Name;
use coppice_objects::{Ask, ObjectError};
use coppice_runtime::Reservation;
use futures::FutureExt;
use hyper::{HeaderMap, StatusCode};
use s3s::xml::Deserialize;
use s3s::{Body, TrailingHeaders};
use tokio::time::Instant;

use crate::address::{self, Address};
use crate::buffers::Buffers;
use crate::error::{denied, of_access, of_engine, of_object};
use crate::gateway::Context;
use crate::text::{self, Headers};
use crate::xml::OWNER;
use crate::{Response, Result, upload, xml};

/// How often a long transfer looks whether its token has been revoked.
pub const CONFIRMATION_INTERVAL: Duration = Duration::from_secs(1);

pub struct Call {
    pub context: Arc<Context>,
    pub grant: Grant,
    pub address: Address,
    pub headers: HeaderMap,
    pub body: Body,
    pub trailers: Option<TrailingHeaders>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Right {
    Read,
    Change,
}

/// The only way to a bucket's contents. Whoever has one has been authorised.
#[derive(Clone)]
pub struct Bucket {
    pub context: Arc<Context>,
    pub target: Target,
    grant: Grant,
    confirmed: Instant,
}

impl Call {
    pub async fn open(&self, bucket: &str, right: Right) -> Result<Bucket> {
        let reference = address::reference(bucket).map_err(|error| {
            if s3s::path::check_bucket_name(bucket) {
                of_object(ObjectError::NoSuchBucket)
            } else {
                error
            }
        })?;
        let volume = &reference.volume;
        let action =
            if right == Right::Read { Action::Read(volume) } else { Action::Change(volume) };
        self.grant.authorize(action).map_err(of_access)?;
        if right == Right::Change && reference.label.is_some() {
            return Err(of_object(ObjectError::ReadOnly));
        }
        require_owner(self.headers.text("x-amz-expected-bucket-owner"))?;
        // The id decides which volume is opened, even if the name has passed to another.
        let target = match self.grant.volume_id().filter(|_| reference.label.is_none()) {
            Some(volume_id) => Target { reference, volume_id },
            None => {
                let engine = self.context.engine.confined_to(self.grant.volume_id());
                engine.target(&reference).await.map_err(of_engine)?
            }
        };
        Ok(Bucket {
            context: self.context.clone(),
            target,
            grant: self.grant.clone(),
            confirmed: Instant::now(),
        })
    }

    pub fn require_admin(&self) -> Result<()> {
        self.grant.authorize(Action::Administer).map_err(of_access)
    }

    /// Only an admin may: a volume's token is what its sandbox holds.
    pub fn bypasses_governance(&self) -> bool {
        self.headers.is_true("x-amz-bypass-governance-retention") && self.require_admin().is_ok()
    }

    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.address.parameter(name)
    }

    pub fn key(&self) -> String {
        self.address.key.clone()
    }

    pub fn name(&self) -> Result<Name> {
        Ok(Name {
            key: self.key(),
            version: self.parameter("versionId").map(text::parse_version).transpose()?,
        })
    }

    pub async fn xml<T: for<'xml> Deserialize<'xml>>(&mut self) -> Result<T> {
        xml::parse(&upload::whole_body(self, true).await?)
    }
}

impl Bucket {
    /// Memory for a body of this length.
    pub async fn reserve(&self, buffers: &Buffers, length: u64) -> Result<Option<Reservation>> {
        buffers.reserve(&self.context.engine, self.grant.tenant(), length).await
    }

    /// A request that a rate holds back goes on waiting only while its token lasts.
    pub async fn send<A: Ask>(&self, ask: A, bytes: Bytes) -> Result<(A::Reply, Vec<Bytes>)> {
        loop {
            match self.context.engine.ask_bucket(&self.target, ask.clone(), bytes.clone()).await {
                Err(ObjectError::Throttled) => {}
                answer => return answer.map_err(of_object),
            }
            self.context.tokens.confirm(&self.grant).boxed().await.map_err(of_access)?;
        }
    }

    pub async fn ask<A: Ask>(&self, ask: A) -> Result<A::Reply> {
        Ok(self.send(ask, Bytes::new()).await?.0)
    }

    /// Fails if the token has been revoked since the request began.
    pub async fn confirm(&mut self) -> Result<()> {
        if self.confirmed.elapsed() >= CONFIRMATION_INTERVAL {
            self.context.tokens.confirm(&self.grant).await.map_err(of_access)?;
            self.confirmed = Instant::now();
        }
        Ok(())
    }
}

pub fn require_owner(id: Option<&str>) -> Result<()> {
    match id {
        None | Some(OWNER) => Ok(()),
        Some(_) => Err(denied(format!("every bucket's owner is `{OWNER}`"))),
    }
}

pub fn empty(status: StatusCode) -> Response {
    let mut response = Response::new(Body::empty());
    *response.status_mut() = status;
    response
}
