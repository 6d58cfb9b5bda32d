//! The forms in which an image comes on disk.

use serde_json::json;

use super::layout::Layout;
use super::{assert_built, build, look};
use crate::support::{Host, assert_contains};

#[test]
fn every_form_of_one_image_gives_the_same_root() {
    let host = Host::start();
    build(&host);
    host.shell(
        r#"copy='skopeo --insecure-policy copy -q'
        $copy oci:layout:v1 docker-archive:old.tar:team/app:v1
        $copy --dest-compress-format zstd --dest-compress docker-archive:old.tar oci:zstd:v1
        tar -C layout -czf layout.tgz .; mkdir old; tar -C old -xf old.tar
        # Layers named through links, as docker names one that comes twice.
        cp -a old linked; for link in linked/*/layer.tar; do
            sed -i "s,\"$(basename "$(readlink $link)")\",\"${link#linked/}\"," linked/manifest.json
        done; grep -q /layer.tar linked/manifest.json; tar -C linked -Scf linked.tar .
        # Docker 25 and later write a layout with the old list beside it, at times with no index.
        cp -a layout new; cp -a old/. new; tar -C new -cf new.tar .
        echo '{"schemaVersion":2,"manifests":null}' > new/index.json; tar -C new -cf by-id.tar ."#,
    );
    let sources = "layout oci:layout:v1 zstd layout.tgz old.tar old old.tar:app:v1 linked.tar new.tar by-id.tar";
    for source in sources.split(' ') {
        host.run(&["import", "disk", source]);
        assert_built(&host, "disk");
        host.run(&["delete", "disk"]);
    }
    host.shell("zstd -c old.tar | $COPPICE import piped -");
    assert_built(&host, "piped");

    host.shell("chmod u+w old/*; for layer in old/*.tar; do printf x | dd of=$layer seek=700 bs=1 conv=notrunc; done");
    assert_contains(&host.fail(&["import", "disk", "old"]), "wrong digest");
    host.shell(r#"echo '[{"Config":"../old.tar"}]' > old/manifest.json"#);
    assert_contains(&host.fail(&["import", "disk", "old"]), "leads out");
}

#[test]
fn a_tag_and_a_platform_choose_among_images() {
    let host = Host::start();
    let layout = Layout::new(&host, "layout");
    let all = "unknown/unknown linux/arm/v6 linux/arm/v7 windows/amd64 linux/amd64/v3 linux/amd64";
    let many = layout.for_platforms(&Vec::from_iter(all.split(' ')));
    let arm = layout.image(
        json!({"os": "linux", "architecture": "arm64"}),
        &["printf arm > which; tar -c which"],
    );
    layout.publish(&[("many", &many), ("arm", &arm)]);
    for (arguments, expected) in [
        (&["layout:many"][..], "linux/amd64"),
        (&["layout:many", "--platform", "linux/arm/v7"], "linux/arm/v7"),
        (&["layout:arm", "--platform", "aarch64"], "arm"),
    ] {
        host.run(&[&["import", "disk"], arguments].concat());
        assert_eq!(look(&host, "disk", "cat which"), expected);
        host.run(&["delete", "disk"]);
    }
    for (arguments, expected) in [
        (&["layout"][..], r#"one of ["many", "arm"]"#),
        (&["layout:other"], r#"its tags are ["many", "arm"]"#),
        (&["layout:arm"], r#"--platform with one of ["linux/arm64"]"#),
        (&["layout:many", "--platform", "s390x"], r#"one of ["linux/arm/v6""#),
        (&["layout/blobs:v1"], "no container image"),
        (&["layuot:many"], "no file or directory"),
    ] {
        assert_contains(&host.fail(&[&["import", "disk"], arguments].concat()), expected);
    }
}

#[test]
fn a_terminal_sees_each_layer() {
    let host = Host::start();
    build(&host);
    let shown = host.shell(r#"TERM=xterm script -qec '$COPPICE import disk layout' /dev/null"#);
    assert_contains(&shown, "layer 1 of 3");
}
