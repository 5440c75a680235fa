//! Gathers the workers' requests, and answers them together.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anteroom_autoscaler::allocation::{Allocator, Role};
use anteroom_autoscaler::{Decision, INTERVAL};
use anteroom_config::autoscaler::Autoscaler;
use tokio::sync::{oneshot, watch};
use tokio::time::Instant;

use super::replicas::Replicas;
use super::supply::{self, Party};
use super::template::Template;
use crate::kube::{Cluster, Object};

/// What one autoscaler has and wants.
pub struct Request {
    pub namespace: String,
    pub spec: Autoscaler,
    /// The count that its target has now.
    pub asked: u32,
    pub decision: Decision,
    pub replicas: Replicas,
    pub template: Arc<Template>,
    /// Whether pods that were asked for have failed to appear.
    pub is_overdue: bool,
    /// Its namespace's ResourceQuotas.
    pub quotas: Vec<Arc<Object>>,
}

/// What stops a target from growing.
#[derive(Clone, Debug, PartialEq)]
pub struct Obstacle {
    pub reason: &'static str,
    pub message: String,
}

#[derive(Debug)]
pub struct Grant {
    pub replicas: u32,
    pub obstacle: Option<Obstacle>,
    /// The replicas to remove, as indices into [`Replicas::all`].
    pub removed: Vec<usize>,
    /// The autoscalers that it shrinks for.
    pub gave_way_to: Vec<String>,
}

#[derive(Default)]
struct Entry {
    /// Its latest request, and the count that it was last granted.
    request: Option<Arc<Request>>,
    granted: u32,
    reply: Option<oneshot::Sender<Grant>>,
    /// Whether its latest round failed, so that the others do not wait for it.
    is_absent: bool,
}

pub struct Arbiter {
    /// By autoscaler.
    entries: watch::Sender<BTreeMap<String, Entry>>,
    began: Instant,
}

impl Arbiter {
    pub fn new() -> Self {
        Self { entries: watch::Sender::default(), began: Instant::now() }
    }

    /// Waits for the next round, which begins at the same time for all workers.
    pub async fn next_round(&self) {
        let rounds = (self.began.elapsed().as_secs_f64() / INTERVAL).floor() + 1.0;
        tokio::time::sleep_until(self.began + Duration::from_secs_f64(rounds * INTERVAL)).await;
    }

    /// Sets the autoscalers that exist.
    pub fn expect<'a>(&self, keys: impl Iterator<Item = &'a String>) {
        let keys = BTreeSet::from_iter(keys);
        self.entries.send_modify(|entries| {
            entries.retain(|key, _| keys.contains(key));
            keys.into_iter().for_each(|key| _ = entries.entry(key.clone()).or_default());
        });
    }

    fn update(&self, key: &str, change: impl FnOnce(&mut Entry)) {
        self.entries.send_modify(|entries| entries.get_mut(key).map_or((), change));
    }

    /// `None` if the autoscaler is gone, or this controller no longer leads.
    pub async fn request(&self, key: &str, request: Arc<Request>) -> Option<Grant> {
        let (reply, grant) = oneshot::channel();
        self.update(key, |entry| {
            *entry = Entry {
                granted: request.asked,
                request: Some(request),
                reply: Some(reply),
                is_absent: false,
            };
        });
        grant.await.ok()
    }

    /// For an autoscaler that has nothing to request in this round. It keeps what it has.
    pub fn excuse(&self, key: &str) {
        self.update(key, |entry| entry.is_absent = true);
    }

    pub async fn run(&self, cluster: &Cluster) {
        let (mut allocator, mut changes) = (Allocator::default(), self.entries.subscribe());
        loop {
            drop(changes.wait_for(|all| all.values().any(|entry| entry.reply.is_some())).await);
            let everyone = changes
                .wait_for(|all| all.values().all(|entry| entry.reply.is_some() || entry.is_absent));
            drop(tokio::time::timeout(Duration::from_secs_f64(INTERVAL), everyone).await);
            self.answer(cluster, &mut allocator);
        }
    }

    fn answer(&self, cluster: &Cluster, allocator: &mut Allocator) {
        let (mut parties, mut replies, mut is_complete) = (Vec::new(), Vec::new(), true);
        self.entries.send_modify(|entries| {
            for (key, entry) in entries {
                is_complete &= entry.request.is_some() || entry.is_absent;
                let Some(request) = entry.request.clone() else { continue };
                let role = match entry.reply {
                    _ if request.spec.recommend_only => Role::Advised,
                    Some(_) => Role::Scaled,
                    None => Role::Fixed,
                };
                let asked = if role == Role::Fixed { entry.granted } else { request.asked };
                parties.push(Party {
                    key: key.clone(),
                    role,
                    asked,
                    is_absent: entry.is_absent,
                    request,
                });
                replies.push(entry.reply.take());
            }
        });
        let round = cluster
            .with_context(|context| supply::survey(context, &parties, allocator, is_complete));
        let grants = round.decide(self.began.elapsed().as_secs_f64(), allocator);
        for ((party, reply), grant) in parties.iter().zip(replies).zip(grants) {
            if let Some(reply) = reply {
                self.update(&party.key, |entry| entry.granted = grant.replicas);
                drop(reply.send(grant));
            }
        }
    }
}
