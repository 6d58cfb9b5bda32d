//! Credentials, and who may use them.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use coppice_testbed::unused_address;

use super::*;

#[test]
fn access_is_checked_at_once_and_secrets_stay_sealed() {
    let address = unused_address().unwrap().to_string();
    let (mut user, _minio, _proxy) = User::of_minio(Host::start_with(&["--listen", &address]));
    user.environment.insert("TCP".into(), format!("http://{address}"));
    user.shell(
        r#"fails NoSuchBucket coppice create data --bucket s3://missing
           fails 'looks like s3://' coppice create data --bucket bucket/data
           AWS_SECRET_ACCESS_KEY=wrong fails SignatureDoesNotMatch coppice create data --bucket $URL
           AWS_SECRET_ACCESS_KEY= fails 'set AWS_ACCESS_KEY_ID' coppice create data --bucket $URL
           fails --lend-role coppice create data --bucket $URL --host-role
           coppice create data --bucket $URL/
           AWS_SECRET_ACCESS_KEY=wrong fails SignatureDoesNotMatch coppice credentials data
           coppice credentials data; coppice sync data; coppice --json info data >info
           grep -rqF "$AWS_SECRET_ACCESS_KEY" "$COPPICE_DATA" host.log info && exit 1
           COPPICE_TOKEN=$(coppice --json token create data | sed -n 's/.*"token": *"\([^"]*\)".*/\1/p')
           export COPPICE_URL=$TCP COPPICE_TOKEN; coppice sync data
           fails token coppice create other --bucket $URL; fails token coppice credentials data"#,
    );
}

#[test]
fn the_hosts_role_comes_from_its_metadata_service() {
    let mock = TcpListener::bind(unused_address().unwrap()).unwrap();
    let (address, keys) =
        (mock.local_addr().unwrap(), Minio::environment(mock.local_addr().unwrap()));
    let role = serde_json::json!({
        "AccessKeyId": keys["AWS_ACCESS_KEY_ID"],
        "SecretAccessKey": keys["AWS_SECRET_ACCESS_KEY"],
        "Token": "",
        "Expiration": "2099-01-01T00:00:00Z",
    });
    std::thread::spawn(move || {
        for mut socket in mock.incoming().flatten() {
            let lines = BufReader::new(&socket).lines().map_while(Result::ok);
            let head = String::from_iter(lines.take_while(|line| !line.is_empty()));
            let body =
                if head.contains("credentials/role ") { role.to_string() } else { "role".into() };
            _ = write!(
                socket,
                "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
                body.len()
            );
        }
    });
    let environment = [
        ("AWS_METADATA_ENDPOINT", format!("http://{address}")),
        ("AWS_EC2_METADATA_DISABLED", "true".into()),
    ];
    let environment = environment.map(|(name, value)| (name.to_owned(), value)).into();
    let (user, _minio, _proxy) =
        User::of_minio(Host::start_in("data", &["--lend-role"], environment));
    let _mount = user.mounted("put data/file bytes; AWS_SECRET_ACCESS_KEY=wrong", "--host-role");
    user.shell("same bytes cat m/file");
}
