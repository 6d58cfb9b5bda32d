//! Sizes as people type and read them, in powers of 1024.

use coppice_device::SECTOR_BYTES;

#[derive(Debug, thiserror::Error)]
#[error("{0}: write a size such as 512M, 10GiB or 1.5T")]
pub struct SizeError(parse_size::Error);

pub fn parse(text: &str) -> Result<u64, SizeError> {
    parse_size::Config::new().with_binary().parse_size(text.trim()).map_err(SizeError)
}

/// A volume's size, rounded up to whole sectors.
pub fn parse_sectors(text: &str) -> Result<u64, SizeError> {
    let rounded = parse(text)?.checked_next_multiple_of(SECTOR_BYTES);
    rounded.ok_or(SizeError(parse_size::Error::PosOverflow))
}

pub fn show(bytes: u64) -> String {
    indicatif::HumanBytes(bytes).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_is_in_powers_of_1024() {
        for text in ["10G", "10g", "10GiB", "10 gb", "10GB", " 10 G\n", "10240M", "10737418240"] {
            assert_eq!(parse(text).unwrap(), 10 << 30, "{text:?}");
        }
        assert_eq!(parse("1.5T").unwrap(), 3 << 39);
        assert_eq!(parse_sectors("1000").unwrap(), 1024);
    }

    #[test]
    fn what_is_ambiguous_or_too_large_is_refused() {
        for text in ["", "G", "-1G", "1,5G", "ten", "10X", "99999999T", "18446744073709551615"] {
            assert!(parse_sectors(text).is_err(), "{text:?}");
        }
    }
}
