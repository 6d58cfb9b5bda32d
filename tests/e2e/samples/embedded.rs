//! The directory of an embedded host that was killed, and what its users knew.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;

use coppice_testbed::{Minio, Proxy, unused_address};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Edition, copy, unfinished};
use crate::support::{
    Host, Nbd, S3_ARGUMENT, S3Access, S3Client, assert_contains, fail, noise, run,
};

const DISK_BYTES: usize = 1 << 20;
const BLOCK: usize = 4096;
const VERSIONS: [&[u8]; 2] = [b"the first version", b"the second version"];
const FILES: &str = "mkdir -p m/dir m/many; seq 3000 >m/dir/file; ln m/dir/file m/link
    ln -s dir/file m/symlink; mkfifo m/fifo; chown 12:34 m/link; chmod 640 m/link
    touch -d @1000000000 m/link; truncate -s 1G m/sparse; echo end >>m/sparse; touch m/many/{1..300}
    python3 -c 'import os; os.setxattr(\"m/link\", \"user.note\", b\"kept\")'";
const FILES_ARE_SO: &str = "seq 3000 | cmp - m/symlink; test -p m/fifo
    test \"$(stat -c '%h %u %g %a %Y' m/dir/file)\" = '2 12 34 640 1000000000'
    test $(stat -c %s m/sparse) = 1073741828; test $(tail -c 4 m/sparse) = end
    test $(ls m/many | wc -l) = 300
    python3 -c 'import os; assert os.getxattr(\"m/link\", \"user.note\") == b\"kept\"'";
const LIFECYCLE: &str = "<LifecycleConfiguration><Rule><ID>century</ID><Status>Enabled</Status>\
    <Filter><Prefix>logs/</Prefix></Filter><Expiration><Days>36500</Days></Expiration></Rule>\
    </LifecycleConfiguration>";

#[derive(Default, Serialize, Deserialize)]
struct Notes {
    /// As `token create` printed them.
    tokens: Vec<Value>,
    /// Where the user's bucket is.
    store: Option<SocketAddr>,
    upload: String,
}

/// The first block was overwritten, and the third trimmed.
fn disk() -> Vec<u8> {
    let mut bytes = [noise(2, BLOCK), noise(1, 4 * BLOCK).split_off(BLOCK)].concat();
    bytes[2 * BLOCK..3 * BLOCK].fill(0);
    bytes.resize(DISK_BYTES, 0);
    bytes
}

/// With one object, and the same credentials every time.
fn start_store(address: SocketAddr) -> (Minio, Proxy, S3Client) {
    let minio = Minio::start().unwrap();
    let [key_id, secret] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]
        .map(|name| Minio::environment(address)[name].clone());
    let mut client = S3Access { address: minio.address(), key_id, secret }.connect();
    client.ok("PUT /bucket/data/theirs", b"from the bucket");
    let proxy = Proxy::start_at(address, minio.address()).unwrap();
    (minio, proxy, client)
}

fn as_tenant(host: &Host, listen: &str, token: &Value, arguments: &[&str]) -> Command {
    let mut command = host.command(arguments);
    command.env("COPPICE_URL", format!("http://{listen}"));
    command.env("COPPICE_TOKEN", token["token"].as_str().unwrap());
    command
}

fn text(reply: Vec<u8>) -> String {
    String::from_utf8(reply).unwrap()
}

pub fn write(sample: &Path) {
    let (listen, mut notes) = (unused_address().unwrap().to_string(), Notes::default());
    let mut host = Host::start_with(&[S3_ARGUMENT, "--listen", &listen]);
    write_blocks(&host, &mut notes);
    write_files(&host, &mut notes);
    let _store = write_bucket(&host, &mut notes);
    write_service(&host, &listen, &mut notes);
    host.create("open", "4K").write_fua(0, &noise(4, BLOCK)).unwrap();
    host.kill();
    copy(host.data(), &sample.join("embedded"));
    fs::write(sample.join("embedded.json"), serde_json::to_vec(&notes).unwrap()).unwrap();
}

fn write_blocks(host: &Host, notes: &mut Notes) {
    let mut disk = host.create("disk", "1M");
    disk.write(0, &noise(1, 4 * BLOCK)).unwrap();
    disk.write(0, &noise(2, BLOCK)).unwrap();
    disk.trim(2 * BLOCK as u64, BLOCK as u64).unwrap();
    // A stray, so that there is a sweep.
    fs::write(host.data().join("segments/00000000ffffffff"), "").unwrap();
    host.shell("$COPPICE gc; $COPPICE checkpoint disk first; $COPPICE branch disk@first twig");
    host.connect("twig").write_fua(8 * BLOCK as u64, &noise(3, BLOCK)).unwrap();
    host.shell("$COPPICE detach twig; $COPPICE resize twig 2M");
    notes.tokens.push(host.json(&["token", "create", "disk", "--read-only"]));
}

fn write_files(host: &Host, notes: &mut Notes) {
    host.run(&["attach", "twig", "--boot", "--nbd", "boot.nbd"]);
    Nbd::connect(&host.path("boot.nbd")).unwrap().read(0, BLOCK).unwrap();
    host.shell("$COPPICE detach twig; $COPPICE create tree --files");
    let _mount = host.mount("tree", "m", &[]);
    host.shell(FILES);
    host.shell("$COPPICE checkpoint tree full; rm -r m/many; $COPPICE unmount m");

    let mut s3 = host.s3().connect();
    s3.ok("PUT /objects\nx-amz-bucket-object-lock-enabled:true", b"");
    s3.ok("PUT /objects?lifecycle=", LIFECYCLE.as_bytes());
    for version in VERSIONS {
        s3.ok("PUT /objects/key\ncontent-type:text/x-sample", version);
    }
    s3.ok("PUT /objects/key?legal-hold=", b"<LegalHold><Status>ON</Status></LegalHold>");
    notes.upload = s3.begin_upload("/objects/parts");
    s3.ok(&format!("PUT /objects/parts?partNumber=1&uploadId={}", notes.upload), b"one part");
}

/// It leaves a file that the bucket lacks.
fn write_bucket(host: &Host, notes: &mut Notes) -> (Minio, Proxy) {
    // Nothing else has this address, so whoever opens the sample can have it again.
    let [b, c] = rand::random::<[u8; 2]>();
    let address = *notes.store.insert(SocketAddr::from(([127, 77, b, c | 1], 19_000)));
    let (minio, proxy, _) = start_store(address);
    let mut create = host.command(&["create", "linked", "--bucket", "s3://bucket/data"]);
    run(create.env_remove("AWS_CA_BUNDLE").envs(Minio::environment(address)));
    let _mount = host.mount("linked", "b", &[]);
    host.shell("cat b/theirs");
    proxy.set_refusing(true);
    proxy.cut();
    host.shell("printf pending >b/ours; $COPPICE unmount b");
    (minio, proxy)
}

fn write_service(host: &Host, listen: &str, notes: &mut Notes) {
    host.shell("$COPPICE key new data/master.key.next; $COPPICE key rotate");
    host.run(&["--idempotency-key=once", "limit", "disk", "--space", "1G"]);
    let token = host.json(&["token", "create", "disk", "--expires", "100y"]);
    run(&mut as_tenant(host, listen, &token, &["branch", "disk@first", "sprout"]));
    notes.tokens.push(token);
}

pub fn check(sample: &Path, edition: Edition) {
    let notes = fs::read(sample.join("embedded.json")).unwrap();
    let notes: Notes = serde_json::from_slice(&notes).unwrap();
    let mut store = notes.store.map(start_store);
    let listen = unused_address().unwrap().to_string();
    let mut host = Host::start_at(sample.join("embedded"), &[S3_ARGUMENT, "--listen", &listen]);

    let mut twig = disk();
    twig[8 * BLOCK..9 * BLOCK].copy_from_slice(&noise(3, BLOCK));
    twig.resize(2 * DISK_BYTES, 0);
    let volumes =
        [("disk", disk()), ("disk@first", disk()), ("twig", twig), ("open", noise(4, BLOCK))];
    let assert_blocks = || {
        for (reference, bytes) in &volumes {
            assert!(host.contents(reference) == *bytes, "{reference} differs");
        }
    };
    assert_blocks();
    assert_eq!(host.json(&["info", "twig"])["origin"]["reference"], "disk@first");
    assert_contains(&host.json(&["info", "open"])["attachments"].to_string(), "open.nbd");
    for token in &notes.tokens {
        run(&mut as_tenant(&host, &listen, token, &["info", "disk"]));
        fail(&mut as_tenant(&host, &listen, token, &["info", "open"]));
    }
    if let Some((_, _, bucket)) = &mut store {
        check_files(&host, &notes, bucket);
    }
    assert_eq!(store.is_some(), edition >= Edition::Service);
    if edition >= Edition::Service {
        assert_ne!(host.json(&["key", "status"])["old_segments"], 0);
        assert!(host.contents("sprout") == disk());
        assert_contains(&host.run(&["info", "sprout"]), "1.00 GiB");
        unfinished::check(&host);
    }
    host.shell(
        "$COPPICE fsck; $COPPICE key new $COPPICE_DATA/master.key.next; $COPPICE key rotate",
    );
    host.shell("$COPPICE key reencrypt; $COPPICE gc; $COPPICE fsck");
    assert_blocks();
    host.stop();
    if edition >= Edition::Service {
        unfinished::check_guest(host.data());
    }
}

fn check_files(host: &Host, notes: &Notes, bucket: &mut S3Client) {
    let _mounts = [("tree@full", "m"), ("tree", "head"), ("linked", "b")]
        .map(|(reference, directory)| host.mount(reference, directory, &[]));
    host.shell(FILES_ARE_SO);
    assert_eq!(
        host.shell("echo head/*"),
        "head/dir head/fifo head/link head/sparse head/symlink\n"
    );
    assert_eq!(host.shell("cat b/theirs; $COPPICE sync linked >/dev/null"), "from the bucket");
    assert_eq!(bucket.ok("GET /bucket/data/ours", b""), b"pending");

    let mut s3 = host.s3().connect();
    let listing = text(s3.ok("GET /objects?versions=", b""));
    let ids = listing.split("<VersionId>").skip(1).map(|rest| rest.split('<').next().unwrap());
    let ids = Vec::from_iter(ids);
    let read = ids.iter().rev().map(|id| s3.ok(&format!("GET /objects/key?versionId={id}"), b""));
    assert_eq!(Vec::from_iter(read), VERSIONS);
    let delete = format!("DELETE /objects/key?versionId={}", ids[0]);
    assert_eq!(s3.exchange(&delete, b"", &mut Vec::new()).unwrap(), 403);
    assert_contains(&text(s3.ok("GET /objects?lifecycle=", b"")), "<Days>36500</Days>");
    let upload = format!("/objects/parts?uploadId={}", notes.upload);
    let parts = text(s3.ok(&format!("GET {upload}"), b""));
    let etag = parts.split("<ETag>").nth(1).unwrap().split('<').next().unwrap();
    let parts = format!(
        "<CompleteMultipartUpload><Part><PartNumber>1</PartNumber><ETag>{etag}</ETag></Part>\
         </CompleteMultipartUpload>"
    );
    s3.ok(&format!("POST {upload}"), parts.as_bytes());
    assert_eq!(s3.ok("GET /objects/parts", b""), b"one part");
}
