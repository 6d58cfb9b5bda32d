use coppice_agent::{Command, IMAGE_FILE};
use serde::Deserialize;

/// What the image that a root came from wants for its commands.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Image {
    env: Vec<String>,
    working_dir: String,
    user: String,
}

impl Image {
    /// The file is the guest's to change, and a broken one must not lock its owner out.
    pub fn parse(json: &[u8]) -> Self {
        if json.is_empty() {
            return Self::default();
        }
        let image = serde_json::from_slice::<Self>(json).unwrap_or_else(|error| {
            tracing::warn!(%error, "ignoring a sandbox's {IMAGE_FILE}");
            Self::default()
        });
        let is_text = |field: &String| !field.contains('\0');
        let is_variable = |entry: &String| entry.find('=').is_some_and(|at| at > 0);
        Self {
            env: image.env.into_iter().filter(is_text).filter(is_variable).collect(),
            working_dir: Some(image.working_dir).filter(is_text).unwrap_or_default(),
            user: Some(image.user).filter(is_text).unwrap_or_default(),
        }
    }

    /// Fills in what `command` leaves open. A relative directory starts at the image's.
    pub fn complete(&self, mut command: Command) -> Command {
        command.environment.splice(..0, self.env.iter().map(Into::into));
        command.directory = std::path::Path::new(&self.working_dir).join(command.directory).into();
        if command.user.is_empty() {
            command.user = self.user.clone().into();
        }
        command
    }
}
