//! Calls that are timed without the start of a process, or made by the thousand.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::blocks::host::Host;
use crate::support;

pub struct Api(support::Api);

impl Api {
    pub fn connect(host: &Host) -> Self {
        Self(support::Api::connect(&host.data.join("api.sock")))
    }

    pub fn checkpoint(&mut self, volume: &str, label: &str) -> Result<()> {
        self.post(&format!("/v1/volumes/{volume}/checkpoints"), json!({ "label": label }))
    }

    pub fn branch(&mut self, reference: &str, name: &str) -> Result<()> {
        self.post(&format!("/v1/volumes/{reference}/branches"), json!({ "name": name }))
    }

    fn post(&mut self, path: &str, body: Value) -> Result<()> {
        let (status, reply) = self.0.call("POST", path, Some(body));
        ensure!(status == 200, "POST {path}: {reply}");
        Ok(())
    }
}
