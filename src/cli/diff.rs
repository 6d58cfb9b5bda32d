//! Prints each change as it arrives: there may be more of them than fit in memory.

use coppice_client::Diff;

use super::output::Output;
use super::{CliError, size};
use crate::api::{ChangedPath, ChangedRange, DiffLine, PathChange};

pub async fn show(mut diff: Diff, output: &mut Output) -> Result<(), CliError> {
    output.write(match (output.json, diff.is_of_files) {
        (true, true) => r#"{"paths":["#,
        (true, false) => r#"{"ranges":["#,
        (false, true) => "",
        (false, false) => "OFFSET LENGTH\n",
    })?;
    let (mut count, mut changed_bytes) = (0_u64, 0);
    while let Some(line) = diff.next().await? {
        if let DiffLine::Changed(range) = &line {
            changed_bytes += range.length;
        }
        match line {
            _ if output.json => {
                let comma = if count == 0 { "" } else { "," };
                output.write(format_args!("{comma}{}", serde_json::json!(line)))?;
            }
            DiffLine::Changed(ChangedRange { offset, length }) => {
                output.write(format_args!("{offset} {length}\n"))?
            }
            DiffLine::Path(changed) => output.write(format_args!("{}\n", path(&changed)))?,
            DiffLine::Failed(_) => {}
        }
        count += 1;
    }
    output.write(match (output.json, diff.is_of_files) {
        (true, true) => "]}".to_owned(),
        (true, false) => format!(r#"],"changed_bytes":{changed_bytes}}}"#),
        (false, true) => format!("{count} change(s)"),
        (false, false) => format!("{} changed in {count} range(s)", size::show(changed_bytes)),
    })?;
    output.end_line()
}

fn path(changed: &ChangedPath) -> String {
    // A name may hold a line break, or a terminal's control sequence.
    let quote = |path: &str| {
        if path.contains(char::is_control) { format!("{path:?}") } else { path.to_owned() }
    };
    let verb = match changed.change {
        PathChange::Added => "added   ",
        PathChange::Removed => "removed ",
        PathChange::Modified => "modified",
        PathChange::Renamed => "renamed ",
    };
    let from = changed.from.as_deref().map(|from| quote(from) + " -> ").unwrap_or_default();
    format!("{verb} {from}{}", quote(&changed.path))
}
