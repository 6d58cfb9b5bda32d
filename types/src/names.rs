use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use utoipa::openapi::{ObjectBuilder, RefOr, Schema, Type};
use utoipa::{PartialSchema, ToSchema};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NameError {
    #[error(
        "{0:?} is not a volume name: use 3 to 63 lowercase letters and digits, with single hyphens \
         between them"
    )]
    Volume(String),
    #[error("{0:?} is not a volume name: S3 reserves it as a bucket name")]
    Reserved(String),
    #[error(
        "{0:?} is not a checkpoint label: use 1 to 63 letters, digits, dots, hyphens and \
         underscores, starting with a letter or digit"
    )]
    Label(String),
}

const LENGTH_MAX: usize = 63;

/// A valid S3 bucket name without dots or `--`, of 3 to 63 characters.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct VolumeName(String);

/// The name of a checkpoint within its volume.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Label(pub(crate) String);

/// `VOL` or `VOL@LABEL`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Reference {
    pub volume: VolumeName,
    pub label: Option<Label>,
}

impl FromStr for VolumeName {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        let is_word = |word: &str| {
            !word.is_empty() && word.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit())
        };
        if !(3..=LENGTH_MAX).contains(&text.len()) || !text.split('-').all(is_word) {
            return Err(NameError::Volume(text.to_owned()));
        }
        if text.starts_with("sthree-")
            || text.starts_with("amzn-s3-demo-")
            || text.ends_with("-s3alias")
        {
            return Err(NameError::Reserved(text.to_owned()));
        }
        Ok(Self(text.to_owned()))
    }
}

impl FromStr for Label {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        let valid = text.len() <= LENGTH_MAX
            && text.starts_with(|first: char| first.is_ascii_alphanumeric())
            && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
        if valid { Ok(Self(text.to_owned())) } else { Err(NameError::Label(text.to_owned())) }
    }
}

impl FromStr for Reference {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        Ok(match text.split_once('@') {
            Some((volume, label)) => volume.parse::<VolumeName>()?.at(&label.parse()?),
            None => text.parse::<VolumeName>()?.head(),
        })
    }
}

impl VolumeName {
    /// The volume as it is now.
    pub fn head(&self) -> Reference {
        Reference { volume: self.clone(), label: None }
    }

    pub fn at(&self, label: &Label) -> Reference {
        Reference { volume: self.clone(), label: Some(label.clone()) }
    }
}

impl Label {
    /// For the state that a restore leaves behind.
    pub fn before_restore(number: u64) -> Self {
        Self(format!("before-restore-{number}"))
    }
}

impl Reference {
    /// What a message calls it.
    pub fn noun(&self) -> &'static str {
        if self.label.is_some() { "checkpoint" } else { "volume" }
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.label {
            Some(label) => formatter.pad(&format!("{}@{label}", self.volume)),
            None => self.volume.fmt(formatter),
        }
    }
}

macro_rules! convert_as_text {
    ($($name:ident),*) => {$(
        impl TryFrom<String> for $name {
            type Error = NameError;

            fn try_from(text: String) -> Result<Self, NameError> {
                text.parse()
            }
        }

        impl From<$name> for String {
            fn from(name: $name) -> Self {
                name.to_string()
            }
        }
    )*};
}
convert_as_text!(VolumeName, Label, Reference);

macro_rules! wrap_text {
    ($($name:ident),*) => {$(
        impl $name {
 pub fn as_str(&self) -> &str { &self.0 }
 }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.pad(&self.0)
            }
        }
    )*};
}
wrap_text!(VolumeName, Label);

macro_rules! schema_as_text {
    ($name:ident, $pattern:literal, $example:literal, $about:literal) => {
        impl PartialSchema for $name {
            fn schema() -> RefOr<Schema> {
                let text = ObjectBuilder::new().schema_type(Type::String).pattern(Some($pattern));
                text.description(Some($about)).examples([$example]).into()
            }
        }

        impl ToSchema for $name {}
    };
}
schema_as_text!(
    VolumeName,
    "^[a-z0-9][a-z0-9-]{1,61}[a-z0-9]$",
    "job-1",
    "A valid S3 bucket name without dots or `--`."
);
schema_as_text!(Label, "^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$", "clean", "A checkpoint's label.");
schema_as_text!(
    Reference,
    "^[a-z0-9-]{3,63}(@[A-Za-z0-9._-]{1,63})?$",
    "job-1@clean",
    "A volume as `VOL`, or a checkpoint as `VOL@LABEL`."
);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_read_back_as_typed() {
        for text in ["abc", "a-b-3", "abc@v1.0", "abc@Before_Upgrade", &"a".repeat(63)] {
            assert_eq!(text.parse::<Reference>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn names_that_s3_or_a_path_would_trip_over_are_refused() {
        let long = "a".repeat(64);
        let volumes =
            ["", "ab", "Abc", "a.bc", "a--b", "-ab", "ab-", "a/b", "äbc", "x-s3alias", &long];
        let checkpoints = ["abc@", "@abc", "abc@..", "abc@a/b", "abc@a@b", "abc@a b"];
        for text in volumes.into_iter().chain(checkpoints) {
            assert!(text.parse::<Reference>().is_err(), "{text:?}");
        }
    }
}
