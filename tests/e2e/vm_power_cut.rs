//! The host's power is cut under a guest that is busy with its file system.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use rustix::process::Signal;

use crate::support::{GIB, Guests, Host, LoopMount, wait_until};

/// Reports each file once it and its name are synced, beside changes that nobody syncs.
const WORK: &str = r#"
    mkdir -p /kept /churn
    (while :; do cp -a /bin /churn/a; mv /churn/a /churn/b; rm -r /churn/b; done) >/dev/null 2>&1 &
    for n in $(seq 10000); do
        head -c $((n * 5003 % 90000)) /dev/urandom > /kept/draft
        sync /kept/draft
        mv /kept/draft /kept/$cut-$n
        sync /kept
        md5sum /kept/$cut-$n
    done"#;

#[test]
fn a_guests_ext4_is_sound_and_keeps_every_synced_file() {
    let mount = LoopMount::ext4(2 * GIB);
    let mut host = Guests(Host::start_at(mount.path().join("data"), &[]));
    host.import_busybox("box", &[]);
    let mut synced = Vec::new();
    for cut in 0..3 {
        host.boot("box", &[]);
        let mut work = host.exec("box", &format!("rm -rf /churn; cut={cut}{WORK}"));
        let mut work = work.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let mut reports = BufReader::new(work.stdout.take().unwrap()).lines().map(Result::unwrap);
        synced.extend(reports.by_ref().take(4 + 3 * cut));

        let vmms = host.vmms();
        mount.cut_power();
        host.kill();
        for vmm in vmms {
            rustix::process::kill_process(vmm, Signal::KILL).unwrap();
        }
        synced.extend(reports.filter(|report| report.contains(&format!("  /kept/{cut}-"))));
        work.wait().unwrap();
        wait_until("the VMM has ended", || host.vmms().is_empty());
        mount.remount();
        host.restart();

        host.run(&["fsck"]);
        // Replaying the journal is all the repair that it may need.
        host.shell(
            r#"PATH=$PATH:/usr/sbin
            rm -rf cut.img kept
            "$COPPICE" export box cut.img
            e2fsck -y -E journal_only cut.img
            e2fsck -fn cut.img
            debugfs -R 'rdump /kept .' cut.img"#,
        );
        std::fs::write(host.path("sums"), synced.join("\n").replace("  /", "  ") + "\n").unwrap();
        host.shell("md5sum --check --strict sums");
    }
    assert!(synced.len() >= 21);
}
