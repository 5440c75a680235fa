//! The command-line flags that describe a simulated server, and the tables that are shipped.

use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, ensure};
use clap::{Args, FromArgMatches, value_parser};

use super::profile::{Irregularities, Profile};
use super::step_time::{Formula, StepTimes};
use super::table::Table;
use crate::csv_file;

struct Shipped {
    name: &'static str,
    csv: &'static str,
    kv_tokens: u32,
    max_num_seqs: u32,
}

/// The first is the default. `engines/README.md` has their sources and licences.
const SHIPPED: [Shipped; 3] = [
    Shipped {
        name: "h100-llama-8b",
        csv: include_str!("../../engines/h100-llama-8b.csv"),
        kv_tokens: 432_000,
        max_num_seqs: 256,
    },
    Shipped {
        name: "rtx4090-llama-8b",
        csv: include_str!("../../engines/rtx4090-llama-8b.csv"),
        kv_tokens: 41_408,
        max_num_seqs: 256,
    },
    Shipped {
        name: "rtxpro6000-qwen3-30b-a3b",
        csv: include_str!("../../engines/rtxpro6000-qwen3-30b-a3b.csv"),
        kv_tokens: 305_000,
        max_num_seqs: 128,
    },
];

/// vLLM's default.
const TABLE_BLOCK_SIZE: u32 = 16;

/// Parses a flag's value as a finite number above zero.
pub fn positive(text: &str) -> Result<f64, String> {
    let number = text.trim().parse::<f64>().ok().filter(|number| (1e-9..=1e6).contains(number));
    number.ok_or_else(|| "expected a number above 0, up to a million".to_owned())
}

pub fn fraction(text: &str) -> Result<f64, String> {
    let number = text.trim().parse::<f64>().ok().filter(|number| (0.0..=1.0).contains(number));
    number.ok_or_else(|| "expected a number from 0 to 1".to_owned())
}

#[derive(Clone, Copy, Debug, Default, Args)]
#[command(next_help_heading = "Simulated engine")]
struct Limits {
    /// Tokens that the KV cache holds [default: the engine's; 432000 for a file]
    #[arg(long, value_parser = value_parser!(u32).range(1024..=1 << 30))]
    kv_tokens: Option<u32>,
    /// Tokens in a KV block [default: 16; 64 with the formula]
    #[arg(long, value_parser = value_parser!(u32).range(1..=512))]
    block_size: Option<u32>,
    /// The most tokens in one step [default: the table's largest prefill]
    #[arg(long, value_parser = value_parser!(u32).range(1..=1 << 30))]
    max_num_batched_tokens: Option<u32>,
    /// The most sequences running at once [default: the engine's; a file's largest]
    #[arg(long, value_parser = value_parser!(u32).range(1..=1 << 20))]
    max_num_seqs: Option<u32>,
    /// The longest prompt and output together [default: 131072]
    #[arg(long, value_parser = value_parser!(u32).range(2..=1 << 30))]
    max_model_len: Option<u32>,
    /// Refuse with 503 when this many requests wait or run [default: 100000]
    #[arg(long)]
    max_num_queued_reqs: Option<usize>,
}

impl Limits {
    fn apply(&self, to: Profile) -> Profile {
        Profile {
            kv_tokens: self.kv_tokens.unwrap_or(to.kv_tokens),
            block_size: self.block_size.unwrap_or(to.block_size),
            max_num_batched_tokens: (self.max_num_batched_tokens)
                .unwrap_or(to.max_num_batched_tokens),
            max_num_seqs: self.max_num_seqs.unwrap_or(to.max_num_seqs),
            max_model_len: self.max_model_len.unwrap_or(to.max_model_len),
            max_num_queued_reqs: self.max_num_queued_reqs.unwrap_or(to.max_num_queued_reqs),
            ..to
        }
    }
}

/// A shipped table's name or a file's path, followed by any limits: `a100.csv,kv-tokens=90000`.
#[derive(Clone, Debug)]
pub struct EngineSpec {
    table: String,
    limits: Limits,
}

impl FromStr for EngineSpec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (mut table, mut flags) = (text, Vec::new());
        while let Some((rest, limit)) = table.rsplit_once(',').filter(|at| at.1.contains('=')) {
            flags.push(format!("--{}", limit.trim().replace('_', "-")));
            table = rest;
        }
        let parser = Limits::augment_args(clap::Command::new("limits").no_binary_name(true));
        let matches = parser.try_get_matches_from(flags);
        let limits =
            matches.and_then(|matches| Limits::from_arg_matches(&matches)).map_err(|error| {
                let message = error.to_string().replace("--", "");
                message.lines().next().unwrap_or_default().trim_start_matches("error: ").to_owned()
            })?;
        Ok(Self { table: table.to_owned(), limits })
    }
}

impl EngineSpec {
    /// The shipped tables, the default first.
    pub fn shipped() -> [Self; 3] {
        SHIPPED.map(|table| Self { table: table.name.to_owned(), limits: Limits::default() })
    }

    pub fn profile(&self) -> anyhow::Result<Profile> {
        let path = Path::new(&self.table);
        let shipped = SHIPPED.iter().find(|table| table.name == self.table);
        let table = match shipped {
            Some(shipped) => Table::parse(shipped.csv)?,
            None => {
                let names = SHIPPED.map(|table| table.name).join(", ");
                ensure!(path.exists(), "`{}` is not a file, nor one of {names}", self.table);
                Table::parse(&csv_file::read_text(path)?).with_context(|| self.table.clone())?
            }
        };
        let [prefill_tokens, _, sequences, _] = table.largest();
        Ok(self.limits.apply(Profile {
            name: path.file_stem().unwrap_or_default().to_string_lossy().into_owned(),
            step_times: StepTimes::from_table(table),
            kv_tokens: shipped.unwrap_or(&SHIPPED[0]).kv_tokens,
            block_size: TABLE_BLOCK_SIZE,
            max_num_batched_tokens: prefill_tokens as u32,
            max_num_seqs: shipped.map_or(sequences as u32, |table| table.max_num_seqs),
            ..Formula::DEFAULT.into()
        }))
    }
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Simulated engine")]
pub struct EngineFlags {
    /// A table of step times: h100-llama-8b [default], rtx4090-llama-8b, rtxpro6000-qwen3-30b-a3b
    /// or a CSV file. Limits may follow, as in a100.csv,kv-tokens=90000,max-num-seqs=128
    #[arg(long, value_name = "TABLE", conflicts_with_all = ["step_ms", "prefill_us", "sequence_us", "context_ns"])]
    engine: Vec<EngineSpec>,
    /// Use a linear formula in place of a table: milliseconds that every step takes [default: 7]
    #[arg(long, value_parser = positive)]
    step_ms: Option<f64>,
    /// The formula's microseconds per prompt token prefilled [default: 20]
    #[arg(long, value_parser = positive)]
    prefill_us: Option<f64>,
    /// The formula's microseconds per sequence in a step [default: 4.4]
    #[arg(long, value_parser = positive)]
    sequence_us: Option<f64>,
    /// The formula's nanoseconds per context token of the decoding sequences [default: 76]
    #[arg(long, value_parser = positive)]
    context_ns: Option<f64>,
    #[command(flatten)]
    limits: Limits,
    /// Turn prefix caching off
    #[arg(long)]
    no_prefix_cache: bool,
    #[command(flatten)]
    irregularities: Irregularities,
}

impl EngineFlags {
    /// The one server that the flags describe.
    pub fn profile(&self) -> anyhow::Result<Profile> {
        ensure!(self.engine.len() <= 1, "give --engine once; only simulate --matrix takes several");
        Ok(self.profiles(&EngineSpec::shipped()[..1])?.swap_remove(0))
    }

    /// A server for each table that was named, or for the formula, or else for each default.
    pub fn profiles(&self, defaults: &[EngineSpec]) -> anyhow::Result<Vec<Profile>> {
        let costs = [self.step_ms, self.prefill_us, self.sequence_us, self.context_ns];
        let profiles = if costs.iter().any(Option::is_some) {
            vec![Profile::from(Formula {
                step_ms: self.step_ms.unwrap_or(Formula::DEFAULT.step_ms),
                prefill_us: self.prefill_us.unwrap_or(Formula::DEFAULT.prefill_us),
                sequence_us: self.sequence_us.unwrap_or(Formula::DEFAULT.sequence_us),
                context_ns: self.context_ns.unwrap_or(Formula::DEFAULT.context_ns),
            })]
        } else {
            let specs = if self.engine.is_empty() { defaults } else { &self.engine };
            specs.iter().map(EngineSpec::profile).collect::<Result<_, _>>()?
        };
        let with_flags = |profile| Profile {
            prefix_cache: !self.no_prefix_cache,
            irregularities: self.irregularities,
            ..self.limits.apply(profile)
        };
        Ok(profiles.into_iter().map(with_flags).collect())
    }
}
