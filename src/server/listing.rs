//! The list of volumes and checkpoints.

use axum::Extension;
use axum::extract::{Query, State};
use coppice_access::Grant;
use coppice_engine::ListPlace;

use super::paging::{Listing, Wanted};
use super::volumes::redact;
use crate::api::{self, ApiError, Description, PAGE_ITEMS_MAX, Paging};
use crate::host::Host;

pub async fn list(
    host: State<Host>,
    grant: Extension<Grant>,
    paging: Query<Paging>,
) -> Result<Listing<api::Volume>, ApiError> {
    if let Some(wanted) = Wanted::<ListPlace>::parse(&paging)? {
        let start = wanted.start.clone().unwrap_or_default();
        let (items, next) = page(&host, &grant, start, wanted.items_max).await?;
        return Ok(wanted.reply("/v1/volumes?", items, next));
    }
    let (mut all, mut next) = (Vec::new(), Some(ListPlace::default()));
    while let Some(start) = next {
        let items;
        (items, next) = page(&host, &grant, start, PAGE_ITEMS_MAX).await?;
        all.extend(items);
    }
    api::Volume::sort(&mut all);
    Ok(Listing::whole(all))
}

async fn page(
    host: &Host,
    grant: &Grant,
    start: ListPlace,
    items_max: usize,
) -> Result<(Vec<api::Volume>, Option<ListPlace>), ApiError> {
    let (found, next) = host.engine().list_page(grant.volume_id(), start, items_max).await?;
    let mut attachments = host.attachments_on_page(&found).await?;
    let volume = |description: Description| api::Volume {
        attachments: attachments.remove(&description.reference).unwrap_or_default(),
        description: redact(description, grant),
    };
    Ok((found.into_iter().map(volume).collect(), next))
}
