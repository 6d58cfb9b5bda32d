//! What the signer of a form allows, and the signature over that.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use aws_lc_rs::hmac::{self, HMAC_SHA1_FOR_LEGACY_USE_ONLY, HMAC_SHA256, Key};
use coppice_access::{AccessError, Grant, Tokens};
use coppice_objects::Time;
use s3s::S3Error;
use serde_json::Value;

use crate::error::{denied, fault, invalid_argument, of_access};
use crate::{Result, text};

pub type Fields = BTreeMap<String, String>;

/// A policy need not mention these.
const FREE_FIELDS: [&str; 4] = ["policy", "x-amz-signature", "signature", "awsaccesskeyid"];

pub fn required<'a>(fields: &'a Fields, name: &str) -> Result<&'a str> {
    let missing = || invalid_argument(format!("Bucket POST must contain a field named '{name}'."));
    fields.get(name).map(String::as_str).filter(|value| !value.is_empty()).ok_or_else(missing)
}

pub async fn authenticate(tokens: &Tokens, fields: &Fields) -> Result<Grant> {
    if !FREE_FIELDS.iter().any(|name| fields.contains_key(*name)) {
        return Err(denied("there is no anonymous access: sign the form with a token's keys"));
    }
    let policy = required(fields, "policy")?.as_bytes();
    // Version 4 derives its key from each part of the scope in turn.
    let (key_id, scope, signature) = if fields.contains_key("x-amz-credential") {
        let (key_id, scope) =
            required(fields, "x-amz-credential")?.split_once('/').unwrap_or_default();
        if required(fields, "x-amz-algorithm")? != "AWS4-HMAC-SHA256"
            || !scope.ends_with("/s3/aws4_request")
        {
            return Err(invalid_argument("the form must be signed for s3 with AWS4-HMAC-SHA256"));
        }
        (key_id, Some(scope), hex::decode(required(fields, "x-amz-signature")?).ok())
    } else {
        (
            required(fields, "awsaccesskeyid")?,
            None,
            text::parse_base64(required(fields, "signature")?),
        )
    };
    let mut is_known = false;
    let checked = tokens.authenticate_signature(key_id, |secret| {
        is_known = true;
        let key = match scope {
            None => Key::new(HMAC_SHA1_FOR_LEGACY_USE_ONLY, secret.reveal().as_bytes()),
            Some(scope) => {
                let first = Key::new(HMAC_SHA256, format!("AWS4{}", secret.reveal()).as_bytes());
                let derive = |key: Key, part: &str| {
                    Key::new(HMAC_SHA256, hmac::sign(&key, part.as_bytes()).as_ref())
                };
                scope.splitn(4, '/').fold(first, derive)
            }
        };
        signature.is_some_and(|signature| hmac::verify(&key, policy, &signature).is_ok())
    });
    match checked.await {
        Err(AccessError::Unauthenticated) if is_known => {
            Err(fault(403, "SignatureDoesNotMatch", "the form's signature is wrong"))
        }
        checked => checked.map_err(of_access),
    }
}

fn invalid(what: &str) -> S3Error {
    fault(400, "InvalidPolicyDocument", format!("Invalid Policy: {what}"))
}

/// Fails unless the policy allows these fields. Returns the sizes that it allows the file.
pub fn check(fields: &Fields, now: Time) -> Result<RangeInclusive<u64>> {
    let policy = text::parse_base64(&required(fields, "policy")?.replace(['\r', '\n'], ""));
    let policy: Value = policy
        .and_then(|json| serde_json::from_slice(&json).ok())
        .ok_or_else(|| invalid("it is not JSON in base64"))?;
    let expiration = policy["expiration"]
        .as_str()
        .filter(|text| text.contains('T'))
        .and_then(text::parse_iso_date);
    let expiration =
        expiration.ok_or_else(|| invalid("it needs an expiration such as 2030-01-01T00:00:00Z"))?;
    let conditions =
        policy["conditions"].as_array().ok_or_else(|| invalid("it needs conditions"))?;
    let (mut sizes, mut tests) = (0..=u64::MAX, Vec::new());
    for condition in conditions {
        let number = |value: &Value| value.as_u64().or_else(|| value.as_str()?.parse().ok());
        let operator = condition[0].as_str().unwrap_or_default().to_ascii_lowercase();
        match (condition.as_object(), condition.as_array().map(Vec::as_slice), operator.as_str()) {
            (Some(pairs), ..) if !pairs.is_empty() => {
                tests.extend(pairs.iter().map(|(name, value)| (name.as_str(), value, false)))
            }
            (_, Some([_, Value::String(name), value]), "eq" | "starts-with")
                if name.starts_with('$') =>
            {
                tests.push((&name[1..], value, operator != "eq"));
            }
            (_, Some([_, least, most]), "content-length-range") => {
                let (least, most) = number(least)
                    .zip(number(most))
                    .ok_or_else(|| invalid("a size is malformed"))?;
                sizes = least.max(*sizes.start())..=most.min(*sizes.end());
            }
            _ => return Err(invalid("a condition is malformed")),
        }
    }
    if expiration <= now {
        return Err(denied("Invalid according to Policy: Policy expired."));
    }
    let mut covered = BTreeSet::new();
    for (name, wanted, is_prefix) in tests {
        let name = name.to_ascii_lowercase();
        let wanted = wanted.as_str().map_or_else(|| wanted.to_string(), str::to_owned);
        let value = fields.get(&name).map_or("", String::as_str);
        // A browser takes the last of several types.
        let mut values = value.split(|it| it == ',' && name == "content-type").map(str::trim_start);
        if !(value == wanted
            || is_prefix && value.starts_with(&wanted) && values.all(|it| it.starts_with(&wanted)))
        {
            return Err(denied(format!(
                "Invalid according to Policy: the condition on {name} failed"
            )));
        }
        covered.insert(name);
    }
    let is_free = |name: &str| {
        FREE_FIELDS.contains(&name)
            || name.starts_with("x-ignore-")
            || name.starts_with("x-amz-checksum-")
    };
    match fields.keys().find(|name| !covered.contains(*name) && !is_free(name)) {
        Some(name) => {
            Err(denied(format!("Invalid according to Policy: Extra input fields: {name}")))
        }
        None => Ok(sizes),
    }
}
