//! Every constant of pacing, with its unit and its reason.

use crate::Seconds;

pub struct Tuning {
    // The cost model.
    /// Seconds per step, per fresh and per cached prompt token, and in each step per sequence and
    /// per token of context. Round figures for a small model on a fast GPU: until an engine has
    /// been timed, only what such a GPU could not do is held back.
    pub first_prices: [f64; 5],
    /// Variance of the log prices at the start: common to all five, and each one's own. Engines
    /// differ a hundredfold in speed, and far less in proportions.
    pub first_variance: [f64; 2],
    /// The same two, added per second. A change of speed is followed within about a second, while
    /// the proportions, which steady traffic hardly reveals, are kept.
    pub drift: [f64; 2],
    /// Variance of the log of one timing: a tenth either way.
    pub timing_noise: f64,
    /// The shortest and the longest timing of a stream. The shortest makes late chunks matter
    /// little. All timings within it share one timing's weight, since they saw the same steps.
    pub timing_window: [Seconds; 2],
    /// A timing goes on until the prefill under way at its ends is at most this part of it.
    pub timing_error: f64,
    /// Timings closer together than this are skipped, which bounds the CPU that learning takes.
    pub timing_interval: Seconds,
    /// The prices can be told apart, and so published as a capacity, after this long with timings.
    pub settling: Seconds,

    // The inter-token objective.
    /// The part of requests that may miss it. The margin settles where this many do.
    pub miss_rate: f64,
    /// How far below the objective the mean step is aimed, as a part of it: the least, the first
    /// and the most.
    pub margin: [f64; 3],
    /// Where the base step is much of the objective, a margin costs a lot of throughput. At least
    /// this part of the throughput that the objective allows is kept.
    pub least_throughput: f64,
    /// How much one miss adds to the margin, and the most that requests which ran together add.
    pub margin_step: [f64; 2],
    /// Unused prefill time is saved up to this part of a typical reply's decoding time, since a
    /// reply's mean gap can absorb a stall of about that length.
    pub savings: f64,

    // The engine's queue.
    /// Prefill that may wait in the engine. It fills a GPU's next step, and is all that a later,
    /// more urgent request has to wait behind.
    pub prefill_backlog: Seconds,
    /// A first token is overdue after this many times its predicted time, plus this long. Shorter
    /// delays are ordinary: garbage collection, the network, a long step.
    pub overdue: (f64, Seconds),
    /// A first token counts as at most this many times its prediction, so that one request that
    /// waited for a slot does not pass for slow prefill.
    pub longest_first_token: f64,
    /// Tokens added to the mean prefill before its wait is divided by it. The wait after a short
    /// prompt is mostly noise, and must not be scaled up to a long one.
    pub prefill_prior: f64,
    /// A run of overdue streams counts as a queue once chance would explain it less often than this.
    pub false_alarm_rate: f64,
    /// How full the KV cache may get. The rest is for running requests to grow into.
    pub kv_fill: f64,
    /// Below this KV use the cache's size is not measured: one request more or less would skew it.
    pub kv_measurable: f64,
    /// Above this KV use, a queue in the engine is put down to the cache and not to slots.
    pub kv_nearly_full: f64,
    /// A request that the metrics show waiting is queued once it is this far past its due time.
    /// The page is updated once a step, and the request has to get there.
    pub metrics_lag: Seconds,
    /// Before an engine has been timed, a wait this long for a start stops its load from growing.
    /// A burst that a GPU can serve in time causes shorter ones.
    pub slow_start: Seconds,
    /// The engine's metrics are ignored when they have not changed for this long.
    pub metrics_life: Seconds,

    // Probing for slots.
    /// Sequences allowed beyond twice what the engine has been seen to run.
    pub first_sequences: f64,
    /// How long more waits for proof of room: where a first token or the next reading of the
    /// metrics can give it, and where nothing but a finished reply can.
    pub proof_wait: [Seconds; 2],
    /// After the engine has queued, its limit is first tested again after the shorter of these
    /// times. Each failed test doubles the time, up to the longer.
    pub probe_interval: [Seconds; 2],
    /// A test adds one sequence and this part of the limit.
    pub probe_size: f64,
    /// A limit is forgotten once the engine has run this many times as much, and one more. A KV
    /// cache queues anywhere within a request's size of full, so a little more proves nothing.
    pub limit_passed: f64,

    /// A gateway with nothing on a backend sends it a request this often even if its model says
    /// that the other gateways have overfilled it. Only its own requests can correct the model.
    pub relearn_interval: Seconds,
    /// With no objective, capacity is stated at this many times the base step, where the engine
    /// has four fifths of the throughput that it would have with an endless batch.
    pub nominal_slowdown: f64,
}

pub const TUNING: Tuning = Tuning {
    first_prices: [8e-3, 3e-5, 3e-6, 3e-5, 5e-8],
    first_variance: [4.0, 1.2],
    drift: [4e-3, 2e-4],
    timing_noise: 0.01,
    timing_window: [0.25, 5.0],
    timing_error: 0.25,
    timing_interval: 0.02,
    settling: 10.0,
    miss_rate: 0.015,
    margin: [0.04, 0.1, 0.4],
    least_throughput: 0.8,
    margin_step: [0.025, 0.06],
    savings: 0.05,
    prefill_backlog: 0.2,
    overdue: (1.5, 0.25),
    longest_first_token: 4.0,
    prefill_prior: 1000.0,
    false_alarm_rate: 0.02,
    kv_fill: 0.95,
    kv_measurable: 0.3,
    kv_nearly_full: 0.8,
    metrics_lag: 0.05,
    slow_start: 0.7,
    metrics_life: 1.5,
    first_sequences: 2.0,
    proof_wait: [0.6, 0.05],
    probe_interval: [0.5, 60.0],
    probe_size: 0.05,
    limit_passed: 1.15,
    relearn_interval: 5.0,
    nominal_slowdown: 5.0,
};
