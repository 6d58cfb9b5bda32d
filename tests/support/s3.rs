//! A host with an S3 gateway, and a client so light that a benchmark measures the server.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, IoSlice, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::SystemTime;

use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::hmac::{self, HMAC_SHA256, Key};

use super::{Host, PATIENCE};

pub const S3_ARGUMENT: &str = "--s3=127.0.0.1:0";

#[derive(Clone)]
pub struct S3Access {
    pub address: SocketAddr,
    pub key_id: String,
    pub secret: String,
}

impl Host {
    /// With a new admin token. The host must have been started with [`S3_ARGUMENT`].
    pub fn s3(&self) -> S3Access {
        let (token, log) = (self.json(&["token", "create", "--admin"]), self.log());
        let line = log.lines().rfind(|line| line.contains("serving at")).unwrap();
        let [key_id, secret] = ["access_key_id", "secret_access_key"]
            .map(|name| token[name].as_str().unwrap().to_owned());
        S3Access { address: line.rsplit(' ').next().unwrap().parse().unwrap(), key_id, secret }
    }
}

impl S3Access {
    pub fn environment(&self) -> BTreeMap<&'static str, String> {
        BTreeMap::from([
            ("AWS_ACCESS_KEY_ID", self.key_id.clone()),
            ("AWS_SECRET_ACCESS_KEY", self.secret.clone()),
            ("AWS_ENDPOINT_URL", format!("http://{}", self.address)),
            ("AWS_REGION", "us-east-1".to_owned()),
            ("AWS_DEFAULT_REGION", "us-east-1".to_owned()),
            ("AWS_EC2_METADATA_DISABLED", "true".to_owned()),
            ("NO_PROXY", "*".to_owned()),
        ])
    }

    /// Its signatures are good for 15 minutes.
    pub fn connect(&self) -> S3Client {
        self.try_connect().unwrap()
    }

    pub fn try_connect(&self) -> io::Result<S3Client> {
        let time = humantime::format_rfc3339_seconds(SystemTime::now())
            .to_string()
            .replace(['-', ':'], "");
        let scope = format!("{}/us-east-1/s3/aws4_request", &time[..8]);
        let derive = |key: Key, part: &str| {
            Key::new(HMAC_SHA256, hmac::sign(&key, part.as_bytes()).as_ref())
        };
        let key = scope
            .split('/')
            .fold(Key::new(HMAC_SHA256, format!("AWS4{}", self.secret).as_bytes()), derive);
        let socket = TcpStream::connect(self.address)?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        let socket = BufReader::with_capacity(256 << 10, socket);
        Ok(S3Client { access: self.clone(), socket, time, scope, key, etag: String::new() })
    }
}

pub struct S3Client {
    access: S3Access,
    socket: BufReader<TcpStream>,
    time: String,
    scope: String,
    key: Key,
    /// Of the last reply.
    pub etag: String,
}

impl S3Client {
    /// `request` is a method, a path, perhaps a query in its canonical form, and perhaps lines of headers.
    pub fn start(&mut self, request: &str, length: usize, body: &[u8]) -> io::Result<()> {
        let (line, more) = request.split_once('\n').unwrap_or((request, ""));
        let (method, target) = line.split_once(' ').unwrap();
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let Self { access: S3Access { address, key_id, .. }, time, scope, .. } = &*self;
        let own =
            format!("host:{address}\nx-amz-content-sha256:UNSIGNED-PAYLOAD\nx-amz-date:{time}");
        let (mut signed, unsigned): (Vec<_>, Vec<_>) =
            more.lines().partition(|it| it.starts_with("x-amz-"));
        signed.extend(own.lines());
        signed.sort_unstable();
        let names = Vec::from_iter(signed.iter().filter_map(|it| it.split(':').next())).join(";");
        let headers = signed.join("\n") + "\n";
        let more = String::from_iter(unsigned.iter().flat_map(|it| [it, "\r\n"]));
        let canonical = format!("{method}\n{path}\n{query}\n{headers}\n{names}\nUNSIGNED-PAYLOAD");
        let text = format!(
            "AWS4-HMAC-SHA256\n{time}\n{scope}\n{}",
            hex::encode(digest(&SHA256, canonical.as_bytes()))
        );
        let (signature, headers) =
            (hex::encode(hmac::sign(&self.key, text.as_bytes())), headers.replace('\n', "\r\n"));
        let head = format!(
            "{line} HTTP/1.1\r\n{headers}{more}content-length:{length}\r\nauthorization:AWS4-HMAC-SHA256 \
             Credential={key_id}/{scope}, SignedHeaders={names}, Signature={signature}\r\n\r\n"
        );
        let mut unsent = &mut [IoSlice::new(head.as_bytes()), IoSlice::new(body)][..];
        while !unsent.is_empty() {
            let sent = self.socket.get_mut().write_vectored(unsent)?;
            IoSlice::advance_slices(&mut unsent, sent);
        }
        Ok(())
    }

    /// For a client that stops half-way.
    pub fn into_socket(self) -> TcpStream {
        self.socket.into_inner()
    }

    fn line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        match self.socket.read_line(&mut line)? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(line.trim_end().to_ascii_lowercase()),
        }
    }

    fn take(&mut self, length: u64, output: &mut impl Write) -> io::Result<()> {
        let mut left = length as usize;
        while left > 0 {
            let buffer = self.socket.fill_buf()?;
            let taken = buffer.len().min(left);
            output.write_all(
                buffer.get(..taken).filter(|_| taken > 0).ok_or(io::ErrorKind::UnexpectedEof)?,
            )?;
            self.socket.consume(taken);
            left -= taken;
        }
        Ok(())
    }

    /// Returns the reply's status, and writes its body to `output`.
    pub fn exchange(
        &mut self,
        request: &str,
        body: &[u8],
        output: &mut impl Write,
    ) -> io::Result<u16> {
        self.start(request, body.len(), body)?;
        let (status, mut length, mut is_chunked) = (self.line()?[9..12].parse().unwrap(), 0, false);
        while let Some((name, value)) = self.line()?.split_once(": ") {
            match name {
                "content-length" if !request.starts_with("HEAD") => length = value.parse().unwrap(),
                "transfer-encoding" => is_chunked = true,
                "etag" => self.etag = value.to_owned(),
                _ => {}
            }
        }
        self.take(length, output)?;
        while is_chunked {
            let length = u64::from_str_radix(&self.line()?, 16).unwrap();
            self.take(length, output)?;
            is_chunked = self.line()?.is_empty() && length > 0;
        }
        Ok(status)
    }

    /// The body of a request that must succeed.
    #[track_caller]
    pub fn ok(&mut self, request: &str, body: &[u8]) -> Vec<u8> {
        let mut reply = Vec::new();
        let status = self.exchange(request, body, &mut reply).unwrap();
        assert!((200..300).contains(&status), "{request}: {status} {}", reply.escape_ascii());
        reply
    }

    /// Starts an upload in parts, and returns its id.
    pub fn begin_upload(&mut self, path: &str) -> String {
        let reply = String::from_utf8(self.ok(&format!("POST {path}?uploads="), b"")).unwrap();
        reply.split("<UploadId>").nth(1).unwrap().split('<').next().unwrap().to_owned()
    }
}
