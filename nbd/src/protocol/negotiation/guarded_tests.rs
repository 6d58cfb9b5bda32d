use super::*;

const TLS_REQUIRED: u32 = 1 << 31 | 5;
const POLICY: u32 = 1 << 31 | 2;
const GO_TO_DISK: &[u8] = b"\0\0\0\x04disk\0\0";

fn start(tls: TlsState) -> GuardedNegotiation {
    GuardedNegotiation::new(3u32.to_be_bytes(), tls).unwrap()
}

/// The type of the first reply, if there is one.
fn reply_type(negotiation: &mut GuardedNegotiation, option: u32, data: &[u8]) -> Option<u32> {
    match negotiation.screen(option, data).unwrap() {
        Screened::Answer(answer, Next::Option | Next::Close) => {
            (!answer.is_empty()).then(|| u32::from_be_bytes(field(&answer, 12)))
        }
        other => panic!("option {option} led to {other:?}"),
    }
}

#[test]
fn nothing_is_looked_up_before_tls_that_is_required() {
    let mut negotiation = start(TlsState::Required);
    assert_eq!(reply_type(&mut negotiation, OPT_EXPORT_NAME, b"disk"), None);
    for option in (3..32).filter(|option| *option != OPT_STARTTLS) {
        assert_eq!(reply_type(&mut negotiation, option, GO_TO_DISK), Some(TLS_REQUIRED));
    }
    assert!(matches!(negotiation.screen(OPT_STARTTLS, &[]), Ok(Screened::StartTls(_))));
    let screened = negotiation.screen(OPT_GO, GO_TO_DISK);
    assert!(matches!(screened, Ok(Screened::Find { name: b"disk", will_use: true })));
    assert_eq!(reply_type(&mut negotiation, OPT_LIST, &[]), Some(POLICY));
    assert_ne!(reply_type(&mut negotiation, OPT_STARTTLS, &[]), Some(REP_ACK));
}

#[test]
fn tls_forgets_what_was_agreed_before_it() {
    let mut negotiation = start(TlsState::Offered);
    assert_eq!(reply_type(&mut negotiation, OPT_STRUCTURED_REPLY, &[]), Some(REP_ACK));
    negotiation.screen(OPT_STARTTLS, &[]).unwrap();
    let export = Export { name: "disk", size_bytes: 512, is_read_only: false };
    let (_, next) = negotiation.grant(OPT_GO, GO_TO_DISK, export, true).unwrap();
    assert!(matches!(next, Next::Transmission(Features { structured_replies: false, .. })));
}

#[test]
fn a_malformed_request_opens_no_export() {
    let mut negotiation = start(TlsState::Unavailable);
    for length in 0..GO_TO_DISK.len() {
        assert_ne!(reply_type(&mut negotiation, OPT_GO, &GO_TO_DISK[..length]), Some(REP_ACK));
    }
    assert_eq!(reply_type(&mut negotiation, OPT_STARTTLS, &[]), Some(POLICY));
}
