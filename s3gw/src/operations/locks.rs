//! Object Lock: a bucket's configuration, and a version's retention and legal hold.

use coppice_objects::request::{Amendment, GetSettings, Setting};
use coppice_objects::{DefaultRetention, Lock, Mode, ObjectError, Period};
use hyper::StatusCode;
use s3s::dto::{self, ObjectLockConfiguration, ObjectLockLegalHold, ObjectLockRetention};

use super::tags::amend;
use super::{get, settings};
use crate::call::{Bucket, Call};
use crate::details::{self, hold_name, mode_name};
use crate::error::{fault, malformed_xml, of_object};
use crate::xml::Xml;
use crate::{Response, Result, text};

const YEARS_MAX: i32 = 100;

fn parse_mode(mode: Option<dto::ObjectLockRetentionMode>) -> Result<Mode> {
    let mode = mode.and_then(|mode| details::parse_mode(mode.as_str()));
    mode.ok_or_else(|| malformed_xml("Mode must be GOVERNANCE or COMPLIANCE"))
}

pub async fn configuration(bucket: &Bucket) -> Result<Response> {
    let absent = || {
        fault(
            404,
            "ObjectLockConfigurationNotFoundError",
            "the bucket has no Object Lock configuration",
        )
    };
    let mut xml = Xml::new("ObjectLockConfiguration");
    xml.text("ObjectLockEnabled", "Enabled");
    if let Some(DefaultRetention { mode, period }) =
        bucket.ask(GetSettings {}).await?.lock.ok_or_else(absent)?
    {
        let (unit, count) = match period {
            Period::Days(days) => ("Days", days),
            Period::Years(years) => ("Years", years),
        };
        xml.nest("Rule", |xml| {
            xml.nest("DefaultRetention", |xml| xml.text("Mode", mode_name(mode)).value(unit, count))
        });
    }
    Ok(xml.respond())
}

fn default_retention(default: dto::DefaultRetention) -> Result<DefaultRetention> {
    let mode = parse_mode(default.mode)?;
    let period = match (default.days, default.years) {
        (Some(days), None) if (1..=365 * YEARS_MAX).contains(&days) => {
            Period::Days(days.cast_unsigned())
        }
        (None, Some(years @ 1..=YEARS_MAX)) => Period::Years(years.cast_unsigned()),
        (Some(_), None) | (None, Some(_)) => {
            return Err(fault(
                400,
                "InvalidRetentionPeriod",
                "the period must be from 1 day to 100 years",
            ));
        }
        _ => return Err(malformed_xml("DefaultRetention needs either Days or Years")),
    };
    Ok(DefaultRetention { mode, period })
}

/// It needs an admin, because it can keep even an admin from deleting the volume.
pub async fn configure(call: &mut Call, bucket: &Bucket) -> Result<Response> {
    call.require_admin()?;
    let ObjectLockConfiguration { object_lock_enabled, rule } = call.xml().await?;
    if object_lock_enabled.is_none_or(|enabled| enabled.as_str() != "Enabled") {
        return Err(malformed_xml("ObjectLockEnabled must be Enabled"));
    }
    let default = rule
        .map(|rule| default_retention(rule.default_retention.unwrap_or_default()))
        .transpose()?;
    settings::configure(bucket, Setting::Lock(default), StatusCode::OK).await
}

async fn part_of_lock<T>(
    call: &Call,
    bucket: &Bucket,
    part: impl Fn(Lock) -> Option<T>,
) -> Result<T> {
    if bucket.ask(GetSettings {}).await?.lock.is_none() {
        return Err(of_object(ObjectError::LockNotEnabled));
    }
    let absent = || fault(404, "NoSuchObjectLockConfiguration", "the version has no such setting");
    part(get::describe(bucket, call.name()?).await?.object.details.lock).ok_or_else(absent)
}

pub async fn retention(call: &Call, bucket: &Bucket) -> Result<Response> {
    let retention = part_of_lock(call, bucket, |lock| lock.retention).await?;
    let mut xml = Xml::new("Retention");
    Ok(xml
        .text("Mode", mode_name(retention.mode))
        .text("RetainUntilDate", text::iso_date(retention.until))
        .respond())
}

pub async fn set_retention(call: &mut Call, bucket: &Bucket) -> Result<Response> {
    let retention = match call.xml().await? {
        ObjectLockRetention { mode: None, retain_until_date: None } => None,
        ObjectLockRetention { mode, retain_until_date: Some(until) } => {
            Some(details::retention(parse_mode(mode)?, text::time_of(until), call.context.now())?)
        }
        _ => return Err(malformed_xml("Retention needs a RetainUntilDate")),
    };
    let amendment =
        Amendment::Retention { retention, bypasses_governance: call.bypasses_governance() };
    amend(call, bucket, amendment, StatusCode::OK).await
}

pub async fn legal_hold(call: &Call, bucket: &Bucket) -> Result<Response> {
    let is_on = part_of_lock(call, bucket, |lock| lock.legal_hold).await?;
    Ok(Xml::new("LegalHold").text("Status", hold_name(is_on)).respond())
}

pub async fn set_legal_hold(call: &mut Call, bucket: &Bucket) -> Result<Response> {
    let ObjectLockLegalHold { status } = call.xml().await?;
    let is_on = status.and_then(|status| details::parse_hold(status.as_str()));
    let is_on = is_on.ok_or_else(|| malformed_xml("Status must be ON or OFF"))?;
    amend(call, bucket, Amendment::LegalHold(is_on), StatusCode::OK).await
}
