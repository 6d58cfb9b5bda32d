//! The files of `cluster init`, as made and as they may arrive on another machine.
#![allow(clippy::unwrap_used)]

use std::fs;
use std::os::unix::fs::PermissionsExt;

use coppice_network::Role;
use coppice_tls::{Secrets, SecretsError};
use rcgen::{CertificateParams, KeyPair, date_time_ymd};
use tempfile::TempDir;

fn cluster() -> TempDir {
    let directory = TempDir::new().unwrap();
    Secrets::init(directory.path(), &[]).unwrap();
    directory
}

#[test]
fn init_is_private_and_never_overwrites() {
    let parent = TempDir::new().unwrap();
    let directory = parent.path().join("new/secrets");
    Secrets::init(&directory, &["*.example.com".into(), "[fd00::1]".into()]).unwrap();
    let files = Vec::from_iter(fs::read_dir(&directory).unwrap().map(|file| file.unwrap().path()));
    assert_eq!(files.len(), 6);
    for path in files.iter().chain([&directory]) {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0, "{path:?}");
    }
    fs::remove_file(directory.join("ca.crt")).unwrap();
    assert!(matches!(Secrets::init(&directory, &[]), Err(SecretsError::Exists(_))));
    assert!(!directory.join("ca.crt").exists());
}

#[test]
fn init_refuses_what_is_no_host_name() {
    let directory = TempDir::new().unwrap();
    for name in ["", "a b", "example.com:7000", "NODE.coppice.invalid.", "*.coppice.invalid"] {
        let outcome = Secrets::init(directory.path(), &[name.into()]);
        assert!(matches!(outcome, Err(SecretsError::InvalidName(_))), "{name}");
    }
}

#[test]
fn a_node_needs_three_files_which_an_editor_may_have_saved() {
    let (source, node) = (cluster(), TempDir::new().unwrap());
    for name in ["ca.crt", "node.crt", "node.key"] {
        let text = fs::read_to_string(source.path().join(name)).unwrap().replace('\n', "\r\n");
        fs::write(node.path().join(name), format!("\u{feff}{text}")).unwrap();
    }
    Secrets::load(node.path(), Role::Node).unwrap();
    assert!(matches!(Secrets::load(node.path(), Role::Host), Err(SecretsError::Missing(_))));
}

#[test]
fn each_wrong_file_is_named_with_its_fault() {
    let (ours, theirs) = (cluster(), cluster());
    let read = |cluster: &TempDir, name| fs::read_to_string(cluster.path().join(name)).unwrap();
    let mut expired = CertificateParams::default();
    expired.not_after = date_time_ymd(2001, 1, 1);
    let expired = expired.self_signed(&KeyPair::generate().unwrap()).unwrap().pem();
    let cases = [
        ("ca.crt", String::new(), "is damaged"),
        ("host.key", read(&ours, "host.crt"), "is damaged"),
        ("host.crt", read(&theirs, "host.crt"), "was not issued by"),
        ("host.crt", read(&ours, "node.crt"), "is not a certificate for this role"),
        ("host.key", read(&ours, "node.key"), "is not the key"),
        ("host.crt", expired, "has expired"),
    ];
    for (name, text, complaint) in cases {
        let good = read(&ours, name);
        fs::write(ours.path().join(name), text).unwrap();
        let error = Secrets::load(ours.path(), Role::Host).err().unwrap().to_string();
        assert!(error.contains(&format!("{name} {complaint}")), "{error}");
        fs::write(ours.path().join(name), good).unwrap();
    }
}
