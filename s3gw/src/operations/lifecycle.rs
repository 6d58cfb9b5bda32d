//! PutBucketLifecycleConfiguration.

use std::collections::BTreeSet;

use coppice_objects::request::Setting;
use coppice_objects::{Expiry, Rule};
use hyper::StatusCode;
use s3s::dto::{
    BucketLifecycleConfiguration, LifecycleRule, LifecycleRuleAndOperator, LifecycleRuleFilter,
    Tagging,
};

use super::settings;
use crate::call::{Bucket, Call};
use crate::details::{OBJECT_TAGS_MAX, tags_in_xml};
use crate::error::{invalid_argument, invalid_request, malformed_xml, not_implemented};
use crate::{Response, Result, text, xml};

const RULES_MAX: usize = 1000;
const ID_CHARACTERS_MAX: usize = 255;

fn positive(name: &str, number: Option<i32>) -> Result<u32> {
    let number = number.ok_or_else(|| malformed_xml(format!("{name} is missing")))?;
    let positive = u32::try_from(number).ok().filter(|number| *number > 0);
    positive.ok_or_else(|| invalid_argument(format!("'{name}' must be a positive integer")))
}

/// A rule that says what it covers, and does nothing yet.
fn filtered(rule: &LifecycleRule) -> Result<Rule> {
    if rule.prefix.is_some() && rule.filter.is_some() {
        return Err(malformed_xml("a rule has either a Prefix or a Filter"));
    }
    let LifecycleRuleFilter { and, object_size_greater_than, object_size_less_than, prefix, tag } =
        rule.filter.clone().unwrap_or_default();
    let given = [
        and.is_some(),
        object_size_greater_than.is_some(),
        object_size_less_than.is_some(),
        prefix.is_some(),
        tag.is_some(),
    ];
    if given.into_iter().filter(|is_given| *is_given).count() > 1 {
        return Err(malformed_xml("a Filter with several conditions needs And"));
    }
    let (prefix, tags) = (prefix.or(rule.prefix.clone()), tag.map(|tag| vec![tag]));
    let all = and.unwrap_or(LifecycleRuleAndOperator {
        object_size_greater_than,
        object_size_less_than,
        prefix,
        tags,
    });
    let size = |bound: Option<i64>| {
        bound
            .map(u64::try_from)
            .transpose()
            .map_err(|_| invalid_argument("a size cannot be negative"))
    };
    let (larger_than, smaller_than) =
        (size(all.object_size_greater_than)?, size(all.object_size_less_than)?);
    if larger_than.zip(smaller_than).is_some_and(|(lower, upper)| lower >= upper) {
        return Err(invalid_request("ObjectSizeLessThan must be more than ObjectSizeGreaterThan"));
    }
    let tags = tags_in_xml(Tagging { tag_set: all.tags.unwrap_or_default() }, OBJECT_TAGS_MAX)?;
    let (id, prefix) = (rule.id.clone().unwrap_or_default(), all.prefix.unwrap_or_default());
    Ok(Rule { id, prefix, tags, larger_than, smaller_than, ..Rule::default() })
}

fn translate(given: &LifecycleRule) -> Result<Rule> {
    let mut rule = filtered(given)?;
    let idle = rule.clone();
    if let Some(expiration) = given.expiration.clone() {
        match (
            expiration.days,
            expiration.date.map(text::time_of),
            expiration.expired_object_delete_marker,
        ) {
            (days @ Some(_), None, None | Some(false)) => {
                rule.expiry = Some(Expiry::Days(positive("Days", days)?))
            }
            (None, Some(date), None | Some(false)) if date.seconds() % 86_400 == 0 => {
                rule.expiry = Some(Expiry::Date(date))
            }
            (None, Some(_), None | Some(false)) => {
                return Err(invalid_argument("'Date' must be at midnight GMT"));
            }
            (None, None, Some(removes)) => rule.removes_lone_markers = removes,
            _ => {
                return Err(malformed_xml(
                    "Expiration needs one of Days, Date and ExpiredObjectDeleteMarker",
                ));
            }
        }
    }
    if let Some(expiration) = &given.noncurrent_version_expiration {
        rule.noncurrent_days = Some(positive("NoncurrentDays", expiration.noncurrent_days)?);
        if expiration.newer_noncurrent_versions.is_some() {
            rule.noncurrent_kept =
                positive("NewerNoncurrentVersions", expiration.newer_noncurrent_versions)?;
        }
    }
    if let Some(abortion) = &given.abort_incomplete_multipart_upload {
        rule.upload_days = Some(positive("DaysAfterInitiation", abortion.days_after_initiation)?);
    }
    if given.transitions.is_some() || given.noncurrent_version_transitions.is_some() {
        return Err(not_implemented("transitions between storage classes"));
    }
    if rule == idle && given.expiration.is_none() {
        return Err(invalid_request("At least one action needs to be specified in a rule"));
    }
    if rule.upload_days.is_some()
        && (!rule.tags.is_empty() || rule.larger_than.or(rule.smaller_than).is_some())
    {
        return Err(invalid_request("a rule for unfinished uploads can filter only by prefix"));
    }
    if rule.removes_lone_markers && !rule.tags.is_empty() {
        return Err(invalid_request(
            "a rule for delete markers cannot filter by tags: they have none",
        ));
    }
    Ok(rule)
}

pub async fn put(call: &mut Call, bucket: &Bucket) -> Result<Response> {
    let mut configuration: BucketLifecycleConfiguration = call.xml().await?;
    if !(1..=RULES_MAX).contains(&configuration.rules.len()) {
        return Err(malformed_xml("there must be 1 to 1000 rules"));
    }
    let (mut ids, mut enabled) = (BTreeSet::new(), Vec::new());
    for given in &mut configuration.rules {
        let id = given.id.take().filter(|id| !id.is_empty());
        let id =
            id.unwrap_or_else(|| hex::encode(call.context.engine.runtime().random_bytes::<8>()));
        if id.chars().count() > ID_CHARACTERS_MAX || !ids.insert(id.clone()) {
            return Err(invalid_argument(
                "each rule needs an ID of its own, of up to 255 characters",
            ));
        }
        given.id = Some(id);
        match (given.status.as_str(), translate(given)?) {
            ("Enabled", rule) => enabled.push(rule),
            ("Disabled", _) => {}
            _ => return Err(malformed_xml("Status must be Enabled or Disabled")),
        }
    }
    let setting = Setting::Lifecycle(enabled, Some(xml::document(&configuration)?));
    settings::configure(bucket, setting, StatusCode::OK).await
}
