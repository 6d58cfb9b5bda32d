//! Counts this process's threads and descriptors, so it is the only test in its binary.
#![cfg(test)]

use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::Duration;

use coppice_device::MemoryDevice;
use coppice_runtime::Budget;
use coppice_vhost_client::{Client, Options};
use coppice_vhost_user::Server;

/// Our threads, all descriptors, and mappings of shared memory.
fn resources() -> [usize; 3] {
    let is_ours = |name: &String| name.starts_with("vhost-user") || name.starts_with("virtio");
    let tasks = std::fs::read_dir("/proc/self/task").unwrap();
    let names = tasks.flat_map(|task| std::fs::read_to_string(task?.path().join("comm")));
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let descriptors = std::fs::read_dir("/proc/self/fd").unwrap().count();
    [names.filter(is_ours).count(), descriptors, maps.matches("memfd:").count()]
}

#[test]
fn an_idle_attachment_holds_only_its_socket_however_many_front_ends_it_has_had() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("socket");
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let _runtime = runtime.enter();
    let idle = [0, resources()[1] + 1, 0];
    let device = Arc::new(MemoryDevice::new(vec![0; 4096], false));
    let listener = UnixListener::bind(&path).unwrap();
    let _server = Server::start(listener, "disk", device, Budget::new(1 << 20)).unwrap();
    assert_eq!(resources(), idle);

    for round in 0..50 {
        let mut client =
            Client::connect(&path, Options { queues: 3, ..Options::default() }).unwrap();
        client.queues[2].write(0, &[round; 512]).unwrap();
        assert!(resources()[0] >= 2);
        if round % 2 == 0 {
            client.queues[1].ring.offer(u16::MAX).unwrap();
            assert!(client.queues[1].wait().is_err());
        }
    }
    for _ in (0..3000).take_while(|_| resources() != idle) {
        std::thread::sleep(Duration::from_millis(10));
    }
    assert_eq!(resources(), idle);
}
