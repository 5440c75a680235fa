//! The `/mutate` and `/validate` routes: an AdmissionReview in, the policy's verdict out.

mod decisions;

use std::sync::Arc;

use anteroom_config::policy::Mode;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::routing::post;
use axum::{Json, Router};
use bytes::Bytes;
use k8s_openapi::ByteString;
use kube::core::Status;
use kube::core::admission::{AdmissionRequest, AdmissionResponse, AdmissionReview, Operation};
use serde_json::{Value, json};

pub use self::decisions::{DecisionLog, MetricLabels};
use crate::inventory::Pod;
use crate::kube::{Cluster, Object, reservations};
use crate::policy::json::{ensure_path, pod_of};
use crate::policy::{Finding, PolicyContext, ReviewKind, Verdict};

/// An update holds two objects of up to 3 MiB, and the API server escapes each `<` to six bytes.
const MAX_REVIEW: usize = 37 << 20;

type Shared = State<(Arc<Cluster>, Arc<DecisionLog>)>;
type Reply<T = Json<Value>> = Result<T, (StatusCode, String)>;

pub fn router(cluster: Arc<Cluster>, log: Arc<DecisionLog>) -> Router {
    let routes = Router::new().route("/mutate", post(mutate)).route("/validate", post(validate));
    routes.layer(DefaultBodyLimit::max(MAX_REVIEW)).with_state((cluster, log))
}

struct Review {
    request: AdmissionRequest<Object>,
    namespace: String,
    /// The request's object, with its namespace filled in.
    object: Value,
}

impl Review {
    fn read(body: &[u8]) -> Reply<Self> {
        let parse = || anyhow::Ok(serde_json::from_slice::<AdmissionReview<_>>(body)?.try_into()?);
        let mut request: AdmissionRequest<Object> = parse().map_err(|error| {
            (StatusCode::BAD_REQUEST, format!("not an AdmissionReview: {error}\n"))
        })?;
        let namespace = request.namespace.take().unwrap_or_default();
        let mut object = request.object.take().map(|object| object.json).unwrap_or_default();
        *ensure_path(&mut object, &["metadata", "namespace"]) = namespace.as_str().into();
        Ok(Self { request, namespace, object })
    }

    fn is_in_scope(&self, cluster: &Cluster) -> bool {
        // The controller's own namespace is exempt, so that its pods can start while none runs.
        let is_exempt = self.namespace == cluster.namespace || self.namespace == "kube-system";
        let is_judged = match self.request.operation {
            Operation::Create => true,
            // A pod that is being deleted must be able to lose its finalizers.
            Operation::Update => self.object["metadata"]["deletionTimestamp"].is_null(),
            Operation::Delete | Operation::Connect => false,
        };
        is_judged && !is_exempt && self.request.sub_resource.as_deref().is_none_or(str::is_empty)
    }

    fn is_pod_creation(&self) -> bool {
        self.request.operation == Operation::Create && self.object["kind"] == "Pod"
    }

    /// A response that allows the request, with a warning for each finding in `Warn` mode.
    fn allow(&self, findings: &[Finding], verb: &str) -> AdmissionResponse {
        let warned = findings.iter().filter(|finding| finding.mode == Mode::Warn);
        let warning =
            |one: &Finding| format!("anteroom would {verb} ({}): {}", one.rule, one.message);
        let mut response = AdmissionResponse::from(&self.request);
        response.warnings = Some(warned.map(warning).collect());
        response
    }
}

fn reply(mut response: AdmissionResponse) -> Reply {
    // kube writes the patch as an array of numbers, where the API specifies base64.
    let patch = response.patch.take().map(ByteString);
    let mut review = json!(response.into_review());
    patch.into_iter().for_each(|patch| review["response"]["patch"] = json!(patch));
    Ok(Json(review))
}

async fn mutate(State((cluster, log)): Shared, body: Bytes) -> Reply {
    let review = Review::read(&body)?;
    let mut pod = review.object.clone();
    let is_wanted = review.is_in_scope(&cluster) && review.is_pod_creation();
    // A pod that cannot be read is left unchanged; validation reports it.
    let changes = is_wanted.then(|| cluster.with_context(|context| context.mutate(&mut pod)));
    let Some(Ok(changes)) = changes else { return reply(review.allow(&[], "patch")) };
    let mut response = review.allow(&changes, "patch");
    if pod != review.object {
        let patched = response.with_patch(json_patch::diff(&review.object, &pod));
        response =
            patched.map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))?;
    }
    log.record(&review, &Verdict { changes, ..Verdict::default() }, false);
    reply(response)
}

async fn validate(State((cluster, log)): Shared, body: Bytes) -> Reply {
    let review = Review::read(&body)?;
    let judged = judge(&cluster, &review).await;
    let (verdict, reasons) = cluster.with_context(|context| {
        let verdict = judged.unwrap_or_else(|error| context.unjudged(&review.namespace, &error));
        let reasons = context.reasons_to_refuse(&verdict);
        (verdict, reasons)
    });
    log.record(&review, &verdict, !reasons.is_empty());
    let mut response = review.allow(&verdict.violations, "refuse");
    if !reasons.is_empty() {
        let message: String = reasons.iter().map(|reason| format!("\n- {reason}")).collect();
        response.allowed = false;
        response.result = Status::failure(&message, "Forbidden").with_code(403);
    }
    reply(response)
}

async fn judge(cluster: &Cluster, review: &Review) -> Result<Verdict, String> {
    let Review { request, namespace, object } = review;
    let old = request.old_object.as_ref().map_or(&Value::Null, |old| &old.json);
    let groups = request.user_info.groups.as_deref().unwrap_or_default();
    if !review.is_in_scope(cluster) {
        Ok(Verdict::default())
    } else if review.is_pod_creation() {
        let pod = Pod::read(object)?;
        Ok(reservations::validate_and_reserve(cluster, &pod, groups, request.dry_run).await)
    } else if object["kind"] == "Pod" {
        let (pod, old) = (Pod::read(object)?, Pod::read(old)?);
        Ok(cluster.with_context(|context| context.validate(&pod, ReviewKind::Update(&old))))
    } else if let Some(mut pod) = pod_of(object, namespace)
        && Some(&pod) != pod_of(old, namespace).as_ref()
    {
        let judge =
            |context: PolicyContext| context.mutate_and_validate(&mut pod, ReviewKind::Template);
        // Patches and unjudged rules are reported later, when the workload's pods are created.
        Ok(Verdict { changes: Vec::new(), unjudged: Vec::new(), ..cluster.with_context(judge)? })
    } else {
        Ok(Verdict::default())
    }
}
