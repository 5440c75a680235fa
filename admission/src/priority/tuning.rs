//! Every constant of preemption, with its unit and its reason.

use crate::Seconds;

pub struct Policy {
    // Cutting.
    /// The part of the pacer's target step that a backend's mean step may reach before lower work
    /// is cut, and the part up to which lower work is started. Between them nothing changes.
    pub cut_level: f64,
    pub refill_level: f64,
    /// Beside another gateway's higher classes, this part of the time between the base step and the
    /// target is left unused. Their load is heard of late, and their misses are not seen here.
    pub remote_margin: f64,
    /// With no objective, higher classes are kept to this time a token, which is faster than people
    /// read, as far as it lies between these multiples of the step of a lone request.
    pub default_inter_token: Seconds,
    pub default_slowdown: [f64; 2],
    /// Nothing is cut for a request that will start by itself within this part of its bound on
    /// waiting, and within this time.
    pub patience: (f64, Seconds),
    /// Where no cut can meet that, enough is cut to bring the wait to this many times the least.
    pub near_least_wait: f64,
    /// How often backends that run several classes are checked.
    pub review_interval: Seconds,
    /// A revocation with no answer for this long is not counted on.
    pub answer_time: Seconds,
    /// The time in which Redis announces that a victim's slot is free.
    pub announcement_time: Seconds,
    /// The time in which another gateway's cuts are heard of: two exchanges of summaries.
    pub exchange_time: Seconds,

    // The victims.
    /// After this many cuts, each further leg runs for at least this many tokens.
    pub cuts_before_guarantee: u32,
    pub guaranteed_tokens: f64,
    /// A leg that starts under a minimum share runs for this many times its expected output. Most
    /// then complete, so the share is not spent on recomputing.
    pub owed_output: f64,
    /// After this part of its bound, a paused request takes the place of others of its class.
    pub urgent_after: f64,
    /// The part of a backend's time that the prefill of such requests gets: the least beside higher
    /// classes, and the most without them, or taking turns would leave no time to decode.
    pub urgent_prefill: (f64, f64),
    /// The least bound on the pause of a request whose backend failed, which is about the time
    /// that a rollout or a health check needs to offer another.
    pub least_failover_pause: Seconds,

    // What higher classes have lately needed.
    /// Their prefill is averaged over this many steps: long enough to span several arrivals, and
    /// short enough to cut before a short reply has missed its objective.
    pub rate_steps: f64,
    /// A class counts as active for this long after its last request.
    pub active_for: Seconds,
    /// Work that can be cut leaves free their peak of a recent time. Each shortage adds the first
    /// figure to that time, up to the second, and is forgotten with the third as time constant.
    pub shortage_memory: [Seconds; 3],
    /// It takes that room all the same when their next request is expected no sooner than this many
    /// times what starting it costs, and this many times its guaranteed tokens.
    pub worthwhile_gap: [f64; 2],
    /// A gap between their requests replaces the usual one in proportion to its length, and wholly
    /// from this length. So the gaps within a burst count for little.
    pub gap_memory: Seconds,
    /// Work that cannot be cut leaves free their peak of this time, about the life of a long reply.
    pub long_memory: Seconds,
    /// It leaves this many times that peak, since the next may be higher and it cannot give way.
    pub peak_margin: f64,

    // Prefill.
    /// A lower class's prefill may take this part of the time that a higher class can wait, and
    /// in any case this long, which is a step or two of any engine.
    pub longest_stall: (f64, Seconds),
    /// The context at which a token's attention costs as much as the rest of its prefill. By
    /// their arithmetic it is tens of thousands for today's models.
    pub attention_parity: f64,
    /// A stall must leave a reply of this many tokens within its inter-token objective.
    pub short_reply: f64,
    /// A longer one waits until its excess is this part of the time that it has waited, so higher
    /// classes lose about that part of their requests to it.
    pub stall_share: f64,
    /// A backend is set aside for a long prefill only while the others would spend less than this
    /// part of their time on the higher classes' prefill.
    pub set_aside_below: f64,
    /// A long prefill with no first token is taken to be over after this many times its prediction,
    /// which leaves out the attention that grows with the square of its length.
    pub long_prefill_doubt: f64,
    /// Under a fixed cap with no objective, the part of the time that lower prefill may take.
    pub capped_prefill: f64,
}

pub const POLICY: Policy = Policy {
    cut_level: 1.0,
    refill_level: 0.9,
    remote_margin: 0.2,
    default_inter_token: 0.05,
    default_slowdown: [3.0, 5.0],
    patience: (0.25, 0.5),
    near_least_wait: 1.5,
    review_interval: 0.1,
    answer_time: 0.25,
    announcement_time: 0.05,
    exchange_time: 0.5,
    cuts_before_guarantee: 3,
    guaranteed_tokens: 32.0,
    owed_output: 3.0,
    urgent_after: 0.6,
    urgent_prefill: (0.2, 0.6),
    least_failover_pause: 30.0,
    rate_steps: 50.0,
    active_for: 5.0,
    shortage_memory: [1.5, 12.0, 30.0],
    worthwhile_gap: [4.0, 1.5],
    gap_memory: 2.0,
    long_memory: 120.0,
    peak_margin: 1.5,
    longest_stall: (0.5, 0.4),
    attention_parity: 32_000.0,
    short_reply: 40.0,
    stall_share: 0.02,
    set_aside_below: 0.3,
    long_prefill_doubt: 3.0,
    capped_prefill: 0.5,
};
