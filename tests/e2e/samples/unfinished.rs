//! What lasts only a moment in a running host, and a paused guest with two pages of memory.

use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use coppice_device::{BlockDevice, Write};
use coppice_engine::{EmbeddedOptions, Engine};
use coppice_vm::{Accelerator, Machine, Store};

use crate::support::{Host, MIB, noise};

const PAGES: usize = 8192;
const DEVICES: &[u8] = b"the state of the devices";

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

async fn open(data: &Path) -> Engine {
    let options =
        EmbeddedOptions { memory_bytes: 64 * MIB, cache_bytes: 0, master_key: None, cold: None };
    Engine::open_embedded(data, options).await.unwrap()
}

fn blank_memory() -> Arc<std::fs::File> {
    let memory = tempfile::tempfile().unwrap();
    memory.set_len(2 * MIB).unwrap();
    Arc::new(memory)
}

/// The engine runs only while it is waited for, so it ends as if it had been killed.
pub fn write(data: &Path) {
    let runtime = runtime();
    let unfinished = runtime.block_on(async {
        let (engine, name) = (open(data).await, "paused".parse().unwrap());
        let volume_id = engine.create(&name, MIB).await.unwrap().volume_id;
        let (attachment, disk) = engine.attach(&name.head(), "guest", false).await.unwrap();
        let machine = Machine {
            cpus: 1,
            memory_bytes: 2 * MIB,
            accelerator: Accelerator::Tcg,
            kernel: "vmlinuz".into(),
            mounts: Vec::new(),
        };
        let (store, memory) = (Store(disk.annex()), blank_memory());
        memory.write_all_at(&noise(5, PAGES), MIB).unwrap();
        store
            .seal(&store.save(volume_id, &machine, DEVICES, &memory).await.unwrap())
            .await
            .unwrap();
        engine.detach(&attachment).await.unwrap();
        engine.usage(&name.head()).await.unwrap();

        let pinned = engine.pin(&name.head()).await.unwrap();
        let staged = engine.stage(&"staged".parse().unwrap(), MIB).await.unwrap();
        let name = "unfolded".parse().unwrap();
        engine.create(&name, 4096).await.unwrap();
        let (_, disk) =
            engine.attach(&name.head(), "nbd:/nowhere/unfolded.nbd", false).await.unwrap();
        disk.write(&[Write { offset: 0, data: &[1; 4096] }]).await.unwrap();
        engine.checkpoint(&name, &"pending".parse().unwrap()).await.unwrap();
        disk.write(&[Write { offset: 0, data: &[2; 4096] }]).await.unwrap();
        disk.flush().await.unwrap();
        (engine, pinned, staged, disk)
    });
    drop((runtime, unfinished));
}

pub fn check(host: &Host) {
    assert_eq!(host.contents("unfolded@pending"), [1; 4096]);
    assert_eq!(host.contents("unfolded"), [2; 4096]);
    assert!(!host.names().contains(&"staged".to_owned()));
    assert_eq!(host.json(&["vm", "list", "--all"])[0]["volume"], "paused");
}

/// The host must have stopped.
pub fn check_guest(data: &Path) {
    runtime().block_on(async {
        let engine = open(data).await;
        let pinned = engine.pin(&"paused".parse().unwrap()).await.unwrap();
        let (store, memory) = (Store(pinned.device().annex()), blank_memory());
        let saved = store.find().await.unwrap().unwrap();
        assert_eq!((saved.machine.cpus, saved.machine.memory_bytes), (1, 2 * MIB));
        assert_eq!(store.load(&saved, &memory).await.unwrap(), DEVICES);
        let mut pages = vec![0; PAGES];
        memory.read_exact_at(&mut pages, MIB).unwrap();
        assert!(pages == noise(5, PAGES));
    });
}
