//! The handshake with a stranger: TLS first, and nothing said of an export until it is granted.

use super::{
    Export, Features, Fields, Negotiation, Next, OPT_ABORT, OPT_EXPORT_NAME, OPT_GO, OPT_INFO,
    OPT_LIST, OPT_STARTTLS, Rejection, Replies, Violation,
};

/// For the options whose answers do not depend on an export. All have the same metadata contexts.
const NO_EXPORT: Export<'static> = Export { name: "", size_bytes: 0, is_read_only: true };

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TlsState {
    Unavailable,
    Offered,
    Required,
    InUse,
}

/// What to do about an option.
#[derive(Debug)]
pub enum Screened<'a> {
    /// Send this, and go on as told.
    Answer(Vec<u8>, Next),
    /// Send this, and begin TLS.
    StartTls(Vec<u8>),
    /// Find the export, then call [`GuardedNegotiation::grant`] or [`GuardedNegotiation::refuse`].
    Find { name: &'a [u8], will_use: bool },
}

#[derive(Debug)]
pub struct GuardedNegotiation {
    inner: Negotiation,
    tls: TlsState,
}

impl GuardedNegotiation {
    pub fn new(client_flags: [u8; 4], tls: TlsState) -> Result<Self, Violation> {
        let inner = Negotiation { checks_names: false, ..Negotiation::new(client_flags)? };
        Ok(Self { inner, tls })
    }

    pub fn screen<'a>(&mut self, option: u32, data: &'a [u8]) -> Result<Screened<'a>, Violation> {
        let rejection = match (option, self.tls) {
            (OPT_STARTTLS, _) if !data.is_empty() => Rejection::Malformed,
            (OPT_STARTTLS, TlsState::InUse) => Rejection::TlsTwice,
            (OPT_STARTTLS, TlsState::Unavailable) => {
                Rejection::Policy("the host has no certificate: start it with one".to_owned())
            }
            (OPT_STARTTLS, _) => {
                // What was agreed in plain text may have been tampered with.
                (self.tls, self.inner.features) = (TlsState::InUse, Features::default());
                let (answer, _) = Replies { option, bytes: Vec::new() }.finish(Ok(Next::Option));
                return Ok(Screened::StartTls(answer));
            }
            (_, TlsState::Required) if option != OPT_ABORT => Rejection::NeedsTls,
            (OPT_LIST, _) => Rejection::Policy("exports are not listed: name one".to_owned()),
            (OPT_EXPORT_NAME, _) => return Ok(Screened::Find { name: data, will_use: true }),
            (OPT_INFO | OPT_GO, _) => {
                // All of it is checked first, so that no export is opened for a request that fails.
                let mut unsent = Replies { option, bytes: Vec::new() };
                let checked = self.inner.describe(Fields(data), NO_EXPORT, &mut unsent);
                match checked.and_then(|()| Fields(data).string()) {
                    Ok(name) => return Ok(Screened::Find { name, will_use: option == OPT_GO }),
                    Err(malformed) => malformed,
                }
            }
            _ => {
                let (answer, next) = self.inner.answer(option, data, NO_EXPORT)?;
                return Ok(Screened::Answer(answer, next));
            }
        };
        let (answer, next) = reject(option, rejection);
        Ok(Screened::Answer(answer, next))
    }

    pub fn grant(
        &mut self,
        option: u32,
        data: &[u8],
        export: Export<'_>,
        offers_multi_conn: bool,
    ) -> Result<(Vec<u8>, Next), Violation> {
        self.inner.offers_multi_conn = offers_multi_conn;
        self.inner.answer(option, data, export)
    }

    pub fn refuse(&self, option: u32, why: String) -> (Vec<u8>, Next) {
        reject(option, Rejection::Policy(why))
    }
}

fn reject(option: u32, rejection: Rejection) -> (Vec<u8>, Next) {
    match option {
        // This option has no way to carry an error.
        OPT_EXPORT_NAME => (Vec::new(), Next::Close),
        _ => Replies { option, bytes: Vec::new() }.finish(Err(rejection)),
    }
}
