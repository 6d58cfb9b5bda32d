//! File systems of every shape pass `e2fsck`, and archives that are odd or damaged do no harm.

#![allow(clippy::unwrap_used, reason = "a failure here is a failed test")]

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use coppice_image::{Error, Image, Options};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tar::{Builder, EntryType, Header};
use tempfile::NamedTempFile;

const MIB: u64 = 1 << 20;

struct Archive(Builder<Vec<u8>>);

impl Archive {
    fn new() -> Self {
        Self(Builder::new(Vec::new()))
    }

    /// Names go in pax records, so that nothing tidies them. `data` is a link's target.
    fn add(&mut self, kind: EntryType, path: &str, data: &[u8]) -> &mut Self {
        let is_link = kind.is_symlink() || kind.is_hard_link();
        let (link, data) = if is_link { (data, &[][..]) } else { (&[][..], data) };
        self.0.append_pax_extensions([("path", path.as_bytes()), ("linkpath", link)]).unwrap();
        let mut header = Header::new_ustar();
        header.set_entry_type(kind);
        header.set_size(data.len() as u64);
        header.set_mode(0o755);
        header.set_uid(0);
        header.set_gid(0);
        header.set_cksum();
        self.0.append(&header, data).unwrap();
        self
    }

    fn file(&mut self, path: &str, data: &str) -> &mut Self {
        self.add(EntryType::Regular, path, data.as_bytes())
    }

    fn symlink(&mut self, path: &str, target: &str) -> &mut Self {
        self.add(EntryType::Symlink, path, target.as_bytes())
    }

    fn hard_link(&mut self, path: &str, target: &str) -> &mut Self {
        self.add(EntryType::Link, path, target.as_bytes())
    }

    fn bytes(&mut self) -> Vec<u8> {
        [self.0.get_ref().as_slice(), &[0; 1024]].concat()
    }
}

/// A disk that has passed `e2fsck`.
struct Disk {
    file: NamedTempFile,
    data_bytes: u64,
}

impl Disk {
    fn of_archive(archive: &[u8], size_bytes: Option<u64>) -> Result<Self, Error> {
        let source = NamedTempFile::new().unwrap();
        fs::write(&source, archive).unwrap();
        Self::of(source.path(), size_bytes)
    }

    fn of(source: &Path, size_bytes: Option<u64>) -> Result<Self, Error> {
        let image = Image::open(source, &Options { size_bytes, ..Options::default() }, &|_| {})?;
        let mut disk = Self { file: NamedTempFile::new().unwrap(), data_bytes: 0 };
        disk.file.as_file().set_len(image.size_bytes()).unwrap();
        image.emit(&mut |offset, data| {
            disk.file.as_file().write_all_at(&data, offset).unwrap();
            disk.data_bytes += data.len() as u64;
            true
        })?;
        let report = disk.tool("e2fsck", &["-fn"]);
        // Some findings, such as wrong totals, leave the exit code at 0.
        assert!(!report.contains("? no"), "{report}");
        Ok(disk)
    }

    fn tool(&self, program: &str, arguments: &[&str]) -> String {
        let output = Command::new(program).args(arguments).arg(self.file.path()).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    fn cat(&self, path: &str) -> String {
        self.tool("debugfs", &["-R", &format!("cat {path}")])
    }
}

fn refusal(archive: &mut Archive) -> String {
    Disk::of_archive(&archive.bytes(), None).err().unwrap().to_string()
}

#[test]
fn every_size_gives_a_sound_file_system_that_is_mostly_holes() {
    let archive = Archive::new().file("etc/name", "sandbox").bytes();
    let around_groups = [-4096, 0, 512, 4096, 5 * 4096, 1 << 20].into_iter().flat_map(|extra| {
        [1_u64, 3, 8].map(|groups| (groups * 128 * MIB).checked_add_signed(extra).unwrap())
    });
    for size_bytes in around_groups.chain([6 * MIB, 17 * MIB + 512, 100 << 30, 1 << 40]) {
        let disk = Disk::of_archive(&archive, Some(size_bytes)).unwrap();
        assert_eq!(disk.cat("etc/name"), "sandbox");
        assert!(disk.data_bytes < 8 * MIB, "{} for {size_bytes}", disk.data_bytes);
    }
    let layout = Disk::of_archive(&archive, None).unwrap().tool("dumpe2fs", &[]);
    assert!(layout.contains("has_journal"));
    let mut groups = layout.lines().filter(|line| line.contains(": (Blocks "));
    assert!(groups.clone().count() > 1 && groups.all(|line| line.contains("ITABLE_ZEROED")));
}

#[test]
fn a_size_that_cannot_work_is_refused_with_one_that_does() {
    let archive = Archive::new().file("big", &"x".repeat(20 << 20)).bytes();
    for size_bytes in [0, 512, MIB, 20 * MIB, 23 * MIB] {
        let Err(Error::TooSmall { needed_bytes }) = Disk::of_archive(&archive, Some(size_bytes))
        else {
            panic!("{size_bytes} bytes were not refused");
        };
        assert_eq!(
            Disk::of_archive(&archive, Some(needed_bytes)).unwrap().cat("big").len(),
            20 << 20
        );
    }
    assert!(matches!(Disk::of_archive(&archive, Some(16 << 40)), Err(Error::TooLarge)));
}

#[test]
fn many_entries_spill_into_further_groups_and_links_have_a_limit() {
    let mut archive = Archive::new();
    archive.file("file", "linked");
    for index in 0..65_001 {
        archive.add(EntryType::Directory, &format!("wide/{index}"), b"");
    }
    archive.file(&format!("{}leaf", "deep/".repeat(3000)), "");
    for index in 1..65_000 {
        archive.hard_link(&format!("links/{index}"), "file");
    }
    assert_eq!(Disk::of_archive(&archive.bytes(), None).unwrap().cat("links/64999"), "linked");
    assert!(refusal(archive.hard_link("links/65000", "file")).contains("65,000 hard links"));
}

#[test]
fn a_file_with_thousands_of_holes_gets_a_deep_extent_tree() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("holes");
    let file = File::create(&path).unwrap();
    for index in 0..1500 {
        file.write_all_at(index.to_string().as_bytes(), index * 8192 + 100).unwrap();
    }
    let disk = Disk::of(directory.path(), None).unwrap();
    assert!(disk.cat("holes") == fs::read_to_string(path).unwrap());
}

#[test]
fn no_path_leads_out_of_the_root() {
    let outside = tempfile::tempdir().unwrap();
    let place = outside.path().to_str().unwrap();
    fs::write(outside.path().join("secret"), "host's").unwrap();
    let mut archive = Archive::new();
    archive.file(&format!("../../../..{place}/dots"), "1").file(&format!("{place}/absolute"), "2");
    archive.symlink("to-host", place).file("to-host/through", "3");
    archive.symlink("a/up", "../../../..").file("a/up/climbed", "4");
    archive.symlink("last", &format!("{place}/secret")).file("last", "5");
    let disk = Disk::of_archive(&archive.bytes(), None).unwrap();
    let inside = ["dots", "absolute", "through"].map(|name| disk.cat(&format!("{place}/{name}")));
    assert_eq!(inside.concat() + &disk.cat("climbed") + &disk.cat("last"), "12345");
    assert_eq!(fs::read_dir(&outside).unwrap().count(), 1);
    assert_eq!(fs::read_to_string(outside.path().join("secret")).unwrap(), "host's");
    assert!(refusal(archive.hard_link("stolen", &format!("{place}/secret"))).contains("hard link"));
}

#[test]
fn a_later_entry_replaces_an_earlier_one() {
    let mut archive = Archive::new();
    archive.file("./a", "old").hard_link("kept", "a").file("a", "new").hard_link("a", "./a");
    archive.file("was-directory/child", "gone").file("was-directory", "file");
    archive.file("was-file", "gone").add(EntryType::Directory, "was-file/", b"");
    archive.file("was-file/child", "child").add(EntryType::Directory, "was-file", b"");
    let disk = Disk::of_archive(&archive.bytes(), None).unwrap();
    let found = ["a", "kept", "was-directory", "was-file/child"].map(|path| disk.cat(path));
    assert_eq!(found, ["new", "old", "file", "child"]);
}

#[test]
fn an_impossible_entry_is_refused_by_name() {
    let long = "n".repeat(256);
    assert!(refusal(Archive::new().file(&long, "")).contains("over 255 bytes"));
    assert!(refusal(Archive::new().file("a", "").file("a/b", "")).contains("\"a/b\""));
    assert!(refusal(Archive::new().symlink("a", "a").file("a/b", "")).contains("loop"));
    assert!(refusal(Archive::new().file("a/..", "")).contains("replace the root"));
    assert!(refusal(Archive::new().symlink("a", &long.repeat(16))).contains("4,095"));
    assert!(refusal(Archive::new().add(EntryType::new(b'M'), "a", b"")).contains("'M'"));
    let mut archive = Archive::new();
    archive.0.append_pax_extensions([("SCHILY.xattr.user.big", &[1; 4090][..])]).unwrap();
    assert!(refusal(archive.file("etc/a", "")).contains("\"/etc/a\": its extended attributes"));
}

#[test]
fn an_archive_cut_anywhere_is_refused() {
    let archive = Archive::new().file("a", &"x".repeat(700)).file("b", "y").bytes();
    for length in (512..archive.len() - 512).step_by(128) {
        let outcome = Disk::of_archive(&archive[..length], None);
        assert!(matches!(outcome, Err(Error::Archive(..))), "cut at {length}");
    }
}

#[test]
fn random_archives_with_damaged_records_are_refused_or_sound() {
    let mut sound = 0;
    for seed in 0..150 {
        let mut random = SmallRng::seed_from_u64(seed);
        let path = |random: &mut SmallRng| {
            let names = ["a", "b", "c", "d", "e", "..", ".", "", "lost+found"];
            let length = random.random_range(1..4);
            let mut name = || names[random.random_range(..names.len())];
            (0..length).map(|_| name()).collect::<Vec<_>>().join("/") + "f"
        };
        let mut archive = Archive::new();
        for _ in 0..8 {
            let value = vec![b'\n'; random.random_range(0..200)];
            let records = [("SCHILY.xattr.user.é", &value[..]), ("mtime", b"-1.25")];
            archive.0.append_pax_extensions(records).unwrap();
            let (name, other) = (path(&mut random), path(&mut random));
            match random.random_range(0..4) {
                0 => archive.symlink(&name, &other.repeat(random.random_range(1..20))),
                1 => archive.add(EntryType::Directory, &name, b""),
                2 => archive.file(&name, "").hard_link(&other, &name),
                _ => archive.file(&name, &other.repeat(random.random_range(0..2000))),
            };
        }
        let mut bytes = archive.bytes();
        let record = random.random_range(1..bytes.len() / 512) * 512;
        bytes[record + random.random_range(0..48)] = random.random();
        sound += usize::from(Disk::of_archive(&bytes, Some(16 * MIB)).is_ok());
    }
    assert!((20..130).contains(&sound), "{sound}");
}
