//! Checkpoints and branches.

use super::*;

#[test]
fn a_branch_keeps_its_bytes_through_write_back_and_the_deletion_of_its_source() {
    let (mut user, _minio, _proxy) = User::of_minio(Host::start());
    let mount = user.mounted(
        "for name in a/edited a/deleted b/theirs b/same; do put data/$name $name; done",
        "",
    );
    user.shell(
        r#"coppice checkpoint data before; coppice branch data@before try
           fails 'branch the checkpoint' coppice restore data@before
           echo new >m/a/edited; rm m/a/deleted; coppice sync data; put data/b/theirs changed
           same $'modified /a/edited\nremoved /a/deleted' sort <(coppice diff data@before data | tr -s ' ' | grep /)"#,
    );
    drop(mount);
    user.shell("coppice delete data --with-checkpoints; coppice gc; coppice fsck");
    user.host.restart();
    let branch = user.host.mount("try", "t", &[]);
    user.shell(
        r#"same a/editeda/deleted cat t/a/edited t/a/deleted; fails Stale cat t/b/theirs
           coppice info try | grep -q 'changed or deleted by someone else'
           echo ' here' >>t/b/same; same 'b/same here' cat t/b/same; rm -r t/a
           fails 'never writes' coppice sync try
           same $'a/edited\nb/same\nb/theirs' sort <(b lsf -R --files-only b:bucket/data)"#,
    );
    drop(branch);
    user.shell("coppice delete try; coppice gc");
    assert_eq!(user.host.names(), [""; 0]);
}

#[test]
fn in_a_versioned_bucket_a_checkpoint_outlives_outside_changes() {
    let (user, _minio, _proxy) = User::of_minio(Host::start());
    user.shell(
        r#"b backend versioning b:bucket Enabled; put data/one first; put data/two second
           coppice create data --bucket $URL; coppice checkpoint data before
           put data/one other; b deletefile b:bucket/data/two"#,
    );
    let _mount = user.host.mount("data@before", "m", &[]);
    user.shell("same firstsecond cat m/one m/two");
}
