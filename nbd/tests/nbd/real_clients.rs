use std::process::Command;

use coppice_device::MemoryDevice;
use coppice_nbd::Timeouts;
use serde_json::{Value, json};

use crate::fixture::{Fixture, MIB, noise};

const URI: &str = "nbd+unix:///disk?socket=socket";

/// Runs a client in the socket's directory, and returns what it printed.
fn run(fixture: &Fixture, program: &str, arguments: &[&str]) -> Vec<u8> {
    let mut command = Command::new(program);
    let output = command.args(arguments).current_dir(&fixture.directory).output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    output.stdout
}

fn run_json(fixture: &Fixture, program: &str, arguments: &[&str]) -> Value {
    serde_json::from_slice(&run(fixture, program, arguments)).unwrap()
}

fn sparse_image() -> Vec<u8> {
    [noise(1, 3 * MIB), vec![0; 4 * MIB], noise(2, MIB + 512)].concat()
}

#[test]
fn nbdinfo_sees_every_feature() {
    let fixture = Fixture::holding(sparse_image());
    let listing = run_json(&fixture, "nbdinfo", &["--json", "--list", URI]);
    let expected = json!({
        "export-name": "disk", "export-size": 8 * MIB + 512, "contexts": ["base:allocation"],
        "is_read_only": false, "can_cache": true, "can_df": true, "can_fast_zero": true,
        "can_flush": true, "can_fua": true, "can_multi_conn": true, "can_trim": true,
        "can_zero": true, "block_size_minimum": 512, "block_size_preferred": 4096,
        "block_size_maximum": 32 * MIB,
    });
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&listing["exports"][0][key], value, "{key}");
    }
    let map = run_json(&fixture, "nbdinfo", &["--json", "--map", URI]);
    assert_eq!([&map[1]["offset"], &map[1]["length"], &map[1]["type"]], [3 * MIB, 4 * MIB, 3]);

    let read_only = Fixture::new(MemoryDevice::new(vec![0; MIB], true), MIB, Timeouts::default());
    run(&read_only, "nbdinfo", &["--is", "read-only", "nbd+unix:///?socket=socket"]);
}

#[test]
fn qemu_img_and_nbdcopy_copy_in_and_out() {
    let convert = ["convert", "-f", "raw", "-O", "raw"];
    for (program, inward, outward) in [
        ("qemu-img", [&convert[..], &["-n", "-W"]].concat(), convert.to_vec()),
        ("nbdcopy", vec!["--flush", "--connections=4", "--threads=4"], vec![]),
    ] {
        let image = sparse_image();
        let fixture = Fixture::holding(vec![9; image.len()]);
        std::fs::write(fixture.directory.path().join("in"), &image).unwrap();
        run(&fixture, program, &[&inward[..], &["in", URI]].concat());
        assert!(fixture.device.bytes() == image, "{program}");
        run(&fixture, program, &[&outward[..], &[URI, "out"]].concat());
        assert!(std::fs::read(fixture.directory.path().join("out")).unwrap() == image, "{program}");
    }
}

#[test]
fn qemu_io_writes_at_any_byte() {
    let fixture = Fixture::holding(vec![0; MIB]);
    let script = [
        "discard 0 1M",
        "write -P 1 0 64k",
        "write -f -P 2 1001 77",
        "write -z -u -n 4k 4k",
        "read -P 2 1001 77",
        "flush",
    ];
    let commands = script.map(|command| ["-c", command]);
    run(&fixture, "qemu-io", &[&["-f", "raw", URI], commands.as_flattened()].concat());
    let mut expected = vec![0; MIB];
    expected[..64 << 10].fill(1);
    expected[1001..1078].fill(2);
    expected[4096..8192].fill(0);
    assert!(fixture.device.bytes() == expected);
}

#[test]
fn fio_verifies_what_it_wrote_on_several_connections() {
    let fixture = Fixture::holding(vec![0; 32 * MIB]);
    let job = "--name=verify --ioengine=nbd --rw=randwrite --bsrange=512-256k --iodepth=32 \
               --numjobs=2 --size=16m --offset_increment=16m --verify=crc32c --verify_fatal=1";
    let uri = format!("--uri={URI}");
    run(&fixture, "fio", &job.split(' ').chain([&*uri]).collect::<Vec<_>>());
    assert!(fixture.device.bytes().chunks(MIB).all(|chunk| chunk.iter().any(|&byte| byte != 0)));
}
