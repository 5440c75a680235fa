//! Errors, in the shape of the API that was called.

use std::borrow::Cow;

use bytes::Bytes;
use serde_json::{Value, json};

use crate::{Api, Dialect, ResponseTrail};

/// What is wrong with a request, in words for its sender.
#[derive(Clone, Debug)]
pub struct InvalidRequest {
    /// The field at fault, if there is one.
    pub param: Option<String>,
    pub message: Cow<'static, str>,
}

impl InvalidRequest {
    #[cold]
    pub fn new(param: Option<String>, message: impl Into<Cow<'static, str>>) -> Self {
        Self { param, message: message.into() }
    }
}

pub struct ApiError<'a> {
    /// The HTTP status that it has, or would have had before a stream began.
    pub status: u16,
    pub code: &'a str,
    pub message: Cow<'a, str>,
    pub param: Option<&'a str>,
    pub request_id: &'a str,
}

impl ApiError<'_> {
    /// As the body of a reply.
    pub fn body(&self, dialect: Dialect) -> Value {
        let Self { status, code, message, param, request_id } = self;
        let kind = match status {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            413 if dialect == Dialect::Anthropic => "request_too_large",
            429 => "rate_limit_error",
            504 => "timeout_error",
            500.. => "api_error",
            _ => "invalid_request_error",
        };
        match dialect {
            Dialect::OpenAi => {
                json!({"error": {"message": message, "type": kind, "param": param, "code": code}})
            }
            Dialect::Anthropic => json!({
                "type": "error",
                "error": {"type": kind, "message": message, "code": code},
                "request_id": request_id,
            }),
            Dialect::Tgi => {
                let kind = match status {
                    429 | 503 => "overloaded",
                    500.. => "generation",
                    _ => "validation",
                };
                json!({"error": message, "error_type": kind, "code": code})
            }
        }
    }

    /// As the last event of a stream, in a form that makes the SDKs raise it. Only the Responses API
    /// needs the `trail`.
    pub fn event(&self, api: Api, trail: &ResponseTrail) -> Bytes {
        let body = self.body(api.dialect());
        if api == Api::Responses {
            return trail.failure(body);
        }
        let name = if api == Api::Messages { "event: error\n" } else { "" };
        format!("{name}data: {body}\n\n").into()
    }
}
