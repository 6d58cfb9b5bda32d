//! The session as a view of the volume: its cache, and the owner for what that lacks.

use std::ops::{Range, RangeInclusive};

use coppice_files::protocol::{Ask, Facts, Fetch};
use coppice_volume::keyed::{Change, Changes, Found, Key, Lookup, Source};
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};

use crate::cache::Question;
use crate::state::State;
use crate::{MountError, Session};

const ITEMS: RangeInclusive<u32> = 16..=2048;
const DATA_BYTES: RangeInclusive<u32> = 16 << 10..=1 << 20;

/// How much to fetch beyond what is needed: more while that gets used, and less while it does not.
#[derive(Default)]
pub(crate) struct Appetite {
    items: u32,
    data_bytes: u32,
    hits: u32,
    pub data_hit_bytes: u64,
    ahead: Option<Ahead>,
}

/// A page of small files that was asked for before it was needed.
#[derive(Clone)]
struct Ahead {
    first_inode: u64,
    /// Where it ends, unless it has failed.
    end: Shared<BoxFuture<'static, Option<Key>>>,
}

fn with_contents(from: Key, data_bytes: u32) -> Fetch {
    Fetch { from, count: ITEMS.start() + data_bytes / 1024, data_bytes }
}

/// The last of the stretches of keys that a page speaks of.
fn last_stretch(page: &[Change]) -> Option<Range<Key>> {
    page.iter().take_while(|change| matches!(change, Change::Clear(_))).last().map(Change::keys)
}

impl Appetite {
    fn next(&mut self, from: Key, with_data: bool) -> Fetch {
        let adapt = |size: u32, was_used: bool, bounds: RangeInclusive<u32>| {
            (if was_used { 2 * size } else { size / 2 }).clamp(*bounds.start(), *bounds.end())
        };
        if with_data {
            let was_used =
                std::mem::take(&mut self.data_hit_bytes) >= u64::from(self.data_bytes / 4);
            self.data_bytes = adapt(self.data_bytes, was_used, DATA_BYTES);
            return with_contents(from, self.data_bytes);
        }
        self.items = adapt(self.items, std::mem::take(&mut self.hits) >= self.items / 2, ITEMS);
        Fetch { from, count: self.items, data_bytes: 0 }
    }
}

/// Keeps a question open for as long as it lives.
pub(crate) struct Asking {
    session: Session,
    pub question: Question,
}

impl Asking {
    pub fn new(session: &Session, question: Question) -> Self {
        Self { session: session.clone(), question }
    }
}

impl Drop for Asking {
    fn drop(&mut self) {
        self.session.0.state.lock().cache.close(&self.question);
    }
}

impl Session {
    /// Caches what lies at and after a key, and returns it as it was at some time during the call.
    pub(crate) async fn fetch(
        &self,
        from: Key,
        with_data: bool,
    ) -> Result<Vec<Change>, MountError> {
        let fetch = self.0.state.lock().appetite.next(from, with_data);
        let is_eager = fetch.data_bytes == *DATA_BYTES.end();
        let page = self.fetch_page(fetch).await?;
        if let Some(stretch) = last_stretch(&page).filter(|_| is_eager) {
            self.fetch_ahead(&mut self.0.state.lock(), stretch.end);
        }
        Ok(page)
    }

    /// Has the owner asked again about an inode. The cache may hold that a new one is absent, when a
    /// name that leads to it has been fetched ahead of the revocation.
    pub fn doubt(&self, inode: u64) {
        self.0.state.lock().forget_inode(inode);
    }

    fn fetch_ahead(&self, state: &mut State, from: Key) {
        state.appetite.ahead = (from < Key::end()).then(|| {
            let (session, first_inode) = (self.clone(), from.object);
            let task = self.0.runtime.spawn(async move {
                // Whoever needs the page asks again, and learns of any fault.
                let page = session.fetch_page(with_contents(from, *DATA_BYTES.end())).await.ok()?;
                last_stretch(&page).map(|stretch| stretch.end)
            });
            Ahead { first_inode, end: task.map(|end| end.ok().flatten()).boxed().shared() }
        });
    }

    /// Keeps one page ahead of a reader that goes through small files in the order of their making.
    pub(crate) fn stay_ahead_of(&self, state: &mut State, inode: u64) {
        if let Some(ahead) = state.appetite.ahead.as_ref().filter(|it| it.first_inode <= inode)
            && let Some(Some(end)) = ahead.end.clone().now_or_never()
            && inode <= end.object
        {
            self.fetch_ahead(state, end);
        }
    }

    /// Waits for the page that is on its way, if that may hold the inode.
    pub(crate) async fn await_page_ahead(&self, inode: u64) {
        let ahead = self.0.state.lock().appetite.ahead.clone();
        if let Some(ahead) = ahead.filter(|ahead| ahead.first_inode <= inode) {
            ahead.end.await;
        }
    }

    async fn fetch_page(&self, fetch: Fetch) -> Result<Vec<Change>, MountError> {
        let question = self.0.state.lock().cache.ask();
        let asking = Asking::new(self, question);
        let (facts, body) = self.ask::<Facts>(Ask::Fetch(fetch)).await?;
        let changes =
            facts.into_changes(body).ok_or_else(|| self.fail("the host's reply is malformed"))?;
        let mut state = self.0.state.lock();
        // The page may show a change whose revocation is still on its way. Where it has a file's
        // size and not all its runs, older knowledge of the rest would read as zeroes.
        if let Some(page) = last_stretch(&changes).filter(|_| !state.is_delegated)
            && page.start <= Key::of_object(page.end.object).start
            && page.end < Key::end()
        {
            let runs = Key::of_bytes(page.end.object, 0..u64::MAX);
            state.cache.forget(runs.start.max(page.end.clone())..runs.end);
        }
        state.cache.learn(&asking.question, changes.iter().cloned());
        Ok(changes)
    }

    async fn fetch_missing(&self, lookup: &mut Lookup) -> Result<(), MountError> {
        while let Some(from) = lookup.first_open().map(|missing| missing.start.clone()) {
            let page = self.fetch(from.clone(), false).await?;
            self.0.state.lock().cache.consult(lookup);
            // It is revoked already. It is still good for this request, which began before that.
            if lookup.first_open().is_some_and(|missing| missing.start == from) {
                lookup.consult(&Changes::from_iter(page));
            }
        }
        Ok(())
    }
}

impl Source for Session {
    type Error = MountError;

    async fn resolve(&self, mut lookup: Lookup) -> Result<Found, MountError> {
        self.until(|state| {
            state.appetite.hits = state.appetite.hits.saturating_add(1);
            state.has_lease().then(|| state.cache.consult(&mut lookup))
        })
        .await?;
        if lookup.first_open().is_some() {
            Box::pin(self.fetch_missing(&mut lookup)).await?;
        }
        Ok(lookup.into_found())
    }
}
