//! What layers do to a root, and what is refused.

use std::fs;

use serde_json::{Value, json};

use super::layout::Layout;
use super::look;
use crate::support::{Host, assert_contains};

const LIST: &str = "find . -mindepth 1 -path ./.coppice -prune -o -path ./lost+found -prune -o \
                    -printf '%P:%y\\n' | sort | xargs";

fn import(host: &Host, config: Value, layers: &[&str]) {
    let layout = Layout::new(host, "layout");
    layout.publish(&[("v1", &layout.image(config, layers))]);
    host.run(&["import", "disk", "layout"]);
}

#[test]
fn whiteouts_hide_lower_layers_only_wherever_they_stand() {
    let host = Host::start();
    let lower =
        "mkdir -p a/deep b c real d/sub; touch a/old a/deep/old b/old c/old real/kept d/sub/old x y
                 ln -s real link; tar -c .";
    // The marks come last, and the link turns into an opaque directory.
    let upper = "mkdir -p a/deep link d; touch a/new a/deep/new a/.wh..wh..opq .wh.b x .wh.x .wh.none
                 touch link/.wh..wh..opq d/.wh.sub c .wh. .wh.. .wh...; ln x z
                 tar -c --no-recursion a a/new a/deep/new a/.wh..wh..opq x z c link link/.wh* d/.wh* .wh*";
    // No closing blocks, and then no bytes at all.
    let unclosed = "touch last; tar -c last | dd bs=512 count=1 iflag=fullblock";
    import(&host, json!({"config": null}), &[lower, upper, unclosed, "true"]);
    let expected =
        "a/deep/new:f a/deep:d a/new:f a:d c:f d:d last:f link:d real/kept:f real:d x:f y:f z:f\n";
    assert_eq!(look(&host, "disk", LIST), expected);
}

#[test]
fn no_entry_leaves_the_root() {
    let host = Host::start();
    let outside = host.path("outside");
    host.shell("mkdir outside; echo safe > outside/file");
    let outside = outside.display();
    let lower = format!("ln -s {outside} out; ln -s ../.. up; ln -s {outside} .coppice; tar -c .");
    let upper = "echo new | tee a b c > d; touch e f
         tar -cP --transform 's,^a$,out/file,;s,^b$,up/b,;s,^c$,../../c,;s,^d$,/d,' \
           --transform 's,^e$,out/.wh.file,;s,^f$,../outside/.wh..wh..opq,' a b c d e f";
    import(&host, json!({}), &[&lower, upper]);
    assert_eq!(host.shell("ls -A outside; cat outside/file"), "file\nsafe\n");
    let script = format!("cat b c d .{outside}/file; stat -c %F .coppice");
    assert_eq!(look(&host, "disk", &script), "new\nnew\nnew\nnew\ndirectory\n");

    let layout = Layout::new(&host, "linked");
    let link = format!("touch a; ln a b; tar -cP --transform 'flags=h;s,^a$,{outside}/file,' a b");
    layout.publish(&[("v1", &layout.image(json!({}), &[&link]))]);
    assert_contains(&host.fail(&["import", "other", "linked"]), "hard link");
}

#[test]
fn the_environment_is_stored_and_the_working_directory_made() {
    let host = Host::start();
    let config =
        json!({"Env": ["A=b \"c\"\n"], "WorkingDir": "/srv/app", "User": "5:6", "Cmd": null});
    import(&host, json!({"config": config}), &[]);
    let stored = look(&host, "disk", "test -d srv/app; cat .coppice/image.json");
    let expected = json!({"env": ["A=b \"c\"\n"], "working_dir": "/srv/app", "user": "5:6"});
    assert_eq!(serde_json::from_str::<Value>(&stored).unwrap(), expected);
}

#[test]
fn a_wrong_digest_is_refused_even_when_the_image_is_known() {
    let host = Host::start();
    let layout = Layout::new(&host, "layout");
    let image = layout.image(json!({}), &["head -c 9K /dev/urandom > file; tar -c file"]);
    layout.publish(&[("v1", &image)]);
    host.run(&["import", "known", "layout"]);
    let names = host.names();
    let refusal = || host.fail(&["import", "disk", "layout"]);
    let manifest = layout.read(&image);
    for descriptor in [&image, &manifest["config"], &manifest["layers"][0]] {
        let path = layout.path_of(descriptor);
        let whole = fs::read(&path).unwrap();
        let flipped = |index: usize| {
            let mut bytes = whole.clone();
            bytes[index] ^= 1;
            bytes
        };
        let (short, long) = (whole[1..].to_vec(), [&whole[..], b" "].concat());
        for damaged in [flipped(0), flipped(whole.len() / 2), flipped(whole.len() - 1), short, long]
        {
            fs::write(&path, damaged).unwrap();
            assert_contains(&refusal(), "wrong digest");
        }
        fs::write(&path, whole).unwrap();
    }

    // The known image's configuration does not open the way to its data.
    let other = layout.read(&layout.image(json!({}), &["touch file; tar -c file"]));
    let mut wrong_size = manifest["layers"].clone();
    wrong_size[0]["size"] = (1_u64 << 40).into();
    for (layers, expected) in [
        (&other["layers"], "wrong digest"),
        (&json!([]), "1 of 0 layers"),
        (&wrong_size, "wrong size"),
        (&json!([{"digest": "sha256:../../../layer", "size": 1}]), "is no digest"),
    ] {
        let forged = json!({"config": manifest["config"], "layers": layers});
        layout.publish(&[("v1", &layout.document("manifest", forged))]);
        assert_contains(&refusal(), expected);
    }
    assert_eq!(host.names(), names);
}
