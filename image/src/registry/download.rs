//! A blob as a stream that goes on where a broken connection left it.

use std::io::{self, Read};

use reqwest::StatusCode;

use super::http::Body;
use super::{Registry, RegistryError};

const RESUMPTIONS_MAX: usize = 5;

pub struct Download<'a> {
    registry: &'a Registry,
    path: String,
    /// Or why it was given up, which every later read must say too.
    body: Result<Body<'a>, String>,
    position: u64,
    resumptions: usize,
}

impl<'a> Download<'a> {
    pub fn start(registry: &'a Registry, path: String) -> Result<Self, RegistryError> {
        let body = Ok(registry.http.body(registry.get(&path, 0)?));
        Ok(Self { registry, path, body, position: 0, resumptions: 0 })
    }

    fn resume(&self) -> io::Result<Body<'a>> {
        let response = self.registry.get(&self.path, self.position).map_err(io::Error::other)?;
        let is_whole = response.status() != StatusCode::PARTIAL_CONTENT;
        let mut body = self.registry.http.body(response);
        if is_whole {
            io::copy(&mut body.by_ref().take(self.position), &mut io::sink())?;
        }
        Ok(body)
    }
}

impl Read for Download<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let body = self.body.as_mut().map_err(|cause| io::Error::other(cause.clone()))?;
            let resumed = match body.read(buffer) {
                Ok(length) => {
                    self.position += length as u64;
                    return Ok(length);
                }
                Err(error) if self.resumptions == RESUMPTIONS_MAX => Err(error),
                Err(_) => self.resume(),
            };
            self.resumptions += 1;
            self.body = resumed.map_err(|error| error.to_string());
        }
    }
}
