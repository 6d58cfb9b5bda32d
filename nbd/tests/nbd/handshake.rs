use std::io::Read;
use std::time::Duration;

use coppice_device::MemoryDevice;
use coppice_nbd::protocol::{Export, Negotiation};
use coppice_nbd::{CONNECTIONS_MAX, Timeouts};

use crate::client::*;
use crate::fixture::{Fixture, MIB, eventually, noise};

const OPT_EXPORT_NAME: u32 = 1;
const OPT_ABORT: u32 = 2;
const OPT_LIST: u32 = 3;
const OPT_STARTTLS: u32 = 5;
const OPT_INFO: u32 = 6;
const OPT_LIST_META_CONTEXT: u32 = 9;
const UNSUPPORTED: u32 = 1 << 31 | 1;
const INVALID: u32 = 1 << 31 | 3;
const UNKNOWN: u32 = 1 << 31 | 6;

#[test]
fn export_name_selects_the_device_with_or_without_padding() {
    let fixture = Fixture::holding(vec![7; MIB]);
    for (name, client_flags, padding_bytes) in [("", 3, 0), ("disk", 1, 124), ("", 0, 124)] {
        let mut client = Client::connect_with_flags(&fixture.socket(), client_flags);
        client.send_option(OPT_EXPORT_NAME, name.as_bytes());
        assert_eq!((client.number(8), client.number(2)), (MIB as u64, 0b1101_0110_1101));
        assert_eq!(client.bytes(padding_bytes), vec![0; padding_bytes]);
        assert_eq!(client.call(READ, 0, 512, 512), Ok(vec![7; 512]));
    }
}

#[test]
fn a_rejected_option_leaves_the_handshake_usable() {
    let fixture = Fixture::holding(vec![7; MIB]);
    let mut client = Client::connect(&fixture.socket());
    for (option, data, verdict) in [
        (OPT_STARTTLS, vec![], UNSUPPORTED),
        (999, vec![1; 100], UNSUPPORTED),
        (OPT_LIST, vec![0], INVALID),
        (OPT_STRUCTURED_REPLY, vec![0], INVALID),
        (OPT_GO, vec![], INVALID),
        (OPT_GO, vec![0xff; 6], INVALID),
        (OPT_GO, [export_query(""), vec![0]].concat(), INVALID),
        (OPT_GO, export_query("other"), UNKNOWN),
        (OPT_INFO, export_query("other"), UNKNOWN),
        (OPT_INFO, export_query("disk"), ACK),
        (OPT_SET_META_CONTEXT, context_query("", &["base:allocation"]), INVALID),
        (OPT_LIST_META_CONTEXT, context_query("other", &[]), UNKNOWN),
        (OPT_LIST_META_CONTEXT, [string(""), vec![0xff; 4]].concat(), INVALID),
    ] {
        assert_eq!(client.verdict(option, &data), verdict, "option {option} with {data:?}");
    }
    assert_eq!(client.option(OPT_LIST, &[]), [(2, string("disk")), (ACK, vec![])]);
    assert_eq!(client.go().call(READ, 0, 0, 512), Ok(vec![7; 512]));
}

#[test]
fn wildcards_list_contexts_and_only_the_last_selection_counts() {
    let fixture = Fixture::holding(vec![0; MIB]);
    let mut client = Client::connect(&fixture.socket());
    client.option(OPT_STRUCTURED_REPLY, &[]);
    for (option, queries, match_count) in [
        (OPT_SET_META_CONTEXT, &["qemu:other", "base:allocation"][..], 1),
        (OPT_SET_META_CONTEXT, &["base:"], 0),
        (OPT_SET_META_CONTEXT, &[], 0),
        (OPT_LIST_META_CONTEXT, &[], 1),
        (OPT_LIST_META_CONTEXT, &["base:"], 1),
        (OPT_LIST_META_CONTEXT, &["qemu:"], 0),
    ] {
        assert_eq!(client.option(option, &context_query("disk", queries)).len(), match_count + 1);
    }
    assert_eq!(client.go().call(BLOCK_STATUS, 0, 0, 512), Err(22));
}

#[test]
fn a_broken_or_aborted_handshake_ends_only_its_connection() {
    let fixture = Fixture::holding(vec![7; MIB]);
    let mut bystander = fixture.client();
    Client::connect_with_flags(&fixture.socket(), 7).expect_end();
    for message in [
        &b"GET / HTTP/1.1\r\n"[..],
        b"IHAVEOPT\0\0\0\x07\xff\xff\xff\xff",
        b"IHAVEOPT\0\0\0\x01\0\0\0\x05other",
    ] {
        let mut client = Client::connect(&fixture.socket());
        client.send(message);
        assert_eq!(client.expect_end(), b"");
    }
    let mut client = Client::connect(&fixture.socket());
    assert_eq!(client.verdict(OPT_ABORT, &[]), ACK);
    client.expect_end();
    assert_eq!(bystander.call(READ, 0, 0, 512), Ok(vec![7; 512]));
}

#[test]
fn a_silent_client_is_dropped() {
    let timeouts = Timeouts { handshake: Duration::from_millis(50), ..Timeouts::default() };
    let fixture = Fixture::new(MemoryDevice::new(vec![0; MIB], false), MIB, timeouts);
    Client::open(&fixture.socket()).expect_end();
}

#[test]
fn connections_past_the_limit_are_closed_until_one_leaves() {
    let fixture = Fixture::holding(vec![0; MIB]);
    let mut clients: Vec<_> = (0..CONNECTIONS_MAX).map(|_| fixture.client()).collect();
    assert_eq!(Client::open(&fixture.socket()).expect_end(), b"");
    clients.pop();
    eventually(|| Client::open(&fixture.socket()).stream.read(&mut [0]).unwrap() == 1);
}

#[test]
fn damaged_options_are_always_answered() {
    let export = Export { name: "disk", size_bytes: 4096, is_read_only: false };
    let mut negotiation = Negotiation::new([0, 0, 0, 3]).unwrap();
    for seed in 0..5000 {
        let dice = noise(seed, 5).into_iter().map(usize::from).collect::<Vec<_>>();
        let samples = [export_query("disk"), context_query("", &["base:", "base:allocation"])];
        let mut data = samples[dice[0] % 2].clone();
        let position = dice[1] % data.len();
        data[position] = dice[2] as u8;
        data.truncate(dice[3]);
        let (answer, _) = negotiation.answer(2 + dice[4] as u32 % 10, &data, export).unwrap();
        assert!(answer.len() >= 20);
    }
}
