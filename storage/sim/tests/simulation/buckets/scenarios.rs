//! What seeds rarely or never meet.

use std::time::Duration;

use coppice_posix::Refusal;
use coppice_sim::Dice;
use tokio::time::sleep;

use super::*;

fn bucket(objects: &[(&str, &[u8])]) -> MemoryBucket {
    let bucket = MemoryBucket::new(Dice::new(0));
    let object = |(key, bytes): &(&str, &[u8])| {
        (key.to_string(), (Bytes::copy_from_slice(bytes), Default::default()))
    };
    bucket.contents().objects.extend(objects.iter().map(object));
    bucket
}

fn serve(bucket: &MemoryBucket, scenario: impl AsyncFnOnce(Host, Session)) {
    live(&world(0), bucket, Crash::Process, async |host| {
        let mount = host.mount("data").await;
        scenario(host, mount).await;
    });
}

async fn inode(mount: &Session, path: &str) -> u64 {
    find(mount, path).await.unwrap().unwrap().0
}

#[test]
fn untidy_keys_are_reported_and_left_alone() {
    let long = format!("d/{}", "n".repeat(256));
    let keys =
        ["d/a", "d/a/b", "d//x", "d/../x", "d/./x", "d/nul\0", &long, "d/full/", "d/%41\u{1}\n"];
    let bucket = bucket(&keys.map(|key| (key, &b"bytes"[..])));
    serve(&bucket, async |host, mount| {
        let shown = Vec::from_iter(files(&mount).await.into_keys());
        assert_eq!(shown, ["d/", "d/%41\u{1}\n", "d/a/", "d/a/b", "d/full/"]);
        let hidden = host.engine.bucket_status(&named("data")).await.unwrap().hidden;
        let mut hidden = Vec::from_iter(hidden.into_iter().map(|hidden| hidden.key));
        hidden.sort();
        assert_eq!(hidden, ["d/../", "d/./", "d//", "d/a", "d/full/", &long, "d/nul\0"]);
        for (path, site, _) in entries(&mount).await.unwrap().into_iter().rev() {
            let unlink = Operation::Unlink { site, is_directory: path.ends_with('/') };
            mount.operate(unlink, Bytes::new()).await.unwrap();
        }
        host.sync().await;
    });
    let mut left = keys.to_vec();
    left.retain(|key| !["d/a/b", "d/%41\u{1}\n"].contains(key));
    left.sort();
    assert_eq!(Vec::from_iter(bucket.contents().objects.keys()), left);
}

#[test]
fn a_file_that_never_goes_quiet_is_written_back_and_an_idle_volume_asks_nothing() {
    let bucket = bucket(&[("log", b"start")]);
    serve(&bucket, async |host, mount| {
        let log = inode(&mount, "log").await;
        for _ in 0..150 {
            append(&mount, log, b".").await.unwrap();
            sleep(Duration::from_millis(200)).await;
        }
        assert!(bucket.contents().objects["log"].0.len() > 50);
        host.sync().await;
        let requests = async || host.engine.bucket_status(&named("data")).await.unwrap().requests;
        let before = requests().await;
        sleep(Duration::from_secs(300)).await;
        assert_eq!(requests().await, before);
    });
}

#[test]
fn a_long_outage_pushes_back_and_loses_nothing() {
    let bucket = bucket(&[("file", b"")]);
    serve(&bucket, async |host, mount| {
        let (file, mut written) = (inode(&mount, "file").await, 0);
        bucket.contents().failure_odds = 1;
        let refusal = loop {
            match append(&mount, file, &[7; 64 << 10]).await {
                Ok(_) => written += 64 << 10,
                Err(error) => break error,
            }
            sleep(Duration::from_secs(1)).await;
        };
        assert!(matches!(refusal, MountError::Refused(Refusal::BucketBehind)), "{refusal}");
        assert!(host.engine.sync_bucket(&named("data")).await.is_err());
        bucket.contents().failure_odds = 0;
        sleep(Duration::from_secs(60)).await;
        assert_eq!(bucket.contents().objects["file"].0, vec![7; written]);
        append(&mount, file, b"more").await.unwrap();
    });
}

#[test]
fn appends_to_a_large_object_survive_crashes_and_never_download_it() {
    let mut whole = Vec::from_iter((0..9u32 << 20).map(|index| (index % 251) as u8));
    let (bucket, world) = (bucket(&[("large", &whole)]), world(0));
    for life in 0..12 {
        live(&world, &bucket, Crash::Power, async |host| {
            let mount = host.mount("data").await;
            append(&mount, inode(&mount, "large").await, &[life]).await.unwrap();
            mount.sync().await.unwrap();
            let moment = Duration::from_millis(40 * u64::from(life));
            _ = tokio::time::timeout(moment, host.sync()).await;
        });
        whole.push(life);
    }
    live(&world, &bucket, Crash::Process, async |host| {
        assert_eq!(host.engine.sync_bucket(&named("data")).await.unwrap().conflicts, []);
    });
    let contents = bucket.contents();
    assert!(contents.objects["large"].0 == whole);
    assert_eq!((contents.objects.len(), contents.read_bytes), (1, 0));
}
