//! NBD, mounts and every S3 operation, against every kind of token.

use std::io::{Read, Write};
use std::net::TcpStream;

use super::{Service, Suspects, Token, connect, rest_of};
use crate::support::{self, assert_contains, noise};
use crate::tcp::Session;

const OBJECT_READS: &str = "?acl= ?attributes= ?legal-hold= ?retention= ?tagging= ?uploadId=1";
const BUCKET_READS: &str = "?acl= ?cors= ?encryption= ?lifecycle= ?list-type=2 ?location= \
    ?object-lock= ?policy= ?tagging= ?uploads= ?versioning= ?versions=";
/// By method: the queries for an object, and those for a bucket. `-` is none.
const CHANGES: [(&str, &str, &str); 3] = [
    (
        "PUT",
        "- ?acl= ?legal-hold= ?partNumber=1&uploadId=1 ?retention= ?tagging=",
        "- ?acl= ?cors= ?encryption= ?lifecycle= ?policy= ?tagging= ?versioning=",
    ),
    ("POST", "?uploadId=1 ?uploads=", "?delete="),
    ("DELETE", "- ?tagging= ?uploadId=1", "- ?cors= ?encryption= ?lifecycle= ?tagging="),
];

fn requests(method: &str, path: &str, queries: &str) -> Vec<String> {
    queries
        .split(' ')
        .map(|query| format!("{method} {path}{}", query.trim_start_matches('-')))
        .collect()
}

fn reads(bucket: &str) -> Vec<String> {
    let (object, bucket) = (format!("/{bucket}/key"), format!("/{bucket}"));
    let plain =
        ["GET", "HEAD"].map(|method| [&object, &bucket].map(|path| format!("{method} {path}")));
    [plain.concat(), requests("GET", &object, OBJECT_READS), requests("GET", &bucket, BUCKET_READS)]
        .concat()
}

fn changes(bucket: &str) -> Vec<String> {
    let (object, path) = (format!("/{bucket}/key"), format!("/{bucket}"));
    let each = CHANGES.map(|(method, of_object, of_bucket)| {
        [requests(method, &object, of_object), requests(method, &path, of_bucket)].concat()
    });
    [each.concat(), copies(bucket, &format!("{bucket}/key"))].concat()
}

fn copies(bucket: &str, source: &str) -> Vec<String> {
    let copy = |query| format!("PUT /{bucket}/copy{query}\nx-amz-copy-source:/{source}");
    ["", "?partNumber=1&uploadId=1"].map(copy).into()
}

/// boto3's presigned URLs of both kinds, and its form: the status that each gets.
fn presigned(service: &Service, token: &Token) -> String {
    let program = r#"
import boto3, botocore.config, subprocess
def status(*arguments):
    curl = ["curl", "-so/dev/null", "-w%{http_code} ", *arguments]
    print(subprocess.run(curl, capture_output=True, text=True).stdout, end="")
for version in ["s3", "s3v4"]:
    s3 = boto3.client("s3", config=botocore.config.Config(signature_version=version))
    status(s3.generate_presigned_url("get_object", {"Bucket": "vol", "Key": "key"}))
form = s3.generate_presigned_post("vol", "posted")
status(*[f"--form-string={name}={value}".split("=", 1)[i] for name, value in form["fields"].items() for i in (0, 1)],
       "-Ffile=x;filename=x", form["url"])
"#;
    support::run(
        service.tool("python3").envs(service.keys(token).environment()).args(["-c", program]),
    )
}

#[test]
fn every_s3_operation_refuses_the_tokens_that_do_not_reach_it() {
    let service = Service::start(&[]);
    let admin = service.issue(&["--admin"]);
    let put =
        |name: &str| assert_eq!(service.s3(&admin, &format!("PUT /{name}/key"), b"secret").0, 200);
    let Suspects { own, reader, other, ended } = Suspects::gather(&service, "--files", put);
    let refuse = |token: &Token, requests: &[String], code: &str| {
        for request in requests {
            let (status, body) = service.s3(token, request, b"");
            assert_eq!(status, 403, "{request}: {body}");
            assert!(request.starts_with("HEAD") || body.contains(code), "{request}: {body}");
        }
    };
    let all_reads = [reads("vol"), reads("vol--one")].concat();
    let for_admins = ["PUT /new", "PUT /vol?object-lock="].map(String::from);
    let all_changes = [&changes("vol")[..], &changes("vol--one"), &for_admins].concat();
    let all = [&all_reads[..], &all_changes].concat();
    for token in &ended {
        refuse(token, &[&all[..], &["GET /".into()]].concat(), "InvalidAccessKeyId");
    }
    refuse(&other, &all, "AccessDenied");
    refuse(&reader, &all_changes, "AccessDenied");
    refuse(&own, &[&changes("vol--one")[..], &for_admins].concat(), "AccessDenied");
    for source in ["vol/key", "vol--one/key", "absent/key"] {
        let upload = service.keys(&other).connect().begin_upload("/other/copy");
        let copies = copies("other", source).into_iter();
        let copies = copies.map(|it| it.replace("uploadId=1", &format!("uploadId={upload}")));
        refuse(&other, &Vec::from_iter(copies), "AccessDenied");
    }
    for token in ended.iter().chain([&other]) {
        assert_eq!(presigned(&service, token), "403 403 403 ");
    }
    assert_eq!(presigned(&service, &reader), "200 200 403 ");
    assert!(!service.s3(&other, "GET /", b"").1.contains("<Name>vol"));
    assert_eq!(service.json(&["diff", "vol@one", "vol"])["paths"], serde_json::json!([]));

    assert_eq!(presigned(&service, &own), "200 200 204 ");
    assert_eq!(service.s3(&own, &copies("vol", "vol--one/key")[0], b"").0, 200);
    for (token, requests) in [(&reader, all_reads), (&own, changes("vol"))] {
        for request in requests {
            assert_ne!(service.s3(token, &request, b"").0, 403, "{request}");
        }
    }
}

#[test]
fn nbd_refuses_the_tokens_that_do_not_reach_it() {
    let service = Service::start(&[]);
    let Suspects { own, reader, other, ended } = Suspects::gather(&service, "--size=1M", |_| {});
    let cases = [
        ("vol", "read 0 4k"),
        ("vol@one", "read 0 4k"),
        ("vol", "write 0 4k"),
        ("vol@one", "write 0 4k"),
    ];
    let refused = ended.iter().chain([&other]).map(|token| (token, 0));
    for (token, allowed) in refused.chain([(&reader, 2), (&own, 3)]) {
        for (index, (reference, command)) in cases.iter().enumerate() {
            assert_eq!(
                service.nbd(token, reference, command),
                index < allowed,
                "{reference} {command}"
            );
        }
    }
}

#[test]
fn a_mount_is_refused_to_the_tokens_that_do_not_reach_it() {
    let service = Service::start(&[]);
    let Suspects { own, reader, other, ended } = Suspects::gather(&service, "--files", |_| {});
    service.shell("mkdir nowhere");
    for token in ended.iter().chain([&other]) {
        for reference in ["vol", "vol@one"] {
            assert_contains(
                &service.fail_as(token, &["mount", reference, "nowhere", "--read-only"]),
                "token",
            );
        }
    }
    assert_contains(&service.fail_as(&reader, &["mount", "vol", "nowhere"]), "--read-only");
    let _mounts = [
        service.mount_as(&own, "vol", "a", &[]),
        service.mount_as(&reader, "vol", "b", &["--read-only"]),
        service.mount_as(&reader, "vol@one", "c", &[]),
    ];
    service.shell("echo text >a/file; cmp a/file b/file; test ! -e c/file");
}

const LARGE_BYTES: usize = 24 << 20;

/// Whether the host has closed it, which shows only by writing while it has unread data.
fn is_cut(stream: &mut TcpStream) -> bool {
    stream.write_all(b"x").is_err()
}

/// Opens every kind of connection with tokens that `issue` makes, and sees that `end` ends them.
fn assert_all_end(issue: impl Fn(&Service, &str) -> Token, end: impl Fn(&Service, &Token)) {
    let (service, large) = (Service::start(&[]), noise(1, LARGE_BYTES));
    std::fs::write(service.path("image"), &large).unwrap();
    service.shell("$COPPICE import disk image; $COPPICE create files --files");
    assert_eq!(service.s3(&service.issue(&["--admin"]), "PUT /files/large", &large).0, 200);
    let [disk, files] = ["disk", "files"].map(|name| issue(&service, name));
    let name = |token: &Token| token.text("volume").to_owned();
    let (disk_name, bucket) = (name(&disk), name(&files));

    let mut nbd = Session::start(service.qemu_io(&format!("{disk_name}/{}", disk.bearer())));
    let _mount = service.mount_as(&files, &bucket, "mounted", &[]);
    let mut export = service.begin(disk.bearer(), &format!("GET /v1/volumes/{disk_name}/image"));
    let [mut download, mut upload] = [(); 2].map(|()| service.keys(&files).connect());
    download.start(&format!("GET /{bucket}/large"), 0, b"").unwrap();
    upload.start(&format!("PUT /{bucket}/late"), LARGE_BYTES, &large[..2 << 20]).unwrap();
    let [mut download, mut upload] = [download, upload].map(|client| client.into_socket());
    for stream in [&mut export, &mut download] {
        let mut status = [0; 12];
        stream.read_exact(&mut status).unwrap();
        assert_eq!(&status, b"HTTP/1.1 200");
    }
    assert!(nbd.run("write 0 4k"));
    service.shell("touch mounted/file");

    end(&service, &disk);
    end(&service, &files);
    support::wait_until("NBD ends", || !nbd.run("read 0 4k"));
    let can_write = || support::output(service.tool("touch").arg("mounted/file")).status.success();
    support::wait_until("the mount fails", || !can_write());
    // None of these clients has moved a byte meanwhile.
    assert!(!rest_of(&mut upload).contains("200 OK"));
    support::wait_until("the transfers end", || is_cut(&mut export) && is_cut(&mut download));
    assert_eq!(
        service.s3(&service.issue(&["--admin"]), &format!("HEAD /{bucket}/late"), b"").0,
        404
    );
}

#[test]
fn live_connections_end_when_their_token_is_revoked() {
    assert_all_end(|service, name| service.issue(&[name]), Service::revoke);
}

#[test]
fn live_connections_end_when_their_token_expires() {
    assert_all_end(|service, name| service.issue(&[name, "--expires=15s"]), |_, _| {});
}

#[test]
fn live_connections_end_when_the_token_that_made_theirs_is_revoked() {
    let branch = |service: &Service, name: &str| {
        let made =
            service.json_as(&service.issue(&[name]), &["branch", name, &format!("{name}-2")]);
        Token(made["token"].clone())
    };
    assert_all_end(branch, |service, token| {
        _ = service.run(&["token", "revoke", token.text("made_by")])
    });
}

#[test]
fn a_reader_of_a_deleted_volume_gets_nothing_of_the_next_one_of_that_name() {
    let service = Service::start(&[]);
    service.run(&["create", "disk", "--size=1M"]);
    let token = service.issue(&["disk", "--read-only"]);
    let mut qemu_io = service.qemu_io(&format!("disk/{}", token.bearer()));
    qemu_io.arg("-r");
    let mut reader = Session::start(qemu_io);
    let request = format!(
        "GET /v1/volumes/disk HTTP/1.1\r\nhost: a\r\nauthorization: Bearer {}\r\n\r\n",
        token.bearer()
    );
    let mut kept_alive = connect(service.api, request.as_bytes());
    kept_alive.read_exact(&mut [0; 12]).unwrap();
    service.run(&["delete", "disk"]);
    service.create("disk", "1M").write(0, &[7; 4096]).unwrap();
    _ = kept_alive.write_all(request.as_bytes());
    assert!(!rest_of(&mut kept_alive).contains("HTTP/1.1 200"));
    assert!(!reader.run("read -P 7 0 4k"));
    support::wait_until("NBD ends", || !reader.run("read 0 4k"));
}
