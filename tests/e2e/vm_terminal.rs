//! `vm exec`: terminals, signals, users, and an image's defaults.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};

use crate::support::{self, Guests, Host, assert_contains};

#[track_caller]
fn read_past(screen: &mut impl Read, text: &str) {
    let (mut seen, mut byte) = (Vec::new(), [0]);
    while !seen.ends_with(text.as_bytes()) {
        let read = screen.read_exact(&mut byte);
        assert!(read.is_ok(), "no {text:?} in {:?}", String::from_utf8_lossy(&seen));
        seen.extend(byte);
    }
}

#[test]
fn a_terminal_carries_keys_and_sizes_and_signals_reach_the_command() {
    let host = Guests::with_sandbox("box");
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let mut screen = File::from(openpt(flags).unwrap());
    unlockpt(&screen).unwrap();
    let resize = |screen: &File, ws_row, ws_col| {
        tcsetwinsize(screen, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
    };
    resize(&screen, 30, 100);
    let side = || ioctl_tiocgptpeer(&screen, flags).unwrap();
    let script = "trap 'stty size' WINCH; trap 'exit 7' INT; stty size
                  read word; echo got $word; while :; do sleep 0.1; done";
    let mut client = host.command(&["vm", "exec", "box", "-it", "--", "sh", "-c", script]);
    let mut client = { client.stdin(side()).stdout(side()).stderr(side()) }.spawn().unwrap();
    let is_cooked =
        |screen: &File| tcgetattr(screen).unwrap().local_modes.contains(LocalModes::ICANON);
    read_past(&mut screen, "30 100\r\n");
    assert!(!is_cooked(&screen));
    screen.write_all(b"typo\x7f\x7fpe\r").unwrap();
    read_past(&mut screen, "got type\r\n");
    resize(&screen, 40, 120);
    kill_process(Pid::from_child(&client), Signal::WINCH).unwrap();
    read_past(&mut screen, "40 120\r\n");
    screen.write_all(b"\x03").unwrap();
    assert_eq!(client.wait().unwrap().code(), Some(7));
    assert!(is_cooked(&screen));

    // Without a terminal of its own, the client's input still ends, and no output is lost.
    let piped = host.shell("printf 'a\\nb' | $COPPICE vm exec box -t -- sh -c 'wc -c; seq 20000'");
    assert!(piped.contains("3\r\n1\r\n") && piped.ends_with("\r\n19999\r\n20000\r\n"));

    let script = "trap 'echo usr1' USR1; trap 'echo bye; exit 3' TERM; echo ready
                  while :; do sleep 0.1 || :; done";
    let mut client =
        host.exec("box", script).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut lines = BufReader::new(client.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "ready");
    for (signal, reply) in [(Signal::USR1, "usr1"), (Signal::TERM, "bye")] {
        kill_process(Pid::from_child(&client), signal).unwrap();
        assert_eq!(lines.next().unwrap(), reply);
    }
    assert_eq!(client.wait().unwrap().code(), Some(3));
}

#[test]
fn commands_get_the_images_environment_directory_and_user() {
    let host = Guests(Host::start());
    host.shell(
        r#"mkdir -p box.root/{.coppice,etc,app/sub} && cd box.root
        echo '{"env": ["PATH=/bin", "A=é\"1", "B=2"], "working_dir": "/app", "user": "app"}' \
            > .coppice/image.json
        echo 'app:x:1000:100::/home/app:/bin/sh' > etc/passwd
        printf 'users:x:100:\nextra:x:7:other,app\n' > etc/group"#,
    );
    host.import_busybox("box", &[]);
    host.boot("box", &["--memory", "160M"]);
    let script = "echo $PWD $PATH $A $B $HOME $(id -u) $(id -G) > /dev/stdout";
    let run = |options: &[&str]| {
        host.run(&[&["vm", "exec", "box"], options, &["--", "sh", "-c", script]].concat())
    };
    assert_eq!(run(&[]), "/app /bin é\"1 2 /home/app 1000 100 7\n");
    assert_eq!(run(&["-w", "sub", "-e", "B=3", "-u", "5:extra"]), "/app/sub /bin é\"1 3 / 5 7\n");
    assert_eq!(run(&["-w", "/", "-u", "root"]), "/ /bin é\"1 2 /root 0 0\n");
    let failed =
        support::output(&mut host.command(&["vm", "exec", "box", "-u", "nope", "--", "id"]));
    assert_eq!(failed.status.code(), Some(126));
    assert_contains(&String::from_utf8_lossy(&failed.stderr), "no user nope");
}
