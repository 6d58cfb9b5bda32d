use std::io::{self, PipeReader};

use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::net::unix::pipe;
use tokio::task::JoinHandle;

const TAIL_BYTES: usize = 8 * 1024;
const TAIL_LINES: usize = 40;
/// Linux prints this on every boot of a microvm, and then finds the bus through ACPI.
const FALSE_ALARM: &str = "PCI: Fatal: No config space access function found";

/// The last output of the guest's serial port and of QEMU. It is kept in memory and not in a
/// file, which a guest could grow without end.
pub(crate) struct Console(JoinHandle<Vec<u8>>);

impl Console {
    pub fn record(reader: PipeReader) -> io::Result<Self> {
        Ok(Self(tokio::spawn(keep_tail(pipe::Receiver::from_owned_fd(reader.into())?))))
    }

    /// Waits for QEMU to end, and gives the last lines, each after a line break.
    pub async fn last_words(self) -> String {
        printable(&self.0.await.unwrap_or_default())
    }
}

async fn keep_tail(mut output: impl AsyncRead + Unpin) -> Vec<u8> {
    let mut tail = Vec::with_capacity(2 * TAIL_BYTES);
    while output.read_buf(&mut tail).await.is_ok_and(|length| length > 0) {
        tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
    }
    tail
}

/// Control characters are dropped: a guest must not drive the operator's terminal.
fn printable(tail: &[u8]) -> String {
    let text = String::from_utf8_lossy(tail).replace(|c: char| c.is_control() && c != '\n', "");
    let lines: Vec<_> =
        text.lines().filter(|line| !line.is_empty() && !line.ends_with(FALSE_ALARM)).collect();
    let last = &lines[lines.len().saturating_sub(TAIL_LINES)..];
    last.iter().map(|line| format!("\n  {line}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_flood_leaves_a_short_tail_without_control_characters() {
        let flood = [&b"noise\n".repeat(1 << 20)[..], b"\x1b]0;title\x07last\r\n"].concat();
        let tail = keep_tail(flood.as_slice()).await;
        assert!(tail.capacity() <= 2 * TAIL_BYTES);
        let text = printable(&tail);
        assert!(text.ends_with("\n  noise\n  ]0;titlelast"), "{text}");
        assert_eq!(text.matches('\n').count(), TAIL_LINES);
    }
}
