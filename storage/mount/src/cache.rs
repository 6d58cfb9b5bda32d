//! What a mount knows of its volume's keys. It speaks of a key only if it knows the truth.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use coppice_posix::layout::inode::{LISTING, NAMES};
use coppice_tree::Entry;
use coppice_volume::keyed::{Change, Changes, Item, Key, Lookup};

use crate::sieve::Sieve;

/// What a change takes beside its name, value or bytes.
const CHANGE_BYTES: usize = 220;
/// The cookies at which a growing directory is tried for the sieve.
const SIFTED_AT: [u64; 3] = [1024, 2048, 4096];

pub(crate) struct Cache {
    /// When it fills half the budget it becomes `old`, and what was old is dropped.
    young: Changes,
    old: Changes,
    sieve: Sieve,
    young_bytes: usize,
    bytes_max: usize,
    /// What has happened since the oldest question that is still open.
    events: VecDeque<Event>,
    first_event: u64,
    event_bytes: usize,
    /// By the first event that each must see.
    questions: BTreeMap<u64, usize>,
}

#[derive(Clone)]
enum Event {
    Changed(Change),
    Forgot(Range<Key>),
}

impl Event {
    fn bytes(&self) -> usize {
        match self {
            // It may cut a stretch that was known to be empty in two.
            Self::Changed(Change::Put(item)) => 2 * CHANGE_BYTES + item.heap_bytes(),
            _ => CHANGE_BYTES,
        }
    }
}

/// A call to the owner whose answer may be out of date by the time that it comes.
pub(crate) struct Question(u64);

impl Cache {
    pub fn new(bytes_max: usize) -> Self {
        let (young, old, events, questions) = Default::default();
        Self {
            young,
            old,
            sieve: Sieve::new(bytes_max / 32),
            young_bytes: 0,
            bytes_max,
            events,
            first_event: 0,
            event_bytes: 0,
            questions,
        }
    }

    pub fn consult(&self, lookup: &mut Lookup) {
        lookup.consult(&self.young);
        lookup.consult(&self.old);
        if let Some(keys) = lookup.first_open().filter(|keys| self.sieve.rules_out(keys)) {
            lookup.consult(&Changes::from_iter([Change::Clear(keys.clone())]));
        }
    }

    /// A change that this mount has made ahead of the owner.
    pub fn change(&mut self, change: Change) {
        if let Change::Put(Item { key, .. }) = &change
            && (key.facet == LISTING && SIFTED_AT.contains(&key.number))
            && self.sieve.can_adopt(key.object)
        {
            self.sift(key.object);
        }
        self.record(Event::Changed(change));
    }

    fn sift(&mut self, directory: u64) {
        let mut names = Lookup::new(Key::of_facet(directory, NAMES));
        self.consult(&mut names);
        if names.first_open().is_none() {
            self.sieve.adopt(directory, names.into_found().entries.iter().map(|item| &item.key));
        }
    }

    pub fn forget(&mut self, keys: Range<Key>) {
        self.record(Event::Forgot(keys));
    }

    fn record(&mut self, event: Event) {
        self.remember(&event);
        self.replay(event);
    }

    /// A question that stays open for too many events loses them, and its answer is of no use.
    fn remember(&mut self, event: &Event) {
        if self.questions.last_key_value().is_some_and(|(newest, _)| *newest >= self.first_event) {
            self.event_bytes += event.bytes();
            self.events.push_back(event.clone());
        }
        while self.event_bytes > self.bytes_max / 4 {
            self.drop_events_before(self.first_event + 1);
        }
    }

    fn drop_events_before(&mut self, number: u64) {
        let count = number.saturating_sub(self.first_event);
        self.event_bytes -= self.events.drain(..count as usize).map(|it| it.bytes()).sum::<usize>();
        self.first_event += count;
    }

    fn replay(&mut self, event: Event) {
        let bytes = event.bytes();
        match event {
            Event::Changed(change) => {
                if self.young_bytes >= self.bytes_max / 2 {
                    (self.old, self.young_bytes) = (std::mem::take(&mut self.young), 0);
                }
                self.young_bytes += bytes;
                if let Change::Put(item) = &change {
                    self.sieve.note(&item.key);
                }
                self.young.apply(change);
            }
            Event::Forgot(keys) => {
                self.sieve.forget(&keys);
                [&mut self.young, &mut self.old].into_iter().for_each(|known| known.forget(&keys))
            }
        }
    }

    pub fn ask(&mut self) -> Question {
        let next_event = self.first_event + self.events.len() as u64;
        *self.questions.entry(next_event).or_default() += 1;
        Question(next_event)
    }

    /// Takes in an answer, and lays over it all that has happened since the question.
    pub fn learn(&mut self, question: &Question, answer: impl IntoIterator<Item = Change>) {
        if question.0 < self.first_event {
            return answer.into_iter().for_each(|change| self.replay(Event::Forgot(change.keys())));
        }
        answer.into_iter().for_each(|change| self.replay(Event::Changed(change)));
        for index in (question.0 - self.first_event) as usize..self.events.len() {
            self.replay(self.events[index].clone());
        }
    }

    /// Makes the answers to open questions useless for these keys, which the owner has changed.
    pub fn outdate_answers(&mut self, keys: Range<Key>) {
        self.remember(&Event::Forgot(keys));
    }

    pub fn close(&mut self, question: &Question) {
        if self.questions.get_mut(&question.0).map(|count| std::mem::replace(count, *count - 1))
            == Some(1)
        {
            self.questions.remove(&question.0);
        }
        let needed = self.questions.keys().next().copied();
        let needed = needed.unwrap_or(self.first_event + self.events.len() as u64);
        self.drop_events_before(needed);
    }
}

#[cfg(test)]
mod tests {
    use coppice_volume::keyed::Content;

    use super::*;

    fn put(object: u64, value: &str) -> Change {
        Change::Put(Item { key: Key::new(object, 0, 0), content: Content::Value(value.into()) })
    }

    #[test]
    fn a_large_directory_is_known_to_lack_new_names_until_it_is_forgotten() {
        let name = |index: u64| Key::new(7, NAMES, 0).named(index.to_string().as_bytes());
        let add = |key| Change::Put(Item { key, content: Content::Value("".into()) });
        let is_absent = |cache: &Cache, index| {
            let mut lookup = Lookup::new(name(index).alone());
            cache.consult(&mut lookup);
            lookup.first_open().is_none() && lookup.into_found().entries.is_empty()
        };
        let mut cache = Cache::new(4 << 20);
        cache.change(Change::Clear(Key::of_object(7)));
        for index in 0..20_000 {
            cache.change(add(name(index)));
            cache.change(add(Key::new(7, LISTING, index)));
        }
        assert!(!(0..20_000).any(|index| is_absent(&cache, index)));
        assert!((20_000..21_000).filter(|index| is_absent(&cache, *index)).count() > 990);
        cache.forget(Key::of_object(7));
        assert!(!(0..21_000).any(|index| is_absent(&cache, index)));
    }

    #[test]
    fn a_slow_answer_takes_bounded_memory_and_undoes_no_change() {
        let mut cache = Cache::new(64 << 10);
        let question = cache.ask();
        (0..1000).for_each(|object| cache.change(put(object, "new")));
        assert!(cache.events.len() < 100);
        cache.learn(&question, [put(0, "old")]);
        let mut lookup = Lookup::new(Key::new(0, 0, 0).alone());
        cache.consult(&mut lookup);
        assert!(lookup.first_open().is_some());
        cache.close(&question);
        assert_eq!(cache.event_bytes, 0);
    }
}
