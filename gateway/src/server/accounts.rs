//! The admin port's routes for issued keys and usage.

use std::fmt::Display;
use std::sync::Arc;

use anteroom_config::{Digest, Key};
use anteroom_store::{Dimension, IssuedKey, Query, Store, Time, now, rfc3339, timed};
use axum::Json;
use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::http::{StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use serde_json::{Map, Value, json};

use super::gateway::Gateway;
use crate::frontend::parameters;

/// The fields of `POST /keys`.
const FIELDS: [&str; 9] =
    ["tenant", "name", "class", "limits", "budgets", "models", "pool", "expires_at", "expires_in"];

type Shared = State<Arc<Gateway>>;

pub struct Failure(StatusCode, String);

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (self.0, Json(json!({"error": {"message": self.1}}))).into_response()
    }
}

impl From<anteroom_store::Error> for Failure {
    fn from(error: anteroom_store::Error) -> Self {
        Self(StatusCode::SERVICE_UNAVAILABLE, format!("The store is unavailable: {error}."))
    }
}

fn bad(message: impl Display) -> Failure {
    Failure(StatusCode::BAD_REQUEST, message.to_string())
}

fn store(gateway: &Gateway) -> Result<&Store, Failure> {
    let message =
        "This needs `store` in the gateway's configuration, such as `store: {path: anteroom.db}`.";
    let storage = gateway.storage.as_ref().ok_or(Failure(StatusCode::NOT_FOUND, message.into()))?;
    Ok(&storage.opened.store)
}

/// For an answer that is empty: the reason may be a mistyped tenant. One that has left the configuration still
/// has its usage and its keys, so this is not asked first.
fn check_tenant(gateway: &Gateway, tenant: Option<&str>) -> Result<(), Failure> {
    let Some(name) = tenant.filter(|name| !gateway.frontend.has_tenant(name)) else {
        return Ok(());
    };
    let message =
        format!("Nothing was found, and the configuration has no tenant called `{name}`.");
    Err(Failure(StatusCode::NOT_FOUND, message))
}

pub async fn usage(State(gateway): Shared, uri: Uri) -> Result<Response, Failure> {
    let asked = parameters(&uri);
    let asked = asked.iter().map(|(name, value)| (&**name, &**value));
    let (formats, asked): (Vec<_>, Vec<_>) = asked.partition(|(name, _)| *name == "format");
    let is_csv = match formats.last().map_or("json", |(_, format)| format) {
        format @ ("json" | "csv") => format == "csv",
        _ => return Err(bad("`format` must be `json` or `csv`.")),
    };
    let query = Query::parse(now(), asked).map_err(bad)?;
    let too_many =
        format!("That is over {} rows; group by less, or ask for a shorter time.", query.max_rows);
    let tenant = query.filters.iter().find(|it| it.0 == Dimension::Tenant).map(|it| it.1.clone());
    let report = timed(store(&gateway)?.report(None, query)).await?.ok_or_else(|| bad(too_many))?;
    if report.rows.is_empty() {
        check_tenant(&gateway, tenant.as_deref())?;
    }
    Ok(match is_csv {
        true => ([(CONTENT_TYPE, "text/csv; charset=utf-8")], report.to_csv()).into_response(),
        false => Json(report).into_response(),
    })
}

fn describe(now: Time, key: &IssuedKey) -> Value {
    let mut fields: Map<_, _> = serde_json::from_str(&key.settings).unwrap_or_default();
    let status = match (key.revoked_at, key.expires_at) {
        (Some(_), _) => "revoked",
        (None, Some(end)) if end <= now => "expired",
        _ => "active",
    };
    let times = [
        ("created_at", Some(key.created_at)),
        ("expires_at", key.expires_at),
        ("revoked_at", key.revoked_at),
    ];
    fields.extend(times.map(|(name, time)| (name.to_owned(), json!(time.map(rfc3339)))));
    fields.extend([("tenant".into(), json!(key.tenant)), ("status".into(), json!(status))]);
    fields.into()
}

/// Revoked keys are listed too, as the record of who had access when.
pub async fn list_keys(State(gateway): Shared, uri: Uri) -> Result<Json<Value>, Failure> {
    let tenant = parameters(&uri).into_iter().find(|(name, _)| name == "tenant");
    let mut keys = timed(store(&gateway)?.keys(0)).await?;
    keys.retain(|key| tenant.as_ref().is_none_or(|(_, tenant)| key.tenant == *tenant));
    if keys.is_empty() {
        check_tenant(&gateway, tenant.as_ref().map(|(_, tenant)| &**tenant))?;
    }
    keys.sort_by(|a, b| (&a.tenant, &a.name).cmp(&(&b.tenant, &b.name)));
    Ok(Json(json!({"data": Vec::from_iter(keys.iter().map(|key| describe(now(), key)))})))
}

/// Takes `expires_at` or `expires_in` out of a new key's fields.
fn take_expiry(now: Time, fields: &mut Map<String, Value>) -> Result<Option<Time>, Failure> {
    let end = match (fields.remove("expires_at"), fields.remove("expires_in")) {
        (None, None) => return Ok(None),
        (Some(time), None) => {
            let text = time.as_str().unwrap_or_default();
            let text =
                if text.len() == "2027-01-31".len() { &format!("{text}T00:00:00Z") } else { text };
            let parsed = chrono::DateTime::parse_from_rfc3339(text).map(|time| time.timestamp());
            let message = "expires_at: must be a time such as 2027-01-31 or 2027-01-31T18:00:00Z";
            parsed
                .ok()
                .or(time.as_u64().and_then(|it| u32::try_from(it).ok()).map(Time::from))
                .ok_or(bad(message))?
        }
        (None, Some(span)) => {
            let span = humantime::parse_duration(span.as_str().unwrap_or_default().trim()).ok();
            let seconds = span.and_then(|span| u32::try_from(span.as_millis().div_ceil(1000)).ok());
            let message = "expires_in: must be a length of time such as 12h, 30d or 2y";
            now + Time::from(seconds.ok_or(bad(message))?)
        }
        _ => return Err(bad("Give one of `expires_at` and `expires_in`.")),
    };
    (end > now).then_some(Some(end)).ok_or(bad("The key would have expired already."))
}

pub async fn create_key(State(gateway): Shared, body: Bytes) -> Result<Response, Failure> {
    let (store, now) = (store(&gateway)?, now());
    let mut fields: Map<_, _> = serde_json::from_slice(&body).map_err(|why| {
        bad(format!("The body must be a JSON object with `tenant` and `name`: {why}."))
    })?;
    fields.retain(|_, value| !value.is_null());
    // The fields that hold a listed key's secret get a message of their own below.
    let is_known = |name: &str| FIELDS.contains(&name) || ["sha256", "env", "file"].contains(&name);
    if let Some(name) = fields.keys().find(|name| !is_known(name)) {
        return Err(bad(format!("`{name}` is not a field; there are {}.", FIELDS.join(", "))));
    }
    let Some(Value::String(tenant)) = fields.remove("tenant") else {
        return Err(bad("tenant: is required"));
    };
    let expires_at = take_expiry(now, &mut fields)?;
    let settings = Value::from(fields);
    let key: Key = serde_path_to_error::deserialize(&settings).map_err(bad)?;
    let problems = gateway.frontend.routing().config.check_issued(&key);
    if !problems.is_empty() {
        return Err(bad(Vec::from_iter(problems.iter().map(ToString::to_string)).join("\n")));
    }
    let is_in_file = gateway.frontend.has_listed_key(&tenant, &key.name);
    let is_in_file = is_in_file
        .ok_or_else(|| bad(format!("tenant: the configuration has none called `{tenant}`")))?;
    if !is_in_file && gateway.frontend.may_be_subject(&tenant, &key.name) {
        let message = format!(
            "`{}` is already in use in tenant `{tenant}`, by a token's subject or by a key that was in \
             the file. The new key would be charged for that usage; choose another name.",
            key.name
        );
        return Err(Failure(StatusCode::CONFLICT, message));
    }
    let secret = anteroom_config::new_key(rand::random());
    let issued = IssuedKey {
        digest: Digest::of(secret.as_bytes()),
        tenant,
        name: key.name,
        settings: settings.to_string(),
        created_at: now,
        expires_at,
        revoked_at: None,
        revision: 0,
    };
    if is_in_file || !timed(store.issue_key(&issued)).await? {
        let message =
            format!("Tenant `{}` already has a key called `{}`.", issued.tenant, issued.name);
        return Err(Failure(StatusCode::CONFLICT, message));
    }
    let mut reply = changed(&gateway, store, "issued", &issued).await;
    reply["key"] = secret.into();
    Ok((StatusCode::CREATED, [(CACHE_CONTROL, "no-store")], Json(reply)).into_response())
}

pub async fn revoke_key(
    State(gateway): Shared,
    Path((tenant, name)): Path<(String, String)>,
) -> Result<Json<Value>, Failure> {
    let store = store(&gateway)?;
    if [&tenant, &name].iter().any(|name| name.contains(char::is_control)) {
        return Err(bad("No name holds a control character."));
    }
    let Some(key) = timed(store.revoke_key(now(), &tenant, &name)).await? else {
        return Err(match gateway.frontend.has_listed_key(&tenant, &name) {
            Some(true) => Failure(
                StatusCode::CONFLICT,
                "That key is in the configuration file; remove it there.".into(),
            ),
            _ => Failure(
                StatusCode::NOT_FOUND,
                format!("Tenant `{tenant}` has no issued key `{name}` to revoke."),
            ),
        });
    };
    Ok(Json(changed(&gateway, store, "revoked", &key).await))
}

/// Logs a change, and puts it into effect here before the reply. Other gateways find it at their next poll.
async fn changed(gateway: &Gateway, store: &Store, change: &str, key: &IssuedKey) -> Value {
    tracing::info!(change, tenant = key.tenant, name = key.name, "a key has changed");
    let _ = timed(gateway.frontend.directory.refresh(store)).await;
    describe(now(), key)
}
