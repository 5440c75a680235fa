//! What other gateways put on the same engine.

use super::engine::Load;
use super::model::Work;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Others {
    pub load: Load,
    pub decoding: Load,
    /// Per second.
    pub prefill: Work,
    /// When nothing is heard from them: each is taken to do what this gateway does.
    pub twins: f64,
    /// This gateway's part of the engine's work, and of its time for prefill.
    pub work_part: f64,
    pub prefill_part: f64,
    /// Whether they want more than they get. If not, what they leave may be used.
    pub are_pressed: bool,
}

impl Default for Others {
    fn default() -> Self {
        Self::mirrored(1)
    }
}

impl Others {
    pub fn mirrored(gateways: u32) -> Self {
        let part = 1.0 / f64::from(gateways);
        Self {
            twins: f64::from(gateways - 1),
            ..Self::reported([0.0; 6], part, part, gateways > 1)
        }
    }

    /// From the sums of [`crate::PoolSummary::backends`].
    pub fn reported(
        figures: [f64; 6],
        work_part: f64,
        prefill_part: f64,
        are_pressed: bool,
    ) -> Self {
        let [sequences, tokens, decoding, context, fresh, cached] = figures;
        Self {
            load: Load { sequences, tokens },
            decoding: Load { sequences: decoding, tokens: context },
            prefill: Work::prefill(fresh, cached),
            twins: 0.0,
            work_part,
            prefill_part,
            are_pressed,
        }
    }

    pub fn are_present(&self) -> bool {
        self.load.sequences > 0.0 || self.twins > 0.0
    }

    /// `own` together with what they report, or what they are taken to have.
    pub fn beside(&self, own: Load, reported: Load) -> Load {
        own.plus(
            reported.sequences + self.twins * own.sequences,
            reported.tokens + self.twins * own.tokens,
        )
    }
}
