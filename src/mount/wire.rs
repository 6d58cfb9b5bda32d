//! Calls and replies on a mount's connection, in any order. Each has a number before its head.

use std::io;

use coppice_files::protocol::Ticket;
use coppice_network::Message;
use coppice_tls::frame::{Frame, Header};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use tokio::io::{BufReader, ReadHalf, WriteHalf};

pub struct Incoming(BufReader<ReadHalf<TokioIo<Upgraded>>>);

pub struct Outgoing(WriteHalf<TokioIo<Upgraded>>);

pub fn split(connection: Upgraded) -> (Incoming, Outgoing) {
    let (incoming, outgoing) = tokio::io::split(TokioIo::new(connection));
    (Incoming(BufReader::new(incoming)), Outgoing(outgoing))
}

/// For the request that opens a connection.
pub fn write_ticket(Ticket { session, secret }: Ticket) -> String {
    format!("{session}.{}", u128::from_be_bytes(secret))
}

pub fn parse_ticket(text: &str) -> Option<Ticket> {
    let (session, secret) = text.split_once('.')?;
    Some(Ticket {
        session: session.parse().ok()?,
        secret: secret.parse::<u128>().ok()?.to_be_bytes(),
    })
}

impl Incoming {
    pub async fn next(&mut self) -> io::Result<(u64, Message)> {
        let header = self.header().await?;
        self.rest(header).await
    }

    pub async fn header(&mut self) -> io::Result<Header> {
        Header::read(&mut self.0).await
    }

    pub async fn rest(&mut self, header: Header) -> io::Result<(u64, Message)> {
        let mut message = header.read_message(&mut self.0).await?;
        let number =
            u64::from_be_bytes(*message.head.first_chunk().ok_or(io::ErrorKind::InvalidData)?);
        message.head.drain(..size_of::<u64>());
        Ok((number, message))
    }
}

impl Outgoing {
    /// The connection is of no more use if this is dropped half-way.
    pub async fn send(&mut self, number: u64, mut message: Message) -> io::Result<()> {
        message.head.splice(..0, number.to_be_bytes());
        Frame::new(&message)?.write(&mut self.0).await
    }
}
