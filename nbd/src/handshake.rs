//! Carries a [`Negotiation`] over a link, within a time limit.

use std::io::{self, IoSlice};
use std::time::{Duration, Instant};

use coppice_poll::PollFlags;

use crate::error::ConnectionError;
use crate::link::{Link, Stream};
use crate::protocol::{Export, Features, GREETING, Negotiation, Next, OptionHeader};

/// `None` if the client chose not to go on to the transmission phase.
pub(crate) fn negotiate<S: Stream>(
    link: &mut Link<S>,
    export: Export<'_>,
    time_limit: Duration,
) -> Result<Option<Features>, ConnectionError> {
    let mut client = Client { link, deadline: Instant::now() + time_limit };
    client.send(GREETING)?;
    let mut negotiation = Negotiation::new(client.receive_array()?)?;
    loop {
        let header = OptionHeader::parse(&client.receive_array()?)?;
        let mut data = vec![0; header.data_bytes as usize];
        client.receive(&mut data)?;
        let (answer, next) = negotiation.answer(header.option, &data, export)?;
        client.send(&answer)?;
        match next {
            Next::Option => {}
            Next::Transmission(features) => return Ok(Some(features)),
            Next::Close => return Ok(None),
        }
    }
}

struct Client<'a, S> {
    link: &'a mut Link<S>,
    deadline: Instant,
}

impl<S: Stream> Client<'_, S> {
    fn send(&mut self, bytes: &[u8]) -> Result<(), ConnectionError> {
        self.transfer(bytes.len(), PollFlags::OUT, |link, done| {
            link.send(&[IoSlice::new(&bytes[done..])])
        })
    }

    fn receive(&mut self, bytes: &mut [u8]) -> Result<(), ConnectionError> {
        self.transfer(bytes.len(), PollFlags::IN, |link, done| link.receive(&mut bytes[done..]))
    }

    fn receive_array<const N: usize>(&mut self) -> Result<[u8; N], ConnectionError> {
        let mut bytes = [0; N];
        self.receive(&mut bytes).map(|()| bytes)
    }

    fn transfer(
        &mut self,
        total_bytes: usize,
        event: PollFlags,
        mut attempt: impl FnMut(&mut Link<S>, usize) -> io::Result<Option<usize>>,
    ) -> Result<(), ConnectionError> {
        let mut done_bytes = 0;
        while done_bytes < total_bytes {
            self.link.check_stop()?;
            let time_left = self.deadline.checked_duration_since(Instant::now());
            let time_left = time_left.ok_or(ConnectionError::SlowHandshake)?;
            match attempt(self.link, done_bytes)? {
                Some(0) => return Err(ConnectionError::HungUp),
                Some(bytes) => done_bytes += bytes,
                None => self.link.wait(event, Some(time_left))?,
            }
        }
        Ok(())
    }
}
