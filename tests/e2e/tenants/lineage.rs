//! The tokens that tokens get.

use serde_json::{Value, json};

use super::{Service, Token};
use crate::support::{self, assert_contains};

fn branch(service: &Service, token: &Token, from: &str, name: &str) -> Token {
    Token(service.json_as(token, &["branch", from, name])["token"].clone())
}

#[test]
fn a_branch_comes_with_a_token_for_it_alone() {
    let service = Service::start(&[]);
    service.run(&["create", "job", "--size=1M"]);
    let parent = service.issue(&["job", "--expires", "1h 30m"]);
    assert!(service.nbd(&parent, "job", "write -P 7 0 4k"));
    service.json_as(&parent, &["checkpoint", "job", "one"]);
    let child = branch(&service, &parent, "job@one", "try");
    assert!(
        service.nbd(&child, "try", "read -P 7 0 4k") && service.nbd(&child, "try", "write 0 4k")
    );
    assert_contains(&service.fail_as(&child, &["info", "job"]), "reaches only `try`");
    assert_contains(&service.fail_as(&parent, &["info", "try"]), "reaches only `job`");
    for change in [&["checkpoint", "try", "own"][..], &["restore", "try@own"]] {
        let origin = &service.json_as(&child, change)["origin"];
        assert!(!origin.to_string().contains("job"), "{origin}");
    }
    let number = |field| parent.0[field].as_u64().unwrap();
    assert_eq!(number("expires_unix_ms") - number("created_unix_ms"), 90 * 60_000);
    assert_eq!(child.0["expires_unix_ms"], parent.0["expires_unix_ms"]);
    assert_eq!(child.0["made_by"], parent.0["id"]);

    let printed = support::run(&mut service.remote(parent.bearer(), &["branch", "job", "shown"]));
    let bearer = printed.split_whitespace().find(|word| word.starts_with("coppice_")).unwrap();
    support::run(&mut service.remote(bearer, &["info", "shown"]));
    assert_contains(&service.fail_as(&parent, &["branch", "job", "shown"]), "already exists");
    assert_eq!(service.json(&["branch", "job", "admins"])["token"], Value::Null);
    assert_eq!(service.json(&["token", "list"]).as_array().unwrap().len(), 3);
    for life in ["0s", "soon", "5"] {
        assert_contains(&service.fail(&["token", "create", "job", "--expires", life]), "such as");
    }
}

#[test]
fn revoking_a_token_ends_all_that_it_led_to_even_after_its_volume_is_gone() {
    let service = Service::start(&[]);
    service.run(&["create", "job", "--size=1M"]);
    let (leaked, kept) = (service.issue(&["job"]), service.issue(&["job"]));
    let (child, sibling) =
        (branch(&service, &leaked, "job", "child"), branch(&service, &kept, "job", "sibling"));
    let heir = branch(&service, &child, "child", "heir");
    service.json_as(&leaked, &["delete", "job"]);
    service.json_as(&child, &["delete", "child"]);
    // Listing removes what has ended.
    assert_eq!(service.json(&["token", "list"]).as_array().unwrap().len(), 2);
    service.json_as(&heir, &["checkpoint", "heir", "one"]);
    service.revoke(&leaked);
    assert_contains(&service.fail_as(&heir, &["list"]), "revoked");
    service.json_as(&sibling, &["list"]);
    assert_eq!(service.json(&["token", "list"])[0]["id"], json!(sibling.text("id")));
    assert_eq!(service.names(), ["heir", "heir@one", "sibling"]);
}
