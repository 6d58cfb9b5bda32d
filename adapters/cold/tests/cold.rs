//! The cold store against a real MinIO and a real directory.
#![allow(clippy::unwrap_used)]

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use coppice_cold::{ColdDisk, ColdError, ColdStore, Environment, is_transient};
use coppice_disk::{Appender, Disk, FileBuffer, Source};
use coppice_runtime::Runtime;
use coppice_testbed::{Minio, Proxy, outside_runtime};
use rand::{Rng, SeedableRng, rngs::StdRng};
use tempfile::TempDir;

const MIB: usize = 1 << 20;
const URL: &str = "s3://bucket/some path/";

async fn connect(url: &str, environment: &Environment) -> Result<ColdStore, ColdError> {
    ColdStore::connect_with(url, environment, Runtime::system()).await
}

fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    StdRng::seed_from_u64(length as u64).fill_bytes(&mut bytes);
    bytes
}

async fn append(appender: &Arc<dyn Appender>, offset: usize, bytes: &[u8]) -> io::Result<()> {
    let (done, outcome) = tokio::sync::oneshot::channel();
    let buffer = FileBuffer::copy_of(offset as u64, bytes);
    appender.clone().append(buffer, Box::new(|outcome| drop(done.send(outcome))));
    outcome.await.unwrap()
}

async fn fill(disk: &ColdDisk, file: u64, bytes: &[u8]) -> io::Result<Arc<dyn Appender>> {
    let appender = disk.create(file).await?;
    for (index, chunk) in bytes.chunks(MIB + 7).enumerate() {
        append(&appender, index * (MIB + 7), chunk).await?;
    }
    Ok(appender)
}

async fn write(disk: &ColdDisk, file: u64, bytes: &[u8]) -> io::Result<()> {
    fill(disk, file, bytes).await?.sync().await
}

async fn read(disk: &ColdDisk, file: u64, offset: usize, length: usize) -> io::Result<Vec<u8>> {
    Ok(disk.open(file).await?.read(offset as u64, length, Source::Cache).await?.to_vec())
}

async fn eventually(holds: impl Fn() -> bool) {
    for _ in 0..6000 {
        if holds() {
            return;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    panic!("it never came true");
}

async fn behaves_as_a_disk(store: ColdStore) {
    let disk = store.disk("one");
    assert!(disk.list().await.unwrap().is_empty());
    write(&store.disk("one-more"), 77, b"other").await.unwrap();
    for size in [0, 5000, 8 * MIB, 16 * MIB + 1] {
        let (file, bytes) = (size as u64, noise(size));
        write(&disk, file, &bytes).await.unwrap();
        assert_eq!(disk.list().await.unwrap(), [file]);
        assert_eq!(disk.settle(file).await.unwrap(), file);
        for (offset, length) in [(0, size + 1), (size / 3, 999), (1, 0), (size, 1), (size + 9, 9)] {
            let expected = &bytes[offset.min(size)..(offset + length).min(size)];
            assert!(
                read(&disk, file, offset, length).await.unwrap() == expected,
                "{size} {offset}"
            );
        }
        disk.remove(file).await.unwrap();
        disk.remove(file).await.unwrap();
        assert_eq!(read(&disk, file, 0, 1).await.unwrap_err().kind(), ErrorKind::NotFound);
    }
    let appender = fill(&disk, 1, b"abc").await.unwrap();
    append(&appender, 4, b"a gap").await.unwrap_err();
    append(&appender, 3, b"too late").await.unwrap_err();
    appender.sync().await.unwrap_err();
    assert!(disk.list().await.unwrap().is_empty());
}

/// `leftover_count` sees what a listing does not.
async fn a_dropped_upload_leaves_nothing(disk: ColdDisk, leftover_count: impl Fn() -> usize) {
    let appender = fill(&disk, 1, &noise(9 * MIB)).await.unwrap();
    assert_eq!((leftover_count(), disk.list().await.unwrap()), (1, vec![]));
    drop(appender);
    eventually(|| leftover_count() == 0).await;
    assert!(disk.list().await.unwrap().is_empty());
}

#[tokio::test]
async fn a_directory() {
    let directory = TempDir::with_prefix("a space").unwrap();
    let url = format!("file://{}", directory.path().display());
    let store = connect(&url, &Environment::new()).await.unwrap();
    let entry_count = |name| directory.path().join(name).read_dir().unwrap().count();
    assert_eq!(entry_count(""), 0);
    std::fs::create_dir(directory.path().join("one")).unwrap();
    for foreign in ["notes", "1", "+00000000000000a", "000000000000000A"] {
        std::fs::write(directory.path().join("one").join(foreign), "").unwrap();
    }
    outside_runtime(behaves_as_a_disk(store.clone())).await;
    a_dropped_upload_leaves_nothing(store.disk("two"), || entry_count("two")).await;
}

#[tokio::test]
async fn a_bucket() {
    let minio = Minio::start().unwrap();
    let mut environment = Minio::environment(minio.address());
    let store = connect(URL, &environment).await.unwrap();
    outside_runtime(behaves_as_a_disk(store.clone())).await;
    a_dropped_upload_leaves_nothing(store.disk("two"), || minio.open_upload_count().unwrap()).await;

    let error = connect("s3://missing", &environment).await.err().unwrap().to_string();
    assert!(error.contains("NoSuchBucket"), "{error}");
    environment.insert("AWS_SECRET_ACCESS_KEY".into(), "mistyped".into());
    let error = connect(URL, &environment).await.err().unwrap().to_string();
    assert!(error.contains("SignatureDoesNotMatch") && !error.contains("mistyped"), "{error}");
}

#[tokio::test]
async fn brief_faults_are_retried_and_lasting_ones_are_transient_errors() {
    let minio = Minio::start().unwrap();
    let proxy = Proxy::start(minio.address()).unwrap();
    let mut environment = Minio::environment(proxy.address());
    let (disk, bytes) = (connect(URL, &environment).await.unwrap().disk("a"), noise(9 * MIB));
    proxy.fail_requests(2);
    write(&disk, 1, &bytes).await.unwrap();
    proxy.set_delay(Duration::from_millis(5));
    proxy.fail_requests(1);
    proxy.cut_replies(100_000, 2);
    assert!(read(&disk, 1, 5, MIB).await.unwrap() == bytes[5..][..MIB]);

    let assert_transient = |error: io::Error| assert!(is_transient(&error), "{error:?}");
    proxy.cut_replies(100_000, usize::MAX);
    assert_transient(read(&disk, 1, 5, MIB).await.unwrap_err());
    proxy.cut_replies(0, 0);
    proxy.fail_requests(usize::MAX);
    let (reading, writing) = tokio::join!(read(&disk, 1, 5, MIB), write(&disk, 2, b"abc"));
    assert_transient(reading.unwrap_err());
    assert_transient(writing.unwrap_err());
    proxy.fail_requests(0);
    proxy.set_refusing(true);
    proxy.cut();
    assert_transient(disk.list().await.unwrap_err());
    proxy.set_refusing(false);
    assert_eq!(disk.list().await.unwrap(), [1]);

    environment.insert("AWS_READ_TIMEOUT".into(), "1s".into());
    let impatient = connect(URL, &environment).await.unwrap().disk("a");
    proxy.set_stalled(true);
    assert_eq!(read(&impatient, 1, 0, 9).await.unwrap_err().kind(), ErrorKind::TimedOut);
    proxy.set_stalled(false);
    assert_eq!(read(&disk, 1, 0, 9).await.unwrap(), bytes[..9]);
}
