//! Importing an image again stores nothing new.

use serde_json::json;

use super::{assert_built, build};
use crate::support::{self, Host, MIB, assert_contains, noise};
use crate::tcp::TcpHost;

fn stored_bytes(host: &Host) -> u64 {
    host.json(&["gc"])["stored_bytes"].as_u64().unwrap()
}

fn image_label(host: &Host) -> String {
    host.names().iter().find_map(|name| name.split_once('@')).unwrap().1.to_owned()
}

#[test]
fn imports_share_their_data_until_the_last_is_deleted() {
    let mut host = Host::start();
    build(&host);
    host.run(&["import", "first", "layout"]);
    host.connect("first").write(0, &noise(1, 65536)).unwrap();
    host.run(&["detach", "first"]);
    host.run(&["resize", "first", "9G"]);
    let once = stored_bytes(&host);
    assert!(once > 2 * MIB);

    host.restart();
    host.shell("skopeo --insecure-policy copy -q oci:layout:v1 docker-archive:saved.tar");
    let size = host.json(&["import", "second", "saved.tar"])["size_bytes"].to_string();
    assert_eq!(stored_bytes(&host), once);
    host.run(&["delete", "first"]);
    host.run(&["import", "third", "layout", "--size", &size]);
    assert!(stored_bytes(&host) <= once);
    assert_built(&host, "third");

    assert_eq!(host.json(&["import", "small", "layout", "--size", "64M"])["size_bytes"], 64 * MIB);
    assert_built(&host, "small");
    host.run(&["checkpoint", "small", "mine"]);
    assert_contains(&host.fail(&["delete", "small"]), "--with-checkpoints");
    host.run(&["restore", &format!("small@{}", image_label(&host))]);
    host.run(&["fsck"]);

    for arguments in [&["second"][..], &["third"], &["small", "--with-checkpoints"]] {
        host.run(&[&["delete"], arguments].concat());
    }
    assert_eq!((host.names(), stored_bytes(&host)), (vec![], 0));
    host.run(&["import", "first", "layout"]);
    assert_built(&host, "first");
}

#[test]
fn another_size_shares_the_files_and_keeps_nothing_else_of_the_first() {
    let (host, fresh) = (Host::start(), Host::start());
    build(&host);
    host.run(&["import", "first", "layout", "--size", "1G"]);
    let layout = host.path("layout");
    for size in ["24m", "300m", "40g"] {
        let (name, before) = (format!("disk-{size}"), stored_bytes(&host));
        host.run(&["import", &name, "layout", "--size", size]);
        assert!(stored_bytes(&host) < before + MIB / 2, "{size}");
        assert_built(&host, &name);

        let alone = fresh.json(&["import", &name, layout.to_str().unwrap(), "--size", size]);
        assert_eq!(host.json(&["info", &name])["size_bytes"], alone["size_bytes"]);
        // Growing would show whatever was left past the end.
        let holes = |host: &Host| {
            host.run(&["resize", &name, "50G"]);
            let uri = support::nbd_uri(&host.attach_nbd(&name));
            support::run(host.tool("nbdinfo").args(["--map", &uri]))
        };
        assert_eq!(holes(&host), holes(&fresh));
        fresh.shell(&format!("$COPPICE detach {name}; $COPPICE delete {name}"));
    }
    host.run(&["delete", "first"]);
    host.run(&["gc"]);
    assert_built(&host, "disk-300m");
    host.run(&["fsck"]);
}

#[test]
fn a_volumes_token_can_neither_take_an_image_nor_pass_its_data_off_as_one() {
    let host = TcpHost::start();
    build(&host);
    let size_bytes = host.json(&["import", "private", "layout"])["size_bytes"].clone();
    let label = image_label(&host);
    host.run(&["create", "tenant", "--size", &size_bytes.to_string()]);
    let (_, token) = host.token(&["tenant"]);
    let url = format!("http://127.0.0.1:{}", host.ports()[0]);
    let as_tenant = |arguments: &[&str]| {
        support::fail(host.command(arguments).env("COPPICE_URL", &url).env("COPPICE_TOKEN", &token))
    };
    assert_contains(&as_tenant(&["checkpoint", "tenant", &label]), "only `import`");
    assert_contains(&as_tenant(&["import", "mine", "layout"]), "admin");

    let claim = json!({"size_bytes": size_bytes, "image_id": format!("{:0<64}", &label[6..])});
    let status = host.shell(&format!(
        "curl -s --noproxy '*' -o /dev/null -w %{{http_code}} -H 'Authorization: Bearer {token}' \
         --json '{claim}' {url}/v1/volumes/tenant/reuse"
    ));
    assert_eq!(status, "403");
    assert_eq!(host.api().post("/v1/volumes/admins/reuse", claim)["reference"], "admins");
}
