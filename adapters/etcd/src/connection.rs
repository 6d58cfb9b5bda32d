//! Sends requests to one member of etcd, and moves on to the next when it fails.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use coppice_catalog::CatalogError;
use coppice_runtime::Runtime;
use etcd_client::{Client, KvClient, ResponseHeader};
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio::time::{Instant, timeout_at};

use crate::options::Member;
use crate::{EtcdError, EtcdOptions, EtcdStore};

const REQUEST_TIME_MAX: Duration = Duration::from_secs(2);

/// Its futures, and those of its stores, may be polled on any thread.
#[derive(Clone)]
pub struct Etcd(Arc<Shared>);

struct Shared {
    runtime: Runtime,
    members: Vec<Member>,
    key_prefix: String,
    session: Mutex<Arc<Session>>,
    /// Zero until history is first compacted.
    revision_at_last_compaction: AtomicI64,
}

#[derive(Default)]
struct Session {
    member_index: usize,
    client: OnceCell<KvClient>,
}

/// Whether a request that may have arrived can be sent again.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Resend {
    Harmless,
    Never,
}

impl Etcd {
    /// Succeeds once any member has answered a read.
    pub async fn connect(options: EtcdOptions, runtime: Runtime) -> Result<Self, EtcdError> {
        let etcd = Self(Arc::new(Shared {
            runtime,
            members: options.members()?,
            key_prefix: options.key_prefix,
            session: Mutex::default(),
            revision_at_last_compaction: AtomicI64::new(0),
        }));
        let mut members_left = etcd.0.members.len();
        loop {
            members_left -= 1;
            match etcd.latest_revision().await {
                Err(EtcdError::TimedOut(_)) if members_left > 0 => {}
                outcome => return outcome.map(|_| etcd),
            }
        }
    }

    /// A store that shares no key, and no revision, with that of any other namespace.
    pub fn store(&self, namespace: &str) -> EtcdStore {
        let escaped = String::from_iter(url::form_urlencoded::byte_serialize(namespace.as_bytes()));
        EtcdStore::new(self.clone(), format!("{}{escaped}", self.0.key_prefix))
    }

    /// Discards, in the whole of etcd, the history from before the previous call. A scan therefore
    /// has the time between two calls to finish.
    pub async fn compact_history(&self) -> Result<(), CatalogError> {
        let latest = self.latest_revision().await?;
        let revision = self.0.revision_at_last_compaction.swap(latest, Ordering::Relaxed);
        if revision == 0 {
            return Ok(());
        }
        let compact =
            move |mut client: KvClient| async move { client.compact(revision, None).await };
        match self.request(Resend::Harmless, compact).await {
            Ok(_) | Err(EtcdError::Compacted) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    async fn latest_revision(&self) -> Result<i64, EtcdError> {
        let reply = self.get(self.0.probe_key(), etcd_client::GetOptions::new()).await?;
        Ok(reply.header().map_or(0, ResponseHeader::revision))
    }

    pub(crate) async fn get(
        &self,
        key: Vec<u8>,
        options: etcd_client::GetOptions,
    ) -> Result<etcd_client::GetResponse, EtcdError> {
        self.request(Resend::Harmless, move |mut client| {
            let (key, options) = (key.clone(), options.clone());
            async move { client.get(key, Some(options)).await }
        })
        .await
    }

    pub(crate) async fn transact(
        &self,
        resend: Resend,
        transaction: etcd_client::Txn,
    ) -> Result<etcd_client::TxnResponse, EtcdError> {
        self.request(resend, move |mut client| {
            let transaction = transaction.clone();
            async move { client.txn(transaction).await }
        })
        .await
    }

    async fn request<T, F>(
        &self,
        resend: Resend,
        send: impl Fn(KvClient) -> F + Send + Sync + 'static,
    ) -> Result<T, EtcdError>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, etcd_client::Error>> + Send + 'static,
    {
        let shared = self.0.clone();
        self.0.runtime.complete(async move { shared.try_members(resend, send).await }).await
    }
}

impl Shared {
    async fn try_members<T, F: Future<Output = Result<T, etcd_client::Error>>>(
        &self,
        resend: Resend,
        send: impl Fn(KvClient) -> F,
    ) -> Result<T, EtcdError> {
        let deadline = Instant::now() + REQUEST_TIME_MAX;
        // The first member gets a second try, as it may only have lost its old connection.
        let mut retries_left = self.members.len();
        loop {
            let session = self.session.lock().clone();
            let member = &self.members[session.member_index];
            let mut sent = false;
            let attempt = async {
                let client = session.client.get_or_try_init(|| self.log_in(member)).await?;
                sent = true;
                send(client.clone()).await
            };
            let error = match timeout_at(deadline, attempt).await {
                Ok(Ok(reply)) => return Ok(reply),
                Ok(Err(error)) => EtcdError::from_client(&error, &member.endpoint),
                Err(_) => EtcdError::TimedOut(member.endpoint.clone()),
            };
            let may_retry = match error {
                EtcdError::Full | EtcdError::Compacted => return Err(error),
                EtcdError::TimedOut(_) => false,
                EtcdError::NotConnected { .. } => true,
                _ => !sent || resend == Resend::Harmless,
            };
            self.leave(&session);
            if !may_retry || retries_left == 0 {
                return Err(error);
            }
            retries_left -= 1;
        }
    }

    /// Ends with a read, so that no commit is entrusted to a member that was never seen to work.
    async fn log_in(&self, member: &Member) -> Result<KvClient, etcd_client::Error> {
        let client = Client::connect([&member.endpoint], Some(member.options.clone())).await?;
        // The number of rows in a page bounds a reply.
        let mut client = client.kv_client().max_decoding_message_size(usize::MAX);
        client.get(self.probe_key(), None).await?;
        Ok(client)
    }

    /// Never written. It is under the prefix, which may be all that our user can read.
    fn probe_key(&self) -> Vec<u8> {
        format!("{}?", self.key_prefix).into_bytes()
    }

    /// Requests that fail together move on by one member only.
    fn leave(&self, failed: &Arc<Session>) {
        let mut session = self.session.lock();
        if Arc::ptr_eq(&session, failed) {
            let member_index = (failed.member_index + 1) % self.members.len();
            *session = Arc::new(Session { member_index, client: OnceCell::new() });
        }
    }
}
