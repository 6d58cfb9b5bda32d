//! A real S3 server with one empty bucket.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::Command;
use std::time::Duration;

use tempfile::TempDir;

use crate::{Process, unused_address};

const ACCESS_KEY: &str = "testbed";
const SECRET_KEY: &str = "a-secret-for-tests";

pub struct Minio {
    pub process: Process,
    address: SocketAddr,
    directory: TempDir,
}

impl Minio {
    pub const BUCKET: &str = "bucket";

    pub fn start() -> io::Result<Self> {
        Self::start_in(&std::env::temp_dir())
    }

    /// With its data somewhere under `parent`.
    pub fn start_in(parent: &std::path::Path) -> io::Result<Self> {
        let (address, directory) = (unused_address()?, TempDir::new_in(parent)?);
        fs::create_dir_all(directory.path().join("data").join(Self::BUCKET))?;
        let mut command = Command::new("minio");
        command.current_dir(&directory).env("HOME", directory.path());
        command.args(["server", "data", "--quiet", "--address", &address.to_string()]);
        command.envs([("MINIO_ROOT_USER", ACCESS_KEY), ("MINIO_ROOT_PASSWORD", SECRET_KEY)]);
        command.envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off")]);
        let mut process = Process::spawn(command, directory.path().join("log"))?;
        process.wait_until(|_| is_healthy(address).unwrap_or(false))?;
        Ok(Self { process, address, directory })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Where it keeps the bucket's objects.
    pub fn bucket_directory(&self) -> std::path::PathBuf {
        self.directory.path().join("data").join(Self::BUCKET)
    }

    /// All that a client needs to reach it at `endpoint`: its own address, or a proxy's.
    pub fn environment(endpoint: SocketAddr) -> BTreeMap<String, String> {
        let variables = [
            ("AWS_ACCESS_KEY_ID", ACCESS_KEY),
            ("AWS_SECRET_ACCESS_KEY", SECRET_KEY),
            ("AWS_REGION", "us-east-1"),
            ("AWS_ENDPOINT_URL", &format!("http://{endpoint}")),
            ("AWS_EC2_METADATA_DISABLED", "true"),
        ];
        variables.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
    }

    /// Multipart uploads that are neither complete nor aborted.
    pub fn open_upload_count(&self) -> io::Result<usize> {
        let objects = fs::read_dir(self.directory.path().join("data/.minio.sys/multipart"))?;
        // The server may remove an object's directory at any moment.
        Ok(objects.flatten().flat_map(|object| fs::read_dir(object.path())).flatten().count())
    }
}

fn is_healthy(address: SocketAddr) -> io::Result<bool> {
    let (mut socket, mut reply) = (TcpStream::connect(address)?, String::new());
    socket.set_read_timeout(Some(Duration::from_secs(5)))?;
    write!(socket, "GET /minio/health/cluster HTTP/1.0\r\nHost: {address}\r\n\r\n")?;
    socket.read_to_string(&mut reply)?;
    Ok(reply.starts_with("HTTP/1.0 200"))
}
