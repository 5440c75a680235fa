//! The routes that the store answers: files, batches and usage. A caller reaches only its own tenant's.

use std::sync::Arc;

use anteroom_protocol::InvalidRequest;
use anteroom_store::{Page, Store, Time, now};
use bytes::Bytes;
use http::request::Parts;
use http::{Method, Uri};
use http_body::Body;
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;
use tower_http::BoxError;

use super::batch::{files, jobs};
use super::{Frontend, Tables, usage};
use crate::lifecycle::{Caller, Rejection, ReplyBody};

const FILES: &str = "/v1/files";
const BATCHES: &str = "/v1/batches";
const USAGE: &str = "/v1/usage";

/// Those that act on one file or batch hold its id.
#[derive(Clone, Copy)]
pub enum StoredRoute<'a> {
    Usage,
    Upload,
    Files,
    File(&'a str),
    Content(&'a str),
    Delete(&'a str),
    Create,
    Batches,
    Batch(&'a str),
    Cancel(&'a str),
}

/// One request to such a route.
pub struct Context<'a> {
    pub frontend: &'a Frontend,
    pub tables: &'a Tables,
    pub store: &'a Arc<Store>,
    pub caller: &'a Caller,
    pub head: &'a Parts,
    pub now: Time,
}

pub enum Answer {
    Json(Box<RawValue>),
    /// A file, with its length.
    Content(u64, ReplyBody),
}

impl Answer {
    pub fn json(value: &impl Serialize) -> Self {
        Self::Json(serde_json::value::to_raw_value(value).unwrap_or_default())
    }
}

impl<'a> StoredRoute<'a> {
    pub fn find(method: &Method, path: &'a str) -> Option<Self> {
        let mut parts = path.strip_prefix("/v1/")?.splitn(3, '/');
        Some(match (method.as_str(), parts.next()?, parts.next(), parts.next()) {
            ("GET", "usage", None, _) => Self::Usage,
            ("POST", "files", None, _) => Self::Upload,
            ("GET", "files", None, _) => Self::Files,
            ("GET", "files", Some(id), None) => Self::File(id),
            ("GET", "files", Some(id), Some("content")) => Self::Content(id),
            ("DELETE", "files", Some(id), None) => Self::Delete(id),
            ("POST", "batches", None, _) => Self::Create,
            ("GET", "batches", None, _) => Self::Batches,
            ("GET", "batches", Some(id), None) => Self::Batch(id),
            ("POST", "batches", Some(id), Some("cancel")) => Self::Cancel(id),
            _ => return None,
        })
    }

    /// Its `route` in the access log.
    pub fn name(self) -> &'static str {
        match self {
            Self::Usage => USAGE,
            Self::Create | Self::Batches | Self::Batch(_) | Self::Cancel(_) => BATCHES,
            _ => FILES,
        }
    }

    async fn answer(
        self,
        context: Context<'_>,
        body: impl Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    ) -> Result<Answer, Rejection> {
        let json = match self {
            Self::Usage => return usage::answer(&context).await,
            Self::Content(id) => return files::content(&context, id).await,
            Self::Upload => files::upload(&context, body).await,
            Self::Files => files::list(&context).await,
            Self::File(id) => files::retrieve(&context, id).await,
            Self::Delete(id) => files::delete(&context, id).await,
            Self::Create => jobs::create(&context, body).await,
            Self::Batches => jobs::list(&context).await,
            Self::Batch(id) => jobs::retrieve(&context, id).await,
            Self::Cancel(id) => jobs::cancel(&context, id).await,
        };
        Ok(Answer::json(&json?))
    }
}

impl Frontend {
    /// A call that writes runs on the store's threads. Its transaction holds up every gateway's writes, so it must
    /// not wait its turn among a flood of clients.
    pub(super) async fn answer_from_store(
        self: Arc<Self>,
        tables: Arc<Tables>,
        caller: Arc<Caller>,
        head: Parts,
        body: impl Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    ) -> Result<Answer, Rejection> {
        let (store, threads) = self.store.clone().ok_or(Rejection::NeedsStore)?;
        let only_reads = head.method.is_safe();
        let answer = async move {
            let (frontend, tables, store, caller, head) =
                (&*self, &*tables, &store, &*caller, &head);
            let route =
                StoredRoute::find(&head.method, head.uri.path()).ok_or(Rejection::UnknownRoute)?;
            route.answer(Context { frontend, tables, store, caller, head, now: now() }, body).await
        };
        if only_reads {
            return answer.await;
        }
        AbortOnDropHandle::new(threads.spawn(answer))
            .await
            .unwrap_or(Err(Rejection::StoreUnavailable))
    }
}

impl Context<'_> {
    pub fn tenant(&self) -> &str {
        &self.caller.tenant.name
    }

    /// A parameter of the URL. An empty one counts as absent.
    pub fn parameter(&self, name: &str) -> Result<Option<String>, Rejection> {
        let found =
            parameters(&self.head.uri).into_iter().find(|it| it.0 == name && !it.1.is_empty());
        match found {
            Some((_, value)) if value.contains(char::is_control) => {
                Err(wrong(name, "must be plain text"))
            }
            found => Ok(found.map(|(_, value)| value)),
        }
    }

    /// The page that the URL asks for, newest first unless it says otherwise.
    pub fn page<'a>(
        &self,
        after: Option<&'a str>,
        default: usize,
        most: usize,
    ) -> Result<Page<'a>, Rejection> {
        let limit = self.parameter("limit")?.map_or(Some(default), |limit| limit.parse().ok());
        let limit = limit.filter(|limit| (1..=most).contains(limit));
        let limit = limit.ok_or_else(|| wrong("limit", &format!("must be from 1 to {most}")))?;
        match self.parameter("order")?.as_deref() {
            order @ (None | Some("asc" | "desc")) => {
                Ok(Page { after, limit, is_ascending: order == Some("asc") })
            }
            _ => Err(wrong("order", "must be `asc` or `desc`")),
        }
    }
}

/// The decoded names and values of a URL's query.
pub fn parameters(uri: &Uri) -> Vec<(String, String)> {
    let url = reqwest::Url::parse(&format!("http://host/?{}", uri.query().unwrap_or_default()));
    url.map(|url| url.query_pairs().into_owned().collect()).unwrap_or_default()
}

/// A list as OpenAI pages it. `items` has one more than the page if there are more.
pub fn listed(page: &Page, items: impl ExactSizeIterator<Item = Value>) -> Value {
    let has_more = items.len() > page.limit;
    let data = Vec::from_iter(items.take(page.limit));
    let [first, last] = [data.first(), data.last()].map(|item| item.map(|it| it["id"].clone()));
    let mut list =
        json!({"object": "list", "first_id": first, "last_id": last, "has_more": has_more});
    list["data"] = data.into();
    list
}

pub fn wrong(field: &str, message: &str) -> Rejection {
    InvalidRequest::new(Some(field.to_owned()), format!("`{field}` {message}.")).into()
}

/// Waits for the store. What went wrong is for the operator, so it is logged and not told to the client.
pub async fn ask<T>(work: impl Future<Output = anteroom_store::Result<T>>) -> Result<T, Rejection> {
    anteroom_store::timed(work).await.map_err(|error| {
        tracing::warn!(why = %error, "the store has failed a call for a file, a batch or a report");
        Rejection::StoreUnavailable
    })
}
