//! Finds the backends that fail requests which their peers serve. It is told the time.
//!
//! A failure may be the request's fault, so failures alone eject nothing. The clients that keep failing on a
//! backend are first sent to its peers, and what happens there decides.

use std::time::{Duration, Instant};

/// Failures in a row before anything is done.
const FAILURES: u32 = 3;
/// The evidence that ejects. Each client that failed counts 1, or 2 once a peer has served it.
const EVIDENCE: usize = 3;
/// A client avoids the backend for this long, doubling with each further failure.
const FIRST_AVOIDANCE: Duration = Duration::from_secs(5);
const LONGEST_AVOIDANCE: Duration = Duration::from_secs(60);
/// A streak with no failure for this long is forgotten.
const MEMORY: Duration = Duration::from_secs(150);
const MAX_CLIENTS: usize = 16;

/// Whoever sent a request, as far as its requests may share a fault.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Client {
    pub id: u64,
    /// No other is configured, so no second witness can come.
    pub is_sole: bool,
}

struct Witness {
    client: Client,
    failures: u32,
    last: Instant,
    is_served_elsewhere: bool,
}

/// A backend's failures since it last served a request.
struct Streak<B> {
    backend: B,
    failures: u32,
    last: Instant,
    /// The latest clients, oldest first.
    witnesses: Vec<Witness>,
    peers_serve: bool,
    /// It has been ejected since its latest failure.
    is_ejected: bool,
}

impl<B: Clone> Streak<B> {
    /// The backend, if it is to be ejected now.
    fn judge(&mut self) -> Option<B> {
        let weight = |witness: &Witness| match witness.is_served_elsewhere {
            true if witness.client.is_sole => EVIDENCE,
            is_served => 1 + usize::from(is_served),
        };
        let evidence: usize = self.witnesses.iter().map(weight).sum();
        let is_outlier = self.failures >= FAILURES && self.peers_serve && evidence >= EVIDENCE;
        (is_outlier && !std::mem::replace(&mut self.is_ejected, true)).then(|| self.backend.clone())
    }
}

/// At most one streak for each backend.
pub struct Outliers<B>(Vec<Streak<B>>);

impl<B> Default for Outliers<B> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<B: Clone + PartialEq> Outliers<B> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the backends to eject.
    pub fn failed(&mut self, now: Instant, backend: B, client: Client) -> Vec<B> {
        self.0.retain(|streak| now < streak.last + MEMORY);
        let at = self.0.iter().position(|streak| streak.backend == backend).unwrap_or_else(|| {
            let witnesses = Vec::new();
            self.0.push(Streak {
                backend,
                failures: 0,
                last: now,
                witnesses,
                peers_serve: false,
                is_ejected: false,
            });
            self.0.len() - 1
        });
        let streak = &mut self.0[at];
        (streak.failures, streak.last, streak.is_ejected) =
            (streak.failures.saturating_add(1), now, false);
        let known = streak.witnesses.iter().position(|witness| witness.client == client);
        let (failures, is_served_elsewhere) = known
            .map(|at| streak.witnesses.remove(at))
            .map_or((1, false), |old| (old.failures.saturating_add(1), old.is_served_elsewhere));
        streak.witnesses.drain(..streak.witnesses.len().saturating_sub(MAX_CLIENTS - 1));
        streak.witnesses.push(Witness { client, failures, last: now, is_served_elsewhere });
        streak.judge().into_iter().collect()
    }

    /// Returns the backends to eject.
    pub fn served(&mut self, now: Instant, backend: &B, client: Client) -> Vec<B> {
        self.0.retain(|streak| streak.backend != *backend && now < streak.last + MEMORY);
        let judge = |streak: &mut Streak<B>| {
            streak.peers_serve = true;
            streak
                .witnesses
                .iter_mut()
                .for_each(|it| it.is_served_elsewhere |= it.client == client);
            streak.judge()
        };
        self.0.iter_mut().filter_map(judge).collect()
    }

    /// The backends that this client should keep off. After failures for several clients, all briefly do.
    pub fn avoided(&self, now: Instant, client: Client) -> impl Iterator<Item = &B> {
        let is_avoided = move |streak: &&Streak<B>| {
            let own = streak.witnesses.iter().find(|witness| witness.client == client);
            let by_own = own.is_some_and(|own| {
                let doublings = own.failures.saturating_sub(FAILURES).min(8);
                now < own.last + (FIRST_AVOIDANCE * (1 << doublings)).min(LONGEST_AVOIDANCE)
            });
            let by_all = streak.witnesses.len() >= EVIDENCE && now < streak.last + FIRST_AVOIDANCE;
            streak.failures >= FAILURES && (by_own || by_all)
        };
        self.0.iter().filter(is_avoided).map(|streak| &streak.backend)
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::SmallRng};

    use super::*;

    /// Sends 200 requests, each to the first of three backends that is neither avoided nor ejected. Returns the
    /// failures of well-behaved clients, and the ejected backends.
    fn run(seed: u64, clients: u64, fails: impl Fn(u64, u64, bool) -> bool) -> (u32, Vec<u64>) {
        let (now, mut random) = (Instant::now(), SmallRng::seed_from_u64(seed));
        let (mut outliers, mut ejected, mut failures) = (Outliers::default(), Vec::new(), 0);
        for _ in 0..200 {
            let client = Client { id: random.random_range(0..clients), is_sole: clients == 1 };
            let is_open =
                |it: &u64| !ejected.contains(it) && !outliers.avoided(now, client).any(|b| b == it);
            let backend = (0..3).find(is_open).unwrap_or(0);
            let has_failed = fails(backend, client.id, random.random());
            failures += u32::from(has_failed && !fails(2, client.id, true));
            ejected.extend(match has_failed {
                true => outliers.failed(now, backend, client),
                false => outliers.served(now, &backend, client),
            });
        }
        (failures, ejected)
    }

    #[test]
    fn a_backend_that_fails_everyone_is_ejected_after_a_few_requests() {
        for (seed, clients) in (0..50).zip([1, 2, 5, 1000].into_iter().cycle()) {
            let (failures, ejected) = run(seed, clients, |backend, _, _| backend == 0);
            assert!(failures <= 5 && ejected == [0], "{clients} clients: {failures} {ejected:?}");
        }
    }

    #[test]
    fn one_client_ejects_nothing_whichever_of_its_requests_fail() {
        for seed in 0..50 {
            assert_eq!(run(seed, 2, |_, client, _| client == 0), (0, vec![]));
            assert_eq!(run(seed, 2, |_, client, is_poison| client == 0 && is_poison), (0, vec![]));
        }
    }
}
