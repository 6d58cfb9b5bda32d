//! A bucket's state as text for people.

use coppice_bucket::{Conflict, ConflictKind, Hidden, HiddenReason, Requests, Status};

use crate::api::VolumeName;
use crate::cli::size;

/// More are in the JSON.
const LINES_MAX: usize = 10;

fn conflict(Conflict { key, kind, kept_as, .. }: &Conflict) -> String {
    let kept_as = kept_as.as_deref().unwrap_or_default();
    let outcome = match kind {
        ConflictKind::BothWrote => {
            &format!("someone else wrote it too; this version is {kept_as:?}")
        }
        ConflictKind::DeletedOutside => {
            "someone else deleted it; this version is back in its place"
        }
        ConflictKind::DeletedHere => "someone else wrote it, so it was not deleted",
        ConflictKind::ChangeDropped => {
            "someone else changed it, so its rename or new mode was dropped"
        }
    };
    format!("{key:?}: {outcome}")
}

fn hidden(Hidden { key, reason }: &Hidden) -> String {
    let reason = match reason {
        HiddenReason::InvalidName => "no file can have this name",
        HiddenReason::NameTooLong => "the name is too long",
        HiddenReason::DirectoryOfSameName => "a directory has the same name",
        HiddenReason::DirectoryWithContents => "it ends in a slash, yet has contents",
        HiddenReason::TooLarge => "it is too large",
    };
    format!("{key:?}: {reason}")
}

fn latest_conflicts(status: &Status) -> impl Iterator<Item = String> {
    status.conflicts.iter().rev().take(LINES_MAX).map(conflict)
}

pub fn rows(status: &Status) -> Vec<(&'static str, String)> {
    let manner = match (status.follows_bucket, status.read_only) {
        (false, _) => " (never written, nor followed)",
        (true, true) => " (read-only)",
        (true, false) => "",
    };
    let mut rows = vec![("bucket", format!("{}{manner}", status.url))];
    rows.extend(status.endpoint.clone().map(|endpoint| ("endpoint", endpoint)));
    if status.follows_bucket {
        rows.push((
            "pending",
            format!("{} files, {}", status.pending_files, size::show(status.pending_bytes)),
        ));
    }
    let Requests { list, head, get, put, delete } = status.requests;
    rows.push((
        "requests",
        format!("{list} list, {head} head, {get} get, {put} put, {delete} delete"),
    ));
    rows.extend(status.last_error.clone().map(|error| ("last error", error)));
    rows.extend(
        (status.conflict_count > 0).then(|| ("conflicts", status.conflict_count.to_string())),
    );
    rows.extend(latest_conflicts(status).map(|text| ("conflict", text)));
    rows.extend(status.hidden.iter().take(LINES_MAX).map(|each| ("not shown", hidden(each))));
    rows
}

pub fn synced(name: &VolumeName, status: &Status) -> String {
    let conflicts =
        String::from_iter(latest_conflicts(status).map(|text| format!("\nconflict: {text}")));
    format!("synced {name} to {}{conflicts}", status.url)
}
