//! `/v1/files`. A file passes through in chunks, and is never whole in memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anteroom_config::ByteSize;
use anteroom_store::{CHUNK_BYTES, DAY, File, Store, Time, new_id, now, timed};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use http::header::CONTENT_TYPE;
use http_body::{Body, Frame};
use http_body_util::{BodyExt, StreamBody};
use multer::{Constraints, Field, Multipart, SizeLimit};
use serde_json::{Value, json};
use tokio_stream::Elapsed;
use tower_http::BoxError;

use super::storage_bound;
use crate::frontend::stored::{Answer, Context, ask, listed, wrong};
use crate::lifecycle::{BrokeOff, Rejection};

const MAX_FILE: ByteSize = ByteSize::mebibytes(200);
/// For each of the form's other fields.
const MAX_FIELD_BYTES: u64 = 1024;
/// The parser keeps all that it cannot make sense of yet, so it is given no more than this ahead of the file.
const MAX_UNPARSED_BYTES: usize = 8 << 20;
const MAX_NAME_CHARS: usize = 255;
const LONGEST_LIFE: Time = 30 * DAY;
/// What an upload leaves behind when its gateway dies is removed after this long, in seconds.
const UPLOAD_LIFE: Time = 3600;
const PAGE: usize = 10_000;

fn describe(file: &File) -> Value {
    json!({
        "id": file.id, "object": "file", "bytes": file.bytes, "created_at": file.created_at,
        "expires_at": file.expires_at, "filename": file.filename, "purpose": file.purpose,
        "status": "processed", "status_details": null,
    })
}

/// How long a file is kept, from the `anchor` and the `seconds` of the `field` that says so.
pub fn life(field: &str, anchor: Option<&str>, seconds: Option<Time>) -> Result<Time, Rejection> {
    if anchor.is_some_and(|anchor| anchor != "created_at") {
        return Err(wrong(field, "must have the anchor `created_at`"));
    }
    let life =
        Some(seconds.unwrap_or(LONGEST_LIFE)).filter(|it| (3600..=LONGEST_LIFE).contains(it));
    life.ok_or_else(|| wrong(field, &format!("must have `seconds` from 3600 to {LONGEST_LIFE}")))
}

/// A file that is being written. Unless it is completed, dropping this deletes it.
struct Upload {
    store: Arc<Store>,
    file: File,
    is_complete: bool,
}

impl Drop for Upload {
    fn drop(&mut self) {
        if !self.is_complete {
            let (store, id) = (self.store.clone(), self.file.id.clone());
            tokio::spawn(async move { timed(store.delete_file(&id)).await });
        }
    }
}

fn explain(context: &Context, error: multer::Error) -> Rejection {
    let limits = &context.tables.routing.config.http;
    match error {
        multer::Error::StreamSizeExceeded { .. } => Rejection::BodyTooLarge(MAX_FILE),
        multer::Error::FieldSizeExceeded { limit, .. } => Rejection::BodyTooLarge(ByteSize(limit)),
        multer::Error::StreamReadFailed(cause) => match cause.downcast::<multer::Error>() {
            Ok(inner) => explain(context, *inner),
            Err(cause) if cause.is::<Elapsed>() => Rejection::SlowBody(limits.body_timeout),
            Err(_) => Rejection::BrokenBody,
        },
        _ => Rejection::invalid("The body must be multipart/form-data, with `file` and `purpose`."),
    }
}

async fn receive(
    context: &Context<'_>,
    mut field: Field<'_>,
    unparsed: &AtomicUsize,
) -> Result<Upload, Rejection> {
    let name = field.file_name().unwrap_or("upload.jsonl").chars();
    let file = File {
        id: new_id("file-"),
        tenant: context.tenant().to_owned(),
        purpose: "batch".to_owned(),
        filename: name.filter(|it| !it.is_control()).take(MAX_NAME_CHARS).collect(),
        bytes: 0,
        created_at: context.now,
        expires_at: 0,
    };
    let mut upload = Upload { store: context.store.clone(), file, is_complete: false };
    let (bound, mut data) = (storage_bound(context.tables), Vec::new());
    loop {
        let piece = field.chunk().await.map_err(|error| explain(context, error))?;
        unparsed.store(0, Relaxed);
        data.extend_from_slice(piece.as_deref().unwrap_or_default());
        while data.len() >= CHUNK_BYTES || piece.is_none() {
            let chunk = &data[..data.len().min(CHUNK_BYTES)];
            upload.file.expires_at = now() + UPLOAD_LIFE;
            if !ask(context.store.upload(now(), &upload.file, chunk, bound)).await? {
                return Err(Rejection::StorageFull(ByteSize(bound)));
            }
            upload.file.bytes += chunk.len() as i64;
            data.drain(..chunk.len());
            if piece.is_none() {
                return Ok(upload);
            }
        }
    }
}

/// Fails on a piece that takes longer than `limit`. One that has come is always taken, since the time may have
/// passed in waiting for the store.
fn pieces_within(
    limit: Duration,
    body: impl Body<Data = Bytes, Error: Into<BoxError>>,
) -> impl Stream<Item = Result<Bytes, BoxError>> {
    let pieces = tokio_stream::StreamExt::timeout(body.into_data_stream(), limit);
    pieces.map(|piece| piece?.map_err(Into::into))
}

pub async fn upload(
    context: &Context<'_>,
    body: impl Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
) -> Result<Value, Rejection> {
    let explain = |error| explain(context, error);
    let most = MAX_FILE.0 + MAX_UNPARSED_BYTES as u64;
    if body.size_hint().lower() > most {
        return Err(Rejection::BodyTooLarge(MAX_FILE));
    }
    let kind = context.head.headers.get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok());
    let boundary = multer::parse_boundary(kind.unwrap_or_default()).map_err(explain)?;
    let _place = context.caller.tenant.uploads.acquire().await;

    let (limits, unparsed) = (&context.tables.routing.config.http, AtomicUsize::new(0));
    let pieces = pieces_within(limits.body_timeout.0, body).map(|piece| {
        let piece = piece?;
        match unparsed.fetch_add(piece.len(), Relaxed) > MAX_UNPARSED_BYTES {
            true => Err(BoxError::from(multer::Error::IncompleteStream)),
            false => Ok(piece),
        }
    });
    let sizes = SizeLimit::new().whole_stream(most).per_field(MAX_FIELD_BYTES);
    let constraints = Constraints::new().size_limit(sizes.for_field("file", MAX_FILE.0));
    let mut form = Multipart::with_constraints(pieces, boundary, constraints);

    // The fields come in any order.
    let (mut upload, mut has_purpose, mut anchor, mut seconds) = (None, false, None, None);
    while let Some(field) = form.next_field().await.map_err(explain)? {
        let name = field.name().unwrap_or_default().to_owned();
        if name == "file" {
            upload = Some(receive(context, field, &unparsed).await?);
            continue;
        }
        let value = field.bytes().await.map_err(explain)?;
        let value = String::from_utf8_lossy(value.trim_ascii());
        match &*name {
            "purpose" if value == "batch" => has_purpose = true,
            "purpose" => break,
            "expires_after[anchor]" => anchor = Some(value.into_owned()),
            "expires_after[seconds]" => seconds = Some(value.parse().unwrap_or(0)),
            _ => {}
        }
    }
    if !has_purpose {
        return Err(wrong("purpose", "must be `batch`; files are kept for nothing else"));
    }
    let mut upload = upload.ok_or_else(|| wrong("file", "is required"))?;
    upload.file.expires_at = context.now + life("expires_after", anchor.as_deref(), seconds)?;
    upload.is_complete = ask(context.store.complete_file(now(), &upload.file)).await?;
    let late = Rejection::SlowBody(limits.body_timeout);
    upload.is_complete.then(|| describe(&upload.file)).ok_or(late)
}

async fn find(context: &Context<'_>, id: &str) -> Result<File, Rejection> {
    ask(context.store.file(context.now, context.tenant(), id))
        .await?
        .ok_or(Rejection::NotFound("file"))
}

pub async fn retrieve(context: &Context<'_>, id: &str) -> Result<Value, Rejection> {
    Ok(describe(&find(context, id).await?))
}

pub async fn list(context: &Context<'_>) -> Result<Value, Rejection> {
    let (after, purpose) = (context.parameter("after")?, context.parameter("purpose")?);
    let page = context.page(after.as_deref(), PAGE, PAGE)?;
    let files = context.store.files(context.now, context.tenant(), purpose.as_deref(), &page);
    Ok(listed(&page, ask(files).await?.iter().map(describe)))
}

pub async fn delete(context: &Context<'_>, id: &str) -> Result<Value, Rejection> {
    let file = find(context, id).await?;
    ask(context.store.delete_file(&file.id)).await?;
    Ok(json!({"id": file.id, "object": "file", "deleted": true}))
}

/// The reply breaks off if the store fails, or the file is deleted, on the way.
pub async fn content(context: &Context<'_>, id: &str) -> Result<Answer, Rejection> {
    let File { id, bytes, .. } = find(context, id).await?;
    let chunks =
        stream::try_unfold((context.store.clone(), id, 0), move |(store, id, start)| async move {
            if start >= bytes {
                return Ok(None);
            }
            let chunk = ask(store.chunk(&id, start)).await.ok().flatten().ok_or(BrokeOff)?;
            let next = start + chunk.len() as i64;
            Ok(Some((Frame::data(chunk.into()), (store, id, next))))
        });
    Ok(Answer::Content(bytes as u64, StreamBody::new(chunks).boxed_unsync()))
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_upload_times_out_on_a_slow_client_and_not_on_a_slow_store() {
        let (client, mut sent) = tokio::sync::mpsc::unbounded_channel();
        let body = StreamBody::new(stream::poll_fn(move |context| sent.poll_recv(context)));
        let mut pieces = std::pin::pin!(pieces_within(Duration::from_secs(3), body));
        // The parser reads ahead until nothing is there, and then the store takes its time.
        assert!(pieces.next().now_or_never().is_none());
        client.send(Ok::<_, Infallible>(Frame::data(Bytes::from("rest")))).unwrap();
        tokio::time::sleep(Duration::from_secs(10)).await;
        assert_eq!(pieces.next().await.unwrap().unwrap(), "rest");
        assert!(pieces.next().await.unwrap().unwrap_err().is::<Elapsed>());
    }
}
