//! A source tree of 10,000 files and about 170 MB, made from a seed.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::bench::Bench;
use crate::files::sides::shell;

const FILES: u64 = 10_000;
const FILES_PER_DIRECTORY: u32 = 12;

/// The directory that holds `tree.tar`, and the same files as the repository `tree`.
pub fn source_tree(bench: &Bench) -> Result<PathBuf> {
    let home = bench.shared.join("corpus");
    if home.exists() {
        return Ok(home);
    }
    let mut random = SmallRng::seed_from_u64(1);
    let mut word = || {
        String::from_iter((0..random.random_range(2..12)).map(|_| random.random_range('a'..='z')))
    };
    let words = Vec::from_iter((0..2000).map(|_| word()));
    let mut directories = vec![home.join("tree")];
    for file in 0..bench.scaled(FILES) {
        let mut directory = directories[directories.len() - 1].clone();
        if random.random_ratio(1, FILES_PER_DIRECTORY) {
            directory =
                directories[random.random_range(0..directories.len())].join(format!("d{file}"));
            directories.push(directory.clone());
        }
        // Half are under 5 KiB, and one in a hundred is over 200.
        let spread: f64 = (0..6).map(|_| random.random_range(-1.0..1.0)).sum();
        let (bytes, mut text) = ((5000.0 * (1.13 * spread).exp()) as usize, String::new());
        while text.len() < bytes {
            text.extend(words.sample(&mut random, 8).flat_map(|word| [word, " "]).chain(["\n"]));
        }
        fs::create_dir_all(&directory)?;
        fs::write(
            directory.join(format!("{}-{file}.rs", words[file as usize % words.len()])),
            text,
        )?;
    }
    shell(
        &home,
        "tar -cf tree.tar tree; cd tree; git init -q; git -c core.compression=1 add .
         git -c user.name=bench -c user.email=bench@example.com -c gc.auto=0 commit -qm tree; git repack -qad --window=0",
    )?;
    Ok(home)
}
