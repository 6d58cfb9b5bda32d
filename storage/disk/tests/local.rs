#![allow(clippy::unwrap_used)]

use std::sync::Arc;
use std::sync::mpsc;

use coppice_disk::{Disk, FileBuffer, LocalDisk, Source};
use coppice_runtime::Runtime;
use tempfile::TempDir;

fn pattern(range: std::ops::Range<usize>) -> Vec<u8> {
    range.map(|offset| (offset % 251) as u8 + 1).collect()
}

/// Small and large appends take different paths, and syncs in between start the prewriting.
#[tokio::test(flavor = "multi_thread")]
async fn appends_of_every_size_finish_in_order_and_read_back() {
    let directory = TempDir::new().unwrap();
    let disk = LocalDisk::open(directory.path(), Runtime::system()).unwrap();
    let appender = disk.create(7).await.unwrap();
    let reader = disk.open(7).await.unwrap();
    let bursts: [&[usize]; 9] = [
        &[1],
        &[4095],
        &[4160],
        &[50],
        &[9000],
        &[4160],
        &[700_001, 3, 300_000, 4096],
        &[10],
        &[90_000],
    ];
    let mut end = 0;
    for burst in bursts.iter().cycle().take(36) {
        let (sender, finished) = mpsc::channel();
        let start = end;
        for (index, length) in burst.iter().enumerate() {
            let (buffer, sender) =
                (FileBuffer::copy_of(end as u64, &pattern(end..end + length)), sender.clone());
            let done =
                move |outcome: std::io::Result<()>| sender.send((index, outcome.is_ok())).unwrap();
            Arc::clone(&appender).append(buffer, Box::new(done));
            end += length;
        }
        assert!(finished.iter().take(burst.len()).eq((0..burst.len()).map(|index| (index, true))));
        let written = reader.clone().read(start as u64, end - start, Source::Cache).await.unwrap();
        assert!(*written == pattern(start..end));
        appender.clone().sync().await.unwrap();
    }
    for source in [Source::Cache, Source::Device] {
        let all = reader.clone().read(5, end + (8 << 20), source).await.unwrap();
        assert!(all[..end - 5] == pattern(5..end));
        assert!(all[end - 5..].iter().all(|&byte| byte == 0));
    }
    disk.truncate(7, end as u64).await.unwrap();
    assert_eq!(disk.settle(7).await.unwrap(), end.next_multiple_of(4096) as u64);
}

#[tokio::test]
async fn only_its_own_files_are_listed_and_none_is_made_twice() {
    let directory = TempDir::new().unwrap();
    let disk = LocalDisk::open(directory.path(), Runtime::system()).unwrap();
    std::fs::write(directory.path().join("cafe"), "someone else's").unwrap();
    disk.create(u64::MAX).await.unwrap();
    assert!(disk.create(u64::MAX).await.is_err());
    assert_eq!(disk.list().await.unwrap(), [u64::MAX]);
    for _ in 0..2 {
        disk.remove(u64::MAX).await.unwrap();
    }
    assert!(disk.list().await.unwrap().is_empty());
}
