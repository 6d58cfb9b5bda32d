//! What an NBD client sends.

use coppice_nbd::protocol::{
    Command, Export, Features, Negotiation, Next, OPTION_BYTES_MAX, OptionHeader,
    PAYLOAD_BYTES_MAX, Request,
};

use crate::{SIZE_BYTES, assert_on_disk};

const EXPORT: Export<'_> = Export { name: "disk", size_bytes: SIZE_BYTES, is_read_only: false };
const ANSWER_BYTES_MAX: usize = 512;

/// The client's flags, then its options. Accepted if they lead to the transmission phase.
pub fn nbd_options(input: &[u8]) -> bool {
    negotiate(input).is_some_and(|features| {
        assert!(features.structured_replies || !features.block_status);
        true
    })
}

fn negotiate(input: &[u8]) -> Option<Features> {
    let (flags, mut input) = input.split_first_chunk()?;
    let mut negotiation = Negotiation::new(*flags).ok()?;
    loop {
        let (header, rest) = input.split_first_chunk()?;
        let header = OptionHeader::parse(header).ok()?;
        assert!(header.data_bytes <= OPTION_BYTES_MAX);
        let (data, rest) = rest.split_at_checked(header.data_bytes as usize)?;
        let (answer, next) = negotiation.answer(header.option, data, EXPORT).ok()?;
        assert!((1..=ANSWER_BYTES_MAX).contains(&answer.len()));
        match next {
            Next::Option => input = rest,
            Next::Transmission(features) => return Some(features),
            Next::Close => return None,
        }
    }
}

/// A byte of settings, then a request.
pub fn nbd_request(input: &[u8]) -> bool {
    let Some((settings, rest)) = input.split_first() else { return false };
    let Some(Ok(request)) = rest.first_chunk().map(Request::parse) else { return false };
    assert!(request.payload_bytes() <= PAYLOAD_BYTES_MAX as usize);
    let export = Export { is_read_only: settings & 1 != 0, ..EXPORT };
    let features =
        Features { structured_replies: settings & 2 != 0, block_status: settings & 4 != 0 };
    if request.check(export, features).is_err() {
        return false;
    }
    match request.command {
        Command::Flush | Command::Disconnect => return true,
        Command::Unknown => panic!("an unknown command passes"),
        Command::Read => assert!(request.length <= PAYLOAD_BYTES_MAX),
        Command::Write | Command::Trim | Command::WriteZeroes => assert!(!export.is_read_only),
        Command::BlockStatus => assert!(features.block_status),
        Command::Cache => {}
    }
    assert_on_disk(request.offset, request.length.into());
    true
}
