//! Tenants side by side: what their tokens reach, and that none can starve the rest.

mod bounds;
mod crowds;
mod lineage;
mod mounts;
mod protocols;
mod quotas;
mod rates;
mod routes;

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::ops::Deref;

use serde_json::Value;

use crate::support::{self, Mount, PATIENCE, S3_ARGUMENT, S3Access};
use crate::tcp::TcpHost;

/// A host with all three ports.
struct Service {
    host: TcpHost,
    api: SocketAddr,
    nbd: SocketAddr,
    s3: SocketAddr,
}

/// What `token create --json` prints.
#[derive(Clone)]
struct Token(Value);

impl Token {
    fn text(&self, field: &str) -> &str {
        self.0[field].as_str().unwrap()
    }

    fn bearer(&self) -> &str {
        self.text("token")
    }
}

impl Deref for Service {
    type Target = TcpHost;

    fn deref(&self) -> &TcpHost {
        &self.host
    }
}

impl Service {
    fn start(arguments: &[&str]) -> Self {
        let host = TcpHost::start_on("127.0.0.1", &[&[S3_ARGUMENT], arguments].concat());
        let log = host.log();
        let line = log.lines().rfind(|line| line.contains("serving at")).unwrap();
        let addresses = Vec::from_iter(line.split(' ').filter_map(|word| word.parse().ok()));
        let [api, nbd, s3] = addresses.try_into().unwrap();
        Self { host, api, nbd, s3 }
    }

    fn issue(&self, arguments: &[&str]) -> Token {
        Token(self.json(&[&["token", "create"], arguments].concat()))
    }

    fn revoke(&self, token: &Token) {
        self.run(&["token", "revoke", token.text("id")]);
    }

    /// The command line, as the token's holder.
    #[track_caller]
    fn json_as(&self, token: &Token, arguments: &[&str]) -> Value {
        serde_json::from_str(&support::run(self.remote(token.bearer(), arguments).arg("--json")))
            .unwrap()
    }

    #[track_caller]
    fn fail_as(&self, token: &Token, arguments: &[&str]) -> String {
        support::fail(&mut self.remote(token.bearer(), arguments))
    }

    /// `request` is a method, a path and perhaps JSON.
    fn begin(&self, bearer: &str, request: &str) -> TcpStream {
        let mut parts = request.splitn(3, ' ');
        let [method, path, body] = [(); 3].map(|()| parts.next().unwrap_or_default());
        let head = format!(
            "{method} {path} HTTP/1.1\r\nhost: a\r\nconnection: close\r\nauthorization: Bearer {bearer}\r\n\
             content-type: application/json\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        );
        connect(self.api, head.as_bytes())
    }

    /// The status, and the whole reply.
    fn call(&self, bearer: &str, request: &str) -> (u16, String) {
        let reply = rest_of(&mut self.begin(bearer, request));
        (reply[9..12].parse().unwrap(), reply)
    }

    fn keys(&self, token: &Token) -> S3Access {
        let [key_id, secret] =
            ["access_key_id", "secret_access_key"].map(|it| token.text(it).into());
        S3Access { address: self.s3, key_id, secret }
    }

    /// The status and body of one S3 request.
    fn s3(&self, token: &Token, request: &str, body: &[u8]) -> (u16, String) {
        let mut reply = Vec::new();
        let status = self.keys(token).connect().exchange(request, body, &mut reply).unwrap();
        (status, String::from_utf8_lossy(&reply).into_owned())
    }

    /// Whether qemu-io can do it.
    fn nbd(&self, token: &Token, reference: &str, command: &str) -> bool {
        let mut qemu_io = self.qemu_io(&format!("{reference}/{}", token.bearer()));
        qemu_io.args(command.starts_with("read").then_some("-r")).args(["-c", command]);
        support::output(&mut qemu_io).status.success()
    }

    fn mount_as(&self, token: &Token, reference: &str, name: &str, options: &[&str]) -> Mount {
        Mount::start(
            self.remote(token.bearer(), &["mount", reference]).args(options),
            self.path(name),
        )
    }
}

fn connect(address: SocketAddr, first: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    // The host may refuse it before it has read all.
    _ = stream.write_all(first);
    stream
}

/// All that comes until the host ends the connection.
fn rest_of(stream: &mut TcpStream) -> String {
    let mut bytes = Vec::new();
    if let Err(error) = stream.read_to_end(&mut bytes) {
        assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

/// The tokens that must not do all that a volume's own may.
struct Suspects {
    own: Token,
    reader: Token,
    other: Token,
    /// Revoked, expired, made with one that was revoked, and of an earlier volume of the same name.
    ended: [Token; 4],
}

impl Suspects {
    /// Makes `vol` with the checkpoint `one`, and `other`. `fill` gives a volume of that name its contents.
    fn gather(service: &Service, kind: &str, fill: impl Fn(&str)) -> Self {
        service.run(&["create", "vol", kind]);
        let outlived = service.issue(&["vol"]);
        service.run(&["delete", "vol"]);
        for name in ["vol", "other"] {
            service.run(&["create", name, kind]);
            fill(name);
            service.run(&["checkpoint", name, "one"]);
        }
        let (expired, revoked) =
            (service.issue(&["vol", "--expires=1s"]), service.issue(&["--admin"]));
        let heir = Token(service.json_as(&revoked, &["token", "create", "vol"]));
        service.revoke(&revoked);
        let has_expired = || service.call(expired.bearer(), "GET /v1/volumes").0 == 401;
        support::wait_until("the token expires", has_expired);
        Self {
            own: service.issue(&["vol"]),
            reader: service.issue(&["vol", "--read-only"]),
            other: service.issue(&["other"]),
            ended: [revoked, expired, heir, outlived],
        }
    }
}
