//! What the mounts do, and what each must see afterwards.

use std::rc::Rc;

use bytes::Bytes;
use coppice_mount::MountError;
use coppice_posix::{FileKind, Operation, Outcome, Refusal, Stop};
use coppice_volume::keyed::{Draft, Priority};
use futures::FutureExt;
use futures::future::{join, join_all};

use super::ledger::Deed;
use super::tree::subjects;
use super::{Mount, Story, moves};

/// The author of what comes from no mount.
const OUTSIDER: usize = 0;

impl Story<'_> {
    pub(super) async fn work(&self) {
        let (dice, crowd) = (self.dice, self.dice.one_of([1, 2, 2, 3]));
        let mut steps_left = dice.within(20..60);
        while steps_left > 0 || !self.is_calm.get() {
            steps_left -= 1;
            self.stepped.notify_waiters();
            let writer = self.writer().await;
            let Some(any) = dice.pick(self.mounts()).filter(|_| writer.is_checked()) else {
                self.reckon(false).await;
                continue;
            };
            match dice.within(0..40) {
                0..4 if self.mounts().len() < crowd + usize::from(dice.one_in(4)) => {
                    self.add_mount(dice.one_in(4)).await;
                    self.reckon(false).boxed_local().await;
                }
                0 => self.leave(&any).await,
                4 => self.sync(&any).boxed_local().await,
                5 => self.checkpoint().boxed_local().await,
                6 if dice.one_in(2) => _ = self.on_host(async |engine| engine.gc().await).await,
                6 => self.write_from_outside(&writer).boxed_local().await,
                7..10 => self.lock(&writer).boxed_local().await,
                10..14 => self.open_or_close(&any).boxed_local().await,
                14..17 => self.append_at_once().boxed_local().await,
                17 | 18 => self.pause(1500).await,
                19..26 => self.operate(dice.within(2..=3)).boxed_local().await,
                _ => self.operate(1).boxed_local().await,
            }
            // A fault lasts for seconds, in which the mounts that it spares must not take too many.
            self.pause(if steps_left < 0 { 600 } else { 2 }).await;
        }
    }

    async fn sync(&self, mount: &Mount) {
        if self.on(mount, mount.session.sync()).await.is_some() && mount.is_checked() {
            self.count("operations", "sync");
            self.ledger.borrow_mut().others.clear();
        }
    }

    fn pick_file(&self) -> Option<u64> {
        let tree = self.ledger.borrow().current.named().0.into_iter();
        self.dice.pick(tree.filter(|(_, node)| node.kind == FileKind::File).map(|(inode, _)| inode))
    }

    async fn open_or_close(&self, mount: &Mount) {
        let open = mount.open_inodes();
        self.check(mount, &open).await;
        let opened = self.pick_file().filter(|_| !self.dice.one_in(4));
        let mut kernel = mount.kernel.state.lock();
        match opened {
            Some(inode) => _ = kernel.open.insert(inode),
            None => _ = kernel.open.pop_first(),
        }
    }

    /// Holds what a mount shows of some inodes against the model.
    async fn check(&self, mount: &Mount, inodes: &[u64]) {
        for inode in inodes {
            let Some(node) = self.ledger.borrow().current.0.get(inode).cloned() else { continue };
            if node.links == 0 && !mount.open_inodes().contains(inode) {
                continue;
            }
            let look = async {
                match mount.kernel.look(&mount.session, *inode).await {
                    Err(MountError::Refused(refusal)) => Ok(Err(refusal)),
                    seen => seen.map(Ok),
                }
            };
            let Some(seen) = self.on(mount, look).await else { return };
            if !mount.is_checked() {
                return self.reckon(false).boxed_local().await;
            }
            self.count("operations", if node.links == 0 { "read an orphan" } else { "read" });
            assert_eq!(seen, Ok([node.clone(), node]), "inode {inode} on mount {}", mount.serial);
        }
    }

    async fn attempt(&self, mount: &Mount, (operation, data): (Operation, Bytes)) -> Option<Deed> {
        self.note(format_args!("mount {} is to {operation:?}", mount.serial));
        let work = async {
            let answer = mount.session.operate(operation.clone(), data.clone()).await;
            mount.kernel.forget_all();
            if let (Operation::CreateUnnamed { .. }, Ok(Outcome::Created(new))) =
                (&operation, &answer)
            {
                mount.kernel.state.lock().open.insert(*new);
            }
            if let Err(MountError::Refused(refusal)) = answer {
                Ok(Err(refusal))
            } else {
                answer.map(Ok)
            }
        };
        let open = mount.open_inodes();
        let verdict = self.on(mount, work).await;
        self.note(format_args!("mount {} hears {verdict:?}", mount.serial));
        let is_ahead = mount.session.trust(mount.session.stamp()).is_delegated;
        self.count("operations", if is_ahead { "change alone" } else { "change among others" });
        if verdict == Some(Err(Refusal::NoSpace)) && self.is_rough {
            self.count("refusals", "no space");
            return None;
        }
        let is_held = mount.is_checked() && subjects(&operation).iter().all(|it| open.contains(it));
        Some(Deed { author: mount.serial, operation, data, verdict, is_held })
    }

    /// Brings the model up to date, and has mounts look at what has changed.
    async fn record(&self, deeds: &[Deed], actors: &[Rc<Mount>]) {
        let before = self.ledger.borrow().current.clone();
        let may_follow_loss = actors.iter().any(|mount| !mount.is_checked());
        let is_certain = self.ledger.borrow_mut().record(deeds, may_follow_loss);
        if deeds.iter().any(|deed| deed.verdict.is_none()) {
            return self.reckon_unknown().await;
        } else if !is_certain {
            return self.reckon(true).await;
        }
        let mut changed = self.ledger.borrow().current.0.clone();
        changed.retain(|inode, node| before.0.get(inode) != Some(node));
        for mount in
            self.mounts().iter().filter(|it| it.process.is_running() && !self.dice.one_in(3))
        {
            self.check(mount, &Vec::from_iter(changed.keys().copied())).await;
        }
    }

    async fn writers(&self, count: usize) -> Vec<Rc<Mount>> {
        let mut writers = Vec::new();
        for _ in 0..count {
            writers.push(self.writer().await);
        }
        writers
    }

    /// Runs operations at once, while other mounts fill their caches with what they touch.
    async fn operate(&self, count: usize) {
        let (actors, tree) = (self.writers(count).await, self.ledger.borrow().current.clone());
        let plan =
            |mount| Some((mount, moves::random(self.dice, &tree, &Mount::open_inodes(mount))?));
        let plans = Vec::from_iter(actors.iter().map(|mount| &**mount).filter_map(plan));
        let mut inodes = Vec::from_iter(plans.iter().flat_map(|(_, (it, _))| subjects(it)));
        inodes.retain(|inode| tree.0[inode].links > 0);
        let peek = async |mount: Rc<Mount>| {
            self.pause(3).await;
            if let Some(inode) = self.dice.pick(&inodes).filter(|_| mount.process.is_running()) {
                mount.process.run(Box::pin(mount.kernel.look(&mount.session, *inode))).await;
            }
        };
        let deeds = join_all(plans.into_iter().map(|(mount, plan)| self.attempt(mount, plan)));
        let (deeds, _) = join(deeds, join_all(self.mounts().into_iter().map(peek))).await;
        self.record(&Vec::from_iter(deeds.into_iter().flatten()), &actors).await;
    }

    /// Whoever reads a file that only grows sees a prefix of what it becomes.
    async fn append_at_once(&self) {
        let (actors, Some(inode)) = (self.writers(3).await, self.pick_file()) else { return };
        let read = async |mount: &Mount| {
            let parts = mount.process.run(Box::pin(mount.session.read(inode, 0..1 << 20))).await;
            parts?.ok().map(|parts| parts.concat())
        };
        let append = async |mount: &Rc<Mount>| {
            (self.attempt(mount, moves::write(self.dice, inode, None)).await, read(mount).await)
        };
        let follow = async |mount: Rc<Mount>| {
            self.pause(5).await;
            if mount.process.is_running() { read(&mount).await } else { None }
        };
        let followers = join_all(self.mounts().into_iter().map(follow));
        let (appended, mut reads) = join(join_all(actors.iter().map(append)), followers).await;
        let (deeds, own): (Vec<_>, Vec<_>) = appended.into_iter().unzip();
        let deeds = Vec::from_iter(deeds.into_iter().flatten());
        let mut whole = self.ledger.borrow().current.0[&inode].data.to_vec();
        let mut order = Vec::from_iter(deeds.iter().map(|deed| match deed.verdict {
            Some(Ok(Outcome::WrittenAt(offset))) => Some((offset, &deed.data)),
            _ => None,
        }));
        order.sort();
        reads.extend(own);
        if !order.contains(&None) && self.mounts.borrow().iter().all(|mount| mount.is_checked()) {
            order.into_iter().flatten().for_each(|(_, data)| whole.extend_from_slice(data));
            let is_true = reads.iter().flatten().all(|seen| whole.starts_with(seen));
            assert!(is_true, "a read of inode {inode} shows what was never written");
        }
        self.record(&deeds, &actors).await;
    }

    /// As a gateway does.
    async fn write_from_outside(&self, mount: &Mount) {
        self.sync(mount).await;
        let plan = moves::random(self.dice, &self.ledger.borrow().current, &[]);
        let Some((operation, data)) = plan.filter(|_| self.ledger.borrow().others.is_empty())
        else {
            return;
        };
        self.note(format_args!("an outsider is to {operation:?}"));
        let mut has_begun = false;
        let work = self.on_host(async |engine| {
            let owner =
                engine.open_files(&engine.target(&self.name().head()).await.ok()?).await.ok()?;
            let mut transaction = owner.begin(Priority::Data).await.ok()?;
            has_begun = true;
            let mut draft = Draft::new(&transaction);
            match coppice_posix::apply(&mut draft, &operation, data.clone(), Default::default())
                .await
            {
                Ok(outcome) => {
                    transaction.stage(draft.into_changes()).await.ok()?;
                    transaction.commit().await.ok()?;
                    owner.volume().barrier().await.ok().map(|()| Ok(outcome))
                }
                Err(Stop::Refused(_) | Stop::Source(_)) => None,
            }
        });
        let verdict = work.await.flatten();
        if has_begun {
            self.count("operations", "change from outside");
            let deeds = [Deed { author: OUTSIDER, operation, data, verdict, is_held: false }];
            let is_certain = self.ledger.borrow_mut().record(&deeds, false);
            if verdict.is_some() {
                self.ledger.borrow_mut().others.retain(|other| other.losers.is_empty());
            }
            self.reckon(!is_certain).await;
        }
    }
}
