use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use serde_json::Value;

/// A kept-alive connection to the API, light enough that timing it times the host.
pub struct Api(BufReader<UnixStream>);

impl Api {
    pub fn connect(socket: &Path) -> Self {
        let stream = UnixStream::connect(socket).unwrap();
        stream.set_read_timeout(Some(super::PATIENCE)).unwrap();
        Self(BufReader::new(stream))
    }

    /// The reply's status and JSON.
    pub fn call(&mut self, method: &str, path: &str, body: Option<Value>) -> (u16, Value) {
        let body = body.map(|json| json.to_string()).unwrap_or_default();
        self.send(method, path, body.len(), body.as_bytes());
        self.receive()
    }

    #[track_caller]
    pub fn get(&mut self, path: &str) -> Value {
        self.succeed("GET", path, None)
    }

    #[track_caller]
    pub fn post(&mut self, path: &str, body: Value) -> Value {
        self.succeed("POST", path, Some(body))
    }

    #[track_caller]
    pub fn delete(&mut self, path: &str) -> Value {
        self.succeed("DELETE", path, None)
    }

    #[track_caller]
    fn succeed(&mut self, method: &str, path: &str, body: Option<Value>) -> Value {
        let (status, reply) = self.call(method, path, body);
        assert_eq!(status, 200, "{method} {path}: {reply}");
        reply
    }

    /// Sends a request that promises `length` bytes, of which `body` may be only the first.
    pub fn send(&mut self, method: &str, path: &str, length: usize, body: &[u8]) {
        let head = format!(
            "{method} {path} HTTP/1.1\r\nhost: coppice\r\n\
             content-type: application/json\r\ncontent-length: {length}\r\n\r\n"
        );
        self.0.get_mut().write_all(&[head.as_bytes(), body].concat()).unwrap();
    }

    pub fn receive(&mut self) -> (u16, Value) {
        let lines = self.0.by_ref().lines().map(Result::unwrap);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let status = head.first().expect("a reply").split(' ').nth(1).unwrap().parse().unwrap();
        let length = head.iter().find_map(|line| line.strip_prefix("content-length: "));
        let mut body = vec![0; length.unwrap().parse().unwrap()];
        self.0.read_exact(&mut body).unwrap();
        (status, serde_json::from_slice(&body).unwrap())
    }
}
