//! What to tell each VMM so that it uses an attachment as a disk, and passes flushes on.

use std::fmt;

use serde::Serialize;
use serde_json::{Value, json};

use super::CliError;
use crate::api::{Attachment, Protocol};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Vmm {
    Firecracker,
    CloudHypervisor,
    Qemu,
}

/// Each is absent if that VMM cannot use the attachment.
#[derive(Serialize)]
pub struct Drives {
    /// The body of `PUT /drives/ID`, or an item of `drives` in a configuration file.
    firecracker: Option<Value>,
    /// Arguments.
    cloud_hypervisor: Option<Vec<String>>,
    qemu: Option<Vec<String>>,
}

/// What `attach` prints.
#[derive(Serialize)]
pub struct Attached {
    #[serde(flatten)]
    attachment: Attachment,
    drives: Drives,
}

impl Vmm {
    const ALL: [(Self, &str); 3] = [
        (Self::Firecracker, "Firecracker"),
        (Self::CloudHypervisor, "Cloud Hypervisor"),
        (Self::Qemu, "QEMU"),
    ];
}

impl Drives {
    pub fn new(reference: &str, protocol: Protocol, path: &str, read_only: bool) -> Self {
        // Firecracker takes only letters, digits and underscores, and QEMU a letter first.
        let id = format!("disk_{}", reference.replace(|it: char| !it.is_ascii_alphanumeric(), "_"));
        Self {
            firecracker: firecracker(&id, protocol, path, read_only),
            cloud_hypervisor: cloud_hypervisor(protocol, path, read_only),
            qemu: qemu(&id, protocol, path, read_only),
        }
    }

    /// JSON, or words as a shell takes them.
    pub fn text(&self, vmm: Vmm) -> Result<String, CliError> {
        let line = |words: &Vec<String>| shlex::try_join(words.iter().map(String::as_str)).ok();
        let text = match vmm {
            Vmm::Firecracker => self.firecracker.as_ref().map(Value::to_string),
            Vmm::CloudHypervisor => self.cloud_hypervisor.as_ref().and_then(line),
            Vmm::Qemu => self.qemu.as_ref().and_then(line),
        };
        text.ok_or(CliError::NoDrive)
    }
}

fn firecracker(id: &str, protocol: Protocol, path: &str, read_only: bool) -> Option<Value> {
    // Its default cache type drops flushes.
    let mut drive = json!({"drive_id": id, "is_root_device": true, "cache_type": "Writeback"});
    match protocol {
        Protocol::File => {
            (drive["path_on_host"], drive["is_read_only"]) = (path.into(), read_only.into());
        }
        // It refuses `is_read_only` here, and learns that from the device.
        Protocol::VhostUser => drive["socket"] = path.into(),
        Protocol::Nbd | Protocol::NbdTcp => return None,
    }
    Some(drive)
}

fn cloud_hypervisor(protocol: Protocol, path: &str, read_only: bool) -> Option<Vec<String>> {
    // Its options have no way to write these.
    if path.contains(['"', '[', ']']) || path.ends_with(char::is_whitespace) {
        return None;
    }
    let path = if path.contains(',') { format!("\"{path}\"") } else { path.to_owned() };
    let disk = match protocol {
        // A format that is guessed is one that the guest can choose.
        Protocol::File => format!("path={path},image_type=raw,readonly={}", on_or_off(read_only)),
        Protocol::VhostUser => format!("vhost_user=on,socket={path}"),
        Protocol::Nbd | Protocol::NbdTcp => return None,
    };
    Some(vec!["--disk".into(), disk])
}

fn qemu(id: &str, protocol: Protocol, path: &str, read_only: bool) -> Option<Vec<String>> {
    let path = path.replace(',', ",,");
    let drive = |file: String| {
        let common = "if=none,format=raw,cache=writeback,discard=unmap";
        let drive = format!("id={id},{common},readonly={},{file}", on_or_off(read_only));
        ("-drive", drive, format!("virtio-blk-pci,drive={id}"))
    };
    let (option, back_end, device) = match protocol {
        Protocol::File => drive(format!("file.driver=file,file.filename={path}")),
        Protocol::Nbd => drive(format!(
            "file.driver=nbd,file.reconnect-delay=60,file.server.type=unix,file.server.path={path}"
        )),
        Protocol::VhostUser => (
            "-chardev",
            format!("socket,id={id},reconnect-ms=100,path={path}"),
            format!("vhost-user-blk-pci,chardev={id}"),
        ),
        Protocol::NbdTcp => return None,
    };
    Some(vec![option.into(), back_end, "-device".into(), device])
}

fn on_or_off(is_on: bool) -> &'static str {
    if is_on { "on" } else { "off" }
}

impl Attached {
    pub fn new(attachment: Attachment) -> Self {
        let Attachment { reference, protocol, socket, read_only, .. } = &attachment;
        let path = socket.to_string_lossy();
        Self {
            drives: Drives::new(&reference.to_string(), *protocol, &path, *read_only),
            attachment,
        }
    }

    pub fn text(&self, only: Option<Vmm>) -> Result<String, CliError> {
        only.map_or_else(|| Ok(self.to_string()), |vmm| self.drives.text(vmm))
    }
}

impl fmt::Display for Attached {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = super::report::attachment(&self.attachment);
        write!(formatter, "attached {} at {place}", self.attachment.reference)?;
        for (vmm, name) in Vmm::ALL {
            if let Ok(text) = self.drives.text(vmm) {
                write!(formatter, "\n  {name}: {text}")?;
            }
        }
        if self.attachment.protocol == Protocol::VhostUser {
            formatter.write_str("\n  Cloud Hypervisor and QEMU must share the guest's memory.")?;
        }
        Ok(())
    }
}
