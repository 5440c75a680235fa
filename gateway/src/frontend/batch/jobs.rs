//! `/v1/batches`.

use std::collections::BTreeMap;

use anteroom_config::ByteSize;
use anteroom_store::{Batch, Created, DAY, NewBatch, Status, Time};
use bytes::Bytes;
use http_body::Body;
use serde::Deserialize;
use serde_json::{Value, json};
use tower_http::BoxError;

use super::{RESULTS_MARGIN, files, storage_bound};
use crate::frontend::stored::{Context, ask, listed, wrong};
use crate::lifecycle::{Rejection, read_small};

const ENDPOINTS: [&str; 4] =
    ["/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses"];
const WINDOW: (&str, Time) = ("24h", DAY);
/// Room for the largest `metadata`, with every character escaped.
const MAX_BODY: ByteSize = ByteSize(128 << 10);

#[derive(Deserialize)]
struct Request {
    input_file_id: String,
    endpoint: String,
    completion_window: String,
    metadata: Option<BTreeMap<String, String>>,
    output_expires_after: Option<Expiry>,
}

#[derive(Default, Deserialize)]
struct Expiry {
    anchor: Option<String>,
    seconds: Option<Time>,
}

fn describe(batch: &Batch) -> Value {
    let parsed = |text: &str| serde_json::from_str::<Value>(text).unwrap_or_default();
    // A batch is failed or expired only once its files are ready.
    let status = match batch.status {
        Status::Failed | Status::Expired if batch.ended_at.is_none() => Status::Validating,
        status => status,
    };
    let ended_as = |wanted| batch.ended_at.filter(|_| status == wanted);
    let file = |id: &str, lines| batch.ended_at.filter(|_| lines > 0).map(|_| id.to_owned());
    let errors =
        batch.errors.as_deref().map(|data| json!({"object": "list", "data": parsed(data)}));
    let usage = json!({
        "input_tokens": batch.usage.input, "output_tokens": batch.usage.output, "total_tokens": batch.usage.tokens(),
        "input_tokens_details": {"cached_tokens": batch.usage.cached}, "output_tokens_details": {"reasoning_tokens": 0},
    });
    json!({
        "id": batch.id, "object": "batch", "endpoint": batch.endpoint, "model": batch.model, "status": status,
        "input_file_id": batch.input_file_id, "completion_window": WINDOW.0, "metadata": parsed(&batch.metadata),
        "output_file_id": file(&batch.output_file_id, batch.completed),
        "error_file_id": file(&batch.error_file_id, batch.failed),
        "request_counts": {"total": batch.total, "completed": batch.completed, "failed": batch.failed},
        "errors": errors, "usage": usage,
        "created_at": batch.created_at, "expires_at": batch.expires_at, "in_progress_at": batch.in_progress_at,
        "finalizing_at": ended_as(Status::Completed), "completed_at": ended_as(Status::Completed),
        "failed_at": ended_as(Status::Failed), "expired_at": ended_as(Status::Expired),
        "cancelling_at": batch.cancelling_at, "cancelled_at": ended_as(Status::Cancelled),
    })
}

pub async fn create(
    context: &Context<'_>,
    body: impl Body<Data = Bytes, Error: Into<BoxError>>,
) -> Result<Value, Rejection> {
    let body = read_small(body, MAX_BODY, &context.tables.routing.config.http).await?;
    let request: Request = serde_json::from_slice(&body)
        .map_err(|error| Rejection::invalid(format!("The body is not a batch: {error}.")))?;
    if !ENDPOINTS.contains(&&*request.endpoint) {
        return Err(wrong("endpoint", &format!("must be one of {}", ENDPOINTS.join(", "))));
    }
    if request.completion_window != WINDOW.0 {
        return Err(wrong("completion_window", "must be `24h`"));
    }
    let fits = |(name, value): (&String, &String)| {
        name.chars().count() <= 64 && value.chars().count() <= 512
    };
    if request.metadata.as_ref().is_some_and(|pairs| pairs.len() > 16 || !pairs.iter().all(fits)) {
        let message = "may have 16 pairs, with names of 64 characters and values of 512";
        return Err(wrong("metadata", message));
    }
    if request.input_file_id.contains(char::is_control) {
        return Err(Rejection::NotFound("file"));
    }
    let Expiry { anchor, seconds } = request.output_expires_after.unwrap_or_default();
    let new = NewBatch {
        tenant: context.tenant(),
        key: &context.caller.identity.key,
        key_origin: context.caller.origin.name(),
        endpoint: &request.endpoint,
        input_file_id: &request.input_file_id,
        metadata: json!(request.metadata).to_string(),
        output_life: files::life("output_expires_after", anchor.as_deref(), seconds)?,
        expires_at: context.now + WINDOW.1,
    };
    let bound = storage_bound(context.tables);
    match ask(context.store.create_batch(context.now, new, bound)).await? {
        Created::Batch(batch) => {
            context.frontend.batch_changed.notify_one();
            Ok(describe(&batch))
        }
        Created::NoFile => Err(Rejection::NotFound("file")),
        Created::TooManyBatches => Err(Rejection::TooManyBatches),
        Created::StorageFull => Err(Rejection::StorageFull(ByteSize(bound))),
    }
}

async fn find(context: &Context<'_>, id: &str) -> Result<Batch, Rejection> {
    ask(context.store.batch(context.tenant(), id)).await?.ok_or(Rejection::NotFound("batch"))
}

pub async fn retrieve(context: &Context<'_>, id: &str) -> Result<Value, Rejection> {
    let mut batch = find(context, id).await?;
    let bound = storage_bound(context.tables).saturating_mul(RESULTS_MARGIN);
    if batch.status == Status::InProgress
        && ask(context.store.stored_bytes(context.now, context.tenant())).await? > bound
    {
        let message = "The batch is waiting for room for its results. Delete some files.";
        batch.errors = Some(json!([{"code": "storage_full", "message": message}]).to_string());
    }
    Ok(describe(&batch))
}

pub async fn list(context: &Context<'_>) -> Result<Value, Rejection> {
    let after = context.parameter("after")?;
    let page = context.page(after.as_deref(), 20, 100)?;
    Ok(listed(
        &page,
        ask(context.store.batches(context.tenant(), &page)).await?.iter().map(describe),
    ))
}

pub async fn cancel(context: &Context<'_>, id: &str) -> Result<Value, Rejection> {
    ask(context.store.cancel_batch(context.now, context.tenant(), id)).await?;
    context.frontend.batch_changed.notify_one();
    let batch = find(context, id).await?;
    let is_cancelled = batch.cancelling_at.is_some();
    is_cancelled.then(|| describe(&batch)).ok_or(Rejection::invalid("The batch has already ended."))
}
