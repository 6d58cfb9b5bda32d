use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::sync::{Mutex, MutexGuard};

use coppice_agent::Frame;

use crate::{lock, sys};

/// A virtio-serial port to the host.
pub struct Port {
    file: File,
    sending: Mutex<()>,
}

impl Port {
    pub fn open(name: &str) -> io::Result<Self> {
        for entry in fs::read_dir("/sys/class/virtio-ports")? {
            let entry = entry?;
            if fs::read_to_string(entry.path().join("name"))?.trim_end() == name {
                let path = Path::new("/dev").join(entry.file_name());
                let file = File::options().read(true).write(true).open(path)?;
                return Ok(Self { file, sending: Mutex::new(()) });
            }
        }
        Err(io::ErrorKind::NotFound.into())
    }

    /// Sends a whole frame, but fails if nobody is connected.
    pub fn send_unless_closed(&self, frame: &Frame) -> io::Result<()> {
        let (bytes, _sending) = (frame.encode(), lock(&self.sending));
        let mut rest = bytes.as_slice();
        while !rest.is_empty() {
            sys::wait_writable(&self.file)?;
            rest = &rest[self.file().write(rest)?..];
        }
        Ok(())
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// Sends a whole frame. It waits while no host is connected.
    pub fn send(&self, frame: &Frame) {
        drop(self.send_and_hold(frame));
    }

    /// The same, but no other frame is sent until the result is dropped.
    pub fn send_and_hold(&self, frame: &Frame) -> MutexGuard<'_, ()> {
        let bytes = frame.encode();
        let sending = lock(&self.sending);
        // A frame cut short makes the host drop the connection and greet again.
        if let Err(error) = self.file().write_all(&bytes) {
            eprintln!("cannot write to the host: {error}");
        }
        sending
    }
}
