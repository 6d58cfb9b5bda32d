//! What a host and the agent inside its sandbox agree on. The agent itself is in `src/init`.

mod command;
pub mod files;
mod frame;
mod wake;

pub use command::{Command, Window};
pub use frame::{Frame, HEADER_BYTES, Header, Kind, PAYLOAD_BYTES_MAX, RESET_BYTES};
pub use wake::{SEED_BYTES, Wake};

/// The name of the virtio-serial port that carries the frames.
pub const PORT_NAME: &str = "coppice.agent";
/// The initramfs folder whose files the agent loads as kernel modules, in name order.
pub const MODULES_FOLDER: &str = "modules";
/// Where a root that was imported from an image keeps the defaults of its commands.
pub const IMAGE_FILE: &str = "/.coppice/image.json";
/// A kernel parameter. Given it, the agent prints [`PROBE_REPLY`] and ends the machine.
pub const PROBE_PARAMETER: &str = "COPPICE_PROBE";
pub const PROBE_REPLY: &str = "coppice-agent reached user space";

/// The most that one frame of a command's streams carries.
pub const CHUNK_BYTES: usize = 32 * 1024;
/// How many stream frames may be on their way in each direction of a command before a
/// [`Kind::Credit`] comes back. So a stalled command never blocks the port for the others.
pub const WINDOW_FRAMES: usize = 8;
