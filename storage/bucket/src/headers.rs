//! Between an object's metadata and what the S3 gateway knows of a file.

use coppice_posix::Inode;
use coppice_posix::layout::{inode as facet, load};
use coppice_posix::query::try_inode;
use coppice_volume::keyed::Key;

use crate::BucketMirror;
use crate::attributes::{foreign, is_own};
use crate::error::Result;
use crate::layout::{self, Tree};
use crate::store::{CONTENT_HEADERS, Metadata};

const USER_PREFIX: &str = "x-amz-meta-";

/// What was put through the gateway, and whether the file is still as that left it.
pub(crate) async fn given(
    tree: &impl Tree,
    number: u64,
    inode: &Inode,
) -> Result<Option<(Metadata, bool)>> {
    let record = load(tree, Key::new(number, facet::OBJECT, 0)).await?;
    let Some((revision, object)): Option<(u64, coppice_objects::Object)> = record else {
        return Ok(None);
    };
    let mut metadata = Metadata::default();
    for (name, value) in object.details.headers {
        match name.strip_prefix(USER_PREFIX) {
            Some(name) if !is_own(name) => _ = metadata.user.insert(name.into(), value),
            None if CONTENT_HEADERS.contains(&&*name) => _ = metadata.content.insert(name, value),
            _ => {}
        }
    }
    Ok(Some((metadata, revision == inode.revision)))
}

impl BucketMirror {
    pub(crate) async fn object_headers(
        &self,
        number: u64,
    ) -> Result<Option<Vec<(String, String)>>> {
        let view = self.volume.view().await;
        let (inode, base) = (try_inode(&view, number).await?, layout::base(&view, number).await?);
        let Some((inode, base)) = inode.zip(base) else { return Ok(None) };
        if given(&view, number, &inode).await?.is_some_and(|(_, is_intact)| is_intact) {
            return Ok(None);
        }
        drop(view);
        let object = self.link.head(&base.key).await?.filter(|object| object.tag == base.tag);
        Ok(object.as_ref().and_then(foreign).map(|Metadata { content, user }| {
            let user =
                user.into_iter().map(|(name, value)| (format!("{USER_PREFIX}{name}"), value));
            content.into_iter().chain(user).collect()
        }))
    }
}
