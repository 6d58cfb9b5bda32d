//! Telling a browser what a page from another origin may do. It grants no access by itself.

use bytes::Bytes;
use coppice_objects::Document;
use coppice_objects::request::GetDocument;
use hyper::http::request::Parts;
use hyper::{HeaderMap, StatusCode};
use s3s::dto::{CORSConfiguration, CORSRule};

use crate::address::{self, Address};
use crate::call::empty;
use crate::error::{fault, invalid_request, malformed_xml};
use crate::gateway::Context;
use crate::text::Headers;
use crate::{Response, Result, xml};

const RULES_MAX: usize = 100;

pub fn check(configuration: &CORSConfiguration) -> Result<()> {
    if !(1..=RULES_MAX).contains(&configuration.cors_rules.len()) {
        return Err(malformed_xml("there must be 1 to 100 CORS rules"));
    }
    for rule in &configuration.cors_rules {
        let is_known =
            |method: &&String| ["GET", "PUT", "HEAD", "POST", "DELETE"].contains(&method.as_str());
        if let Some(method) = rule.allowed_methods.iter().find(|method| !is_known(method)) {
            return Err(invalid_request(format!(
                "Found unsupported HTTP method in CORS config: {method}"
            )));
        }
        let mut patterns = rule.allowed_origins.iter().chain(rule.allowed_headers.iter().flatten());
        if let Some(pattern) = patterns.find(|pattern| pattern.matches('*').count() > 1) {
            return Err(invalid_request(format!("{pattern} can not have more than one wildcard")));
        }
    }
    Ok(())
}

fn fits(pattern: &str, text: &str) -> bool {
    match pattern.split_once('*') {
        Some((start, end)) => text.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
        None => pattern == text,
    }
}

/// A bucket that does not exist looks like one without rules.
async fn rules(context: &Context, address: &Address) -> Option<Vec<CORSRule>> {
    let target = context.engine.target(&address::reference(&address.bucket).ok()?).await.ok()?;
    let ask = GetDocument { document: Document::Cors };
    let document = context.engine.ask_bucket(&target, ask, Bytes::new()).await.ok()?.0?;
    xml::parse::<CORSConfiguration>(document.as_bytes()).ok().map(|it| it.cors_rules)
}

/// The headers for a reply. Empty if no rule allows the request.
pub async fn allowance(context: &Context, address: &Address, request: &Parts) -> HeaderMap {
    let origin = request.headers.text("origin").unwrap_or_default();
    let method =
        request.headers.text("access-control-request-method").unwrap_or(request.method.as_str());
    let asked = request
        .headers
        .text("access-control-request-headers")
        .unwrap_or_default()
        .to_ascii_lowercase();
    let asked = Vec::from_iter(asked.split(',').map(str::trim).filter(|name| !name.is_empty()));
    let allows = |rule: &CORSRule| {
        let allows_header = |name: &&str| {
            rule.allowed_headers
                .iter()
                .flatten()
                .any(|pattern| fits(&pattern.to_ascii_lowercase(), name))
        };
        rule.allowed_origins.iter().any(|pattern| fits(pattern, origin))
            && rule.allowed_methods.iter().any(|allowed| allowed == method)
            && asked.iter().all(allows_header)
    };
    let mut headers = HeaderMap::new();
    let Some(rule) = rules(context, address).await.into_iter().flatten().find(allows) else {
        return headers;
    };
    if rule.allowed_origins.iter().any(|pattern| pattern == "*") {
        headers.set("access-control-allow-origin", "*");
    } else {
        headers.set("access-control-allow-origin", origin);
        headers.set("access-control-allow-credentials", "true");
    }
    let lists = [
        ("access-control-allow-methods", rule.allowed_methods.join(", ")),
        ("access-control-allow-headers", asked.join(", ")),
        ("access-control-expose-headers", rule.expose_headers.unwrap_or_default().join(", ")),
        (
            "access-control-max-age",
            rule.max_age_seconds.map(|it| it.to_string()).unwrap_or_default(),
        ),
    ];
    lists
        .into_iter()
        .filter(|(_, list)| !list.is_empty())
        .for_each(|(name, list)| headers.set(name, list));
    headers.set("vary", "Origin, Access-Control-Request-Headers, Access-Control-Request-Method");
    headers
}

pub async fn preflight(context: &Context, address: &Address, request: &Parts) -> Result<Response> {
    if !["origin", "access-control-request-method"]
        .iter()
        .all(|name| request.headers.contains_key(*name))
    {
        return Err(fault(
            400,
            "BadRequest",
            "a preflight needs Origin and Access-Control-Request-Method",
        ));
    }
    let mut response = empty(StatusCode::OK);
    *response.headers_mut() = allowance(context, address, request).await;
    if response.headers().is_empty() {
        return Err(fault(
            403,
            "AccessForbidden",
            "CORSResponse: This CORS request is not allowed.",
        ));
    }
    Ok(response)
}
