//! What each kind of token reaches through the API.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::Value;

use crate::support::{self, Cluster, assert_contains, files_under};
use crate::tcp::TcpHost;

fn make_disk(host: &TcpHost) {
    host.run(&["create", "disk", "--size", "1M"]);
    host.run(&["checkpoint", "disk", "one"]);
}

#[test]
fn a_token_learns_nothing_of_other_volumes() {
    let host = TcpHost::start();
    make_disk(&host);
    host.run(&["branch", "disk@one", "job"]);
    host.run(&["checkpoint", "job", "mine"]);
    let (_, token) = host.token(&["job"]);
    for command in [&["list"][..], &["tree"], &["info", "job"], &["resize", "job", "2M"]] {
        let shown = support::run(host.remote(&token, command).arg("--json"));
        assert_contains(&shown, "job");
        assert!(!shown.contains("disk"), "{shown}");
    }
    let refusal = |name| support::fail(&mut host.remote(&token, &["info", name]));
    assert_eq!(refusal("disk"), refusal("absent"));
    assert_eq!(refusal("disk@one"), refusal("disk@absent"));
}

#[test]
fn a_body_that_comes_late_does_not_reach_the_next_volume_of_that_name() {
    let host = TcpHost::start();
    make_disk(&host);
    let ((_, token), body) = (host.token(&["disk"]), r#"{"label":"late"}"#);
    let mut stream = TcpStream::connect(("127.0.0.1", host.ports()[0])).unwrap();
    let head = format!(
        "POST /v1/volumes/disk/checkpoints HTTP/1.1\r\nhost: a\r\nauthorization: Bearer {token}\r\n\
         content-type: application/json\r\nexpect: 100-continue\r\ncontent-length: {}\r\n\r\n",
        body.len()
    );
    stream.write_all(head.as_bytes()).unwrap();
    stream.read_exact(&mut [0; "HTTP/1.1 100 Continue\r\n\r\n".len()]).unwrap();
    host.run(&["delete", "disk", "--with-checkpoints"]);
    make_disk(&host);
    stream.write_all(body.as_bytes()).unwrap();
    let mut status = [0; "HTTP/1.1 401".len()];
    stream.read_exact(&mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 401");
    assert_eq!(host.names(), ["disk", "disk@one"]);
}

/// Makes and uses a token, and returns its secrets.
fn use_a_token(host: &TcpHost) -> [String; 2] {
    make_disk(host);
    let (_, admin) = host.token(&["--admin"]);
    let made = support::run(&mut host.remote(&admin, &["--json", "token", "create", "disk"]));
    let made: Value = serde_json::from_str(&made).unwrap();
    let [token, key] = ["token", "secret_access_key"].map(|it| made[it].as_str().unwrap());
    assert_eq!(made["access_key_id"].as_str().unwrap().len(), 20);
    support::run(&mut host.remote(token, &["checkpoint", "disk", "two"]));
    support::run(host.qemu_io(&format!("disk/{token}")).args(["-c", "write 0 4k"]));
    for wrong in [token.to_owned(), format!("other/{token}"), format!("{token}/disk")] {
        support::fail(host.qemu_io(&wrong).args(["-c", "read 0 4k"]));
    }
    let secrets = [token.rsplit('_').next().unwrap().to_owned(), key.to_owned()];
    assert_holds_none(host.run(&["--json", "token", "list"]).as_bytes(), &secrets);
    secrets
}

fn assert_holds_none(bytes: &[u8], secrets: &[String]) {
    for secret in secrets {
        let pairs = (0..secret.len()).step_by(2).map(|at| &secret[at..at + 2]);
        let raw = Vec::from_iter(pairs.map(|pair| u8::from_str_radix(pair, 16).unwrap()));
        for form in [secret.as_bytes(), &raw] {
            assert!(!bytes.windows(form.len()).any(|window| window == form));
        }
    }
}

#[test]
fn tokens_outlast_a_crash_and_no_secret_is_stored_or_logged() {
    let mut host = TcpHost::start_on("127.0.0.1", &["--log=trace"]);
    let secrets = use_a_token(&host);
    let (_, token) = host.token(&["disk"]);
    host.restart();
    support::run(&mut host.remote(&token, &["info", "disk"]));
    host.stop();
    for file in files_under(host.data()).into_iter().chain([host.path("host.log")]) {
        assert_holds_none(&fs::read(file).unwrap(), &secrets);
    }
}

#[test]
fn a_cluster_shares_tokens_and_etcd_holds_no_secret() {
    let cluster = Cluster::start();
    let [first, second] = [(); 2].map(|()| TcpHost::join(&cluster, &["--log=trace"]));
    let secrets = use_a_token(&first);
    let (id, token) = first.token(&["disk"]);
    support::run(&mut second.remote(&token, &["info", "disk"]));
    first.run(&["token", "revoke", &id]);
    assert_contains(&support::fail(&mut second.remote(&token, &["info", "disk"])), "revoked");

    let mut etcdctl = first.tool("etcdctl");
    etcdctl.args(["--endpoints", &cluster.etcd.url(), "get", "--prefix", "/"]);
    let stored = support::output(&mut etcdctl).stdout;
    assert_contains(&String::from_utf8_lossy(&stored), "token/");
    assert_holds_none(&stored, &secrets);
    assert_holds_none(first.log().as_bytes(), &secrets);
}

#[test]
fn token_commands_explain_their_refusals() {
    let host = TcpHost::start();
    assert_contains(&host.fail(&["token", "create", "absent"]), "there is no volume");
    assert_contains(&host.fail(&["token", "create", "--admin", "--read-only"]), "cannot be used");
    assert_contains(&host.fail(&["token", "revoke", "0123456789abcdef"]), "there is no token");
    assert_contains(&host.fail(&["token", "revoke", "1"]), "16 hexadecimal digits");
    let (status, _) = host.api().call("POST", "/v1/tokens", Some(serde_json::json!({})));
    assert_eq!(status, 400);
}
