//! How a client reacts to a refusal.

use anteroom_admission::{Refusal, Seconds};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Retry {
    /// The most retries. The official SDKs make 2.
    pub attempts: u32,
    /// Waits this long whatever the server says.
    pub constant: Option<Seconds>,
}

impl Retry {
    /// The wait before trying again, as the SDKs choose it. That is the wait that the server
    /// `told`, if it is at most a minute, or else a backoff. `jitter` is uniform in 0 to 1.
    pub fn delay(
        &self,
        retries: u32,
        should_retry: bool,
        told: Option<Seconds>,
        jitter: f64,
    ) -> Option<Seconds> {
        let backoff = (0.5 * f64::from(retries).exp2()).min(8.0) * (1.0 - jitter / 4.0);
        let told = told.filter(|&wait| wait > 0.0 && wait <= Refusal::LONGEST_OBEYED);
        (should_retry && retries < self.attempts).then(|| self.constant.or(told).unwrap_or(backoff))
    }
}
