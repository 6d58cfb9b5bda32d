//! MicroVM sandboxes.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Accelerator {
    Kvm,
    /// QEMU's emulator.
    Tcg,
}

/// What a user asks of a new sandbox.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[schema(as = SandboxSettings)]
pub struct Settings {
    pub cpus: u64,
    /// Rounded up to whole MiB.
    pub memory_bytes: u64,
    /// By default, KVM where it works.
    pub accelerator: Option<Accelerator>,
    /// By default, the newest suitable one in /boot.
    #[schema(value_type = Option<String>)]
    pub kernel: Option<PathBuf>,
    /// By default, /lib/modules/VERSION for a kernel named vmlinuz-VERSION.
    #[schema(value_type = Option<String>)]
    pub kernel_modules: Option<PathBuf>,
    /// Modules to load beside those that every sandbox needs.
    pub modules: Vec<String>,
    /// Mounted in this order.
    pub mounts: Vec<Mount>,
}

/// What a sandbox was given.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Machine {
    pub cpus: u64,
    pub memory_bytes: u64,
    pub accelerator: Accelerator,
    #[schema(value_type = String)]
    pub kernel: PathBuf,
    #[serde(default)]
    pub mounts: Vec<Mount>,
}

/// A file volume in a guest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = SandboxMount)]
pub struct Mount {
    /// A file volume or checkpoint, as `coppice mount` takes it.
    pub source: String,
    /// In the guest.
    pub path: String,
    #[serde(default)]
    pub read_only: bool,
    /// If it is given, no other volume of that name is taken.
    pub volume_id: Option<u64>,
}

impl fmt::Display for Accelerator {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Kvm => "kvm",
            Self::Tcg => "tcg",
        })
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            cpus: 1,
            memory_bytes: 512 << 20,
            accelerator: None,
            kernel: None,
            kernel_modules: None,
            modules: Vec::new(),
            mounts: Vec::new(),
        }
    }
}
