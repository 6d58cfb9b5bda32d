use rustix::process::Signal;

use super::failures::{BUSY, Paused};
use crate::support::{self, Cluster, Mount, assert_contains};
use crate::tcp::TcpHost;

fn mount(host: &TcpHost, token: &str, name: &str, options: &[&str]) -> Mount {
    Mount::start(host.remote(token, &["mount", "vol"]).args(options), host.path(name))
}

#[test]
fn a_token_mounts_its_own_volume_as_far_as_it_allows_and_until_it_is_revoked() {
    let host = TcpHost::start();
    host.shell("mkdir x; $COPPICE create vol --files; $COPPICE create other --files");
    let ((id, writer), (_, reader)) = (host.token(&["vol"]), host.token(&["vol", "--read-only"]));
    assert_contains(&support::fail(&mut host.remote(&writer, &["mount", "other", "x"])), "token");
    assert_contains(
        &support::fail(&mut host.remote(&reader, &["mount", "vol", "x"])),
        "--read-only",
    );
    let _mounts = [mount(&host, &writer, "a", &[]), mount(&host, &reader, "r", &["--read-only"])];
    host.shell("head -c 9M /dev/urandom | tee copy >a/file; cmp copy r/file");
    // The host does not rely on the kernel to keep a reader from writing.
    host.shell("mount -i -o remount,rw r; ! rm r/file; cmp copy a/file");
    host.run(&["token", "revoke", &id]);
    support::wait_until("the mount fails", || {
        !support::output(host.tool("ls").arg("a/file")).status.success()
    });
}

#[test]
fn a_mount_follows_its_volume_to_another_host() {
    let mut cluster = Cluster::start();
    let survivor = TcpHost::join(&cluster, &[]);
    for (signal, is_shared) in [(Signal::KILL, false), (Signal::STOP, true)] {
        let owner = TcpHost::join(&cluster, &[]);
        survivor.run(&["create", "vol", "--files"]);
        let _mount = mount(&owner, &owner.token(&["vol"]).1, "a", &[]);
        let relayed = is_shared.then(|| survivor.mount("vol", "b", &[]));
        // By now a renewal has named the other host.
        std::thread::sleep(std::time::Duration::from_secs(3));
        let program = Paused::start(&owner, BUSY);
        owner.signal(signal);
        survivor.run(&["checkpoint", "vol", "held"]);
        program.finish();
        let _held = survivor.mount("vol@held", "c", &[]);
        survivor.shell(&format!(
            "test $(stat -c %s c/file) = 3145728; cmp -n 3M c/file {}",
            owner.path("a/file").display()
        ));
        if relayed.is_some() {
            survivor.shell("test $(tail -c 5 b/file) = after; $COPPICE unmount b");
        }
        owner.run(&["unmount", "a"]);
        survivor.shell("$COPPICE unmount c; $COPPICE fsck; $COPPICE delete vol --with-checkpoints");
    }

    survivor.run(&["create", "vol", "--files"]);
    let _mount = survivor.mount("vol", "a", &[]);
    survivor.shell("head -c 9M /dev/urandom | tee copy >a/file; sync a/file");
    cluster.nodes[0].kill();
    survivor.shell("cp copy a/second; $COPPICE unmount a");
    let _mount = survivor.mount("vol", "b", &[]);
    survivor.shell("cmp copy b/file; cmp copy b/second");
}
