//! `vm exec`: streams, status, and commands that stall or lose their client.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::process::{Child, Stdio};

use serde_json::json;

use crate::support::{self, Guests, assert_contains, noise, wait_until};

#[test]
fn streams_arguments_and_status_are_passed_on() {
    let host = Guests::with_sandbox("box");
    let data = noise(1, 5 << 20);
    fs::write(host.path("input"), &data).unwrap();
    let input = File::open(host.path("input")).unwrap();
    let copied = support::output(host.exec("box", "tee /dev/stderr; exit 42").stdin(input));
    assert_eq!(copied.status.code(), Some(42));
    assert!(copied.stdout == data && copied.stderr == data);

    let mut printf = host.command(&["vm", "exec", "box", "--", "printf", "[%s]", "", "a b$c"]);
    let printed = support::output(printf.arg(OsStr::from_bytes(b"\xff")));
    assert_eq!(printed.stdout, b"[][a b$c][\xff]");
    let script = "echo $PWD $A $(hostname); echo oops >&2";
    assert_eq!(
        host.json(&["vm", "exec", "box", "-w", "/mnt", "-e", "A=b=c", "--", "sh", "-c", script]),
        json!({ "status": 0, "stdout": "/mnt b=c box\n", "stderr": "oops\n" })
    );

    for (command, status, message) in [
        (&["--", "nope"][..], 127, "cannot run nope"),
        (&["--", "/mnt"], 126, "cannot run /mnt"),
        (&["-w", "/nope", "--", "true"], 126, "no directory /nope"),
        (&["--", "sh", "-c", "kill -9 $$"], 137, ""),
        (&["--json", "--", "yes"], 1, "without --json"),
        (&["--", "echo", &"x".repeat(99_000), &"x".repeat(99_000)], 1, "standard input"),
    ] {
        let failed = support::output(host.command(&["vm", "exec", "box"]).args(command));
        assert_eq!(failed.status.code(), Some(status), "{message}");
        assert_contains(&String::from_utf8_lossy(&failed.stderr), message);
    }
    let status =
        host.shell("{ $COPPICE vm exec box -- yes || echo $? >status; } | head -1; cat status");
    assert_eq!(status, "y\n141\n");
}

#[test]
fn a_stalled_command_blocks_no_other_and_dies_with_its_client() {
    let host = Guests::with_sandbox("box");
    let count = |name| host.inside("box", &format!("pidof {name} | wc -w"));
    // Nobody reads the output of the one, and the other never reads its endless input.
    let unread = host.exec("box", "yes; true").stdout(Stdio::piped()).spawn().unwrap();
    let zeros = File::open("/dev/zero").unwrap();
    let deaf = host.exec("box", "sleep 1000; true").stdin(zeros).spawn().unwrap();
    wait_until("both run", || count("yes sleep") == "2");
    let written = || host.inside("box", "awk '/wchar/ { print $2 }' /proc/$(pidof yes)/io");
    wait_until("the writer is held back", || written() == written());
    assert!(written().parse::<u64>().unwrap() < 1 << 20);

    let mut echoes: Vec<Child> = (0..8)
        .map(|_| {
            host.exec("box", "cat").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap()
        })
        .collect();
    for (index, echo) in echoes.iter_mut().enumerate().rev() {
        let mut reply = [0xff];
        echo.stdin.as_mut().unwrap().write_all(&[index as u8]).unwrap();
        echo.stdout.as_mut().unwrap().read_exact(&mut reply).unwrap();
        assert_eq!(reply, [index as u8]);
    }
    for mut echo in echoes {
        assert!(echo.wait().unwrap().success());
    }

    for mut client in [unread, deaf] {
        client.kill().unwrap();
        client.wait().unwrap();
    }
    wait_until("both are killed", || count("yes sleep") == "0");

    // A process left in the background keeps the pipes, yet neither delays the exit nor dies of it.
    host.inside("box", "(while [ ! -e /go ]; do sleep 0.1; done; echo late; touch /alive) &");
    host.inside("box", "touch /go");
    wait_until("it has written", || host.inside("box", "ls /").contains("alive"));
}
