use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use coppice_poll::{PollFd, PollFlags, Poller};

#[test]
fn no_wake_is_lost_between_two_threads() {
    let turn = AtomicU32::new(0);
    let pollers = [Poller::new().unwrap(), Poller::new().unwrap()];
    let others = [pollers[1].waker(), pollers[0].waker()];
    std::thread::scope(|scope| {
        for (side, (mut poller, other)) in (0..).zip(pollers.into_iter().zip(others)) {
            let turn = &turn;
            scope.spawn(move || {
                for round in 0..500 {
                    while turn.load(Ordering::SeqCst) != 2 * round + side {
                        poller.wait(&mut [], None).unwrap();
                    }
                    turn.fetch_add(1, Ordering::SeqCst);
                    other.wake_by_ref();
                }
            });
        }
    });
    assert_eq!(turn.into_inner(), 1000);
}

#[test]
fn a_descriptor_an_earlier_wake_and_a_timeout_each_end_a_sleep() {
    let poller = Poller::new().unwrap();
    let (mut sender, receiver) = UnixStream::pair().unwrap();
    let descriptors = [PollFd::new(&receiver, PollFlags::IN)];
    poller.sleep(&descriptors, Some(Duration::from_millis(1))).unwrap();

    poller.waker().wake();
    poller.sleep(&descriptors, None).unwrap();
    assert!(!poller.take_wake());

    sender.write_all(b"x").unwrap();
    poller.sleep(&descriptors, None).unwrap();
}
