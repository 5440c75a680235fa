//! The kinds of object that the inventory is made from.

use serde_json::Value;

use super::pod::workload::workload_key;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Node,
    DeviceClass,
    Claim,
    Template,
    ResourceSlice,
    PriorityClass,
    Deployment,
    StatefulSet,
    Pod,
}

impl Kind {
    /// In the order in which they must first be listed: counting a pod needs the others.
    pub const ALL: [Self; 9] = [
        Self::Node,
        Self::DeviceClass,
        Self::Claim,
        Self::Template,
        Self::ResourceSlice,
        Self::PriorityClass,
        Self::Deployment,
        Self::StatefulSet,
        Self::Pod,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Node => "Node",
            Self::DeviceClass => "DeviceClass",
            Self::Claim => "ResourceClaim",
            Self::Template => "ResourceClaimTemplate",
            Self::ResourceSlice => "ResourceSlice",
            Self::PriorityClass => "PriorityClass",
            Self::Deployment => "Deployment",
            Self::StatefulSet => "StatefulSet",
            Self::Pod => "Pod",
        }
    }

    /// Its API group. The version is always `v1`.
    pub fn group(self) -> &'static str {
        match self {
            Self::Node | Self::Pod => "",
            Self::PriorityClass => "scheduling.k8s.io",
            Self::Deployment | Self::StatefulSet => "apps",
            Self::DeviceClass | Self::Claim | Self::Template | Self::ResourceSlice => {
                "resource.k8s.io"
            }
        }
    }

    /// An object's identity. For a pod that is its UID, since a name can be reused at once.
    pub fn key(self, json: &Value) -> String {
        let field = |name: &str| json["metadata"][name].as_str().unwrap_or_default();
        match self {
            Self::Pod => field("uid").to_owned(),
            Self::Claim | Self::Template => format!("{}/{}", field("namespace"), field("name")),
            Self::Deployment | Self::StatefulSet => {
                workload_key(field("namespace"), self.name(), field("name"))
            }
            Self::Node | Self::DeviceClass | Self::ResourceSlice | Self::PriorityClass => {
                field("name").to_owned()
            }
        }
    }
}
