//! What the Kubernetes resources have in common, and how one is read.

use std::path::Path;

use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use crate::autoscaler::Autoscaler;
use crate::policy::Policy;
use crate::{Problem, Problems, yaml};

pub const GROUP: &str = "anteroom.dev";
pub const VERSION: &str = "v1alpha1";

/// The `spec` of one kind of resource.
pub trait Spec: DeserializeOwned {
    const KIND: &'static str;
    const PLURAL: &'static str;

    /// The mistakes that its types cannot rule out, with fields from `spec` on.
    fn check(&mut self) -> Vec<Problem>;

    /// What a resource with no `spec` means, if it may have none.
    fn absent() -> Option<Self> {
        None
    }
}

/// A whole resource, as a file or the API server holds it.
#[derive(Clone, Debug)]
pub struct Resource<S> {
    pub metadata: Metadata,
    pub spec: S,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Metadata {
    pub name: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a Kubernetes resource")]
struct Written<S> {
    api_version: String,
    kind: String,
    metadata: Metadata,
    spec: Option<S>,
    #[serde(default, rename = "status")]
    _status: IgnoredAny,
}

impl<S: Spec> Written<S> {
    fn check(&mut self) -> Vec<Problem> {
        self.spec = self.spec.take().or_else(S::absent);
        let missing = || vec![Problem::new("spec", "is missing")];
        let mut problems = self.spec.as_mut().map_or_else(missing, S::check);
        if self.kind != S::KIND || self.api_version != format!("{GROUP}/{VERSION}") {
            let message = format!("expected {} of {GROUP}/{VERSION}", S::KIND);
            problems.push(Problem::new("kind", message));
        }
        problems
    }
}

impl<S: Spec> Resource<S> {
    pub fn read(document: &yaml::Document) -> Result<Self, Vec<Problem>> {
        let Written { metadata, spec, .. } = document.read(Written::<S>::check)?;
        spec.map(|spec| Self { metadata, spec }).ok_or_else(Vec::new)
    }

    /// Every resource of ours in a file, which must all be of this kind.
    pub fn parse_all(text: &str, path: &Path) -> Result<Vec<Self>, Problems> {
        read_each(text, path, Self::read)
    }

    /// A `spec` that the API server holds, or its mistakes in one line.
    pub fn read_spec(spec: &serde_json::Value) -> Result<S, String> {
        let document = serde_json::json!({
            "apiVersion": format!("{GROUP}/{VERSION}"), "kind": S::KIND, "metadata": {"name": ""}, "spec": spec,
        });
        let mut all =
            Self::parse_all(&document.to_string(), Path::new("")).map_err(|problems| {
                problems.list.iter().map(ToString::to_string).collect::<Vec<_>>().join("; ")
            })?;
        Ok(all.remove(0).spec)
    }
}

/// Whether it is plainly some other Kubernetes object, and not one of ours with a slip in its header.
fn is_foreign(document: &yaml::Document) -> bool {
    let object = document.to_json();
    let header = ["apiVersion", "kind"].map(|field| object[field].as_str().map(str::to_lowercase));
    let names = ["anteroom", Policy::KIND, Autoscaler::KIND].map(str::to_lowercase);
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
        problems.push(Problem::new("", format!("the file holds no resource of {GROUP}")));
    }
    if problems.is_empty() { Ok(found) } else { Err(fail(problems)) }
}
