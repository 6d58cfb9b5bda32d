//! The client against a back end that is not ours.

use std::process::{Child, Command};
use std::time::Duration;

use coppice_vhost_client::{Client, Error, Options, Request, Status};

struct Daemon(Child);

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn drives_qemu_storage_daemon() {
    let directory = tempfile::tempdir().unwrap();
    let path = |name| directory.path().join(name);
    std::fs::write(path("disk"), vec![0; 1 << 20]).unwrap();
    let export = "vhost-user-blk,id=e,node-name=d,writable=on,num-queues=2,\
                  addr.type=unix,addr.path=socket";
    let daemon = Command::new("qemu-storage-daemon")
        .args(["--blockdev", "file,node-name=d,filename=disk,discard=unmap"])
        .args(["--export", export, "--pidfile", "ready"])
        .current_dir(&directory)
        .spawn();
    let _daemon = Daemon(daemon.expect("qemu-storage-daemon is installed"));
    for _ in (0..3000).take_while(|_| !path("ready").exists()) {
        std::thread::sleep(Duration::from_millis(10));
    }

    let options = Options { queues: 2, ..Options::default() };
    let mut client = Client::connect(path("socket"), options).unwrap();
    assert_eq!(client.size_bytes().unwrap(), 1 << 20);
    let [first, second] = &mut client.queues[..] else { panic!("two queues") };
    let mut expected = Vec::new();
    for slot in 0..32 {
        let data = [slot as u8 + 1; 4096];
        expected.extend(data);
        first.fill_buffer(slot, &data).unwrap();
        first.submit(slot, Request::Write { offset: slot as u64 * 4096, length: 4096 }).unwrap();
    }
    while first.outstanding() > 0 {
        assert!(first.wait().unwrap().iter().all(|done| done.status == Status::Ok));
    }
    second.run(Request::WriteZeroes { offset: 4096, length: 8192 }).unwrap();
    expected[4096..12288].fill(0);
    second.run(Request::Discard { offset: 1 << 19, length: 4096 }).unwrap();
    second.run(Request::Flush).unwrap();
    assert_eq!(second.read(0, expected.len()).unwrap(), expected);
    assert!(matches!(second.read(1 << 20, 512), Err(Error::Failed(Status::IoError))));
}
