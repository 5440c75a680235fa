//! The `/mutate` and `/validate` routes: an AdmissionReview in, the policy's verdict out.

mod decisions;
mod overrides;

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
use crate::inventory::pod::PROBE;
use crate::kube::{Cluster, Object, reservations};
use crate::policy::json::ensure_path;
use crate::policy::templates::pods_of;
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
        let is_exempt = cluster.is_exempt(&self.namespace);
        let is_judged = match self.request.operation {
            Operation::Create => true,
            // A pod that is being deleted must be able to lose its finalizers.
            Operation::Update => self.object["metadata"]["deletionTimestamp"].is_null(),
            Operation::Delete | Operation::Connect => false,
        };
        let part = self.request.sub_resource.as_deref().unwrap_or_default();
        is_judged && !is_exempt && matches!(part, "" | "ephemeralcontainers")
    }

    /// Null unless this is an update.
    fn old_object(&self) -> &Value {
        self.request.old_object.as_ref().map_or(&Value::Null, |old| &old.json)
    }

    fn groups(&self) -> &[String] {
        self.request.user_info.groups.as_deref().unwrap_or_default()
    }

    /// Whether it is the autoscaler's dry run, which asks only how a pod would be changed.
    fn is_probe(&self) -> bool {
        self.request.dry_run
            && self.is_pod_creation()
            && self.object["metadata"]["annotations"][PROBE].is_string()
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
    let change = |context: PolicyContext| {
        let changes = context.mutate(&mut pod)?;
        if review.is_probe() {
            return Ok(Vec::new());
        }
        context.gate_or_place(&mut pod).map(|()| changes)
    };
    let changes = is_wanted.then(|| cluster.with_context(change));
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
    if review.is_probe() {
        return reply(review.allow(&[], "refuse"));
    }
    let judged = judge(&cluster, &review).await;
    let (verdict, reasons) = cluster.with_context(|context| {
        let verdict = judged.unwrap_or_else(|error| context.unjudged(&review.namespace, &error));
        let reasons = context.reasons_to_refuse(&verdict);
        (verdict, reasons)
    });
    log.record(&review, &verdict, !reasons.is_empty());
    let mut response = review.allow(&verdict.violations, "refuse");
    if reasons.is_empty() {
        let unjudged = verdict.unjudged.iter().filter(|one| one.mode > Mode::Audit);
        let unjudged =
            unjudged.map(|one| format!("anteroom did not judge ({}): {}", one.rule, one.message));
        let waits = verdict
            .waits
            .iter()
            .map(|one| format!("anteroom holds it ({}): {}", one.rule, one.message));
        let others =
            verdict.warnings.iter().cloned().chain(overrides::record(&cluster, &review).await);
        let others = others.map(|warning| format!("anteroom: {warning}"));
        response.warnings.get_or_insert_default().extend(unjudged.chain(waits).chain(others));
    } else {
        let message: String = reasons.iter().map(|reason| format!("\n- {reason}")).collect();
        response.allowed = false;
        response.result = Status::failure(&message, "Forbidden").with_code(403);
    }
    reply(response)
}

async fn judge(cluster: &Cluster, review: &Review) -> Result<Verdict, String> {
    if !review.is_in_scope(cluster) {
        return Ok(Verdict::default());
    } else if review.object["kind"] != "Pod" {
        return cluster.with_context(|context| judge_workload(context, review));
    }
    let (pod, dry_run) = (Pod::read(&review.object)?, review.request.dry_run);
    if review.is_pod_creation() {
        return Ok(reservations::validate_and_reserve(
            cluster,
            &pod,
            ReviewKind::Create,
            review.groups(),
            dry_run,
        )
        .await);
    }
    let old = Pod::read(review.old_object())?;
    let verdict = cluster.with_context(|context| context.validate(&pod, ReviewKind::Update(&old)));
    if !old.is_gated() || pod.is_gated() || verdict.denials().next().is_some() {
        return Ok(verdict);
    }
    // Whoever takes the last gate off, the pod starts to count now.
    Ok(reservations::validate_and_reserve(
        cluster,
        &pod,
        ReviewKind::Release,
        review.groups(),
        dry_run,
    )
    .await)
}

/// Judges the templates that are new, and warns of a rollout that could never start.
fn judge_workload(context: PolicyContext, review: &Review) -> Result<Verdict, String> {
    let (object, old, mut all) = (&review.object, review.old_object(), Verdict::default());
    let before = pods_of(old, &review.namespace);
    for mut template in
        pods_of(object, &review.namespace).into_iter().filter(|_| object["spec"] != old["spec"])
    {
        let is_new = !before.contains(&template);
        context.mutate(&mut template.1)?;
        let pod = Pod::read(&template.1)?;
        all.warnings.extend(context.rollout_warning(object, &pod));
        if is_new {
            let own = context.validate(&pod, ReviewKind::Template);
            all.violations.extend(own.violations);
            // What the controller lacks for now is reported when the pods are created.
            all.unjudged.extend(own.unjudged.into_iter().filter(|one| one.wait.is_none()));
            (all.gpus, all.model) = (all.gpus.max(own.gpus), all.model.or(own.model));
        }
    }
    Ok(all)
}
