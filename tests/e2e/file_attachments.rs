//! `attach --file`, as programs and the kernel's loop driver use it.

use std::fs::{self, File};
use std::io::IoSlice;
use std::ops::{Deref, DerefMut};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rustix::fs::{FallocateFlags, SeekFrom, fallocate, seek};
use rustix::io::{Errno, ReadWriteFlags, pwritev2};

use crate::support::{self, GIB, Host, LoopMount, MIB, assert_contains, noise};

/// A host whose volume `disk` is attached as the file `disk.img`, which is unmounted on drop.
pub struct Attached(pub Host);

impl Attached {
    fn new(host: Host, size: &str) -> Self {
        host.run(&["create", "disk", "--size", size]);
        host.run(&["attach", "disk", "--file", "disk.img"]);
        Self(host)
    }

    fn open(&self, flags: i32) -> File {
        let path = self.path("disk.img");
        File::options().read(true).write(true).custom_flags(flags).open(path).unwrap()
    }

    fn state(&self) -> String {
        self.json(&["info", "disk"])["attachments"][0].to_string()
    }
}

impl Deref for Attached {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.0
    }
}

impl DerefMut for Attached {
    fn deref_mut(&mut self) -> &mut Host {
        &mut self.0
    }
}

impl Drop for Attached {
    fn drop(&mut self) {
        for entry in fs::read_dir(self.path("")).unwrap().flatten() {
            if entry.path().extension().is_some_and(|extension| extension == "img") {
                support::output(self.tool("umount").arg("-lc").arg(entry.path()));
            }
        }
    }
}

#[test]
fn it_acts_as_a_file_at_any_offset() {
    const SIZE: usize = 3 << 20;
    let host = Attached::new(Host::start(), &SIZE.to_string());
    let (file, mut model) = (host.open(0), vec![0; SIZE]);
    let mut random = SmallRng::seed_from_u64(1);
    for step in 0..600 {
        let unit = [1, 512, 4096][step % 3];
        let length = (1 + (random.random_range(0..SIZE / 2) >> random.random_range(0..20)))
            .next_multiple_of(unit);
        let start = random.random_range(0..=(SIZE - length) / unit) * unit;
        let (offset, expected) = (start as u64, &mut model[start..start + length]);
        let mut data = noise(step as u64, length);
        match random.random_range(0..6) {
            0..2 => {
                file.write_all_at(&data, offset).unwrap();
                expected.copy_from_slice(&data);
            }
            kind @ 2..4 => {
                let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                let mode = if kind == 2 { punch } else { FallocateFlags::ZERO_RANGE };
                fallocate(&file, mode, offset, length as u64).unwrap();
                expected.fill(0);
            }
            _ => {
                file.read_exact_at(&mut data, offset).unwrap();
                assert!(data == expected, "step {step}");
            }
        }
    }
    // Neighbours within a sector do not undo each other.
    std::thread::scope(|scope| {
        for byte in 0..4 {
            let file = &file;
            let write = move |at| file.write_all_at(&[byte + 1], at + u64::from(byte)).unwrap();
            scope.spawn(move || (0..512).step_by(4).for_each(write));
        }
    });
    model[..512].copy_from_slice(&[1, 2, 3, 4].repeat(128));
    assert!(host.contents("disk") == model && fs::read(host.path("disk.img")).unwrap() == model);
}

#[test]
fn it_has_holes_and_its_volumes_size() {
    let host = Attached::new(Host::start(), "1T");
    let (file, size) = (host.open(0), 1024 * GIB);
    file.write_all_at(&noise(1, 3 * MIB as usize), GIB).unwrap();
    fallocate(&file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, GIB + MIB).unwrap();
    assert_eq!(host.json(&["info", "disk"])["data_bytes"], 2 * MIB);
    assert_eq!(seek(&file, SeekFrom::Data(5)), Ok(GIB + MIB));
    assert_eq!(seek(&file, SeekFrom::Data(GIB + MIB + 5)), Ok(GIB + MIB + 5));
    assert_eq!(seek(&file, SeekFrom::Hole(GIB + MIB)), Ok(GIB + 3 * MIB));
    assert_eq!(seek(&file, SeekFrom::Data(2 * GIB)), Err(Errno::NXIO));

    assert_eq!(rustix::io::pwrite(&file, &[1; 10], size - 3), Ok(3));
    assert_eq!(rustix::io::pwrite(&file, &[1; 10], size), Err(Errno::NOSPC));
    assert_eq!(file.read_at(&mut [0; 10], size + 1).unwrap(), 0);
    assert!(file.set_len(0).is_err() && File::create(host.path("disk.img")).is_err());
    assert_eq!(file.metadata().unwrap().len(), size);
    host.run(&["resize", "disk", "2T"]);
    assert_eq!(file.metadata().unwrap().len(), 2 * size);
    file.write_all_at(&[1], size).unwrap();
}

#[test]
fn readers_cannot_write_and_are_never_stale() {
    let host = Attached::new(Host::start(), "1M");
    host.run(&["checkpoint", "disk", "empty"]);
    host.run(&["attach", "disk", "--file", "now.img", "--read-only"]);
    host.run(&["attach", "disk@empty", "--file", "then.img"]);
    for byte in [1, 2] {
        host.open(0).write_all_at(&[byte], 0).unwrap();
        for (name, expected) in [("now.img", byte), ("then.img", 0)] {
            assert_eq!(fs::read(host.path(name)).unwrap()[0], expected);
            let refusal = File::options().write(true).open(host.path(name)).unwrap_err();
            assert_eq!(refusal.raw_os_error(), Some(libc::EROFS));
        }
    }
    host.shell(
        "chmod 755 .; as_nobody='setpriv --reuid 65534 --regid 65534 --clear-groups'
         $as_nobody cat disk.img && exit 1; chown 65534 disk.img; $as_nobody head -c 1 disk.img",
    );
}

#[test]
fn a_loop_device_holds_a_file_system_and_trims_it() {
    let host = Attached::new(Host::start(), "256M");
    host.shell("mkfs.ext4 -q disk.img; head -c 20M /dev/urandom > noise");
    let data_bytes = || host.json(&["info", "disk"])["data_bytes"].as_u64().unwrap();
    let mounted = LoopMount::of(&host.path("disk.img"));
    let point = mounted.path().display().to_string();
    host.shell(&format!("cp noise {point}/kept; cp noise {point}/gone; sync -f {point}"));
    let full = data_bytes();
    host.shell(&format!("rm {point}/gone; sync -f {point}; fstrim {point}"));
    assert!(data_bytes() < full - 19 * MIB);
    mounted.remount();
    host.shell(&format!("cmp noise {point}/kept; umount {point}; e2fsck -fn disk.img"));
}

#[test]
fn it_comes_back_after_a_restart_and_goes_at_detach() {
    let mut host = Attached::new(Host::start(), "1M");
    let path = host.path("disk.img");
    host.run(&["attach", "disk", "--file", "./disk.img"]);
    for (byte, is_clean) in [(1, false), (2, true)] {
        let old = host.open(0);
        old.write_all_at(&[byte], 0).unwrap();
        if is_clean {
            host.stop();
            assert!(!path.exists());
        }
        host.restart();
        assert!(old.write_all_at(&[9], 0).is_err() && old.sync_all().is_err());
        assert_eq!(fs::read(&path).unwrap()[0], byte);
    }
    host.run(&["create", "other", "--size", "1M"]);
    for option in ["--file", "--nbd"] {
        assert_contains(&host.fail(&["attach", "other", option, "disk.img"]), "disk is attached");
    }
    let second = Host::start();
    second.run(&["create", "disk", "--size", "1M"]);
    let taken = second.fail(&["attach", "disk", "--file", path.to_str().unwrap()]);
    assert_contains(&taken, "not an empty file");

    let old = host.open(0);
    host.run(&["detach", "disk", "--file", "disk.img"]);
    assert!(!path.exists() && old.write_all_at(&[9], 0).is_err() && old.sync_all().is_err());
    host.shell("echo mine > full; mkdir folder; touch empty.img; ln -s empty.img link");
    for name in ["full", "folder", "link"] {
        assert_contains(&host.fail(&["attach", "disk", "--file", name]), "not an empty file");
    }
    assert_eq!(fs::read_to_string(host.path("full")).unwrap(), "mine\n");
    host.run(&["attach", "disk", "--file", "empty.img"]);
    host.shell(
        "umount empty.img; echo mine > empty.img; $COPPICE detach disk; grep mine empty.img",
    );
    host.run(&["delete", "disk"]);
}

#[test]
fn each_way_to_sync_outlasts_a_power_cut_and_the_attachment_fails() {
    let power = LoopMount::ext4(GIB);
    let mut host = Attached::new(Host::start_at(power.path().join("data"), &[]), "1M");
    let write = |file: &File, data: &[u8]| file.write_all_at(data, 0).unwrap();
    type Way<'a> = &'a dyn Fn(&Attached, &[u8]);
    let ways: [Way<'_>; 5] = [
        &|host, data| {
            write(&host.open(0), data);
            host.open(0).sync_data().unwrap();
        },
        &|host, data| write(&host.open(libc::O_SYNC), data),
        &|host, data| write(&host.open(libc::O_DSYNC), data),
        &|host, data| {
            let written = pwritev2(host.open(0), &[IoSlice::new(data)], 0, ReadWriteFlags::DSYNC);
            assert_eq!(written, Ok(data.len()));
        },
        &|host, data| {
            fs::write(host.path("blocks"), data).unwrap();
            host.shell(
                "device=$(losetup --find --show disk.img); trap 'losetup -d $device' EXIT
                 dd if=blocks of=$device bs=4K conv=fsync",
            );
        },
    ];
    let mut losses = 0;
    for (seed, way) in (0..).zip(ways) {
        let data = noise(seed, 8192);
        way(&host, &data);
        let open = host.open(0);
        open.write_all_at(&data, 65536).unwrap();
        power.cut_power();
        host.kill();
        power.remount();
        host.restart();
        let contents = host.contents("disk");
        assert!(contents[..8192] == data, "way {seed} lost its write");
        if contents[65536..][..8192] != data {
            losses += 1;
            assert_contains(&host.state(), "failed");
            assert!(!Path::exists(&host.path("disk.img")) && open.sync_all().is_err());
        }
        host.run(&["attach", "disk", "--file", "disk.img"]);
        assert_contains(&host.state(), "serving");
    }
    assert!(losses > 0, "nothing unflushed was lost, so these were no power cuts");
}

#[test]
fn a_host_without_privileges_attaches_and_recovers_a_file() {
    Host::start().shell(
        r#"cp $COPPICE coppice; chmod 755 .; mkdir own; chown 65534 own; cd own
        setpriv --reuid 65534 --regid 65534 --clear-groups env COPPICE_DATA=data bash -euc '
            serve() { exec 3< <(exec ../coppice serve); host=$!; read -u 3; }
            serve; trap "kill \$host; cat <&3" EXIT
            ../coppice create disk --size 1M; ../coppice attach disk --file "a, b"
            echo written | dd of="a, b" conv=notrunc,fsync
            kill -KILL $host; wait $host || true; serve
            [ "$(head -c 7 "a, b")" = written ]
            ../coppice detach disk; [ "$(ls)" = data ]'"#,
    );
}
