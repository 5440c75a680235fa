//! Any Kubernetes object, as JSON, read so that nothing a user can store makes the read fail.

use std::borrow::Cow;
use std::collections::BTreeMap;

use kube::api::{ApiResource, ObjectMeta};
use kube::core::DynamicResourceScope;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use serde_json::{Value, from_str};

/// How many levels down [`salvage`] looks for the part that cannot be parsed.
const SALVAGE_DEPTH: u32 = 4;

/// kube's own types fail on some objects that the API server accepts, such as one with a time in
/// the year 9999 or very deep `managedFields`. One such object would fail a whole list or review.
#[derive(Clone, Debug)]
pub struct Object {
    /// Only the fields that kube's watcher needs.
    metadata: ObjectMeta,
    /// The whole object, without `managedFields`.
    pub json: Value,
}

impl kube::Resource for Object {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        Cow::from(&resource.kind)
    }
    fn group(resource: &ApiResource) -> Cow<'_, str> {
        Cow::from(&resource.group)
    }
    fn version(resource: &ApiResource) -> Cow<'_, str> {
        Cow::from(&resource.version)
    }
    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        Cow::from(&resource.plural)
    }
    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }
    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

/// Parses JSON, with null in place of any part that serde_json refuses. That can happen only in
/// free-form fields, such as a claim's driver parameters, and none of those is used here.
fn salvage(raw: &RawValue, depth: u32) -> Value {
    from_str(raw.get()).unwrap_or_else(|_| match from_str::<BTreeMap<String, _>>(raw.get()) {
        Ok(all) if depth > 0 => all.into_iter().map(|(k, v)| (k, salvage(v, depth - 1))).collect(),
        _ => Value::Null,
    })
}

impl<'de> Deserialize<'de> for Object {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let mut json = salvage(&Box::<RawValue>::deserialize(input)?, SALVAGE_DEPTH);
        if let Some(Value::Object(metadata)) = json.get_mut("metadata") {
            metadata.remove("managedFields");
        }
        let [name, namespace, resource_version] = ["name", "namespace", "resourceVersion"]
            .map(|field| json["metadata"][field].as_str().map(str::to_owned));
        let metadata = ObjectMeta { name, namespace, resource_version, ..ObjectMeta::default() };
        Ok(Self { metadata, json })
    }
}
