//! Large objects, beside MinIO and beside what the machine allows.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};

use anyhow::Result;
use parking_lot::Mutex;
use s3s::crypto::{Checksum, Md5};

use crate::bench::{Bench, MIB, interleave, median};
use crate::report::{Row, Target};
use crate::s3::servers::{Servers, rate, rate_of};
use crate::support::{S3Access, noise};

const CONNECTIONS: usize = 4;
const PART_MIB: u64 = 16;

/// Parts a second, with the time that starting and completing take.
fn upload(server: &S3Access, path: &str, part: &[u8], count: u64) -> f64 {
    count as f64
        * rate(server, 1, 1, |client, _| {
            let (id, parts) =
                (client.begin_upload(path), Mutex::new(vec![String::new(); count as usize]));
            rate(server, CONNECTIONS, count, |client, index| {
                let number = index + 1;
                client.ok(&format!("PUT {path}?partNumber={number}&uploadId={id}"), part);
                parts.lock()[index as usize] = format!(
                    "<Part><PartNumber>{number}</PartNumber><ETag>{}</ETag></Part>",
                    client.etag
                );
            });
            let parts = format!(
                "<CompleteMultipartUpload>{}</CompleteMultipartUpload>",
                parts.lock().concat()
            );
            client.ok(&format!("POST {path}?uploadId={id}"), parts.as_bytes());
        })
}

/// Parts a second, when each connection reads the whole object.
fn download(server: &S3Access, path: &str, count: u64) -> f64 {
    count as f64
        * rate(server, CONNECTIONS, CONNECTIONS as u64, |client, _| {
            assert_eq!(
                client.exchange(&format!("GET {path}"), b"", &mut io::sink()).ok(),
                Some(200)
            );
        })
}

/// Parts a second, from memory to nowhere.
fn loopback(part: &[u8], count: u64) -> Result<f64> {
    let (listener, mut ends) = (TcpListener::bind("127.0.0.1:0")?, Vec::new());
    for _ in 0..CONNECTIONS {
        ends.extend([
            (TcpStream::connect(listener.local_addr()?)?, true),
            (listener.accept()?.0, false),
        ]);
    }
    let start = std::time::Instant::now();
    let transfer = |(mut socket, sends): (TcpStream, bool)| -> io::Result<()> {
        if sends {
            return (0..count).try_for_each(|_| socket.write_all(part));
        }
        let mut buffer = vec![0; 256 << 10];
        while socket.read(&mut buffer)? > 0 {}
        Ok(())
    };
    std::thread::scope(|scope| {
        ends.into_iter().for_each(|end| drop(scope.spawn(|| transfer(end))))
    });
    Ok((CONNECTIONS as u64 * count) as f64 / start.elapsed().as_secs_f64())
}

pub fn transfers(bench: &Bench) -> Result<Vec<Row>> {
    let (servers, count, part) =
        (Servers::start(bench)?, bench.scaled(64), noise(1, (PART_MIB * MIB) as usize));
    let samples = interleave::<_, 3>(bench.rounds, |side, round| {
        let path = format!("/bucket/large-{round}");
        Ok(match servers.sides.get(side) {
            Some(server) => [upload(server, &path, &part, count), download(server, &path, count)],
            None => {
                let hash = |(): &mut (), _| _ = std::hint::black_box(Md5::checksum(&part));
                [rate_of(vec![(); CONNECTIONS], count, hash), loopback(&part, count)?]
            }
        })
    })?;
    let mut rows = Vec::new();
    for (index, (measure, limit)) in
        [("multipart PUT, MiB/s", "MD5 alone"), ("large GET, MiB/s", "loopback alone")]
            .into_iter()
            .enumerate()
    {
        let [ours, minio, most] = samples
            .each_ref()
            .map(|side| PART_MIB as f64 * median(side.iter().map(|it| it[index])));
        rows.extend(Row::either(
            Row::beside(measure, ours, ("MinIO", minio), Target::AtLeast(2.0)),
            Row::beside(measure, ours, (limit, most), Target::AtLeast(0.8)),
        ));
    }
    Ok(rows)
}
