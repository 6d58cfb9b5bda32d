//! The same files, through a mount and through S3.

use std::collections::BTreeSet;
use std::fs;
use std::io::{ErrorKind, sink};
use std::os::unix::fs::symlink;

use super::shell;
use crate::support::{Host, MIB, S3_ARGUMENT, assert_contains, noise};

#[test]
fn a_file_crosses_from_a_mount_to_s3_and_back_with_no_wait() {
    let host = Host::start_with(&[S3_ARGUMENT]);
    let ([mount], mut s3) = (host.mounted(["mnt"]), host.s3().connect());
    let (path, mut etags) = (mount.path().join("dir/file"), BTreeSet::new());
    fs::create_dir(mount.path().join("dir")).unwrap();
    for round in 0..20 {
        let [ours, theirs] = [0, 1]
            .map(|side| noise(2 * round + side, if round == 1 { 3 * MIB as usize } else { 100 }));
        fs::write(&path, &ours).unwrap();
        assert!(s3.ok("GET /vol/dir/file", b"") == ours);
        assert!(s3.etag.contains('-') && etags.insert(s3.etag.clone()), "{}", s3.etag);
        s3.ok(&format!("PUT /vol/dir/file\nif-match:{}", s3.etag), &theirs);
        assert!(fs::read(&path).unwrap() == theirs);
    }
    s3.ok("DELETE /vol/dir/file", b"");
    assert_eq!(fs::read_dir(mount.path()).unwrap().count(), 0);
}

#[test]
fn no_key_goes_through_a_symbolic_link() {
    let host = Host::start_with(&[S3_ARGUMENT]);
    let ([mount], mut s3) = (host.mounted(["mnt"]), host.s3().connect());
    s3.ok("PUT /vol/dir/file", b"inside");
    symlink("dir", mount.path().join("to-dir")).unwrap();
    symlink("dir/file", mount.path().join("to-file")).unwrap();
    for (request, status) in
        [("GET /vol/to-dir/file", 404), ("GET /vol/to-file", 404), ("PUT /vol/to-dir/new", 409)]
    {
        assert_eq!(s3.exchange(request, b"", &mut sink()).unwrap(), status, "{request}");
    }
    assert_contains(
        &String::from_utf8(s3.ok("GET /vol?list-type=2", b"")).unwrap(),
        "<KeyCount>1<",
    );
    s3.ok("DELETE /vol/to-dir/file", b"");
    s3.ok("PUT /vol/to-file", b"in place of the link");
    assert_eq!(fs::read(mount.path().join("dir/file")).unwrap(), b"inside");
}

#[test]
fn a_mounts_overwrite_keeps_the_uploaded_version() {
    let host = Host::start_with(&[S3_ARGUMENT]);
    let ([mount], mut s3) = (host.mounted(["mnt"]), host.s3().connect());
    s3.ok("PUT /vol/file", b"uploaded");
    s3.ok(
        "PUT /vol?versioning=",
        b"<VersioningConfiguration><Status>Enabled</Status></VersioningConfiguration>",
    );
    fs::write(mount.path().join("file"), "overwritten").unwrap();
    assert_eq!(s3.ok("GET /vol/file", b""), b"overwritten");
    assert_eq!(s3.ok("GET /vol/file?versionId=null", b""), b"uploaded");
}

#[test]
fn object_lock_holds_against_a_mount_restore_and_delete() {
    let host = Host::start_with(&[S3_ARGUMENT]);
    let access = host.s3();
    let script = r#"
        aws s3api create-bucket --bucket vol --object-lock-enabled-for-bucket
        $COPPICE checkpoint vol before
        echo kept >kept
        aws s3api put-object --bucket vol --key file --body kept --object-lock-legal-hold-status ON
    "#;
    shell(&host, &access, script);
    for command in [&["restore", "vol@before"][..], &["delete", "vol", "--with-checkpoints"]] {
        assert_contains(&host.fail(command), "Object Lock");
    }
    let mount = host.mount("vol", "mnt", &[]);
    let [file, other] = ["file", "other"].map(|name| mount.path().join(name));
    fs::write(&other, "other").unwrap();
    for attempt in [
        fs::write(&file, "x"),
        fs::remove_file(&file),
        fs::rename(&file, &other),
        fs::rename(&other, &file),
    ] {
        assert_eq!(attempt.unwrap_err().kind(), ErrorKind::PermissionDenied);
    }
    assert_eq!(fs::read(&file).unwrap(), b"kept\n");
    access
        .connect()
        .ok("PUT /vol/file?legal-hold=", b"<LegalHold><Status>OFF</Status></LegalHold>");
    fs::remove_file(&file).unwrap();
}
