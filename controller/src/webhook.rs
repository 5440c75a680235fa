//! AdmissionReview in and out.

use std::collections::BTreeMap;
use std::sync::Arc;

use anteroom_config::policy::Mode;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::routing::post;
use axum::{Json, Router};
use bytes::Bytes;
use k8s_openapi::ByteString;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::cluster::reservations;
use crate::judge::{Finding, Occasion, Verdict, pod_of};
use crate::mutate::place;
use crate::pod::Pod;
use crate::state::Controller;

/// An update holds two objects of up to 3 MiB.
const MAX_REVIEW: usize = 7 << 20;

#[derive(Deserialize)]
struct Review {
    request: Request,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Request {
    uid: String,
    pub operation: String,
    #[serde(default)]
    pub namespace: String,
    #[serde(default)]
    sub_resource: String,
    #[serde(default)]
    pub user_info: User,
    #[serde(default)]
    pub object: Value,
    #[serde(default)]
    old_object: Value,
    #[serde(default)]
    pub dry_run: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct User {
    pub username: String,
    groups: Vec<String>,
}

type Shared = State<Arc<Controller>>;
type Reply = Result<Json<Value>, (StatusCode, String)>;

pub fn router(controller: Arc<Controller>) -> Router {
    Router::new()
        .route("/mutate", post(mutate))
        .route("/validate", post(validate))
        .layer(DefaultBodyLimit::max(MAX_REVIEW))
        .with_state(controller)
}

impl Request {
    fn read(body: &[u8]) -> Result<Self, (StatusCode, String)> {
        let review = serde_json::from_slice::<Review>(body).map_err(|error| {
            (StatusCode::BAD_REQUEST, format!("not an AdmissionReview: {error}\n"))
        });
        review.map(|review| review.request)
    }

    /// The controller's own namespace is exempt, or it could not start while it is down.
    fn is_ours(&self, controller: &Controller) -> bool {
        let is_exempt = self.namespace == controller.namespace || self.namespace == "kube-system";
        // A pod that is being deleted must be able to lose its finalizers.
        let is_leaving =
            self.operation == "UPDATE" && !self.object["metadata"]["deletionTimestamp"].is_null();
        !is_exempt
            && !is_leaving
            && self.sub_resource.is_empty()
            && matches!(self.operation.as_str(), "CREATE" | "UPDATE")
    }

    /// The object with its namespace, which only the request is sure to have.
    fn located(&self) -> Value {
        let mut object = self.object.clone();
        *place(&mut object, &["metadata", "namespace"]) = self.namespace.as_str().into();
        object
    }

    fn reply(&self, mut response: Value, warnings: impl Iterator<Item = String>) -> Reply {
        response["uid"] = self.uid.as_str().into();
        response["warnings"] = warnings.collect();
        Ok(Json(
            json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}),
        ))
    }
}

fn warned(findings: &[Finding], verb: &'static str) -> impl Iterator<Item = String> {
    findings.iter().filter(|finding| finding.mode == Mode::Warn).map(move |finding| {
        format!("anteroom would {verb} ({}): {}", finding.rule, finding.message)
    })
}

async fn mutate(State(controller): Shared, body: Bytes) -> Reply {
    let request = Request::read(&body)?;
    let (mut response, mut verdict) = (json!({"allowed": true}), Verdict::default());
    if request.is_ours(&controller)
        && request.operation == "CREATE"
        && request.object["kind"] == "Pod"
    {
        let (before, mut after) = (request.located(), request.located());
        // A pod that cannot be read is left as it is, for validation to deal with.
        if let Ok(changes) =
            controller.with_world(&[], &BTreeMap::new(), |world| world.mutate(&mut after))
        {
            verdict.changes = changes;
            if after != before {
                response["patchType"] = "JSONPatch".into();
                response["patch"] =
                    json!(ByteString(json!(json_patch::diff(&before, &after)).to_string().into()));
            }
        }
        controller.observer.record(&request, &verdict, None);
    }
    request.reply(response, warned(&verdict.changes, "patch"))
}

async fn validate(State(controller): Shared, body: Bytes) -> Reply {
    let request = Request::read(&body)?;
    let verdict = judge(&controller, &request).await.unwrap_or_else(|error| {
        let view = controller.view.read();
        let policies = view
            .policies
            .iter()
            .filter(|(_, policy)| !policy.exempt_namespaces.contains(&request.namespace));
        let unjudged = policies.map(|(name, policy)| Finding {
            policy: name.clone(),
            rule: "error",
            mode: policy.mode_for(&request.namespace, ""),
            message: format!("{error:#}"),
        });
        Verdict { unjudged: unjudged.collect(), ..Verdict::default() }
    });
    let fails_closed = |finding: &&Finding| {
        finding.mode == Mode::Enforce
            && controller
                .view
                .read()
                .policies
                .get(&finding.policy)
                .is_some_and(|policy| policy.fail_closed)
    };
    let unjudged = verdict.unjudged.iter().filter(fails_closed).map(|finding| {
        format!(
            "{}: cannot be judged now, since {}; try again shortly",
            finding.rule, finding.message
        )
    });
    let reasons: Vec<String> = verdict
        .denials()
        .map(|finding| format!("{}: {}", finding.rule, finding.message))
        .chain(unjudged)
        .collect();
    let denial = (!reasons.is_empty())
        .then(|| reasons.iter().map(|reason| format!("\n- {reason}")).collect::<String>());
    controller.observer.record(&request, &verdict, denial.as_deref());
    let response = match denial {
        Some(message) => {
            json!({"allowed": false, "status": {"code": 403, "reason": "Forbidden", "message": message}})
        }
        None => json!({"allowed": true}),
    };
    request.reply(response, warned(&verdict.violations, "refuse"))
}

async fn judge(controller: &Controller, request: &Request) -> anyhow::Result<Verdict> {
    if !request.is_ours(controller) {
        return Ok(Verdict::default());
    }
    let (groups, none) = (&request.user_info.groups, BTreeMap::new());
    if request.object["kind"] != "Pod" {
        let template = pod_of(&request.object, &request.namespace)
            .filter(|new| Some(new) != pod_of(&request.old_object, &request.namespace).as_ref());
        let foreseen = template.map(|mut pod| {
            controller
                .with_world(groups, &none, |world| world.foresee(&mut pod, Occasion::Template))
        });
        // Its pods are judged in their turn, and that is when they are patched.
        return Ok(Verdict {
            changes: Vec::new(),
            unjudged: Vec::new(),
            ..foreseen.transpose().map_err(anyhow::Error::msg)?.unwrap_or_default()
        });
    }
    let pod = Pod::read(&request.located()).map_err(anyhow::Error::msg)?;
    if request.operation == "CREATE" {
        return Ok(
            reservations::judge(controller, &pod, groups, request.dry_run == Some(true)).await
        );
    }
    let old = Pod::read(&request.old_object).map_err(anyhow::Error::msg)?;
    Ok(controller.with_world(groups, &none, |world| world.validate(&pod, Occasion::Update(&old))))
}
