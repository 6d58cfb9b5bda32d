//! Volumes on buckets in MinIO and in emulators of Azure and GCS. rclone is the bucket's other user.

mod access;
mod failures;
mod history;
mod stores;

use std::collections::BTreeMap;

use coppice_testbed::{Emulator, Minio, Proxy};

use crate::support::{self, BINARY, Host};

/// `b` is the bucket's other user, and `same` compares a command's output with a text.
const PRELUDE: &str = r#"
    coppice() { "$COPPICE" "$@"; }
    b() { rclone --config '' --quiet --retries 1 "$@"; }
    put() { printf %s "$2" >.body; b copyto --ignore-times .body "b:bucket/$1"; }
    same() { diff <(echo "$("${@:2}" 2>&1)") <(echo "$1"); }
    fails() { if said=$("${@:2}" 2>&1); then false; else grep -qF -- "$1" <<<"$said" || { echo "$said"; false; }; fi; }
    trap 'echo "failed at: $BASH_COMMAND" >&2' ERR
"#;

/// A host, and a shell that has a store's credentials. `$URL` is the prefix `data` of its bucket.
struct User {
    host: Host,
    environment: BTreeMap<String, String>,
}

impl User {
    fn new(
        host: Host,
        scheme: &str,
        mut environment: BTreeMap<String, String>,
        rclone: &[(&str, &str)],
    ) -> Self {
        let setting =
            |(name, value): &(&str, &str)| (format!("RCLONE_CONFIG_B_{name}"), value.to_string());
        environment.extend(rclone.iter().map(setting));
        environment.insert("URL".into(), format!("{scheme}://bucket/data"));
        Self { host, environment }
    }

    /// Coppice reaches MinIO through the proxy, and rclone directly.
    fn of_minio(host: Host) -> (Self, Minio, Proxy) {
        let minio = Minio::start().unwrap();
        let proxy = Proxy::start(minio.address()).unwrap();
        let (environment, direct) =
            (Minio::environment(proxy.address()), format!("http://{}", minio.address()));
        let rclone = [
            ("TYPE", "s3"),
            ("PROVIDER", "Minio"),
            ("ENDPOINT", &*direct),
            ("ACCESS_KEY_ID", &environment["AWS_ACCESS_KEY_ID"]),
            ("SECRET_ACCESS_KEY", &environment["AWS_SECRET_ACCESS_KEY"]),
        ];
        (Self::new(host, "s3", environment.clone(), &rclone), minio, proxy)
    }

    #[track_caller]
    fn shell(&self, script: &str) -> String {
        let mut bash = self.host.tool("bash");
        bash.env("COPPICE", BINARY).env_remove("AWS_CA_BUNDLE").envs(&self.environment);
        support::run(bash.args(["-euo", "pipefail", "-c", &format!("{PRELUDE}{script}")]))
    }

    /// Runs `setup`, makes the volume `data`, and mounts it on `m`.
    #[track_caller]
    fn mounted(&self, setup: &str, options: &str) -> support::Mount {
        self.shell(&format!("{setup}\ncoppice create data --bucket $URL {options}"));
        self.host.mount("data", "m", &[])
    }
}
