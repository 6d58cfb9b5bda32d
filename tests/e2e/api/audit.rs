//! The audit line.

use crate::support::{self, Host, S3_ARGUMENT, S3Access, wait_until};
use crate::tcp::TcpHost;

/// The fields of each line, without quotes.
fn lines(host: &Host) -> Vec<String> {
    let fields = |line: &str| Some(line[line.find(" who=")? + 1..].replace('"', ""));
    host.log().lines().filter_map(fields).collect()
}

#[test]
fn each_change_and_each_refusal_leaves_one_line_without_secrets() {
    let host = TcpHost::start();
    host.run(&["create", "disk", "--size", "1M"]);
    let (id, token) = host.token(&["disk", "--expires=1h"]);
    host.run(&["limit", "disk", "--space=1M", "--ops=none"]);
    for _ in 0..2 {
        support::run(
            &mut host.remote(&token, &["--idempotency-key=k", "checkpoint", "disk", "one"]),
        );
    }
    support::run(&mut host.remote(&token, &["info", "disk"]));
    support::fail(&mut host.remote(&token, &["delete", "other"]));
    host.fail(&["delete", "disk@two"]);
    // A token where its id belongs, and text that would make a line of its own.
    host.api().call("DELETE", &format!("/v1/tokens/{token}"), None);
    host.api().call("DELETE", "/v1/volumes/a%0Awho=forged", None);
    host.run(&["token", "revoke", &id]);
    support::fail(&mut host.remote(&token, &["gc"]));
    let checkpoint =
        format!("who={id} peer=127.0.0.1 action=checkpoint volume=disk details=label=one");
    let expected = [
        "who=socket action=create volume=disk details=name=disk size_bytes=1048576 outcome=done",
        &format!(
            "who=socket action=create_token volume=disk details=admin=false expires_in_seconds=3600 read_only=false volume=disk token={id} outcome=done"
        ),
        "who=socket action=set_limits volume=disk details=ops_per_second=null space_bytes=1048576 outcome=done",
        &format!("{checkpoint} outcome=done"),
        &format!("{checkpoint} outcome=replayed"),
        &format!(
            "who={id} peer=127.0.0.1 action=delete volume=other details=discard_pending=false with_checkpoints=false outcome=refused code=forbidden"
        ),
        "who=socket action=delete volume=disk@two details=discard_pending=false with_checkpoints=false outcome=failed code=not_found",
        "who=socket action=revoke_token outcome=failed code=invalid",
        "who=socket action=delete outcome=failed code=invalid",
        &format!("who=socket action=revoke_token details=token={id} outcome=done"),
        "who=unknown peer=127.0.0.1 action=gc outcome=refused code=unauthenticated",
    ];
    assert_eq!(lines(&host), expected);
    assert!(!host.log().contains(&token));
}

#[test]
fn buckets_and_their_settings_are_audited_and_objects_are_not() {
    let host = Host::start_with(&[S3_ARGUMENT]);
    let access = host.s3();
    let id = host.json(&["token", "list"])[0]["id"].as_str().unwrap().to_owned();
    let mut client = access.connect();
    let versioning = b"<VersioningConfiguration><Status>Enabled</Status></VersioningConfiguration>";
    client.ok("PUT /photos", b"");
    client.ok("PUT /photos?versioning=", versioning);
    client.ok("PUT /photos/cat", b"cat");
    client.exchange("DELETE /photos", b"", &mut Vec::new()).unwrap();
    let forger = S3Access { secret: "wrong".into(), ..access };
    forger.connect().exchange("DELETE /photos?cors=", b"", &mut Vec::new()).unwrap();
    let expected = [
        format!("who={id} peer=127.0.0.1 action=s3_put_bucket volume=photos outcome=done"),
        format!("who={id} peer=127.0.0.1 action=s3_put_versioning volume=photos outcome=done"),
        format!(
            "who={id} peer=127.0.0.1 action=s3_delete_bucket volume=photos outcome=failed code=BucketNotEmpty"
        ),
        "who=unknown peer=127.0.0.1 action=s3_delete_cors volume=photos outcome=refused".to_owned(),
    ];
    wait_until("all are logged", || lines(&host).len() > expected.len());
    assert_eq!(lines(&host)[1..], expected);
}
