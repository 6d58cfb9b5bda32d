//! Real guests on small roots.

use std::fs;
use std::ops::{Deref, DerefMut};
use std::path::PathBuf;
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};

use super::Host;

/// A host whose guests are ended on drop: they would outlive it.
pub struct Guests(pub Host);

impl Guests {
    /// A host with one running sandbox on a busybox root.
    pub fn with_sandbox(volume: &str) -> Self {
        let guests = Self(Host::start());
        guests.import_busybox(volume, &[]);
        guests.boot(volume, &[]);
        guests
    }

    /// Imports a root of busybox, and this machine's `programs` with their libraries.
    pub fn import_busybox(&self, volume: &str, programs: &[&str]) {
        let programs = programs.join(" ");
        self.shell(&format!(
            r#"PATH=$PATH:/usr/sbin
            mkdir -p {volume}.root/{{bin,mnt,usr/bin}} && cd {volume}.root
            cp /bin/busybox bin/
            busybox --list | grep -vx busybox | xargs -I{{}} ln -s busybox bin/{{}}
            for name in {programs}; do
                cp "$(which $name)" usr/bin/
                ldd usr/bin/${{name##*/}} | grep -o ' /[^ ]*\|^\s/[^ ]*' | xargs cp -L --parents -t .
            done
            "$COPPICE" import {volume} . --size 2G"#
        ));
    }

    /// Emulated, so that the tests are the same everywhere and need no probe.
    #[track_caller]
    pub fn boot(&self, volume: &str, options: &[&str]) {
        self.run(&[&["vm", "start", volume, "--accelerator", "tcg"], options].concat());
    }

    /// A command that runs `script` with the guest's shell.
    pub fn exec(&self, volume: &str, script: &str) -> Command {
        self.command(&["vm", "exec", volume, "--", "sh", "-ec", script])
    }

    /// The output of a script that must succeed, without its last line break.
    #[track_caller]
    pub fn inside(&self, volume: &str, script: &str) -> String {
        super::run(&mut self.exec(volume, script)).trim_end().to_owned()
    }

    /// The volumes that `vm list` shows.
    pub fn running(&self) -> Vec<String> {
        let list = self.json(&["vm", "list"]);
        let volumes = list.as_array().unwrap().iter().map(|sandbox| &sandbox["volume"]);
        volumes.map(|volume| volume.as_str().unwrap().to_owned()).collect()
    }

    /// The processes that work in this host's sandbox folders.
    pub fn vmms(&self) -> Vec<Pid> {
        let pid_of = |process: PathBuf| {
            fs::read_link(process.join("cwd")).ok()?.strip_prefix(self.folders()).ok()?;
            Pid::from_raw(process.file_name()?.to_str()?.parse().ok()?)
        };
        fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| pid_of(entry.path())).collect()
    }

    pub fn signal_vmms(&self, signal: Signal) {
        for pid in self.vmms() {
            let _ = kill_process(pid, signal);
        }
    }

    /// Stops the guest, and checks that its file system needs no repair and no journal replay.
    #[track_caller]
    pub fn stop_clean(&self, volume: &str) {
        assert_eq!(self.json(&["vm", "stop", volume, "--timeout", "120"])["clean"], true);
        let header = self.shell(&format!(
            r#"PATH=$PATH:/usr/sbin
            "$COPPICE" export {volume} stopped.img
            e2fsck -fn stopped.img && dumpe2fs -h stopped.img && rm stopped.img"#
        ));
        assert!(header.contains("has_journal") && !header.contains("needs_recovery"), "{header}");
    }

    /// No process, folder or attachment is left of any sandbox.
    #[track_caller]
    pub fn assert_nothing_left(&self) {
        assert_eq!((self.running(), self.vmms()), (vec![], vec![]));
        assert_eq!(fs::read_dir(self.folders()).unwrap().count(), 0);
        for volume in self.json(&["list"]).as_array().unwrap() {
            assert_eq!(volume["attachments"], serde_json::json!([]));
        }
    }

    fn folders(&self) -> PathBuf {
        self.data().join("sandboxes")
    }
}

impl Deref for Guests {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.0
    }
}

impl DerefMut for Guests {
    fn deref_mut(&mut self) -> &mut Host {
        &mut self.0
    }
}

impl Drop for Guests {
    fn drop(&mut self) {
        self.signal_vmms(Signal::KILL);
    }
}
