//! The list of sandboxes: those that run on this host, and then the paused ones of all hosts.

use std::fmt;
use std::str::FromStr;

use axum::extract::{Query, State};
use coppice_engine::ListPlace;

use super::api::{ListRequest, Sandbox};
use super::paused;
use crate::api::{ApiError, PAGE_ITEMS_MAX, Paging, VolumeName};
use crate::host::Host;
use crate::server::paging::{Listing, Wanted};

#[derive(Clone)]
enum Place {
    Running(VolumeName),
    Paused(ListPlace),
}

impl fmt::Display for Place {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Running(name) => write!(formatter, "running.{name}"),
            Self::Paused(place) => write!(formatter, "paused.{place}"),
        }
    }
}

impl FromStr for Place {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        match text.split_once('.') {
            Some(("running", name)) => name.parse().map(Self::Running).map_err(drop),
            Some(("paused", place)) => place.parse().map(Self::Paused),
            _ => Err(()),
        }
    }
}

pub async fn list(
    host: State<Host>,
    Query(ListRequest { all, limit, cursor }): Query<ListRequest>,
) -> Result<Listing<Sandbox>, ApiError> {
    if let Some(wanted) = Wanted::parse(&Paging { limit, cursor })? {
        let (items, next) = page(&host, all, wanted.start.clone(), wanted.items_max).await?;
        return Ok(wanted.reply(&format!("/v1/sandboxes?all={all}&"), items, next));
    }
    let (mut whole, mut next) = page(&host, all, None, PAGE_ITEMS_MAX).await?;
    while next.is_some() {
        let items;
        (items, next) = page(&host, all, next, PAGE_ITEMS_MAX).await?;
        whole.extend(items);
    }
    Sandbox::sort(&mut whole);
    Ok(Listing::whole(whole))
}

async fn page(
    host: &Host,
    all: bool,
    start: Option<Place>,
    items_max: usize,
) -> Result<(Vec<Sandbox>, Option<Place>), ApiError> {
    let first = match start {
        Some(Place::Paused(start)) => {
            let (items, next) = host.until_stopped(paused::page(host, start, items_max)).await?;
            return Ok((items, next.map(Place::Paused)));
        }
        Some(Place::Running(name)) => Some(name),
        None => None,
    };
    let mut items = host.sandboxes().list(first, items_max + 1);
    let next = items.get(items_max).map(|next| Place::Running(next.volume.clone()));
    items.truncate(items_max);
    Ok((items, next.or(all.then(|| Place::Paused(ListPlace::default())))))
}
