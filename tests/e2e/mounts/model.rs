//! Two mounts and the local file system take the same random operations, and must agree.
//! `COPPICE_MOUNT_SEEDS` says how many runs.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::process::Signal;

use crate::support::{Host, noise};

const OPERATIONS: u64 = 2000;

/// By path: mode, links, and contents or target.
type Tree = BTreeMap<PathBuf, (u32, u64, Vec<u8>)>;

fn tree(root: &Path) -> Tree {
    let (mut found, mut pending) = (Tree::new(), vec![PathBuf::new()]);
    while let Some(directory) = pending.pop() {
        for entry in fs::read_dir(root.join(&directory)).unwrap().map(Result::unwrap) {
            let (path, about) = (directory.join(entry.file_name()), entry.metadata().unwrap());
            let contents = match about.file_type() {
                kind if kind.is_file() => fs::read(entry.path()).unwrap(),
                kind if kind.is_symlink() => {
                    fs::read_link(entry.path()).unwrap().into_os_string().into_encoded_bytes()
                }
                _ => Vec::new(),
            };
            pending.extend(about.is_dir().then(|| path.clone()));
            found.insert(
                path,
                (about.mode(), if about.is_dir() { 0 } else { about.nlink() }, contents),
            );
        }
    }
    found
}

/// The same seed is the same operation. It gives what was read, or the error's number.
fn operate(root: &Path, seed: u64) -> Result<Vec<u8>, Option<i32>> {
    let mut random = SmallRng::seed_from_u64(seed);
    let mut path = || {
        let depth = [1, 1, 2, 2, 3][random.random_range(0..5)];
        root.join(PathBuf::from_iter(
            (0..depth).map(|_| ["p", "q", "r", "s"][random.random_range(0..4)]),
        ))
    };
    let (first, second) = (path(), path());
    let (offset, length) = (random.random_range(0..400_000), 1 << random.random_range(0..19));
    let open = |creates| {
        File::options().read(true).write(true).create(creates).truncate(false).open(&first)
    };
    let changed: io::Result<()> = match random.random_range(0..16) {
        0..=2 => open(true).and_then(|file| file.write_all_at(&noise(seed, length), offset)),
        3 => File::options()
            .append(true)
            .open(&first)
            .and_then(|mut file| file.write_all(&noise(seed, length))),
        4 => open(false).and_then(|file| file.set_len(offset)),
        5 | 6 => fs::create_dir(&first),
        7 => fs::remove_file(&first),
        8 => fs::remove_dir(&first),
        9 => fs::rename(&first, &second),
        10 => renameat_with(CWD, &first, CWD, &second, RenameFlags::EXCHANGE).map_err(Into::into),
        11 => fs::hard_link(&first, &second),
        12 if offset % 4 == 0 => symlink("p", &first),
        12 => fs::set_permissions(&first, Permissions::from_mode(0o700 + offset as u32 % 64)),
        13 => fs::copy(&first, &second).map(drop),
        _ => return fs::read(&first).map_err(|error| error.raw_os_error()),
    };
    changed.map(|()| Vec::new()).map_err(|error| error.raw_os_error())
}

#[test]
fn two_mounts_agree_with_a_local_file_system_through_checkpoints_and_crashes() {
    for seed in 0..std::env::var("COPPICE_MOUNT_SEEDS").map_or(1, |count| count.parse().unwrap()) {
        let (mut host, mut random) =
            (Host::start_with(&["--memory=32M"]), SmallRng::seed_from_u64(seed));
        let (mut mounts, model, mut checkpoints) =
            (Vec::from(host.mounted(["a", "b"])), host.path("model"), Vec::new());
        fs::create_dir(&model).unwrap();
        for step in seed * OPERATIONS..(seed + 1) * OPERATIONS {
            let chosen = random.random_range(0..mounts.len());
            let (done, expected) = (operate(mounts[chosen].path(), step), operate(&model, step));
            assert!(
                done == expected,
                "step {step}: {:?}, not {:?}",
                done.map(|it| it.len()),
                expected.map(|it| it.len())
            );
            match random.random_range(0..400) {
                0 | 1 => host.restart(),
                2 | 3 => {
                    host.run(&["checkpoint", "vol", &format!("at-{step}")]);
                    checkpoints.push((step, tree(&model)));
                }
                4 => drop(host.run(&["gc"])),
                5 | 6 if mounts.len() == 2 => {
                    File::open(mounts[1].path()).unwrap().sync_all().unwrap();
                    mounts.pop().unwrap().end_with(Signal::KILL);
                }
                7 if mounts.len() == 1 => mounts.push(host.mount("vol", "b", &["--memory=16M"])),
                8..=15 => assert!(
                    mounts.iter().all(|mount| tree(mount.path()) == tree(&model)),
                    "step {step}"
                ),
                _ => {}
            }
        }
        for (step, expected) in checkpoints {
            assert!(
                tree(host.mount(&format!("vol@at-{step}"), "c", &[]).path()) == expected,
                "checkpoint {step}"
            );
        }
        host.run(&["fsck"]);
    }
}
