//! Listings that come in pages.

use serde::{Deserialize, Serialize};
use utoipa::IntoParams;

/// The largest `limit`.
pub const PAGE_ITEMS_MAX: usize = 1000;

/// Which page of a listing is wanted. With neither field it is the whole list.
#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
pub struct Paging {
    /// The most items in the reply. A page can have fewer, or none, and still not be the last.
    #[param(minimum = 1, maximum = 1000)]
    pub limit: Option<usize>,
    /// Where the last page ended, as its `Link` header gives it.
    pub cursor: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Page<T> {
    pub items: Vec<T>,
    /// The next page's cursor, unless this is the last.
    pub next: Option<String>,
}
