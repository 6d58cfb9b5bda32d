//! The reference registry on loopback, and a stand-in for the services beside it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::{fs, thread};

use coppice_testbed::{Process, unused_address};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::support::Host;

pub const PASSWORD: &str = "pass:word";
/// `me` and that password, as htpasswd and as a header hold them.
pub const HTPASSWD: &str = "me:$2b$04$abcdefghijklmnopqrstuu7govE5p0NSk1WUEk5C2Qm3hpPC6VJ66";
pub const BASIC: &str = "bWU6cGFzczp3b3Jk";

/// All registries of one host serve the same files.
pub struct Registry {
    pub address: SocketAddr,
    _process: Process,
}

impl Registry {
    pub fn start(host: &Host, mut config: Value) -> Self {
        let address = unused_address().unwrap();
        config["version"] = "0.1".into();
        config["http"]["addr"] = address.to_string().into();
        config["storage"] = json!({"filesystem": {"rootdirectory": host.path("registry")}});
        let path = host.path(&format!("registry-{}.yml", address.port()));
        fs::write(&path, config.to_string()).unwrap();
        let mut command = host.tool("docker-registry");
        command.arg("serve").arg(&path);
        let mut process = Process::spawn(command, path.with_extension("log")).unwrap();
        process.wait_until(|log| log.contains("listening on")).unwrap();
        Self { address, _process: process }
    }

    /// A registry that anyone may use, which holds the image of the layout as `team/app:v1`.
    pub fn with(host: &Host, image: &str, options: &str) -> Self {
        let registry = Self::start(host, json!({}));
        host.shell(&format!(
            "skopeo --insecure-policy copy -q --dest-tls-verify=false {options} oci:{image} {}",
            registry.reference()
        ));
        registry
    }

    pub fn reference(&self) -> String {
        format!("docker://{}/team/app:v1", self.address)
    }
}

/// Answers each request, given as text, with a status and further headers, and a body.
pub struct Service {
    pub address: SocketAddr,
    pub requests: Arc<Mutex<Vec<String>>>,
}

impl Service {
    pub fn start(answer: impl Fn(&str) -> (String, Vec<u8>) + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let service = Self { address: listener.local_addr().unwrap(), requests: Arc::default() };
        let requests = service.requests.clone();
        thread::spawn(move || {
            for stream in listener.incoming() {
                let mut stream = BufReader::new(stream.unwrap());
                let mut request = String::new();
                while stream.read_line(&mut request).unwrap() > 2 {}
                let length = request.lines().find_map(|it| it.strip_prefix("content-length: "));
                let length = length.map_or(0, |length| length.parse().unwrap());
                stream.by_ref().take(length).read_to_string(&mut request).unwrap();
                let (status, body) = answer(&request);
                requests.lock().push(request);
                let length = body.len();
                let head = format!(
                    "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n"
                );
                stream.get_mut().write_all(&[head.as_bytes(), &body].concat()).unwrap();
            }
        });
        service
    }
}
