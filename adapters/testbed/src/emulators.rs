//! Emulators of Azure Blob Storage and Google Cloud Storage.

use std::collections::BTreeMap;
use std::io;
use std::net::{SocketAddr, TcpStream};
use std::process::Command;

use tempfile::TempDir;

use crate::{Process, unused_address};

pub struct Emulator {
    _process: Process,
    pub endpoint: String,
    /// The credentials that a client needs.
    pub environment: BTreeMap<String, String>,
    _directory: TempDir,
}

impl Emulator {
    pub const AZURE_ACCOUNT: &str = "testbed";
    pub const AZURE_KEY: &str = "YS1zZWNyZXQtZm9yLXRlc3Rz";

    /// Azurite, with no container.
    pub fn azure() -> io::Result<Self> {
        let (address, mut command) = (unused_address()?, Command::new("azurite-blob"));
        command.args([
            "--blobHost",
            &address.ip().to_string(),
            "--blobPort",
            &address.port().to_string(),
        ]);
        command.args([
            "--silent",
            "--disableTelemetry",
            "--skipApiVersionCheck",
            "--disableProductStyleUrl",
        ]);
        command.env("AZURITE_ACCOUNTS", format!("{}:{}", Self::AZURE_ACCOUNT, Self::AZURE_KEY));
        let variables = [
            ("AZURE_STORAGE_ACCOUNT_NAME", Self::AZURE_ACCOUNT),
            ("AZURE_STORAGE_ACCOUNT_KEY", Self::AZURE_KEY),
        ];
        Self::start(command, address, &format!("/{}", Self::AZURE_ACCOUNT), &variables)
    }

    /// gcp-storage-emulator, with one empty bucket. It ignores conditions and credentials.
    pub fn gcs(bucket: &str) -> io::Result<Self> {
        let (address, mut command) = (unused_address()?, Command::new("gcp-storage-emulator"));
        command.args([
            "start",
            "--host",
            &address.ip().to_string(),
            "--port",
            &address.port().to_string(),
        ]);
        command.args(["--quiet", "--no-store-on-disk", "--default-bucket", bucket]);
        Self::start(command, address, "", &[("GOOGLE_BEARER_TOKEN", "a-token-for-tests")])
    }

    fn start(
        mut command: Command,
        address: SocketAddr,
        path: &str,
        variables: &[(&str, &str)],
    ) -> io::Result<Self> {
        let directory = TempDir::new()?;
        command.current_dir(&directory);
        let mut process = Process::spawn(command, directory.path().join("log"))?;
        process.wait_until(|_| TcpStream::connect(address).is_ok())?;
        let environment =
            variables.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        Ok(Self {
            _process: process,
            endpoint: format!("http://{address}{path}"),
            environment,
            _directory: directory,
        })
    }
}
