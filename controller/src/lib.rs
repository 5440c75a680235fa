//! The GPU admission webhook, its pod queue and the autoscaler's control loop.
//!
//! Each folder uses only those to its right, and `policy` and `inventory` do no I/O:
//!
//! `server` -> `webhook`, `queue`, `autoscale` -> `kube` -> `policy` -> `inventory`

mod autoscale;
mod inventory;
mod kube;
mod policy;
mod queue;
mod server;
mod webhook;

pub use ipnet::IpNet;

pub use self::autoscale::OwnGateways;
pub use self::kube::TokenFile;
pub use self::kube::secret::fill_secret;
#[cfg(feature = "fuzz")]
pub use self::policy::fuzz;
pub use self::policy::offline::{Review, review};
pub use self::queue::release_all;
pub use self::server::{Options, run};
// For the benchmark, which judges pods with no cluster.
pub use self::{
    inventory::{Inventory, Kind, Pod},
    policy::{PolicyContext, ReviewKind},
};
