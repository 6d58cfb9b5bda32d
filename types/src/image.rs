//! How a container image is named.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Label;

const LABEL_PREFIX: &str = "image-";
/// 160 bits, which nobody can make two images agree in.
const LABEL_DIGITS: usize = 40;
const ID_DIGITS: usize = 64;

/// The SHA-256 of an image's configuration, which its importer has checked the content against.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(try_from = "String")]
#[schema(pattern = "^[0-9a-f]{64}$")]
pub struct ImageId(String);

fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

impl TryFrom<String> for ImageId {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        is_hex(&text, ID_DIGITS).then_some(Self(text)).ok_or("give 64 lowercase hexadecimal digits")
    }
}

impl ImageId {
    /// Of the checkpoint that marks a volume as holding this image.
    pub fn label(&self) -> Label {
        Label(format!("{LABEL_PREFIX}{}", &self.0[..LABEL_DIGITS]))
    }
}

impl Label {
    /// Whoever could make such a checkpoint could pass off any data as an image.
    pub fn marks_image(&self) -> bool {
        self.0.strip_prefix(LABEL_PREFIX).is_some_and(|rest| is_hex(rest, LABEL_DIGITS))
    }
}
