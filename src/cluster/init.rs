//! `coppice cluster init`. Doc comments on options are help text.

use std::path::{Path, PathBuf};

use clap::Subcommand;
use coppice_engine::{MASTER_KEY_FILE, create_master_key};
use coppice_tls::{Secrets, SecretsError};

use crate::cli::CliError;
use crate::cli::output::Output;
use crate::daemon::ServeError;

#[derive(Subcommand)]
pub enum ClusterCommand {
    /// Write the master key, and certificates for hosts and for nodes
    Init {
        /// Where to write them
        #[arg(long, value_name = "DIR")]
        secrets: PathBuf,
        /// A DNS name or IP address, besides loopback, at which users reach hosts; may be repeated
        #[arg(long = "name", value_name = "NAME", value_delimiter = ',')]
        names: Vec<String>,
    },
}

impl ClusterCommand {
    pub fn run(self, output: &mut Output) -> Result<(), CliError> {
        let Self::Init { secrets, names } = self;
        write_secrets(&secrets, &names)?;
        let text = format!(
            "wrote the cluster's secrets to {}\n\
             hosts need ca.crt, host.crt, host.key and {MASTER_KEY_FILE}\n\
             nodes need ca.crt, node.crt and node.key\n\
             back up {MASTER_KEY_FILE}: nothing can be read without it",
            secrets.display()
        );
        output.show(&serde_json::json!({ "secrets": secrets.to_string_lossy() }), text)
    }
}

fn write_secrets(directory: &Path, names: &[String]) -> Result<(), ServeError> {
    let key_path = directory.join(MASTER_KEY_FILE);
    if key_path.symlink_metadata().is_ok() {
        return Err(SecretsError::Exists(key_path).into());
    }
    Secrets::init(directory, names)?;
    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    runtime.block_on(async { create_master_key(&key_path) })?;
    Ok(())
}
