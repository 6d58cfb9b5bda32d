use std::fmt;
use std::str::FromStr;

use serde::Deserialize;

use super::ContainerError;

/// What an image runs on. A part that is empty is not known, and fits anything.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct Platform {
    #[serde(default)]
    os: String,
    #[serde(default)]
    architecture: String,
    #[serde(default)]
    variant: String,
}

impl Platform {
    pub(super) fn fits(&self, other: &Self) -> bool {
        let agree = |one: &str, other: &str| one == other || one.is_empty() || other.is_empty();
        agree(&self.os, &other.os)
            && agree(go_name(&self.architecture), go_name(&other.architecture))
            && agree(&self.variant, &other.variant)
    }

    /// Of several that fit, the lowest is best: the very variant, or else the least demanding.
    pub(super) fn rank(&self, wanted: &Self) -> (bool, String) {
        (self.variant != wanted.variant, self.variant.clone())
    }

    pub(super) fn missing_among<'a>(&self, all: impl Iterator<Item = &'a Self>) -> ContainerError {
        // That is how attestations are listed.
        let offered = all.filter(|other| other.os != "unknown").map(Self::to_string).collect();
        ContainerError::OtherPlatform { wanted: self.to_string(), offered }
    }
}

/// Images name architectures as Go does.
fn go_name(architecture: &str) -> &str {
    match architecture {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

/// This machine's.
impl Default for Platform {
    fn default() -> Self {
        let architecture = go_name(std::env::consts::ARCH).into();
        Self { os: "linux".into(), architecture, variant: String::new() }
    }
}

impl FromStr for Platform {
    type Err = ContainerError;

    fn from_str(text: &str) -> Result<Self, ContainerError> {
        let lowered = text.trim().to_lowercase();
        let (os, architecture, variant) = match Vec::from_iter(lowered.split('/'))[..] {
            [architecture] => ("linux", architecture, ""),
            [os, architecture] => (os, architecture, ""),
            [os, architecture, variant] => (os, architecture, variant),
            _ => ("", "", ""),
        };
        if os.is_empty() || architecture.is_empty() {
            return Err(ContainerError::NoPlatform(text.to_owned()));
        }
        Ok(Self { os: os.into(), architecture: architecture.into(), variant: variant.into() })
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { os, architecture, variant } = self;
        formatter.write_str(format!("{os}/{architecture}/{variant}").trim_end_matches('/'))
    }
}
