use std::fs;

use super::{run_boto3_tests, shell};
use crate::support::{Host, MIB, S3_ARGUMENT, assert_contains, noise};
use crate::tcp::TcpHost;

/// Has awkward names, an empty file, and one that clients upload in parts.
fn make_tree(host: &Host) {
    fs::create_dir_all(host.path("tree/deep/er")).unwrap();
    let files =
        [("empty", 0), ("a b+c%&.txt", 10), ("deep/é", 70_000), ("deep/er/large", 11 * MIB)];
    for (name, size) in files {
        fs::write(host.path("tree").join(name), noise(size, size as usize)).unwrap();
    }
}

#[test]
fn boto3() {
    let host = Host::start_with(&[S3_ARGUMENT, "--s3-domain=s3.example"]);
    run_boto3_tests(&host, &host.s3(), "test_*.py");
    host.run(&["fsck"]);
}

#[test]
fn the_aws_command_line_with_and_without_tls() {
    let host = TcpHost::start_on("127.0.0.1", &[S3_ARGUMENT]);
    make_tree(&host);
    let script = r#"
        aws s3 mb s3://work
        aws s3 sync tree s3://work/plain
        export AWS_ENDPOINT_URL=${AWS_ENDPOINT_URL/http/https} AWS_CA_BUNDLE=ca-cert.pem
        aws s3 sync tree s3://work/tls
        aws s3 mv --recursive s3://work/plain s3://work/moved
        aws s3 sync s3://work back
        diff -r tree back/tls
        diff -r tree back/moved
        test -z "$(aws s3 sync tree s3://work/tls)"
        aws s3 rb --force s3://work
    "#;
    shell(&host, &host.s3(), script);
    assert_eq!(host.names(), [""; 0]);
}

#[test]
fn rclone_and_s5cmd_with_a_volumes_token() {
    let host = Host::start_with(&[S3_ARGUMENT]);
    make_tree(&host);
    host.run(&["create", "work", "--files"]);
    let (mut access, token) = (host.s3(), host.json(&["token", "create", "work"]));
    [access.key_id, access.secret] =
        ["access_key_id", "secret_access_key"].map(|name| token[name].as_str().unwrap().to_owned());
    let script = r#"
        export RCLONE_S3_PROVIDER=Other RCLONE_S3_ENV_AUTH=true RCLONE_S3_ENDPOINT=$AWS_ENDPOINT_URL
        export RCLONE_S3_UPLOAD_CUTOFF=5M RCLONE_RETRIES=1 S3_ENDPOINT_URL=$AWS_ENDPOINT_URL
        rclone sync tree :s3:work/first
        rclone move :s3:work/first :s3:work/rclone
        rclone check --download tree :s3:work/rclone
        s5cmd cp --part-size 5 tree/ s3://work/s5cmd/
        s5cmd cp 's3://work/*' back/
        diff -r tree back/rclone
        diff -r tree back/s5cmd
        s5cmd rm 's3://work/s5cmd/*'
        rclone delete :s3:work
        test -z "$(rclone lsf --recursive :s3:work)"
    "#;
    shell(&host, &access, script);
}

#[test]
fn plain_text_is_refused_beyond_loopback() {
    let host = TcpHost::start_on("0.0.0.0", &["--s3=0.0.0.0:0"]);
    let (status, reply) =
        host.curl(&format!("http://127.0.0.1:{}", host.s3().address.port()), "", "GET /");
    assert_eq!(status, 400);
    assert_contains(&reply, "needs TLS");
}
