//! Finds a guest kernel on the host, and the modules that it needs.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use crate::error::failed_to;
use crate::{Error, Settings};

const REQUIRED_MODULES: [&str; 4] = ["virtio_pci", "virtio_blk", "virtio_console", "ext4"];

#[derive(Debug)]
pub(crate) struct Kernel {
    pub image: PathBuf,
    /// In the order of loading.
    pub modules: Vec<PathBuf>,
}

impl Kernel {
    /// `system` is the folder that holds `boot` and `lib/modules`.
    pub fn find(system: &Path, settings: &Settings) -> Result<Self, Error> {
        if let Some(image) = &settings.kernel {
            return Self::at(system, image, settings);
        }
        let entries = fs::read_dir(system.join("boot")).into_iter().flatten().flatten();
        let mut images: Vec<_> = entries.map(|entry| entry.path()).collect();
        images.retain(|image| version_of(image).is_some());
        images.sort_by_key(|image| (Reverse(version_of(image).map(numbers_in)), image.clone()));
        let mut reasons = Vec::new();
        for image in images {
            match Self::at(system, &image, settings) {
                Ok(kernel) => return Ok(kernel),
                Err(reason) => reasons.push(reason),
            }
        }
        Err(Error::NoKernel { reasons })
    }

    fn at(system: &Path, image: &Path, settings: &Settings) -> Result<Self, Error> {
        let image = File::open(image)
            .and_then(|_| image.canonicalize())
            .map_err(failed_to(format!("read the kernel {}", image.display())))?;
        let usual = version_of(&image).map(|version| system.join("lib/modules").join(version));
        let modules = match settings.kernel_modules.clone().or(usual) {
            Some(folder) => {
                let fuse = (!settings.mounts.is_empty()).then_some("fuse");
                let extra = settings.modules.iter().map(String::as_str).chain(fuse);
                load_order(&folder, REQUIRED_MODULES.into_iter().chain(extra))?
            }
            // A kernel made for microVMs has its drivers built in.
            None if settings.modules.is_empty() => Vec::new(),
            None => return Err(Error::NoModuleFolder(image)),
        };
        Ok(Self { image, modules })
    }
}

fn version_of(image: &Path) -> Option<&str> {
    image.file_name()?.to_str()?.strip_prefix("vmlinuz-")
}

fn numbers_in(version: &str) -> Vec<u64> {
    version.split(|c: char| !c.is_ascii_digit()).filter_map(|part| part.parse().ok()).collect()
}

fn load_order<'a>(
    folder: &Path,
    names: impl Iterator<Item = &'a str>,
) -> Result<Vec<PathBuf>, Error> {
    let read = |name| {
        let path = folder.join(name);
        fs::read_to_string(&path).map_err(failed_to(format!("read {}", path.display())))
    };
    let (built_in, dependencies) = (read("modules.builtin")?, read("modules.dep")?);
    let mut order = Vec::new();
    for name in names {
        let is_wanted = |line: &&str| module_name(line) == name.replace('-', "_");
        if built_in.lines().any(|line| is_wanted(&line)) {
            continue;
        }
        let missing = || Error::NoModule { name: name.to_owned(), folder: folder.to_owned() };
        // A line is "module: all that it needs", to be loaded from right to left.
        let line = dependencies.lines().find(is_wanted).ok_or_else(missing)?;
        for file in line.split([':', ' ']).rev().filter(|file| !file.is_empty()) {
            if !order.contains(&folder.join(file)) {
                order.push(folder.join(file));
            }
        }
    }
    Ok(order)
}

/// The name of the first module on a line of an index.
fn module_name(line: &str) -> String {
    let path = line.split_once(".ko").map_or(line, |(path, _)| path);
    path.rsplit_once('/').map_or(path, |(_, name)| name).replace('-', "_")
}

#[cfg(test)]
mod tests {
    use super::*;

    const MODULAR: &str = "k/virtio_pci.ko.xz: k/virtio.ko.xz k/virtio_ring.ko.xz\n\
        k/virtio_blk.ko.xz: k/virtio.ko.xz k/virtio_ring.ko.xz\nk/dm-mod.ko.xz:\n";

    fn system() -> tempfile::TempDir {
        let system = tempfile::tempdir().unwrap();
        fs::create_dir(system.path().join("boot")).unwrap();
        for (version, dependencies) in [("6.9.0", MODULAR), ("6.12.0", MODULAR), ("7.0.0", "")] {
            let modules = system.path().join("lib/modules").join(version);
            fs::create_dir_all(&modules).unwrap();
            fs::write(modules.join("modules.dep"), dependencies).unwrap();
            fs::write(modules.join("modules.builtin"), "k/ext4.ko\nk/virtio_console.ko\n").unwrap();
            fs::write(system.path().join(format!("boot/vmlinuz-{version}")), "").unwrap();
        }
        system
    }

    #[test]
    fn the_newest_suitable_kernel_is_chosen_with_its_modules_in_order() {
        let settings = Settings { modules: vec!["dm_mod".into()], ..Settings::default() };
        let kernel = Kernel::find(system().path(), &settings).unwrap();
        assert!(kernel.image.ends_with("vmlinuz-6.12.0"));
        let names = kernel.modules.iter().map(|path| module_name(path.to_str().unwrap()));
        let expected = ["virtio_ring", "virtio", "virtio_pci", "virtio_blk", "dm_mod"];
        assert_eq!(names.collect::<Vec<_>>(), expected);
    }

    #[test]
    fn every_rejected_kernel_is_explained() {
        let settings = Settings { modules: vec!["nope".into()], ..Settings::default() };
        let message = Kernel::find(system().path(), &settings).unwrap_err().to_string();
        assert!(message.contains("7.0.0 has no kernel module virtio_pci"), "{message}");
        assert!(message.contains("6.9.0 has no kernel module nope"), "{message}");
    }
}
