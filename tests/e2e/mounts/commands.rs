use serde_json::json;

use crate::support::{BINARY, Host, assert_contains};

#[test]
fn checkpoints_branches_and_restores_keep_files() {
    let host = Host::start();
    let _mount = host.mounted(["a"]);
    host.shell(
        "cd a; mkdir -p src/deep old; echo 1 >src/deep/kept; echo 1 >src/edited; echo 1 >old/moved; echo 1 >gone; echo 1 >saved
         $COPPICE checkpoint vol first
         echo 2 >>src/edited; mv old new; rm gone; echo 2 >saved.tmp; mv saved.tmp saved; touch $'odd\\xff'",
    );
    let mut paths = host.json(&["diff", "vol@first", "vol"])["paths"].as_array().unwrap().clone();
    paths.sort_by_key(|change| change["path"].to_string());
    let expected = json!([
        { "change": "removed", "path": "/gone" },
        { "change": "renamed", "path": "/new/", "from": "/old/" },
        { "change": "added", "path": "/odd\u{fffd}", "path_hex": "2f6f6464ff" },
        { "change": "modified", "path": "/saved" },
        { "change": "modified", "path": "/src/edited" },
    ]);
    assert_eq!(json!(paths), expected);

    host.run(&["branch", "vol", "fork"]);
    let _others = [host.mount("fork", "b", &[]), host.mount("vol@first:/src/", "c", &[])];
    host.shell(
        "diff -r a b; echo 3 >b/saved; grep -q 2 a/saved; grep -q 1 c/deep/kept; ! touch c/new",
    );
    for refused in [&["restore", "vol@first"][..], &["delete", "vol@first"], &["delete", "fork"]] {
        assert_contains(&host.fail(refused), "is mounted at");
    }
    let inode = host.shell("stat -c %i a/src/edited; $COPPICE unmount a >/dev/null; $COPPICE restore vol@first >/dev/null");
    let _mount = host.mount("vol", "d", &[]);
    assert_eq!(host.shell("diff -r c d/src; test -e d/gone; stat -c %i d/src/edited"), inode);
    host.shell(
        "for mount in b c d; do $COPPICE unmount $mount; done; $COPPICE delete fork; $COPPICE fsck",
    );
    host.run(&["delete", "vol", "--with-checkpoints"]);
    assert_eq!(host.json(&["gc"])["live_bytes"], 0);
}

#[test]
fn a_deleted_file_gives_its_space_back_and_no_checkpoint_keeps_it() {
    let host = Host::start();
    let _mount = host.mounted(["a"]);
    host.shell("head -c 40M /dev/urandom >a/large; sync a/large; rm a/large; stat -f a; $COPPICE checkpoint vol after");
    assert!(host.json(&["gc"])["stored_bytes"].as_u64().unwrap() < 1 << 20);
}

#[test]
fn an_exclusive_mount_refuses_other_writers_and_says_who_it_is() {
    let host = Host::start();
    let [_shared] = host.mounted(["a"]);
    host.shell("mkdir b");
    assert_contains(
        &host.fail(&["mount", "vol", "b", "--exclusive"]),
        &format!("{}", host.path("a").display()),
    );
    host.run(&["unmount", "a"]);
    let _holder = host.mount("vol", "x", &["--exclusive"]);
    let refusal = host.fail(&["mount", "vol", "b"]);
    assert_contains(&refusal, &format!("{}: unmount that", host.path("x").display()));
    let _reader = host.mount("vol", "r", &["--read-only"]);
    host.shell("echo seen >x/file; grep -q seen r/file");
    let mounts = host.json(&["info", "vol"])["mounts"].as_array().unwrap().clone();
    assert_eq!(mounts.iter().filter(|mount| mount["exclusive"] == true).count(), 1);
}

#[test]
fn mistakes_are_named_and_change_nothing() {
    let host = Host::start();
    let _mount = host.mounted(["a"]);
    host.shell("$COPPICE create disk --size 1M; mkdir b; touch file a/file");
    let cases = [
        ("mount disk b", "is a block volume"),
        ("mount absent b", "there is no volume"),
        ("mount vol@absent b", "there is no checkpoint"),
        ("mount vol:/file b", "has no directory /file"),
        ("mount vol:/../x b", "has no directory"),
        ("mount vol absent", "No such file"),
        ("mount vol file", "not a directory"),
        ("mount vol a", "is mounted on a already"),
        ("unmount b", "no volume is mounted on b"),
        ("attach vol --nbd socket", "holds files"),
        ("export vol image", "holds files"),
        ("resize vol 1G", "holds files"),
        ("diff vol disk", "is a block volume"),
        ("create both --files --size 1G", "cannot be used with"),
    ];
    for (command, cause) in cases {
        assert_contains(&host.fail(&Vec::from_iter(command.split(' '))), cause);
    }
    assert_contains(&host.shell("cd a; ! $COPPICE unmount $PWD 2>&1"), "close its files");
    assert_eq!(host.json(&["info", "vol"])["mounts"].as_array().unwrap().len(), 1);
}

#[test]
fn a_user_without_privileges_mounts_in_the_background() {
    let host = Host::start();
    host.shell(&format!(
        "chmod 755 .; mkdir own; cp {BINARY} own/coppice; chown 65534:65534 own; cd own
         setpriv --reuid 65534 --regid 65534 --clear-groups env COPPICE_DATA=data HOME=$PWD bash -euc '
             ./coppice serve >ready & host=$!; trap \"kill $host; fusermount3 -uzq \\\"my files\\\" || true\" EXIT
             until grep -q ready ready; do kill -0 $host; sleep 0.05; done
             mkdir \"my files\"; ./coppice create vol --files
             pid=$(./coppice --json mount vol \"my files/\" | grep -o \"pid.:[0-9]*\" | cut -d: -f2)
             echo synced >\"my files/file\"; sync \"my files/file\"; kill -9 $pid
             while stat -f \"my files\"; do sleep 0.05; done
             ./coppice mount vol \"my files\"; echo more >>\"my files/file\"; ./coppice unmount \"my files/\"
             test ! -e \"my files/file\"
             ./coppice mount vol \"my files\"; test $(wc -l <\"my files/file\") = 2; ./coppice unmount \"my files\"'"
    ));
}
