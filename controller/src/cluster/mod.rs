//! Everything that talks to the API server.

pub mod certificate;
pub mod condition;
pub mod dcgm;
pub mod lease;
pub mod policies;
mod record;
pub mod reservations;
pub mod spend;
pub mod tenancy;
pub mod watch;

use std::collections::BTreeMap;

use self::record::Record;
use crate::judge::Reservation;

/// The state that replicas share, each part in a ConfigMap of its own.
pub struct Ledgers {
    reservations: tokio::sync::Mutex<Record<BTreeMap<String, Reservation>>>,
}

impl Ledgers {
    pub fn new(client: &kube::Client, namespace: &str) -> Self {
        Self { reservations: Record::new(client, namespace, "anteroom-reservations").into() }
    }
}
