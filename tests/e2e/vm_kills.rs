//! The host process or QEMU is killed in the midst of a pause, resume or fork.

use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::support::{Cluster, Guests, Host, wait_until};

/// Kills at evenly spread moments, beside those at steps that show in the sandbox's folder.
const MOMENTS: u32 = 6;

/// A keeper that is told one more word after each kill, and must remember them all.
struct Trial {
    host: Guests,
    identity: String,
    notes: Vec<String>,
}

impl Trial {
    fn on(host: Host) -> Self {
        let host = Guests(host);
        Self { identity: host.start_keeper("box"), host, notes: Vec::new() }
    }

    fn begin(&self, command: &[&str]) -> Child {
        self.host.command(command).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
    }

    /// Returns as soon as `file` is among the sandboxes' folders, or else when `client` has ended.
    fn await_step(&self, client: &mut Child, file: &str) {
        let path = self.host.data().join("sandboxes").join(file);
        while !path.exists() && client.try_wait().unwrap().is_none() {
            std::thread::yield_now();
        }
    }

    /// Runs `command` once whole, then once for each moment and step with the host killed there.
    fn kill_throughout(&mut self, command: &[&str], steps: &[&str], prepare: impl Fn(&Guests)) {
        prepare(&self.host);
        let start = Instant::now();
        self.host.run(command);
        let whole = start.elapsed();
        self.check();
        for index in 0..MOMENTS + steps.len() as u32 {
            prepare(&self.host);
            let mut client = self.begin(command);
            match index.checked_sub(MOMENTS) {
                Some(step) => self.await_step(&mut client, steps[step as usize]),
                None => std::thread::sleep(whole * (index + 1) / (MOMENTS + 1)),
            }
            self.host.restart();
            client.wait().unwrap();
            self.check();
        }
    }

    /// Every volume is running or resumable. Only `box` is left afterwards, and it runs.
    fn check(&mut self) {
        for kept in self.host.names().iter().filter(|name| name.contains("@forking-")) {
            self.host.run(&["delete", kept]);
        }
        for volume in self.host.names().iter().rev() {
            wait_until("it runs or resumes", || {
                let succeeds = |command: &[&str]| self.begin(command).wait().unwrap().success();
                succeeds(&["vm", "exec", volume, "--", "true"])
                    || succeeds(&["vm", "resume", volume])
            });
            let answer = self.host.tell(volume, "");
            assert_eq!((&answer.identity, answer.notes), (&self.identity, self.notes.join(" ")));
            let read = "touch /notes; sync; echo 1 > /proc/sys/vm/drop_caches; xargs < /notes";
            assert_eq!(self.host.inside(volume, read), self.notes.join(" "));
            if volume != "box" {
                self.host.run(&["vm", "stop", volume, "--timeout", "0"]);
                self.host.run(&["delete", volume]);
            }
        }
        let note = self.notes.len().to_string();
        self.host.tell("box", &note);
        self.host.inside("box", &format!("echo {note} >> /notes"));
        self.notes.push(note);
    }

    fn finish(self) {
        self.host.stop_clean("box");
        self.host.assert_nothing_left();
        self.host.run(&["fsck"]);
    }
}

#[test]
fn a_kill_of_the_host_at_any_step_leaves_the_sandbox_running_or_resumable() {
    let mut trial = Trial::on(Host::start());
    trial.kill_throughout(&["vm", "pause", "box"], &["box/halted", "box/state.sock"], |_| {});
    let steps = ["box/halted", "twin", "twin/loading", "twin/qemu.pid", "twin/state.sock"];
    trial.kill_throughout(&["vm", "fork", "box", "twin"], &steps, |_| {});
    let pause = |host: &Guests| drop(host.run(&["vm", "pause", "box"]));
    trial.kill_throughout(&["vm", "resume", "box"], &["box/loading", "box/state.sock"], pause);

    pause(&trial.host);
    let mut client = trial.begin(&["vm", "resume", "box"]);
    trial.await_step(&mut client, "box/qemu.pid");
    trial.host.signal_vmms(Signal::KILL);
    assert!(!client.wait().unwrap().success());
    trial.check();
    trial.finish();
}

#[test]
fn in_a_cluster_a_guest_that_was_being_saved_keeps_its_disk() {
    let cluster = Cluster::start();
    let mut trial = Trial::on(cluster.host());
    for (command, step, delay_ms) in [
        (&["vm", "pause", "box"][..], "box/halted", 0),
        (&["vm", "pause", "box"], "box/halted", 50),
        (&["vm", "fork", "box", "twin"], "box/halted", 0),
    ] {
        let mut client = trial.begin(command);
        trial.await_step(&mut client, step);
        std::thread::sleep(Duration::from_millis(delay_ms));
        trial.host.restart();
        client.wait().unwrap();
        trial.check();
    }

    // By now the source runs again, so its disk goes with the host.
    let mut client = trial.begin(&["vm", "fork", "box", "twin", "--count=6"]);
    trial.await_step(&mut client, "twin-1");
    trial.host.restart();
    assert!(!client.wait().unwrap().success());
    let kept =
        trial.host.names().into_iter().find(|name| name.starts_with("box@forking-")).unwrap();
    trial.host.run(&["vm", "fork", &kept, "rescued"]);
    let answer = trial.host.tell("rescued", "");
    assert_eq!((answer.identity, answer.notes), (trial.identity, trial.notes.join(" ")));
}
