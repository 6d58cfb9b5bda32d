//! Requests to one bucket: under its prefix, with bounded retries, and counted.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use coppice_runtime::Runtime;
pub use coppice_types::bucket::Requests;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::error::Result;
use crate::store::{Abilities, Object, Page, Store, StoreError};
use crate::{BucketError, Settings};

const KEY_BYTES_MAX: usize = 1024;
pub(crate) const PAGE_KEYS_MAX: usize = 1000;
const ATTEMPTS_MAX: u32 = 6;
const FIRST_PAUSE: Duration = Duration::from_millis(50);
/// No attempt starts later than this after the first has failed.
const RETRY_TIME_MAX: Duration = Duration::from_secs(10);
const REQUEST_TIME_MAX: Duration = Duration::from_secs(10);
/// A request gets longer by what it moves at this rate.
const SLOWEST_BYTES_PER_SECOND: u64 = 128 << 10;
/// For this long after a request has used up its attempts, others get only one.
const OUTAGE_MEMORY: Duration = Duration::from_secs(3);

#[derive(Clone, Copy)]
pub(crate) enum Action {
    List,
    Head,
    Get,
    Put,
    Delete,
}

pub(crate) struct Link {
    pub source: u64,
    /// Without the credentials, which may be replaced.
    pub settings: Settings,
    runtime: Runtime,
    state: Mutex<State>,
}

struct State {
    /// A volume opens even if its settings give no client, so that they can be replaced.
    store: Result<Arc<dyn Store>>,
    requests: Requests,
    last_outage: Option<Instant>,
}

impl Link {
    pub fn new(
        source: u64,
        settings: &Settings,
        store: Result<Arc<dyn Store>>,
        runtime: Runtime,
    ) -> Self {
        let settings = Settings { credentials: Default::default(), ..settings.clone() };
        let state = State { store, requests: Requests::default(), last_outage: None };
        Self { source, settings, runtime, state: state.into() }
    }

    pub fn abilities(&self) -> Result<Abilities> {
        Ok(self.state.lock().store.clone()?.abilities())
    }

    pub fn replace_store(&self, store: Result<Arc<dyn Store>>) {
        self.state.lock().store = store;
    }

    pub fn requests(&self) -> Requests {
        self.state.lock().requests
    }

    pub fn is_out(&self) -> bool {
        self.state.lock().last_outage.is_some_and(|last| last.elapsed() < OUTAGE_MEMORY)
    }

    /// Everywhere else in this crate, keys lack the prefix.
    pub fn full_key(&self, key: &str) -> String {
        [&self.settings.location.prefix, key].concat()
    }

    pub fn can_name(&self, key_bytes: usize) -> bool {
        (1..=KEY_BYTES_MAX).contains(&(self.settings.location.prefix.len() + key_bytes))
    }

    pub fn url(&self, key: &str) -> String {
        format!("{}{}", self.settings.location, key.escape_debug())
    }

    pub async fn request<T, F: Future<Output = std::result::Result<T, StoreError>>>(
        &self,
        action: Action,
        key: &str,
        moved_bytes: u64,
        send: impl Fn(Arc<dyn Store>) -> F,
    ) -> Result<T> {
        let patience =
            REQUEST_TIME_MAX + Duration::from_secs(moved_bytes / SLOWEST_BYTES_PER_SECOND);
        let (mut attempts, mut first_failure) = (0, None);
        let error = loop {
            let (store, name) = self.count(action)?;
            let silence = |_| Err(StoreError::Unavailable(format!("no answer in {patience:?}")));
            let error = match timeout(patience, send(store)).await.unwrap_or_else(silence) {
                Ok(answer) => {
                    self.state.lock().last_outage = None;
                    return Ok(answer);
                }
                Err(error) => error,
            };
            attempts += 1;
            let is_spent = attempts == ATTEMPTS_MAX
                || first_failure.get_or_insert_with(Instant::now).elapsed() >= RETRY_TIME_MAX;
            let (action, url) = (name, self.url(key));
            match error {
                StoreError::Changed => break BucketError::Changed(url),
                StoreError::Refused(cause) => break BucketError::Refused { action, url, cause },
                StoreError::Unavailable(cause) if is_spent || self.is_out() => {
                    if is_spent {
                        self.state.lock().last_outage = Some(Instant::now());
                    }
                    break BucketError::Unavailable { action, url, cause };
                }
                StoreError::Unavailable(_) => {
                    let [dice] = self.runtime.random_bytes();
                    let pause = FIRST_PAUSE * (1 << attempts);
                    sleep(pause / 2 + pause * u32::from(dice) / 512).await;
                }
            }
        };
        Err(error)
    }

    fn count(&self, action: Action) -> Result<(Arc<dyn Store>, &'static str)> {
        let State { store, requests, .. } = &mut *self.state.lock();
        let (count, name) = match action {
            Action::List => (&mut requests.list, "list"),
            Action::Head => (&mut requests.head, "look at"),
            Action::Get => (&mut requests.get, "read"),
            Action::Put => (&mut requests.put, "write"),
            Action::Delete => (&mut requests.delete, "delete"),
        };
        *count += 1;
        Ok((store.clone()?, name))
    }

    /// The keys that it gives lack `prefix` too.
    pub async fn list(
        &self,
        prefix: &str,
        is_shallow: bool,
        count_max: usize,
        next: Option<&str>,
    ) -> Result<Page> {
        let full = &self.full_key(prefix);
        let list = |store: Arc<dyn Store>| async move {
            let mut page = store.list(full, is_shallow, count_max, next).await?;
            if page.next.is_some() && page.next.as_deref() == next {
                return Err(StoreError::Refused("its listing never ends".into()));
            }
            let strip = |key: &mut String| {
                key.starts_with(full).then(|| key.replace_range(..full.len(), "")).is_some()
            };
            page.objects.retain_mut(|(key, _)| strip(key));
            page.prefixes.retain_mut(strip);
            Ok(page)
        };
        self.request(Action::List, prefix, 1 << 20, list).await
    }

    /// Fails unless the bucket exists and may be listed.
    pub async fn probe(&self) -> Result<Page> {
        self.list("", false, 1, None).await
    }

    pub async fn head(&self, key: &str) -> Result<Option<Object>> {
        let full = &self.full_key(key);
        self.request(Action::Head, key, 0, |store| async move { store.head(full).await }).await
    }

    pub async fn get(&self, key: &str, tag: &str, bytes: Range<u64>) -> Result<Bytes> {
        let (full, length, bytes) = (&self.full_key(key), bytes.end - bytes.start, &bytes);
        let get = |store: Arc<dyn Store>| async move {
            let body = store.get(full, tag, bytes.clone()).await?;
            let wrong = || format!("it gave {} bytes for {length}", body.len());
            if body.len() as u64 == length {
                Ok(body)
            } else {
                Err(StoreError::Unavailable(wrong()))
            }
        };
        self.request(Action::Get, key, length, get).await
    }
}
