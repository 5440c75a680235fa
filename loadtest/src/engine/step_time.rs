//! How long an engine step takes, and how much *work* it does.
//!
//! Work is the least engine time that some tokens can take, however they are batched. It adds up
//! over requests and steps, and no step does more work than the time it takes.

use std::sync::Arc;

use anteroom_admission::Seconds;

use super::table::{Point, Table, grid};

/// The tokens of one step, or of several added up.
#[derive(Clone, Copy, Debug, Default)]
pub struct Batch {
    prompts: f64,
    prefill_tokens: f64,
    /// The sum, over prefilled tokens, of the tokens that each attends to.
    prefill_attention: f64,
    decoded_tokens: f64,
    /// The same sum over decoded tokens.
    decode_attention: f64,
}

impl Batch {
    /// Adds `tokens` of a prompt whose first `context` tokens are already computed.
    pub fn prefill(&mut self, tokens: f64, context: f64) {
        self.prompts += 1.0;
        self.prefill_tokens += tokens;
        self.prefill_attention += tokens * (context + tokens / 2.0);
    }

    pub fn decode(&mut self, tokens: f64, mean_context: f64) {
        self.decoded_tokens += tokens;
        self.decode_attention += tokens * mean_context;
    }

    fn at([prefill_tokens, prefill_context, sequences, context]: Point) -> Self {
        let mut batch = Self::default();
        batch.prefill(prefill_tokens, prefill_context);
        batch.decode(sequences, context);
        batch
    }
}

/// Step time as a linear formula.
#[derive(Clone, Copy, Debug)]
pub struct Formula {
    pub step_ms: f64,
    pub prefill_us: f64,
    pub sequence_us: f64,
    pub context_ns: f64,
}

impl Formula {
    /// Derived from published benchmarks of an 8B model at 16 bits on one H100, not measured.
    pub const DEFAULT: Self =
        Self { step_ms: 7.0, prefill_us: 20.0, sequence_us: 4.4, context_ns: 76.0 };
}

#[derive(Clone)]
pub struct StepTimes {
    /// The seconds of work in one unit of each of a batch's quantities.
    prices: Batch,
    source: Source,
    /// Multiplies every time.
    pub scale: f64,
}

#[derive(Clone)]
enum Source {
    /// A step takes this long, plus its work.
    Base(Seconds),
    Table(Arc<Table>),
}

impl From<Formula> for StepTimes {
    fn from(formula: Formula) -> Self {
        let prices = Batch {
            prompts: formula.sequence_us / 1e6,
            prefill_tokens: formula.prefill_us / 1e6,
            prefill_attention: 0.0,
            decoded_tokens: formula.sequence_us / 1e6,
            decode_attention: formula.context_ns / 1e9,
        };
        Self { prices, source: Source::Base(formula.step_ms / 1e3), scale: 1.0 }
    }
}

impl StepTimes {
    /// The prices of work are the slopes of the table's largest steps, scaled together so that
    /// the most efficient step in the table does exactly as much work as it takes time.
    pub(super) fn from_table(table: Table) -> Self {
        let [tokens, prefill_context, sequences, context] = table.largest();
        let slope = |from: Point, to: Point, units: f64| {
            (table.time(to) - table.time(from)).max(0.0) / units.max(1.0)
        };
        let (prefill, decode) = ([tokens, 0.0, 0.0, 0.0], [0.0, 0.0, sequences, 0.0]);
        let prefill_attention =
            slope(prefill, [tokens, prefill_context, 0.0, 0.0], tokens * prefill_context);
        // A flat table would give no price at all, so each token costs at least this part of
        // its share of the largest step.
        let least = |step: Point, units: f64| 0.1 * table.time(step) / units;
        let slopes = Batch {
            prompts: 0.0,
            prefill_tokens: (slope([0.0; 4], prefill, tokens) - prefill_attention * tokens / 2.0)
                .max(least(prefill, tokens)),
            prefill_attention,
            decoded_tokens: slope([0.0; 4], decode, sequences).max(least(decode, sequences)),
            decode_attention: slope(decode, [0.0, 0.0, sequences, context], sequences * context),
        };
        let efficiencies =
            grid(&table.axes).map(|at| price(&slopes, &Batch::at(at)) / table.time(at));
        let best = efficiencies.fold(0.0, f64::max);
        let prices = Batch {
            prompts: 0.0,
            prefill_tokens: slopes.prefill_tokens / best,
            prefill_attention: slopes.prefill_attention / best,
            decoded_tokens: slopes.decoded_tokens / best,
            decode_attention: slopes.decode_attention / best,
        };
        Self { prices, source: Source::Table(Arc::new(table)), scale: 1.0 }
    }

    pub fn work(&self, batch: &Batch) -> Seconds {
        self.scale * price(&self.prices, batch)
    }

    pub fn time(&self, batch: &Batch) -> Seconds {
        match &self.source {
            Source::Base(base) => self.scale * base + self.work(batch),
            Source::Table(table) => self.scale * self.look_up(table, batch),
        }
    }

    fn look_up(&self, table: &Table, batch: &Batch) -> Seconds {
        let (tokens, sequences) = (batch.prefill_tokens, batch.decoded_tokens);
        let largest = table.largest();
        // A row holds one prompt, so several count as one with the same total attention.
        let own_context = tokens.min(largest[0]) / 2.0;
        let prefill_context = (batch.prefill_attention / tokens.max(1.0) - own_context).max(0.0);
        let context = batch.decode_attention / sequences.max(1.0);
        let within = [tokens, prefill_context.min(largest[1]), sequences, context.min(largest[3])];
        let time = table.time(within);
        // The two contexts are extrapolated one at a time and added: doing both at once would
        // multiply the table's noise.
        let beyond = |axis: usize, wanted: f64| {
            let mut point = within;
            point[axis] = wanted;
            if wanted > within[axis] { table.time(point) - time } else { 0.0 }
        };
        // Within the grid a step's time is at least its work already. Beyond it, it is kept so.
        (time + beyond(1, prefill_context) + beyond(3, context)).max(price(&self.prices, batch))
    }

    /// The time of a step that only decodes.
    pub fn decode_time(&self, sequences: f64, mean_context: f64) -> Seconds {
        let mut batch = Batch::default();
        batch.decode(sequences, mean_context);
        self.time(&batch)
    }
}

fn price(prices: &Batch, batch: &Batch) -> Seconds {
    prices.prompts * batch.prompts
        + prices.prefill_tokens * batch.prefill_tokens
        + prices.prefill_attention * batch.prefill_attention
        + prices.decoded_tokens * batch.decoded_tokens
        + prices.decode_attention * batch.decode_attention
}
