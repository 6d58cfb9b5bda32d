//! Reads a source here, with the user's own rights, and streams it to the host.

use std::path::Path;

use coppice_image::Image;
use tokio::sync::mpsc;

use super::CliError;
use super::output::{Measure, progress};
use crate::api::{ApiError, Code, Description, Reference, VolumeName, frames};
use crate::client::{Client, ClientError, Piece};

const PIECES_QUEUED_MAX: usize = 4;
const _: () = assert!(coppice_image::PIECE_BYTES_MAX <= frames::PAYLOAD_BYTES_MAX);

pub async fn run(
    client: &mut Client,
    name: &VolumeName,
    source: &Path,
    size_bytes: Option<u64>,
) -> Result<Description, CliError> {
    // The host checks this too, but only after the source has been read, which can take long.
    match client.info(&Reference { volume: name.clone(), label: None }).await {
        Ok(_) => {
            let message = format!("{name} already exists: choose another name, or delete it first");
            return Err(ClientError::from(ApiError::new(Code::Exists, message)).into());
        }
        Err(error @ ClientError::Api(ApiError { code: Code::Unauthenticated, .. })) => {
            return Err(error.into());
        }
        Err(_) => {}
    }
    let source = if source == "-" { Path::new("/dev/stdin") } else { source };
    let reading = progress("reading", Measure::Bytes);
    let image = Image::open(source, size_bytes, &|bytes| reading.inc(bytes))?;
    drop(reading);

    let size_bytes = image.size_bytes();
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
    let upload = async { Ok(client.import(name, size_bytes, pieces).await?) };
    // A source that fails is the cause; the host would only say that the image was cut off.
    let imported = tokio::try_join!(biased; read, upload);
    bar.finish_and_clear();
    Ok(imported?.1)
}
