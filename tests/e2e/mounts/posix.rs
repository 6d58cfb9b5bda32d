use super::check;
use crate::support::{Host, assert_contains};

/// Runs a check on a mount that answers by itself, and on one that must ask the host.
fn alone_and_shared(check: impl Fn(&Host)) {
    for is_shared in [false, true] {
        let host = Host::start();
        host.run(&["create", "vol", "--files"]);
        host.shell("chmod 755 .");
        let _mount = host.mount("vol", "a", &["--allow-other"]);
        let _other = is_shared.then(|| host.mount("vol", "b", &[]));
        check(&host);
        host.run(&["fsck"]);
    }
}

#[test]
fn pjdfstest_finds_no_failure() {
    alone_and_shared(|host| {
        let settings = r#"
            features = { posix_fallocate = {}, rename_ctime = {}, utime_now = {}, utimensat = {} }
            settings = { naptime = 0.001 }
            dummy_auth = { entries = [["nobody", "nogroup"], ["daemon", "daemon"]] }"#;
        std::fs::write(host.path("settings.toml"), settings).unwrap();
        let report =
            host.shell("mkdir other; cd a; pjdfstest -c ../settings.toml -p $PWD -s $OLDPWD/other");
        assert_contains(&report, " 0 failed, 14 skipped, 384 passed");
    });
}

/// `COPPICE_FSX_OPERATIONS` says how many.
#[test]
fn fsx_runs_clean() {
    // fsx never unmaps what it has read, so a run slows down and then runs out of mappings.
    const RUN_OPERATIONS: u64 = 5000;
    let count = std::env::var("COPPICE_FSX_OPERATIONS").map_or(1, |text| text.parse().unwrap());
    alone_and_shared(|host| {
        let settings = "flen = 1048576
            weights = { posix_fallocate = 1, punch_hole = 1, sendfile = 1, posix_fadvise = 1, copy_file_range = 1 }";
        std::fs::write(host.path("settings.toml"), settings).unwrap();
        for run in 0..u64::div_ceil(count, RUN_OPERATIONS) {
            let fsx = format!("fsx -f settings.toml -S {} -N {RUN_OPERATIONS} a/file", 7 + run);
            assert_contains(&host.shell(&fsx), "A-OK");
        }
    });
}

#[test]
fn holes_copies_and_mappings() {
    alone_and_shared(|host| {
        check(host, "
file = os.open('a/sparse', os.O_RDWR | os.O_CREAT)
os.pwrite(file, b'x' * 8192, 1 << 40)
assert os.fstat(file).st_size == (1 << 40) + 8192 and os.fstat(file).st_blocks == 16
assert os.lseek(file, 0, os.SEEK_DATA) == 1 << 40 and os.lseek(file, 5, os.SEEK_HOLE) == 5
assert os.lseek(file, 1 << 40, os.SEEK_HOLE) == (1 << 40) + 8192
fails(errno.ENXIO, os.lseek, file, 2 << 40, os.SEEK_DATA)
subprocess.run(['fallocate', '--punch-hole', '-o', str(1 << 40), '-l', '4096', 'a/sparse'], check=True)
assert os.fstat(file).st_blocks == 8 and os.pread(file, 2, (1 << 40) + 4095) == b'\\0x'

data = os.urandom(32 << 20)
put('a/large', data)
source, copy = os.open('a/large', os.O_RDONLY), os.open('a/copy', os.O_RDWR | os.O_CREAT)
assert os.copy_file_range(source, copy, 1 << 30, 3, 1) == len(data) - 3
with mmap.mmap(copy, 0) as pages: pages[0:1] = b'!'
assert get('a/copy') == b'!' + data[3:] and get('a/large') == data
assert os.statvfs('a').f_namemax == 255 and os.statvfs('a').f_bavail > 0
");
        let live_bytes = host.json(&["gc"])["live_bytes"].as_u64().unwrap();
        assert!(live_bytes < 34 << 20, "the copy shares nothing: {live_bytes}");
    });
}

#[test]
fn names_attributes_and_orphans() {
    alone_and_shared(|host| {
        check(host, "
odd = b'a/\\xff\\xfe \\n' + b'n' * 251
put(odd, b'odd')
assert os.listdir(b'a') == [odd[2:]]
fails(errno.ENAMETOOLONG, put, odd + b'n', b'')
os.utime(odd, ns=(-1_000_000_001, 2**62 + 1))
assert (os.stat(odd).st_atime_ns, os.stat(odd).st_mtime_ns) == (-1_000_000_001, 2**62 + 1)

os.setxattr(odd, 'user.large', b'v' * 60000)
fails(errno.EEXIST, os.setxattr, odd, 'user.large', b'', os.XATTR_CREATE)
fails(errno.ENODATA, os.setxattr, odd, 'user.none', b'', os.XATTR_REPLACE)
fails(errno.ENOSPC, os.setxattr, odd, 'user.larger', b'v' * 65536)
assert os.listxattr(odd) == ['user.large'] and os.getxattr(odd, 'user.large') == b'v' * 60000
os.removexattr(odd, 'user.large')
fails(errno.ENODATA, os.getxattr, odd, 'user.large')

libc = ctypes.CDLL(None, use_errno=True)
put('a/one', b'1'); os.mkdir('a/two')
assert libc.renameat2(-100, b'a/one', -100, b'a/two', 1) == -1 and ctypes.get_errno() == errno.EEXIST
assert libc.renameat2(-100, b'a/one', -100, b'a/two', 2) == 0 and get('a/two') == b'1'
assert libc.renameat2(-100, b'a/two', -100, b'a/three', 4) == 0 and stat.S_ISCHR(os.stat('a/two').st_mode)

unlinked, unnamed = os.open('a/three', os.O_RDWR), os.open('a', os.O_TMPFILE | os.O_RDWR)
os.unlink('a/three'); os.write(unnamed, b'later')
coppice('gc')
os.pwrite(unlinked, b'2', 1)
assert os.pread(unlinked, 9, 0) == b'12' and os.fstat(unlinked).st_nlink == 0
assert libc.linkat(-100, b'/proc/self/fd/%d' % unnamed, -100, b'a/named', 0x400) == 0
os.close(unnamed); coppice('gc')
assert get('a/named') == b'later'

os.mkdir('a/many')
for index in range(2000): put(f'a/many/{index}', b'')
seen = []
for entry in os.scandir('a/many'):
    seen.append(entry.name)
    assert entry.inode() == os.stat(entry.path).st_ino
    if int(entry.name) % 2: os.unlink(entry.path)
    else: os.rename(entry.path, entry.path + '.moved')
assert sorted(map(int, seen)) == list(range(2000))
");
    });
}
