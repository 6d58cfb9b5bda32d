use super::check;
use crate::support::Host;

#[test]
fn a_completed_change_is_seen_at_once_by_writers_and_readers() {
    let host = Host::start();
    let _first = host.mounted(["a"]);
    // Its names are cached by the kernel before anyone else comes.
    host.shell("mkdir a/d; echo old >a/d/file; ls -l a/d; ! stat a/d/absent");
    let _others = [host.mount("vol", "b", &[]), host.mount("vol", "r", &["--read-only"])];
    check(&host, "
put('b/d/absent', b'')
assert os.path.exists('a/d/absent')
os.unlink('b/d/absent')
kept = {mount: os.open(f'{mount}/d/file', os.O_RDWR if mount != 'r' else os.O_RDONLY) for mount in 'abr'}
for turn in range(200):
    writer, text = 'ab'[turn % 2], b'%04d' % turn
    os.pwrite(kept[writer], text, 0)
    # Neither size nor time shows that it has changed.
    os.utime(f'{writer}/d/file', ns=(1, 1))
    os.chmod(f'{writer}/d/file', 0o600 + turn % 64)
    put(f'{writer}/d/new', text * turn); os.rename(f'{writer}/d/new', f'{writer}/d/{turn % 2}')
    if turn: os.unlink(f'{writer}/d/{1 - turn % 2}')
    for mount in 'abr':
        assert os.pread(kept[mount], 9, 0) == text, (turn, mount)
        assert os.stat(f'{mount}/d/file').st_mode & 0o777 == 0o600 + turn % 64
        assert sorted(os.listdir(f'{mount}/d')) == [str(turn % 2), 'file']
        assert get(f'{mount}/d/{turn % 2}') == text * turn and not os.path.exists(f'{mount}/d/{1 - turn % 2}')
fails(errno.EROFS, put, 'r/x', b'')
os.unlink('b/d/file'); os.close(kept['b']); coppice('gc')
os.pwrite(kept['a'], b'gone', 0)
assert os.pread(kept['r'], 9, 0) == b'gone'
");
}

#[test]
fn contents_that_were_fetched_ahead_give_way_to_changes() {
    let host = Host::start();
    let _mount = host.mounted(["a"]);
    check(
        &host,
        "
names, text = range(1500), lambda name, turn=0: b'%07d%d' % (name, turn) * 1000
for name in names: put(f'a/{name}', text(name))
coppice('unmount', 'a'); coppice('mount', 'vol', 'a')
try:
    for name in names[:1000]:
        assert get(f'a/{name}') == text(name, name >= 100), name
        put(f'a/{name + 100}', text(name + 100, 1))
    # Opening it has filled the kernel's pages.
    with open('a/1200', 'rb') as unread:
        os.mkdir('b'); coppice('mount', 'vol', 'b')
        for name in names[1000:]: put(f'b/{name}', text(name, 2))
        assert unread.read() == text(1200, 2)
    for name in names[1000:]: assert get(f'a/{name}') == text(name, 2), name
finally:
    for mount in 'ab': coppice('unmount', mount)
",
    );
}

#[test]
fn a_read_that_races_a_truncation_sees_no_zeroes() {
    let host = Host::start();
    let _mounts = host.mounted(["a", "b"]);
    check(
        &host,
        "
put('a/file', b'')
writer = subprocess.Popen(['sh', '-ec', 'for _ in $(seq 1500); do echo text >a/file; done'])
# A page would be padded, as on any file system: this descriptor bypasses the cache.
file = os.open('b/file', os.O_RDWR | os.O_APPEND)
while writer.poll() is None: assert os.pread(file, 9, 0) in (b'', b'text\\n')
assert writer.returncode == 0
",
    );
}

#[test]
fn appends_from_two_mounts_never_overlap() {
    let host = Host::start();
    let _mounts = host.mounted(["a", "b"]);
    check(&host, "
for mount, access in [('a', os.O_WRONLY), ('b', os.O_WRONLY), ('b', os.O_RDWR)]:
    if not os.fork():
        log = os.open(f'{mount}/log', access | os.O_APPEND | os.O_CREAT)
        for index in range(300): os.write(log, b'%s %d %03d %s\\n' % (mount.encode(), access, index, b'.' * 1500))
        os._exit(0)
assert [os.wait()[1] for _ in range(3)] == [0] * 3
lines = get('a/log').splitlines()
assert len(set(lines)) == 900 and set(map(len, lines)) == {1508}
");
}

#[test]
fn locks_hold_across_mounts_and_end_with_their_holder() {
    let host = Host::start();
    let _first = host.mounted(["a"]);
    check(&host, "
os.mkdir('b'); put('a/file', b'0')
mine = os.open('a/file', os.O_RDWR)
fcntl.flock(mine, fcntl.LOCK_EX); fcntl.lockf(mine, fcntl.LOCK_EX, 10, 10)
coppice('mount', 'vol', 'b')
try:
    other = os.open('b/file', os.O_RDWR)
    fails(errno.EAGAIN, fcntl.flock, other, fcntl.LOCK_SH | fcntl.LOCK_NB)
    fails(errno.EAGAIN, fcntl.lockf, other, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, 19)
    fcntl.lockf(other, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, 20)
    asked = struct.pack('hhqqi4x', fcntl.F_WRLCK, 0, 0, 0, 0)
    assert struct.unpack('hhqqi4x', fcntl.fcntl(other, fcntl.F_GETLK, asked))[:4] == (fcntl.F_WRLCK, 0, 10, 10)
    assert subprocess.run(['flock', '--timeout', '0.2', 'b/file', 'true']).returncode == 1

    os.close(os.open('a/file', os.O_RDONLY))
    fcntl.lockf(other, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, 19)
    waiter = subprocess.Popen(['flock', 'b/file', 'true'])
    os.close(mine)
    assert waiter.wait() == 0
    os.close(other)

    reader = os.open('a/second', os.O_RDONLY | os.O_CREAT); fcntl.lockf(reader, fcntl.LOCK_SH)
    child = subprocess.Popen(['cat'], stdin=subprocess.PIPE, pass_fds=[reader]); os.close(reader)
    writer = os.open('a/second', os.O_RDWR); fcntl.lockf(writer, fcntl.LOCK_EX)
    child.communicate(); os.statvfs('a')
    with open('b/second') as rival: fails(errno.EAGAIN, fcntl.lockf, rival, fcntl.LOCK_SH | fcntl.LOCK_NB)
    os.close(writer)

    count = 'for _ in $(seq 50); do flock $0/file sh -c \"echo \\\\$((\\\\$(cat $0/file) + 1)) >$0/file\"; done'
    assert [counter.wait() for counter in [subprocess.Popen(['sh', '-ec', count, mount]) for mount in 'abab']] == [0] * 4
    assert get('a/file') == b'200\\n'
finally:
    coppice('unmount', '--force', 'b')
");
}

/// `COPPICE_CONTENTION_SECONDS` says for how long.
#[test]
fn two_mounts_that_rename_in_one_directory_never_deadlock() {
    let host = Host::start();
    let mounts = host.mounted(["a", "b"]);
    let _reader = host.mount("vol", "r", &["--read-only"]);
    check(&host, "
end = time.time() + int(os.environ.get('COPPICE_CONTENTION_SECONDS', 4))
put('a/current', b'whole' * 1000); put('a/page', b'')
for worker, mount in enumerate('ababr'):
    if not os.fork():
        signal.alarm(int(end - time.time()) + 100)
        page = os.open(f'{mount}/page', os.O_RDONLY if mount == 'r' else os.O_RDWR)
        while time.time() < end:
            if mount != 'r':
                put(f'{mount}/new{worker}', b'whole' * 1000); os.rename(f'{mount}/new{worker}', f'{mount}/current')
                os.pwrite(page, b'%d' % worker, worker)
            assert 'current' in os.listdir(mount) and get(f'{mount}/current') == b'whole' * 1000
            os.pread(page, 9, 0)
        os._exit(0)
assert [os.wait()[1] for _ in range(5)] == [0] * 5
assert sorted(os.listdir('a')) == ['current', 'page'] and get('b/page') == b'0123'
");
    assert!(
        !host.log().contains("fencing")
            && mounts.iter().all(|mount| !mount.log().contains("ERROR"))
    );
}
