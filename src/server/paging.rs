//! Listings in pages: `limit` and `cursor` in, and a `Link` to the next page out.

use std::fmt::Display;
use std::str::FromStr;

use axum::Json;
use axum::http::header::LINK;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use utoipa::openapi::header::HeaderBuilder;
use utoipa::openapi::{ArrayBuilder, Content, ResponseBuilder};
use utoipa::{PartialSchema, ToSchema};

use super::signature::{Entry, JSON, Part};
use crate::api::{ApiError, Code, PAGE_ITEMS_MAX, Paging};

/// The page that a request asks for.
pub struct Wanted<Cursor> {
    pub start: Option<Cursor>,
    pub items_max: usize,
}

impl<Cursor: FromStr + Display> Wanted<Cursor> {
    /// `None` if it asks for the whole list.
    pub fn parse(Paging { limit, cursor }: &Paging) -> Result<Option<Self>, ApiError> {
        let items_max = limit.unwrap_or(PAGE_ITEMS_MAX);
        if !(1..=PAGE_ITEMS_MAX).contains(&items_max) {
            let message = format!("`limit` must be from 1 to {PAGE_ITEMS_MAX}");
            return Err(ApiError::new(Code::Invalid, message));
        }
        let start = cursor.as_deref().map(str::parse).transpose().map_err(|_| {
            ApiError::new(Code::Invalid, "not a cursor of this list: take one from a `Link` header")
        })?;
        Ok((limit.is_some() || start.is_some()).then_some(Self { start, items_max }))
    }

    /// `path` ends in `?` or `&`. A cursor's text must need no escape in a URL.
    pub fn reply<T>(&self, path: &str, items: Vec<T>, next: Option<Cursor>) -> Listing<T> {
        let link = |next| format!("<{path}limit={}&cursor={next}>; rel=\"next\"", self.items_max);
        Listing { items, link: next.map(link) }
    }
}

pub struct Listing<T> {
    items: Vec<T>,
    link: Option<String>,
}

impl<T> Listing<T> {
    pub fn whole(items: Vec<T>) -> Self {
        Self { items, link: None }
    }
}

impl<T: Serialize> IntoResponse for Listing<T> {
    fn into_response(self) -> Response {
        (self.link.map(|link| [(LINK, link)]), Json(self.items)).into_response()
    }
}

impl<T: ToSchema> Part for Listing<T> {
    fn as_output(entry: &mut Entry) {
        let list = Content::new(Some(ArrayBuilder::new().items(entry.schema::<T>())));
        let about = "The next page, as `<PATH?QUERY>; rel=\"next\"`, unless this is the last.";
        let link = HeaderBuilder::new().schema(String::schema()).description(Some(about));
        let reply = ResponseBuilder::new().description("The whole list, or one page of it.");
        entry.reply("200", reply.content(JSON, list).header("Link", link.build()));
    }
}
