//! The commands for buckets. Doc comments here are the help text.

use std::time::Duration;

use clap::{Args, Subcommand};
use coppice_bucket::{BucketError, Location};
use coppice_client::Client;

use super::report;
use crate::api::bucket::{Link, Secrets};
use crate::api::{Reference, VolumeName};
use crate::cli::output::{Measure, Output, progress};
use crate::cli::{CliError, size};

#[derive(Args)]
pub struct LinkOptions {
    /// A file volume on s3://, gs:// or az:// BUCKET/PREFIX, with this environment's credentials
    #[arg(long, value_name = "URL", group = "kind")]
    bucket: Option<String>,
    /// Where the bucket's store is, if not at its cloud's usual address
    #[arg(long, value_name = "URL", requires = "bucket", conflicts_with_all = ["size", "files"])]
    endpoint: Option<String>,
    /// Never write to the bucket; branches can still be written
    #[arg(long, requires = "bucket", conflicts_with_all = ["size", "files"])]
    read_only: bool,
    /// Use the role of the host's machine, which `serve --lend-role` must allow
    #[arg(long, requires = "bucket", conflicts_with_all = ["size", "files"])]
    host_role: bool,
    /// How long a directory's listing is believed, such as 10s or 1h [default: 60s]
    #[arg(long, value_name = "TIME", value_parser = interval, requires = "bucket", conflicts_with_all = ["size", "files"])]
    refresh: Option<Duration>,
    /// While the bucket fails, refuse writes once this much is waiting [default: 1G]
    #[arg(long, value_name = "SIZE", value_parser = size::parse, requires = "bucket", conflicts_with_all = ["size", "files"])]
    backlog: Option<u64>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Return when the volume's bucket holds every write
    Sync {
        #[arg(value_name = "VOL")]
        name: VolumeName,
    },
    /// Show at once what others have changed in the volume's bucket
    Refresh {
        #[arg(value_name = "VOL")]
        name: VolumeName,
    },
    /// Bring a bucket's files into the host's cache
    Prefetch {
        #[arg(value_name = "REF")]
        reference: Reference,
        /// A file or directory, from the top of the volume [default: all]
        path: Option<String>,
    },
    /// Replace the credentials of the volume's bucket with those of this environment
    Credentials {
        #[arg(value_name = "VOL")]
        name: VolumeName,
        /// Use the role of the host's machine instead
        #[arg(long)]
        host_role: bool,
    },
}

/// A bare number is in seconds.
fn interval(text: &str) -> Result<Duration, humantime::DurationError> {
    text.trim().parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(text.trim()))
}

fn secrets(url: &str, host_role: bool) -> Result<(Secrets, Option<String>), CliError> {
    let provider = url.parse::<Location>()?.provider;
    let (credentials, endpoint) = coppice_buckets::read_environment(provider, host_role)?;
    Ok((Secrets { variables: credentials.variables, host_role }, endpoint))
}

impl LinkOptions {
    pub fn into_link(self) -> Result<Option<Link>, CliError> {
        let Some(url) = self.bucket else { return Ok(None) };
        let (credentials, endpoint) = secrets(&url, self.host_role)?;
        Ok(Some(Link {
            url,
            endpoint: self.endpoint.or(endpoint),
            read_only: self.read_only,
            refresh_seconds: self.refresh.map(|interval| interval.as_secs()),
            backlog_bytes_max: self.backlog,
            credentials,
        }))
    }
}

pub async fn run(
    command: Command,
    client: &mut Client,
    output: &mut Output,
) -> Result<(), CliError> {
    match command {
        Command::Sync { name } => {
            let spinner = progress("writing back", Measure::Time);
            let status = client.sync(&name).await?;
            drop(spinner);
            output.show(&status, report::synced(&name, &status))
        }
        Command::Refresh { name } => {
            let status = client.refresh(&name).await?;
            output.show(&status, format_args!("refreshed {name} from {}", status.url))
        }
        Command::Prefetch { reference, path } => {
            let spinner = progress("fetching", Measure::Time);
            let done = client.prefetch(&reference, path.unwrap_or_default()).await?;
            drop(spinner);
            output.show(
                &done,
                format_args!("prefetched {} files, {}", done.files, size::show(done.bytes)),
            )
        }
        Command::Credentials { name, host_role } => {
            let bucket = client.info(&name.head()).await?.bucket;
            let (secrets, _) =
                secrets(&bucket.ok_or(BucketError::NoBucket(name.head()))?.url, host_role)?;
            let status = client.replace_credentials(&name, secrets).await?;
            output.show(&status, format_args!("replaced the credentials for {}", status.url))
        }
    }
}
