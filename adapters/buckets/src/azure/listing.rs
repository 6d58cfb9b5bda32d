//! The answer to List Blobs.

use std::collections::BTreeMap;

use coppice_bucket::store::{CONTENT_HEADERS, Metadata, Object, Page, StoreError};
use serde::Deserialize;

use crate::{refused, rest, unavailable, unquote};

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Listing {
    blobs: Blobs,
    next_marker: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Blobs {
    blob: Vec<Blob>,
    blob_prefix: Vec<Blob>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Blob {
    name: Name,
    properties: BTreeMap<String, String>,
    metadata: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Name {
    /// Set for a name that XML cannot hold.
    #[serde(rename = "@Encoded")]
    is_encoded: bool,
    #[serde(rename = "$text")]
    text: String,
}

impl Name {
    fn into_key(self) -> String {
        if self.is_encoded { rest::unescape(&self.text) } else { self.text }
    }
}

/// From properties whose names are those of the headers, in any case.
pub(super) fn object(
    properties: impl IntoIterator<Item = (String, String)>,
    user: BTreeMap<String, String>,
) -> Result<Object, StoreError> {
    let given = properties.into_iter().filter(|(_, value)| !value.is_empty());
    let mut content =
        BTreeMap::from_iter(given.map(|(name, value)| (name.to_ascii_lowercase(), value)));
    let size_bytes = content.get("content-length").and_then(|length| length.parse().ok());
    let known = content.get("etag").map(|tag| unquote(tag)).zip(size_bytes);
    let (tag, size_bytes) = known.ok_or_else(|| refused("a blob has no ETag or size"))?;
    let modified = rest::time(content.get("last-modified").map_or("", String::as_str));
    content.retain(|name, _| CONTENT_HEADERS.contains(&name.as_str()));
    Ok(Object {
        tag,
        size_bytes,
        modified,
        metadata: Some(Metadata { content, user }),
        is_versioned: false,
    })
}

pub(super) fn page(xml: &[u8]) -> Result<Page, StoreError> {
    let Listing { blobs, next_marker } =
        quick_xml::de::from_reader(xml).map_err(|error| unavailable(&error))?;
    let mut page = Page { next: next_marker.filter(|next| !next.is_empty()), ..Page::default() };
    page.prefixes.extend(blobs.blob_prefix.into_iter().map(|prefix| prefix.name.into_key()));
    for Blob { name, properties, metadata } in blobs.blob {
        // Azure's own tools mark a directory so.
        if metadata.get("hdi_isfolder").is_some_and(|is_folder| is_folder == "true") {
            page.prefixes.push(name.into_key() + "/");
        } else {
            page.objects.push((name.into_key(), object(properties, metadata)?));
        }
    }
    Ok(page)
}

#[cfg(test)]
mod tests {
    #[test]
    fn names_are_exact() {
        let blob = |name: &str, more: &str| {
            let properties = "<Properties><Etag>0x1</Etag><Content-Length>3</Content-Length><Content-Type/></Properties>";
            format!("<Blob>{name}{properties}{more}</Blob>")
        };
        let blobs = [
            blob("<Name> a &amp; %41 </Name>", "<Metadata/>"),
            "<BlobPrefix><Name>d//</Name></BlobPrefix>".into(),
            blob("<Name Encoded=\"true\">b%01</Name>", ""),
            blob("<Name>e</Name>", "<Metadata><hdi_isfolder>true</hdi_isfolder></Metadata>"),
        ];
        let xml = format!(
            "<EnumerationResults><Blobs>{}</Blobs><NextMarker/></EnumerationResults>",
            blobs.concat()
        );
        let page = super::page(xml.as_bytes()).unwrap();
        assert_eq!(
            Vec::from_iter(page.objects.iter().map(|(key, _)| &**key)),
            [" a & %41 ", "b\u{1}"]
        );
        assert_eq!((page.prefixes, page.next), (vec!["d//".into(), "e/".into()], None));
    }
}
