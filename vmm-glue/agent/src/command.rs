use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

/// A program to run in the guest. No field may hold a NUL byte, as on any command line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Command {
    pub directory: OsString,
    /// `NAME=VALUE` entries.
    pub environment: Vec<OsString>,
    /// The program, then its arguments.
    pub arguments: Vec<OsString>,
}

impl Command {
    /// The directory, the environment, an empty field and the arguments, joined by NUL bytes.
    pub fn encode(&self) -> Vec<u8> {
        let mut fields = vec![self.directory.as_bytes()];
        fields.extend(self.environment.iter().map(|entry| entry.as_bytes()));
        fields.push(b"");
        fields.extend(self.arguments.iter().map(|argument| argument.as_bytes()));
        fields.join(&0)
    }

    pub fn decode(payload: &[u8]) -> Self {
        let mut fields = payload.split(|byte| *byte == 0).map(|f| OsStr::from_bytes(f).to_owned());
        Self {
            directory: fields.next().unwrap_or_default(),
            environment: fields.by_ref().take_while(|entry| !entry.is_empty()).collect(),
            arguments: fields.collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn empty_and_non_utf8_arguments_survive() {
        let arguments = [&b"echo"[..], b"", b"\xff \n", b""].map(|a| OsStr::from_bytes(a).into());
        for environment in [vec![], vec!["A=".into(), "B=c=d".into()]] {
            let command =
                Command { directory: "/".into(), environment, arguments: arguments.to_vec() };
            assert_eq!(Command::decode(&command.encode()), command);
        }
    }
}
