use super::{Member, Survey};
use crate::{LogError, LogPosition};

/// The length of each member in the longest unbroken log from `start`.
///
/// Before `attested` nothing is cut: a bad payload there is damage that reads will report, and a
/// break is an error.
pub fn join(
    members: &[Member],
    surveys: &[Survey],
    start: LogPosition,
    attested: LogPosition,
) -> Result<Vec<u32>, LogError> {
    let mut lengths: Vec<u32> = Vec::new();
    for (member, survey) in members.iter().zip(surveys) {
        let at = |offset| LogPosition { ordinal: member.ordinal, offset };
        // Nothing says whether it is whole, so it can be neither kept nor cut.
        if let Some((_, error)) = survey.unreadable.as_ref().filter(|(start, _)| *start >= attested)
        {
            return Err(error.clone());
        }
        let first_torn = survey.torn.iter().find(|&&offset| at(offset) >= attested);
        let length = first_torn.copied().unwrap_or(survey.end);
        let end = end_of(members, &lengths, start);
        let continues = member.ordinal == start.ordinal || !member.is_open();
        let length = match survey.follows {
            // What lies past the end that the writer went on from is a failed append.
            Some(follows) if follows <= end => {
                for (earlier, length) in members.iter().zip(&mut lengths) {
                    let kept = LogPosition { ordinal: earlier.ordinal, offset: *length };
                    if kept > follows {
                        *length = if kept.ordinal == follows.ordinal { follows.offset } else { 0 };
                    }
                }
                length
            }
            _ if continues => length,
            _ => 0,
        };
        lengths.push(length);
    }
    let end = end_of(members, &lengths, start);
    match members.iter().find(|member| member.ordinal >= end.ordinal) {
        Some(member) if end < attested => {
            Err(LogError::Damaged { segment: member.segment, offset: end.offset })
        }
        _ => Ok(lengths),
    }
}

pub(crate) fn end_of(members: &[Member], lengths: &[u32], start: LogPosition) -> LogPosition {
    let used = members.iter().zip(lengths).filter(|(_, length)| **length > 0);
    used.map(|(member, &offset)| LogPosition { ordinal: member.ordinal, offset })
        .fold(start, Ord::max)
}
