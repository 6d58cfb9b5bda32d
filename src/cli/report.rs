//! Replies as text for people.

use std::time::{Duration, UNIX_EPOCH};

use super::size;
use crate::api::{self, AttachmentState, Description};

pub fn sized(verb: &str, volume: &Description) -> String {
    format!("{verb} {} ({})", volume.reference, size_or_kind(volume))
}

pub fn attachment(attachment: &api::Attachment) -> String {
    let mut text = format!("{}:{}", attachment.protocol.name(), attachment.socket.display());
    if let Some(host) = attachment.host {
        text += &format!(" on host {host}");
    }
    if attachment.read_only {
        text += " (read-only)";
    }
    match &attachment.state {
        AttachmentState::Serving => text,
        AttachmentState::Failed { cause } => format!("{text} (failed: {cause})"),
        AttachmentState::Unreachable => text + " (the host does not answer)",
    }
}

pub fn list(volumes: &[api::Volume]) -> String {
    let row = |api::Volume { description, attachments }: &api::Volume| {
        [
            description.reference.to_string(),
            size_or_kind(description),
            created(description),
            origin(description).unwrap_or_else(|| "-".to_owned()),
            attachments.iter().map(attachment).collect::<Vec<_>>().join(", "),
        ]
    };
    let heading = ["NAME", "SIZE", "CREATED", "FROM", "ATTACHED"].map(String::from);
    table(&[heading].into_iter().chain(volumes.iter().map(row)).collect::<Vec<_>>())
}

pub fn info(api::Info { volume, usage, zones, mounts, bucket, limits }: &api::Info) -> String {
    let description = &volume.description;
    let mut rows = vec![
        ("name", description.reference.to_string()),
        ("size", size_or_kind(description)),
        ("data", size::show(usage.data_bytes)),
        ("own", size::show(usage.own_bytes)),
        ("shared", size::show(usage.shared_bytes)),
        ("created", created(description)),
    ];
    rows.extend(origin(description).map(|origin| ("from", origin)));
    rows.extend((!zones.is_empty()).then(|| ("zones", zones.join(", "))));
    rows.extend(volume.attachments.iter().map(|each| ("attached", attachment(each))));
    rows.extend(mounts.iter().map(|each| ("mounted", mount(each))));
    rows.extend(bucket.iter().flat_map(crate::bucket::rows));
    rows.extend(limits.iter().flat_map(crate::limits::rows));
    table(&rows.into_iter().map(|(key, value)| [format!("{key}:"), value]).collect::<Vec<_>>())
}

pub fn gc(report: &api::GcReport) -> String {
    let [freed, stored, live] =
        [report.freed_bytes, report.stored_bytes, report.live_bytes].map(size::show);
    format!("freed {freed}; {stored} stored for {live} of live data")
}

pub fn fsck(report: &api::FsckReport) -> String {
    let mut text = String::new();
    for problem in &report.problems {
        text += &problem.what;
        let holders: Vec<_> = problem.holders.iter().map(ToString::to_string).collect();
        if !holders.is_empty() {
            text += &format!(" (held by {})", holders.join(", "));
        }
        text.push('\n');
    }
    let (checked, count) = (size::show(report.checked_bytes), report.problems.len());
    text + &format!("checked {checked}: {count} problem(s)")
}

fn size_or_kind(description: &Description) -> String {
    match description.kind {
        api::Kind::Block => size::show(description.size_bytes),
        api::Kind::Files => "files".to_owned(),
    }
}

fn mount(mount: &api::Mount) -> String {
    let notes = [
        (mount.read_only, " (read-only)"),
        (mount.exclusive, " (exclusive)"),
        (!mount.responsive, " (silent)"),
    ];
    notes
        .into_iter()
        .filter(|(applies, _)| *applies)
        .fold(mount.place.clone(), |text, (_, note)| text + note)
}

fn created(description: &Description) -> String {
    time(description.created_unix_ms)
}

pub fn time(unix_ms: u64) -> String {
    let time = UNIX_EPOCH + Duration::from_millis(unix_ms);
    humantime::format_rfc3339_seconds(time).to_string()
}

fn origin(description: &Description) -> Option<String> {
    description.origin.as_ref().map(|origin| origin.reference.to_string())
}

/// Aligns all columns but the last.
pub fn table<const COLUMNS: usize>(rows: &[[String; COLUMNS]]) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..COLUMNS - 1).map(width).chain([0]).collect();
    let line = |row: &[String; COLUMNS]| {
        let cells = row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}
