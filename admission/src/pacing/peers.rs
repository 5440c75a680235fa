//! What other gateways put on the same engine.

use super::job::Load;
use super::model::Work;

#[derive(Clone, Copy, Debug)]
pub struct PeerLoad {
    /// What they have in flight, and how much of it is known to have started.
    pub load: Load,
    pub started: Load,
    /// Per second.
    pub prefill: Work,
    /// Gateways that cannot be heard. Each is assumed to do what this one does.
    pub unheard: f64,
    /// This gateway's share of the engine's work, and of its time for prefill.
    pub work_share: f64,
    pub prefill_share: f64,
    /// Whether they want more than they get. If not, this gateway may use what they leave.
    pub are_saturated: bool,
}

impl Default for PeerLoad {
    fn default() -> Self {
        Self::assumed(1)
    }
}

impl PeerLoad {
    /// For one of so many `gateways` that cannot hear each other.
    pub fn assumed(gateways: u32) -> Self {
        let share = 1.0 / f64::from(gateways);
        let unheard = f64::from(gateways - 1);
        Self { unheard, ..Self::reported([0.0; 6], share, share, gateways > 1) }
    }

    /// From the sums of [`crate::PoolSummary::backends`].
    pub fn reported(
        figures: [f64; 6],
        work_share: f64,
        prefill_share: f64,
        are_saturated: bool,
    ) -> Self {
        let [sequences, tokens, started, started_tokens, fresh, cached] = figures;
        Self {
            load: Load { sequences, tokens },
            started: Load { sequences: started, tokens: started_tokens },
            prefill: Work::prefill(fresh, cached),
            unheard: 0.0,
            work_share,
            prefill_share,
            are_saturated,
        }
    }

    /// All gateways' load, from this one's `own` and what the others `reported`.
    pub fn total(&self, own: Load, reported: Load) -> Load {
        own * (1.0 + self.unheard) + reported
    }

    /// Whether this gateway's `own` use of a `limit` leaves the others their share. A gateway sees
    /// its own requests end first, so without this it would keep whatever it once had.
    pub fn allow(&self, own: f64, limit: f64) -> bool {
        !self.are_saturated || own < limit * self.work_share
    }
}
