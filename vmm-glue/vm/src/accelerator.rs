use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use coppice_agent::PROBE_REPLY;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::error::failed_to;
use crate::{Accelerator, Error, Machine, memory, qemu};

const FORMAT_VERSION: u32 = 1;
const PROBE_WAIT: Duration = Duration::from_secs(5);

/// Finds out whether KVM works by booting a kernel with it: under some hypervisors /dev/kvm opens
/// and guests then hang.
pub struct KvmProbe {
    answer_file: Mutex<PathBuf>,
}

/// An answer holds for one guest kernel, until the host reboots.
#[derive(PartialEq, Serialize, Deserialize)]
struct Question {
    version: u32,
    host_boot_id: String,
    kernel: PathBuf,
}

impl KvmProbe {
    pub fn remembering_in(answer_file: PathBuf) -> Self {
        Self { answer_file: answer_file.into() }
    }

    /// `folder` holds the initramfs.
    pub(crate) async fn best(&self, folder: &Path, kernel: &Path) -> Result<Accelerator, Error> {
        if fs::File::options().read(true).write(true).open("/dev/kvm").is_err() {
            return Ok(Accelerator::Tcg);
        }
        let host_boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id")
            .map_err(failed_to("read the host's boot id"))?;
        let question = Question { version: FORMAT_VERSION, host_boot_id, kernel: kernel.into() };
        let answer_file = self.answer_file.lock().await;
        let stored = fs::read(&*answer_file).unwrap_or_default();
        if let Ok((asked, answer)) = serde_json::from_slice::<(Question, Accelerator)>(&stored)
            && asked == question
        {
            return Ok(answer);
        }
        let works = boots_with_kvm(folder, kernel).await?;
        let answer = if works { Accelerator::Kvm } else { Accelerator::Tcg };
        serde_json::to_vec(&(question, answer))
            .map_err(Into::into)
            .and_then(|json| fs::write(&*answer_file, json))
            .map_err(failed_to(format!("write {}", answer_file.display())))?;
        Ok(answer)
    }
}

async fn boots_with_kvm(folder: &Path, kernel: &Path) -> Result<bool, Error> {
    let accelerator = Accelerator::Kvm;
    let machine = Machine {
        cpus: 1,
        memory_bytes: 256 << 20,
        accelerator,
        kernel: kernel.into(),
        mounts: Vec::new(),
    };
    let memory = memory::create(machine.memory_bytes)?;
    let (mut child, console) = qemu::spawn(qemu::probe(folder, &machine), &memory)?;
    if timeout(PROBE_WAIT, child.wait()).await.is_err() {
        child.kill().await.map_err(failed_to("end the KVM probe"))?;
    }
    Ok(console.last_words().await.contains(PROBE_REPLY))
}
