//! A bucket that fails, and hosts that die.

use super::*;
use crate::support::{Cluster, wait_until};

#[test]
fn faults_are_retried_and_an_outage_is_an_error_that_loses_nothing() {
    let (mut user, _minio, proxy) = User::of_minio(Host::start());
    let _mount = user.mounted(
        "seq 200000 >long; for name in one two three; do b copyto long b:bucket/data/$name; done",
        "",
    );
    proxy.fail_requests(3);
    user.shell("cmp long m/one");
    proxy.cut_replies(100_000, 3);
    user.shell("cmp long m/two");
    proxy.set_refusing(true);
    proxy.cut();
    user.shell(
        r#"fails Input/output cat m/three; echo kept >m/new; mv m/three m/moved; sync m/new
           fails 'check the network' coppice sync data; coppice info data | grep -q 'last error'
           fails 'lacks 2 changes' coppice delete data"#,
    );
    user.host.kill();
    proxy.set_refusing(false);
    user.host.restart();
    wait_until("write-back resumes unasked", || {
        user.shell("b lsf b:bucket/data") == "moved\nnew\none\ntwo\n"
    });
    user.shell("same kept b cat b:bucket/data/new; b cat b:bucket/data/moved | cmp - long");
}

#[test]
fn a_deleted_bucket_keeps_its_writes_until_they_are_discarded() {
    let (user, _minio, _proxy) = User::of_minio(Host::start());
    let mount = user.mounted("put data/old old", "");
    user.shell(
        r#"same old ls m; b purge b:bucket; fails Input/output cat m/old; echo kept >m/new
           fails NoSuchBucket coppice sync data; coppice refresh data && false; same kept cat m/new"#,
    );
    drop(mount);
    user.shell(
        "fails --discard-pending coppice delete data; coppice delete data --discard-pending",
    );
}

#[test]
fn an_append_downloads_nothing_and_a_prefetch_outlasts_an_outage() {
    let (user, _minio, proxy) = User::of_minio(Host::start());
    let _mount =
        user.mounted("head -c 30M /dev/urandom >large; b copyto large b:bucket/data/d/large", "");
    user.shell("echo more | tee -a large >>m/d/large; coppice sync data; b cat b:bucket/data/d/large | cmp - large");
    assert_eq!(user.host.json(&["info", "data"])["bucket"]["requests"]["get"], 0);
    assert_eq!(user.host.json(&["prefetch", "data", "d"])["files"], 1);
    proxy.set_refusing(true);
    proxy.cut();
    user.shell("cmp large m/d/large");
}

#[test]
fn another_host_finishes_the_write_back_of_one_that_has_died() {
    let cluster = Cluster::start();
    let (_heir, (mut user, _minio, proxy)) = (cluster.host(), User::of_minio(cluster.host()));
    let mount = user.mounted("put data/old/file old", "");
    user.shell("same old cat m/old/file");
    proxy.set_stalled(true);
    user.shell("mv m/old m/new; echo more >m/new/other; sync m/new/other");
    drop(mount);
    user.host.kill();
    proxy.set_stalled(false);
    let keys = || user.shell("b lsf -R --files-only b:bucket/data | sort");
    wait_until("the other host writes back", || keys() == "new/file\nnew/other\n");
}
