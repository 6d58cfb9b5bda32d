//! Makes a new cluster's secrets.

use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use coppice_network::Role;
use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, KeyUsagePurpose,
};
use rustls::pki_types::ServerName;
use tempfile::NamedTempFile;

use crate::secrets::{file_names, role_name};
use crate::{Secrets, SecretsError};

pub const CA_FILE: &str = "ca.crt";
/// No process reads it. It lets the operator issue further certificates.
const CA_KEY_FILE: &str = "ca.key";

impl Secrets {
    /// Writes a CA and each role's certificate and key into `directory`, durably
    /// and for the owner alone. The certificates do not expire.
    ///
    /// Users may reach the hosts on loopback and under `host_names`.
    pub fn init(directory: &Path, host_names: &[String]) -> Result<(), SecretsError> {
        let files = issue(host_names)?;
        let mut paths = files.iter().map(|(name, _)| directory.join(name));
        if let Some(path) = paths.find(|path| path.symlink_metadata().is_ok()) {
            return Err(SecretsError::Exists(path));
        }
        write_all(directory, &files)
            .map_err(|cause| SecretsError::File { path: directory.to_owned(), cause })
    }
}

fn issue(host_names: &[String]) -> Result<Vec<(&'static str, String)>, SecretsError> {
    let mut authority = parameters("Coppice cluster CA", Vec::new())?;
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
    let mut files =
        vec![(CA_FILE, authority.pem()), (CA_KEY_FILE, authority.key().serialize_pem())];

    let usual = [role_name(Role::Host), "localhost", "127.0.0.1", "::1"].into_iter();
    let names = usual.map(|name| Ok(name.to_owned()));
    let names = names.chain(host_names.iter().map(|name| checked_name(name)));
    let roles = [
        (Role::Host, names.collect::<Result<_, _>>()?, vec![ServerAuth, ClientAuth]),
        (Role::Node, vec![role_name(Role::Node).to_owned()], vec![ServerAuth]),
    ];
    for (role, names, purposes) in roles {
        let mut leaf = parameters(role_name(role), names)?;
        leaf.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        leaf.extended_key_usages = purposes;
        leaf.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        let (certificate_file, key_file) = file_names(role);
        files.push((certificate_file, leaf.signed_by(&key, &authority)?.pem()));
        files.push((key_file, key.serialize_pem()));
    }
    Ok(files)
}

fn parameters(subject: &str, names: Vec<String>) -> Result<CertificateParams, rcgen::Error> {
    let mut parameters = CertificateParams::new(names)?;
    parameters.distinguished_name.push(DnType::CommonName, subject);
    Ok(parameters)
}

/// The roles' names lie under `.invalid`, which no real name does.
fn checked_name(typed: &str) -> Result<String, SecretsError> {
    let name = typed.trim().trim_matches(['[', ']']).trim_end_matches('.').to_ascii_lowercase();
    let parses = ServerName::try_from(name.strip_prefix("*.").unwrap_or(&name)).is_ok();
    if !parses || name.ends_with(".invalid") {
        return Err(SecretsError::InvalidName(typed.to_owned()));
    }
    Ok(name)
}

fn write_all(directory: &Path, files: &[(&str, String)]) -> io::Result<()> {
    let directory = std::path::absolute(directory)?;
    let missing_count = directory.ancestors().take_while(|path| !path.is_dir()).count();
    DirBuilder::new().recursive(true).mode(0o700).create(&directory)?;
    for (name, text) in files {
        let mut draft = NamedTempFile::new_in(&directory)?;
        draft.write_all(text.as_bytes())?;
        draft.as_file().sync_all()?;
        draft.persist_noclobber(directory.join(name))?;
    }
    directory.ancestors().take(missing_count + 1).try_for_each(|path| File::open(path)?.sync_all())
}
