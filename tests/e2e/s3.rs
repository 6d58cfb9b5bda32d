//! The S3 gateway, with real clients.

mod clients;
mod durability;
mod mounts;
mod sdk;

use std::process::Command;

use crate::support::{self, BINARY, Host, S3Access};

/// A client that knows of nothing but this gateway.
fn tool(host: &Host, access: &S3Access, program: &str) -> Command {
    let mut command = host.tool(program);
    command.env_clear().env("PATH", std::env::var("PATH").unwrap()).env("HOME", host.path(""));
    command.env("COPPICE", BINARY).env("COPPICE_DATA", host.data()).envs(access.environment());
    command
}

#[track_caller]
fn shell(host: &Host, access: &S3Access, script: &str) -> String {
    support::run(tool(host, access, "bash").args(["-euo", "pipefail", "-c", script]))
}

/// Runs tests/s3, where boto3 tries each operation and its edge cases.
#[track_caller]
fn run_boto3_tests(host: &Host, access: &S3Access, pattern: &str) {
    let directory = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/s3");
    let arguments = ["-B", "-m", "unittest", "discover", "-s", directory, "-p", pattern];
    support::run(tool(host, access, "s3-python").args(arguments));
}
