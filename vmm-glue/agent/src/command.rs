use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

const USER: &[u8] = b"=user=";
const TERMINAL: &[u8] = b"=terminal=";

/// A program to run in the guest. No field may hold a NUL byte, as on any command line.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Command {
    /// Empty for the image's, or else the root.
    pub directory: OsString,
    /// `NAME=VALUE` entries. The last one of a name counts.
    pub environment: Vec<OsString>,
    /// `USER` or `USER:GROUP`, by name or number. Empty for the image's, or else root.
    pub user: OsString,
    /// With a terminal, all output comes as standard output.
    pub terminal: Option<Window>,
    /// The program, then its arguments.
    pub arguments: Vec<OsString>,
}

/// The size of a terminal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    pub columns: u16,
    pub rows: u16,
}

impl Window {
    pub fn encode(self) -> Vec<u8> {
        format!("{}x{}", self.columns, self.rows).into_bytes()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (columns, rows) = str::from_utf8(bytes).ok()?.split_once('x')?;
        Some(Self { columns: columns.parse().ok()?, rows: rows.parse().ok()? })
    }
}

impl Command {
    /// The directory, the options, the environment, an empty field and the arguments, joined by
    /// NUL bytes. An option starts with `=`, as no variable can.
    pub fn encode(&self) -> Vec<u8> {
        let user = [USER, self.user.as_bytes()].concat();
        let terminal = self.terminal.map(|window| [TERMINAL, &window.encode()].concat());
        let mut fields = vec![self.directory.as_bytes(), &user];
        fields.extend(terminal.as_deref());
        fields.extend(self.environment.iter().map(|entry| entry.as_bytes()));
        fields.push(b"");
        fields.extend(self.arguments.iter().map(|argument| argument.as_bytes()));
        fields.join(&0)
    }

    pub fn decode(payload: &[u8]) -> Self {
        let text = |field: &[u8]| OsStr::from_bytes(field).to_owned();
        let mut fields = payload.split(|byte| *byte == 0);
        let mut command =
            Self { directory: fields.next().map(text).unwrap_or_default(), ..Self::default() };
        for field in fields.by_ref().take_while(|field| !field.is_empty()) {
            if let Some(user) = field.strip_prefix(USER) {
                command.user = text(user);
            } else if let Some(window) = field.strip_prefix(TERMINAL) {
                command.terminal = Window::decode(window);
            } else {
                command.environment.push(text(field));
            }
        }
        Self { arguments: fields.map(text).collect(), ..command }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_and_empty_and_non_utf8_arguments_survive() {
        let arguments = [&b"echo"[..], b"", b"\xff \n", b"=user=x", b""];
        let arguments = arguments.map(|bytes| OsStr::from_bytes(bytes).into()).to_vec();
        let plain = Command { arguments, ..Command::default() };
        let full = Command {
            directory: "/".into(),
            environment: vec!["A=".into(), "B=c=d".into()],
            user: "a:b".into(),
            terminal: Some(Window { columns: 80, rows: 24 }),
            ..plain.clone()
        };
        for command in [plain, full] {
            assert_eq!(Command::decode(&command.encode()), command);
        }
    }
}
