//! For a walk through many small directories, one deep listing takes the place of a request for each.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

use crate::BucketMirror;
use crate::error::Result;
use crate::link::PAGE_KEYS_MAX;
use crate::store::{Object, Page};

/// Directories that are read within this time of each other make a walk.
const WALK_PAUSE_MAX: Duration = Duration::from_secs(2);
const SCAN_AGE_MAX: Duration = Duration::from_secs(10);
/// The most that is spent in the hope of reaching a directory's end.
const PAGES_PER_DIRECTORY_MAX: usize = 4;
const OBJECTS_MAX: usize = 32 * PAGE_KEYS_MAX;

#[derive(Default)]
pub(crate) struct Scanner {
    last_walk: Option<Instant>,
    scan: Option<Scan>,
    /// The prefix of a scan that has not paid.
    hopeless: Option<String>,
}

struct Scan {
    prefix: String,
    started: Instant,
    /// All the keys from `from` to the last of them, in order.
    objects: VecDeque<(String, Object)>,
    from: String,
    next: Option<String>,
    is_finished: bool,
}

impl Scan {
    fn covers(&self, prefix: &str) -> bool {
        let is_past = |key: &String| **key > *prefix && !key.starts_with(prefix);
        self.is_finished || self.objects.back().is_some_and(|(key, _)| is_past(key))
    }

    /// As a shallow listing would give it.
    fn page(&self, prefix: &str) -> Page {
        let (mut page, start) =
            (Page::default(), self.objects.partition_point(|it| *it.0 < *prefix));
        for (key, object) in self.objects.range(start..) {
            let Some(rest) = key.strip_prefix(prefix) else { break };
            match rest.find('/').map(|slash| &rest[..=slash]) {
                Some(name) if page.prefixes.last().is_some_and(|last| last == name) => {}
                Some(name) => page.prefixes.push(name.into()),
                None => page.objects.push((rest.into(), object.clone())),
            }
        }
        page
    }
}

impl BucketMirror {
    /// All of a directory that was never listed, and when that was learnt, if a scan gives it cheaply.
    /// Write-back touches no key under such a directory, so no watch is needed.
    pub(super) async fn scanned(
        &self,
        prefix: &str,
        is_walked: bool,
    ) -> Result<Option<(Page, Instant)>> {
        let Ok(mut scanner) = self.scanner.try_lock() else { return Ok(None) };
        let last_walk = if is_walked { scanner.last_walk.replace(Instant::now()) } else { None };
        let is_walk = last_walk.is_some_and(|last| last.elapsed() < WALK_PAUSE_MAX);
        let age_max = SCAN_AGE_MAX.min(self.link.settings.refresh_interval / 2);
        let is_apt = |scan: &Scan| {
            prefix.starts_with(&scan.prefix)
                && *scan.from <= *prefix
                && scan.started.elapsed() < age_max
        };
        let mut scan = match scanner.scan.take_if(|scan| is_apt(scan)) {
            Some(scan) => scan,
            None => {
                let parent_bytes = prefix.trim_end_matches('/').rfind('/').map_or(0, |it| it + 1);
                let parent = prefix[..parent_bytes].to_owned();
                // A new scan starts over, so an old one that has gone far is not made again.
                let is_repeat = scanner
                    .scan
                    .as_ref()
                    .is_some_and(|old| old.prefix == parent && !old.from.is_empty());
                let is_hopeless = is_repeat || scanner.hopeless.as_ref() == Some(&parent);
                if !is_walk || is_hopeless || !self.link.abilities()?.lists_in_order {
                    return Ok(None);
                }
                Scan {
                    prefix: parent,
                    started: Instant::now(),
                    objects: VecDeque::new(),
                    from: String::new(),
                    next: None,
                    is_finished: false,
                }
            }
        };
        let mut is_sorted = true;
        for _ in 0..if is_walk { PAGES_PER_DIRECTORY_MAX } else { 0 } {
            if scan.covers(prefix) {
                break;
            }
            let page =
                self.link.list(&scan.prefix, false, PAGE_KEYS_MAX, scan.next.as_deref()).await?;
            let whole = |(key, object): (String, _)| ([&*scan.prefix, &key].concat(), object);
            scan.objects.extend(page.objects.into_iter().map(whole));
            (scan.is_finished, scan.next) = (page.next.is_none(), page.next);
            is_sorted &= scan.objects.iter().is_sorted_by_key(|(key, _)| key);
        }
        if !is_sorted || is_walk && !scan.covers(prefix) {
            scanner.hopeless = Some(scan.prefix);
            return Ok(None);
        }
        let found = scan.covers(prefix).then(|| (scan.page(prefix), scan.started));
        if let Some(surplus) = scan.objects.len().checked_sub(OBJECTS_MAX) {
            scan.objects.drain(..surplus);
            scan.from = scan.objects[0].0.clone();
        }
        scanner.scan = Some(scan);
        Ok(found)
    }
}
