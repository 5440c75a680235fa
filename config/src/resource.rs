//! What the Kubernetes resources have in common: how one is read, and how its CRD is made.

use std::collections::BTreeMap;
use std::path::Path;

use kube_core::object::HasSpec;
use kube_core::{CustomResourceExt, Resource};
use schemars::Schema;
use schemars::transform::{RecursiveTransform, Transform};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};

use crate::autoscaler::InferenceAutoscaler;
use crate::policy::GpuPolicy;
use crate::{Problem, Problems, yaml};

/// Only the controller writes a status, so the API server does not check its fields.
pub type Status = serde_json::Map<String, Value>;

/// The CustomResourceDefinitions, as YAML.
pub fn crds() -> Result<String, impl std::error::Error + Send + Sync> {
    let documents = [GpuPolicy::crd(), InferenceAutoscaler::crd()].map(|crd| {
        let mut crd = json!(crd);
        let root = &mut crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
        if let Ok(root) = <&mut Schema>::try_from(root) {
            // The controller judges a missing `spec`, and a GpuPolicy needs none.
            root.remove("required");
            RecursiveTransform(adjust_schema).transform(root);
        }
        serde_saphyr::to_string(&crd)
    });
    documents.into_iter().collect::<Result<Vec<_>, _>>().map(|all| all.join("---\n"))
}

fn adjust_schema(schema: &mut Schema) {
    // Defaults stay in the types, so that none is written into users' stored objects.
    schema.remove("default");
    schema.remove("format");
    // The API server prunes unknown fields unless it is told to preserve them.
    if let Some(is_open) = schema.get("additionalProperties").and_then(Value::as_bool) {
        schema.remove("additionalProperties");
        if is_open {
            schema.insert("x-kubernetes-preserve-unknown-fields".to_owned(), true.into());
        }
    }
}

#[derive(Deserialize)]
struct Metadata {
    name: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a Kubernetes resource")]
struct Manifest<S> {
    api_version: String,
    kind: String,
    metadata: Metadata,
    spec: Option<S>,
    #[serde(default, rename = "status")]
    _status: IgnoredAny,
}

/// A custom resource whose `spec` is checked as it is read.
pub trait Validated: Resource<DynamicType = ()> + HasSpec<Spec: DeserializeOwned> {
    /// The mistakes that the types cannot rule out. Field paths start at `spec`.
    fn check(spec: &mut Self::Spec) -> Vec<Problem>;

    /// What a missing `spec` means; `None` if it is required.
    fn default_spec() -> Option<Self::Spec> {
        None
    }

    /// Returns the resource's name and its `spec`.
    fn read(document: &yaml::Document) -> Result<(String, Self::Spec), Vec<Problem>> {
        Self::read_with(document, |_| Vec::new())
    }

    /// The same as `read`, where what `more` finds is a mistake too.
    fn read_with(
        document: &yaml::Document,
        more: fn(&Self::Spec) -> Vec<Problem>,
    ) -> Result<(String, Self::Spec), Vec<Problem>> {
        let manifest = document.read(|manifest: &mut Manifest<Self::Spec>| {
            manifest.spec = manifest.spec.take().or_else(Self::default_spec);
            let missing = || vec![Problem::new("spec", "is missing")];
            let mut problems = manifest.spec.as_mut().map_or_else(missing, Self::check);
            problems.extend(manifest.spec.iter().flat_map(more));
            let (kind, version) = (Self::kind(&()), Self::api_version(&()));
            if manifest.kind != kind || manifest.api_version != version {
                problems.push(Problem::new("kind", format!("expected {kind} of {version}")));
            }
            problems
        })?;
        Ok((manifest.metadata.name, manifest.spec.ok_or_else(Vec::new)?))
    }

    /// The `spec` of each Anteroom resource in a file, by name. All must be of this kind.
    fn parse_all(text: &str, path: &Path) -> Result<BTreeMap<String, Self::Spec>, Problems> {
        read_each(text, path, Self::read).map(BTreeMap::from_iter)
    }

    /// Reads a `spec` from the API server. The error lists its mistakes in one line.
    fn read_spec(spec: &Value) -> Result<Self::Spec, String> {
        let (kind, version) = (Self::kind(&()), Self::api_version(&()));
        let manifest =
            json!({"apiVersion": version, "kind": kind, "metadata": {"name": ""}, "spec": spec});
        let found = read_each(&manifest.to_string(), Path::new(""), Self::read);
        found.map(|mut all| all.remove(0).1).map_err(|problems| {
            problems.list.iter().map(ToString::to_string).collect::<Vec<_>>().join("; ")
        })
    }
}

/// Whether it is clearly another project's object, and not ours with a typo in its header.
fn is_foreign(document: &yaml::Document) -> bool {
    let object = document.to_json();
    let header = ["apiVersion", "kind"].map(|field| object[field].as_str().map(str::to_lowercase));
    let names = ["anteroom", "gpupolicy", "inferenceautoscaler"];
    let is_ours = |text: &str| names.iter().any(|name| text.contains(name));
    header.iter().all(|text| text.as_deref().is_some_and(|text| !is_ours(text)))
}

/// Reads each of our resources in a file, and gathers the mistakes of all.
pub fn read_each<T>(
    text: &str,
    path: &Path,
    read: impl Fn(&yaml::Document) -> Result<T, Vec<Problem>>,
) -> Result<Vec<T>, Problems> {
    let fail = |list| Problems { file: path.display().to_string(), list };
    let (mut found, mut problems) = (Vec::new(), Vec::new());
    for document in yaml::documents(text).map_err(|problem| fail(vec![problem]))? {
        if is_foreign(&document) {
            continue;
        }
        match read(&document) {
            Ok(resource) => found.push(resource),
            Err(more) => problems.extend(more),
        }
    }
    if found.is_empty() && problems.is_empty() {
        problems.push(Problem::new("", "the file holds no resource of anteroom.dev"));
    }
    if problems.is_empty() { Ok(found) } else { Err(fail(problems)) }
}
