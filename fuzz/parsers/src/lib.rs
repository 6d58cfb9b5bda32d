//! The bodies of the fuzz targets.
//!
//! Each gives any bytes to one parser, and says whether it accepted them. It panics if the parser
//! does, or accepts something that its callers rely on never seeing.

mod files;
mod nbd;
mod stored;
mod virtio;

pub use files::{item_description, item_node, mount_call};
pub use nbd::{nbd_options, nbd_request};
pub use stored::{record_description, record_header, relocation_table, segment_header, tree_node};
pub use virtio::virtio_request;

/// Of the disk that requests are checked against.
const SIZE_BYTES: u64 = 1 << 30;

fn assert_on_disk(offset: u64, length: u64) {
    assert!(u128::from(offset) + u128::from(length) <= SIZE_BYTES.into());
    assert!((offset | length).is_multiple_of(coppice_device::SECTOR_BYTES));
}
