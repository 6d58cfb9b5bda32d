//! Roots from directories and tar files, as the kernel sees them afterwards.

use std::fs;
use std::path::Path;

use crate::support::{self, Host, LoopMount, assert_contains};

/// One of everything that a root can hold. The capability and `user.a=b` have newlines in their
/// values, which a pax record must survive.
const MAKE_ROOT: &str = r#"
mkdir root; cd root
mkdir -p etc usr/bin dev tmp shared lost+found "deep/$(printf 'long-name-%.0s' {1..20})/further"
chmod 700 lost+found; chmod 1777 tmp; chown 70000:80000 shared; chmod 2750 shared
echo sandbox > etc/hostname; : > etc/empty; head -c 700001 /dev/urandom > usr/bin/tool
echo far > "$(echo deep/*/further)/file"; ln deep/*/further/file etc/far
echo odd | tee $'new\nline' "it's \"quoted\"" $'latin-\xe9' ' space ' -- -dash > /dev/null
chown 3000000000:7 usr/bin/tool; chmod 6755 usr/bin/tool; ln usr/bin/tool usr/bin/again
ln -s usr/bin bin; ln -s /etc/passwd absolute; ln -s "$(printf 'far/%.0s' {1..60})" long; chown -h 5:6 bin
mknod dev/null c 1 3; mknod dev/wide b 259 70000; mkfifo dev/fifo
for at in $(seq 0 3 120); do echo $at | dd of=sparse bs=4K seek=$at conv=notrunc status=none; done
truncate -s 20M sparse; truncate -s 1M hole
for index in $(seq 400); do : > tmp/file-$index; done
setcap cap_dac_override,cap_fowner=ep usr/bin/tool
setfattr -n user.a=b -v 0x0a000a etc/hostname; setfattr -n user.empty etc/hostname
setfattr -n user.large -v "$(printf 'v%.0s' {1..2000})" etc/hostname; setfattr -h -n trusted.link -v x bin
acl=0x0200000001000700ffffffff02000600e110000004000500ffffffff10000700ffffffff20000000ffffffff
setfattr -n system.posix_acl_access -v $acl etc/empty; setfattr -n system.posix_acl_default -v $acl shared
touch -d '2001-02-03 04:05:06.123456789' etc/hostname; touch -d '1960-01-01 00:00:00.25' etc/empty
touch -h -d '2200-01-01' bin
"#;

/// Everything about each file. `time` is a `stat` format.
fn describe(host: &Host, root: &Path, time: &str, attributes: &str) -> String {
    host.shell(&format!(
        "cd '{}'; export LC_ALL=C; each() {{ find . \"${{@:2}}\" -print0 | sort -z | xargs -0 $1; }}
         each 'stat -c %N,%f,%u,%g,%h,%t,%T,{time}'; each sha256sum -type f
         each 'getfattr -hd -e hex -m {attributes}'",
        root.display()
    ))
}

/// Exports the volume, checks its file system, and mounts it.
pub fn mount(host: &Host, name: &str) -> LoopMount {
    let image = host.path(&format!("{name}.img"));
    host.run(&["export", name, image.to_str().unwrap()]);
    let report = support::run(host.tool("e2fsck").arg("-fn").arg(&image));
    assert!(!report.contains("? no"), "{report}");
    LoopMount::of(&image)
}

fn assert_same(host: &Host, name: &str, time: &str, attributes: &str) {
    let expected = describe(host, &host.path("root"), time, attributes);
    let found = describe(host, mount(host, name).path(), time, attributes);
    let difference = expected.lines().zip(found.lines()).find(|(one, other)| one != other);
    assert!(expected == found, "{name}: {difference:?}");
    let data_bytes = host.json(&["info", name])["data_bytes"].as_u64().unwrap();
    assert!(data_bytes < 2 << 20, "{name} stores {data_bytes} bytes");
}

#[test]
fn a_directory_keeps_everything() {
    let host = Host::start();
    host.shell(MAKE_ROOT);
    std::os::unix::net::UnixListener::bind(host.path("root/dev/log")).unwrap();
    host.shell("ln -s root link; $COPPICE import disk link");
    assert_same(&host, "disk", "%y", "-");
}

#[test]
fn every_kind_of_tar_file_keeps_what_it_holds() {
    let host = Host::start();
    host.shell(MAKE_ROOT);
    let pax = "--format=pax --xattrs --xattrs-include='*'";
    for (name, options, time, attributes) in [
        ("pax-1", format!("{pax} --sparse --gzip"), "%y", "-"),
        ("pax-01", format!("{pax} --sparse-version=0.1 --zstd"), "%y", "-"),
        ("pax-00", format!("{pax} --sparse-version=0.0 --xz"), "%y", "-"),
        ("acl-text", "--format=pax --acls".into(), "%y", "^system"),
        ("gnu", "--format=gnu --sparse --label=backup".into(), "%Y", "^none"),
    ] {
        // The name says nothing about the content.
        host.shell(&format!("tar -C root {options} -cf source.img ."));
        host.run(&["import", name, "source.img"]);
        assert_same(&host, name, time, attributes);
    }
    host.shell(&format!(
        "tar -C root {pax} -c . | split -b 500K --filter gzip | $COPPICE import piped -"
    ));
    assert_same(&host, "piped", "%y", "-");
}

#[test]
fn a_damaged_compressed_tar_file_leaves_no_volume() {
    let host = Host::start();
    host.shell("mkdir root; head -c 1M /dev/urandom > root/file");
    for tool in ["gzip", "xz", "zstd"] {
        host.shell(&format!("tar -C root -c . | {tool} > whole"));
        let mut bytes = fs::read(host.path("whole")).unwrap();
        fs::write(host.path("cut"), &bytes[..bytes.len() - 3]).unwrap();
        bytes[500_000] ^= 1;
        fs::write(host.path("flipped"), bytes).unwrap();
        for source in ["cut", "flipped"] {
            assert_contains(&host.fail(&["import", "disk", source]), "damaged or cut short");
        }
    }
    assert_contains(&host.fail(&["import", "disk", "whole", "--size", "5M"]), "does not fit");
    assert!(host.names().is_empty());
}

#[test]
fn an_imported_root_has_room_to_work_and_can_grow() {
    let host = Host::start();
    host.shell("mkdir -p root/etc; echo one > root/etc/name; $COPPICE import disk root");
    let mounted = mount(&host, "disk");
    let point = mounted.path().display();
    host.shell(&format!(
        "fallocate -l 3G {point}/big; for index in $(seq 2000); do echo $index > {point}/etc/$index; done
         mkdir {point}/dir-{{1..50}}; umount {point}
         e2fsck -fn disk.img; truncate -s 100G disk.img; resize2fs -f disk.img; e2fsck -fn disk.img"
    ));
}

#[test]
fn a_user_without_privileges_imports_files_that_belong_to_root() {
    let host = Host::start();
    host.shell(MAKE_ROOT);
    host.shell(
        "tar -C root --format=pax --xattrs --xattrs-include='*' -cf root.tar .
         cp $COPPICE coppice; chmod 755 .; mkdir own; chown 65534 own
         as_nobody='setpriv --reuid 65534 --regid 65534 --clear-groups env TMPDIR=own ./coppice'
         $as_nobody list 2> refusal && exit 1; grep -q 'only its owner' refusal
         exec 3< <(exec $as_nobody --data own/data serve); trap \"kill $!; cat <&3\" EXIT; read -u 3
         $as_nobody --data own/data import disk root.tar
         $as_nobody --data own/data import unreadable root 2> refusal && exit 1
         grep -q 'Permission denied' refusal
         $as_nobody --data own/data export disk own/disk.img; $COPPICE import disk own/disk.img",
    );
    assert_same(&host, "disk", "%y", "-");
}
