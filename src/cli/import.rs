//! Reads a source here, with the user's own rights, and streams it to the host.

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use coppice_client::{Client, ClientError, Piece};
use coppice_image::{Image, Options, Platform, Step};
use tokio::sync::mpsc;

use super::output::{Measure, progress};
use super::{CliError, size};
use crate::api::{Code, Description, Failure, ImportRequest, Reference, VolumeName, frames};

const PIECES_QUEUED_MAX: usize = 4;
const _: () = assert!(coppice_image::PIECE_BYTES_MAX <= frames::PAYLOAD_BYTES_MAX);

#[derive(clap::Args)]
pub struct ImportOptions {
    #[arg(value_name = "VOL")]
    name: VolumeName,
    /// A path; `-` for a tar file on standard input; PATH:TAG for one image of an OCI layout or
    /// `docker save` archive; or docker://NAME[:TAG] for a registry
    source: PathBuf,
    /// The volume's size [default: the image's size, or the root's with room to work]
    #[arg(long, value_parser = size::parse_sectors)]
    size: Option<u64>,
    /// Of a container image, such as linux/arm64 [default: this machine's]
    #[arg(long)]
    platform: Option<Platform>,
    /// Speak to a registry without TLS, credentials included
    #[arg(long)]
    plain_http: bool,
    /// Store it and its branches only in these zones of a cluster, at least three
    #[arg(long, value_name = "ZONE,...", value_delimiter = ',')]
    zones: Option<Vec<String>>,
}

pub async fn run(client: &mut Client, options: ImportOptions) -> Result<Description, CliError> {
    let ImportOptions { name, source, size, platform, plain_http, zones } = options;
    // The host checks this too, but only after the source has been read, which can take long.
    match client.info(&Reference { volume: name.clone(), label: None }).await {
        Ok(_) => {
            let message = format!("{name} already exists: choose another name, or delete it first");
            return Err(ClientError::from(Failure::new(Code::Exists, message)).into());
        }
        Err(error) if error.code() == Some(Code::Unauthenticated) => {
            return Err(error.into());
        }
        Err(_) => {}
    }
    let zones = zones.map(|zones| zones.join(","));
    if zones.is_some() {
        // Without an image this only checks them.
        let request = ImportRequest { size_bytes: 0, image_id: None, zones: zones.clone() };
        client.reuse(&name, &request).await?;
    }
    let options = Options { size_bytes: size, platform, plain_http };
    let opened = tokio::task::spawn_blocking(move || open(&source, &options)).await;
    let image = opened.map_err(|panic| CliError::System(panic.into()))??;
    let image_id = image.identity().and_then(|identity| identity.to_owned().try_into().ok());
    let request = ImportRequest { size_bytes: image.size_bytes(), image_id, zones };
    if request.image_id.is_some()
        && let Some(shared) = client.reuse(&name, &request).await?
    {
        return Ok(shared);
    }

    let bar = progress("importing", Measure::BytesOf(image.data_bytes()));
    let (sender, mut receiver) = mpsc::channel(PIECES_QUEUED_MAX);
    let sent = bar.clone();
    let reader = tokio::task::spawn_blocking(move || {
        image.emit(&mut |offset, data| {
            sent.inc(data.len() as u64);
            sender.blocking_send(Piece::Data { offset, data }).is_ok()
        })?;
        // If the host has stopped listening, its reply says why.
        let _ = sender.blocking_send(Piece::End);
        Ok(())
    });
    let pieces = futures::stream::poll_fn(move |context| receiver.poll_recv(context));
    let read = async {
        let finished = reader.await.map_err(|panic| CliError::System(panic.into()))?;
        match finished {
            Err(coppice_image::Error::Stopped) | Ok(()) => Ok(()),
            Err(error) => Err(CliError::from(error)),
        }
    };
    let upload = async { Ok(client.import(&name, &request, pieces).await?) };
    // A source that fails is the cause; the host would only say that the image was cut off.
    let imported = tokio::try_join!(biased; read, upload);
    bar.finish_and_clear();
    Ok(imported?.1)
}

fn open(source: &Path, options: &Options) -> Result<Image, coppice_image::Error> {
    let source = if source == "-" { Path::new("/dev/stdin") } else { source };
    let bar = RefCell::new(progress("reading", Measure::Bytes));
    Image::open(source, options, &|step| match step {
        Step::Read(bytes) => bar.borrow().inc(bytes),
        Step::Layer { number, count, size_bytes } => {
            bar.borrow().finish_and_clear();
            bar.replace(progress(
                format!("layer {number} of {count}"),
                Measure::BytesOf(size_bytes),
            ));
        }
    })
}
