//! Reads an upload's multipart form, with only a piece of it in memory at a time.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use axum::body::{BodyDataStream, Bytes};
use axum::http::HeaderMap;
use axum::http::header::CONTENT_TYPE;
use brim_backend::{Error, ErrorKind};
use brim_jobs::{File, Upload};
use futures::{Stream, StreamExt, stream};
use multer::{Field, Multipart};
use tokio::time::timeout;

use super::{ExpiresAfter, Owner};

/// The parser keeps whatever it can't place yet, such as text that never comes to a boundary.
const MOST_UNPLACED_BYTES: usize = 4 << 20;
const MAX_VALUE_BYTES: usize = 1024;

/// `patience` is how long the client may send nothing.
pub async fn store(
    owner: &Owner,
    headers: &HeaderMap,
    body: &mut BodyDataStream,
    patience: Duration,
) -> Result<File, Error> {
    let content_type = headers
        .get(CONTENT_TYPE)
        .and_then(|text| text.to_str().ok());
    let boundary = multer::parse_boundary(content_type.unwrap_or_default()).map_err(|_| {
        let message = "the body must be multipart/form-data, with the fields file and purpose";
        Error::new(ErrorKind::Invalid, message)
    })?;
    let unplaced = AtomicUsize::new(0);
    let mut form = Multipart::new(pieces(body, patience, &unplaced), boundary);
    let (mut upload, mut has_purpose, mut anchor, mut seconds) = (None, false, None, None);
    while let Some(mut field) = form.next_field().await.map_err(bad_form)? {
        let name = field.name().unwrap_or_default().to_owned();
        match &*name {
            "file" if upload.is_some() => return Err(Error::invalid("file", "is given twice")),
            "file" => {
                let filename = field.file_name().unwrap_or_default().to_owned();
                let mut file = Upload::begin(&owner.jobs, &owner.tenant, &filename).await?;
                while let Some(piece) = field.chunk().await.map_err(bad_form)? {
                    unplaced.store(0, Relaxed);
                    file = file.write(piece).await?;
                }
                upload = Some(file);
            }
            "purpose" => match &*value(&name, field).await? {
                File::INPUT => has_purpose = true,
                other => {
                    return Err(Error::invalid(
                        &name,
                        format!("must be batch, not {other:.40}"),
                    ));
                }
            },
            "expires_after[anchor]" => anchor = Some(value(&name, field).await?),
            "expires_after[seconds]" => {
                let parsed = value(&name, field).await?.parse();
                seconds =
                    Some(parsed.map_err(|_| Error::invalid(&name, "must be a whole number"))?);
            }
            _ => {}
        }
    }
    let upload = upload.ok_or_else(|| Error::invalid("file", "is required"))?;
    if !has_purpose {
        return Err(Error::invalid("purpose", "is required, and must be batch"));
    }
    let lifetime = seconds.map(|seconds| ExpiresAfter { anchor, seconds }.seconds("expires_after"));
    upload.finish(lifetime.transpose()?).await
}

/// Adds the size of each piece to `unplaced`.
fn pieces<'a>(
    body: &'a mut BodyDataStream,
    patience: Duration,
    unplaced: &'a AtomicUsize,
) -> impl Stream<Item = Result<Bytes, Error>> + Send + 'a {
    stream::try_unfold(body, move |body| async move {
        // The parser reads for as long as pieces are ready, so a fast client must not always have one.
        tokio::task::yield_now().await;
        let piece = timeout(patience, body.next()).await.map_err(|_| {
            let message = format!("the upload stopped for server.body_timeout_ms, {patience:?}");
            Error::new(ErrorKind::TimedOut, message)
        })?;
        let piece = piece.transpose().map_err(|error| {
            Error::new(ErrorKind::Invalid, format!("can't read the body: {error}"))
        })?;
        if unplaced.fetch_add(piece.as_ref().map_or(0, Bytes::len), Relaxed) > MOST_UNPLACED_BYTES {
            let most = MOST_UNPLACED_BYTES >> 20;
            let message = format!("the form has over {most} MiB outside its field named file");
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        Ok(piece.map(|piece| (piece, body)))
    })
}

async fn value(name: &str, field: Field<'_>) -> Result<String, Error> {
    let bytes = field.bytes().await.map_err(bad_form)?;
    match bytes.len() <= MAX_VALUE_BYTES {
        true => Ok(String::from_utf8_lossy(&bytes).trim().into()),
        false => Err(Error::invalid(
            name,
            format!("is over the limit of {MAX_VALUE_BYTES} bytes"),
        )),
    }
}

fn bad_form(error: multer::Error) -> Error {
    let own = match &error {
        multer::Error::StreamReadFailed(cause) => cause.downcast_ref::<Error>().cloned(),
        _ => None,
    };
    own.unwrap_or_else(|| {
        let message = format!("the body is not a valid form: {:.200}", error.to_string());
        Error::new(ErrorKind::Invalid, message)
    })
}
