//! Whom a family's rate holds back, and whom it does not.

use std::thread;

use super::{Service, connect, rest_of};
use crate::support::{self, MIB, NbdCommand, assert_contains};

#[test]
fn preflights_spend_nothing_of_the_rate() {
    let service = Service::start(&[]);
    service.shell("$COPPICE create vol --files; $COPPICE limit vol --ops 1");
    let preflight = "OPTIONS /vol/key HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\
                     origin: http://a.example\r\naccess-control-request-method: GET\r\n\r\n";
    // If they were counted, the last would wait for far longer than the test's patience.
    let crowd = Vec::from_iter((0..400).map(|_| connect(service.s3, preflight.as_bytes())));
    for mut stream in crowd.into_iter().rev() {
        assert_contains(&rest_of(&mut stream), "AccessForbidden");
    }
    assert_eq!(service.s3(&service.issue(&["vol"]), "PUT /vol/key", b"x").0, 200);
}

#[test]
fn families_that_wait_for_their_rates_leave_buffers_for_the_rest() {
    let service = Service::start(&["--memory=64M"]);
    let _slow = ["one", "two", "three", "four", "five"].map(|name| {
        let mut disk = service.create(name, "1G");
        service.run(&["limit", name, "--ops=1"]);
        // The flushes take minutes, and the read waits behind them with all the buffers that it gets.
        (0..200).for_each(|cookie| disk.send(NbdCommand::Flush, cookie, 0, 0, b"").unwrap());
        disk.send(NbdCommand::Read, 200, 0, 32 * MIB, b"").unwrap();
        disk
    });
    assert_eq!(service.create("free", "1G").read(0, 1 << 20).unwrap().len(), 1 << 20);
}

#[test]
fn what_waits_for_a_rate_ends_with_its_token() {
    const WRITERS: usize = 16;
    let service = Service::start(&[]);
    service.run(&["create", "vol", "--files"]);
    let token = service.issue(&["vol"]);
    service.run(&["limit", "vol", "--ops=1"]);
    let (service, token) = (&service, &token);
    let statuses = thread::scope(|scope| {
        let put = |key| scope.spawn(move || service.s3(token, &format!("PUT /vol/{key}"), b"x").0);
        let writers = Vec::from_iter((0..WRITERS).map(put));
        let ended = || writers.iter().filter(|writer| writer.is_finished()).count();
        support::wait_until("the rate is spent", || ended() >= 3);
        service.revoke(token);
        Vec::from_iter(writers.into_iter().map(|writer| writer.join().unwrap()))
    });
    let stored = statuses.iter().filter(|status| **status == 200).count();
    assert!(statuses.contains(&403), "{statuses:?}");
    let listing = service.s3(&service.issue(&["vol"]), "GET /vol", b"").1;
    assert_eq!(listing.matches("<Key>").count(), stored);
}
