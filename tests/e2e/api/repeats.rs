//! Idempotency keys.

use std::fs;
use std::net::TcpListener;
use std::process::Stdio;

use coppice_client::Client;
use coppice_client::api::{Code, TokenRequest};
use futures::future::join_all;
use serde_json::Value;

use crate::support::{self, Cluster, Host, assert_contains, files_under};
use crate::tcp::TcpHost;

fn keyed<'a>(key: &'a str, command: &'a str) -> Vec<&'a str> {
    ["--json", "--idempotency-key", key].into_iter().chain(command.split(' ')).collect()
}

fn code(stderr: &str) -> String {
    serde_json::from_str::<Value>(stderr).unwrap()["error"]["code"].as_str().unwrap().to_owned()
}

#[test]
fn a_repeat_gives_the_first_reply_even_after_a_crash() {
    let mut host = Host::start();
    let commands = [
        "create disk --size 1M",
        "checkpoint disk one",
        "restore disk@one",
        "branch disk fork",
        "delete fork",
        "token create disk",
    ];
    let run_all = |host: &Host| commands.map(|command| host.run(&keyed(command, command)));
    let (first, refusal) = (run_all(&host), host.fail(&keyed("early", "checkpoint late one")));
    host.run(&["create", "late", "--files"]);
    let names = host.names();
    assert_eq!(run_all(&host), first);
    host.restart();
    assert_eq!(run_all(&host), first);
    assert_eq!(host.fail(&keyed("early", "checkpoint late one")), refusal);
    assert_eq!(code(&refusal), "not_found");

    assert_eq!(code(&host.fail(&keyed("early", "checkpoint late two"))), "key_reused");
    assert_eq!(code(&host.fail(&keyed("early", "checkpoint disk one"))), "key_reused");
    for bad in ["", &"k".repeat(256)] {
        assert_eq!(code(&host.fail(&keyed(bad, "checkpoint disk two"))), "invalid");
    }
    fs::write(host.path("raw.img"), [1; 4096]).unwrap();
    for import in ["import raw raw.img", "import raw raw.img --zones a,b,c"] {
        assert_contains(&host.fail(&keyed("stream", import)), "leave the key out");
    }
    assert_eq!((host.names(), host.json(&["token", "list"]).as_array().unwrap().len()), (names, 1));

    let token: Value = serde_json::from_str(&first[5]).unwrap();
    for file in files_under(&host.data().join("catalog")) {
        let stored = String::from_utf8_lossy(&fs::read(file).unwrap_or_default()).into_owned();
        assert!(!stored.contains(token["secret_access_key"].as_str().unwrap()));
    }
}

#[test]
fn the_order_of_fields_and_quotes_around_a_key_do_not_matter() {
    let replies = Host::start().shell(
        r#"send() { curl -sS --unix-socket data/api.sock -H "Idempotency-Key: $1" --json "$2" \
               -w ' %header{idempotency-replayed}\n' http://coppice/v1/volumes; }
           send k '{"name":"disk","size_bytes":512}'
           send '"k"' '{ "size_bytes": 512, "name": "disk" }'"#,
    );
    let (first, second) = replies.split_once('\n').unwrap();
    assert_eq!(format!("{first}true"), second.trim());
}

#[test]
fn a_key_belongs_to_its_token_and_ends_with_it() {
    let host = TcpHost::start();
    host.run(&["create", "disk", "--size", "1M"]);
    let [(id, token), (_, other)] = [(); 2].map(|()| host.token(&["disk"]));
    let checkpoint = keyed("k", "checkpoint disk one");
    let first = support::run(&mut host.remote(&token, &checkpoint));
    assert_eq!(support::run(&mut host.remote(&token, &checkpoint)), first);
    assert_eq!(code(&support::fail(&mut host.remote(&other, &checkpoint))), "exists");
    assert_eq!(code(&host.fail(&checkpoint)), "exists");
    host.run(&["token", "revoke", &id]);
    assert_eq!(code(&support::fail(&mut host.remote(&token, &checkpoint))), "unauthenticated");
}

#[tokio::test]
async fn repeats_that_race_on_two_hosts_have_one_effect() {
    let cluster = Cluster::start();
    let hosts = [cluster.host(), cluster.host()];
    let make = async |host: &Host, key: usize| {
        let request = TokenRequest { admin: true, ..Default::default() };
        let mut client = Client::connect(host.data()).await.unwrap();
        loop {
            match client.with_key(key.to_string()).create_token(request.clone()).await {
                Err(error) if error.code() == Some(Code::InProgress) => {}
                made => break made.unwrap().token.reveal().to_owned(),
            }
        }
    };
    for key in 0..5 {
        let tokens = join_all(hosts.iter().cycle().take(8).map(|host| make(host, key))).await;
        assert!(tokens.iter().all(|token| *token == tokens[0]));
    }
    assert_eq!(hosts[0].json(&["token", "list"]).as_array().unwrap().len(), 5);
}

#[test]
fn a_request_whose_host_dies_is_never_run_again() {
    let mut host = Host::start();
    // A bucket's store that never answers holds the request up.
    let store = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", store.local_addr().unwrap());
    let create = |host: &Host| {
        let mut command = host.command(&keyed("k", "create data --bucket s3://bucket --endpoint"));
        command.arg(&endpoint).env("AWS_REGION", "us-east-1");
        command.envs(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"].map(|name| (name, "made-up")));
        command
    };
    let mut first = create(&host).stderr(Stdio::null()).spawn().unwrap();
    let _asked = store.accept().unwrap();
    assert_eq!(code(&support::fail(&mut create(&host))), "in_progress");
    host.restart();
    assert!(!first.wait().unwrap().success());
    assert_eq!(code(&support::fail(&mut create(&host))), "outcome_unknown");
    host.stop();
    assert_eq!(code(&support::fail(&mut create(&host))), "unreachable");
}
