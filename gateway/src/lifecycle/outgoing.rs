//! The body that a backend is sent, and the form in which it is asked to answer.

use anteroom_protocol::{
    Api, Continuation, EmbeddingParts, Form, Inspection, InvalidRequest, RequestSize, Route,
    as_stream, inspect, rewrite,
};
use bytes::Bytes;

use super::Caller;
use super::options::Options;

/// Answers this short are not preempted once they have begun: they finish almost as soon anyway.
const SHORT_ANSWER: u64 = 32;

/// The fields of [`Prepared`](super::Prepared) that have the same names say what these mean.
pub struct Outgoing {
    pub route: Route,
    pub body: Vec<Bytes>,
    pub size: RequestSize,
    pub hides_usage: bool,
    pub is_resumable: bool,
    pub is_assembled: bool,
    pub parts: Option<EmbeddingParts>,
}

impl Outgoing {
    /// `set` has the top-level fields that the gateway writes.
    pub fn of_json(
        body: &Bytes,
        inspection: &Inspection,
        route: Route,
        set: &[(&str, String)],
        caller: &Caller,
        options: &Options,
    ) -> Result<Self, InvalidRequest> {
        let is_long = inspection.size.output_limit.is_none_or(|limit| limit > SHORT_ANSWER);
        let continuation =
            (options.is_preemptible && is_long).then(|| Continuation::of(inspection));
        let continuation = continuation.flatten().filter(|continuation| continuation.is_exact);
        let is_assembled =
            !inspection.streamed && continuation.as_ref().is_some_and(|it| it.can_be_assembled);

        let route = Route { api: inspection.api, ..route };
        let route = if is_assembled { route.streaming() } else { route };
        let streaming = is_assembled.then(|| as_stream(inspection));
        let reinspection = streaming.as_ref().map(|body| inspect(route.api, body)).transpose()?;
        let inspection = reinspection.as_ref().unwrap_or(inspection);
        let mut pieces = match route.api {
            Api::Info => Vec::new(),
            _ => {
                rewrite(streaming.as_ref().unwrap_or(body), inspection, set, |id| caller.scope(id))
            }
        };

        let may_divide = options.is_preemptible && route.api == Api::Embeddings;
        if may_divide && pieces.len() > 1 {
            pieces = vec![pieces.concat().into()];
        }
        Ok(Self {
            route,
            parts: pieces.first().filter(|_| may_divide).and_then(EmbeddingParts::of),
            body: pieces,
            // Anthropic's API charges nothing for a count.
            size: if route.api == Api::CountTokens {
                RequestSize::default()
            } else {
                inspection.size
            },
            hides_usage: inspection.adds_usage() && !is_assembled,
            is_resumable: continuation.is_some() && inspection.streamed,
            is_assembled,
        })
    }

    /// `inspection` is of the form's fields. It is sent with `model`, if that is given.
    pub fn of_form(form: Form, inspection: &Inspection, route: Route, model: Option<&str>) -> Self {
        Self {
            route,
            size: RequestSize { token_ids: form.audio_tokens(), ..inspection.size },
            hides_usage: inspection.streamed && !form.asks_for_usage(),
            body: form.rewrite(model, inspection.streamed),
            is_resumable: false,
            is_assembled: false,
            parts: None,
        }
    }
}
