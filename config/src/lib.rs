//! Typed, validated configuration. Loading returns either a value that every other crate may
//! trust, or every mistake with its line and field.

pub mod autoscaler;
pub mod exposition;
mod gateway;
mod jwt;
mod load;
mod model;
mod money;
pub mod policy;
mod pool;
mod problem;
mod redis;
pub mod resource;
mod secret;
mod store;
mod tenant;
mod units;
mod validate;
pub mod yaml;

pub use gateway::{Admin, Class, Config, Http, Mode, Tls};
pub use jwt::Jwt;
pub use load::{Host, Source, load, parse};
pub use model::{Model, Target, alias_matches};
pub use money::{Amount, Price};
pub use pool::{BackendUrl, Health, Kubernetes, Objectives, Pool, Selector, Timeouts};
pub use problem::{Problem, Problems};
pub use redis::{OnFailure, Redis, Sentinel};
pub use secret::{Digest, KEY_PREFIX, Secret, new_key};
pub use store::{Budget, Period, Store};
pub use tenant::{ANONYMOUS, Key, Limits, Tenant};
pub use units::{ByteSize, Span};

#[cfg(test)]
mod reference;
#[cfg(test)]
mod tests;
