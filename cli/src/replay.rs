//! The flags and the steps that `load` and `simulate` share.

use std::ops::Range;
use std::path::PathBuf;

use anteroom_config::{Objectives, Span};
use anteroom_loadtest::engine::{EngineFlags, Profile, positive};
use anteroom_loadtest::report::{Report, Run};
use anteroom_loadtest::retry::Retry;
use anteroom_loadtest::score::{Record, Scorer};
use anteroom_loadtest::traffic::{Client, Kind, MAX_REQUESTS, Planned, Schedule, Timing, Trace};
use anyhow::{Context, ensure};
use indicatif::{ProgressBar, ProgressStyle};

#[derive(clap::Args)]
#[command(next_help_heading = "Traffic", group = clap::ArgGroup::new("timing"))]
pub struct Replay {
    /// An Azure CSV or Mooncake JSONL trace; several are played in turn
    #[arg(long, value_name = "FILE")]
    pub trace: Vec<PathBuf>,
    /// The traffic to generate when there is no trace
    #[arg(long, value_name = "KIND", default_value = "chat", conflicts_with = "trace")]
    generate: Kind,
    /// Poisson arrivals at these multiples of the simulated engines' capacity, one run each
    #[arg(long, value_name = "TIMES", value_delimiter = ',', value_parser = positive, group = "timing")]
    load: Vec<f64>,
    /// Poisson arrivals at these rates a second
    #[arg(long, value_delimiter = ',', value_parser = positive, group = "timing")]
    rate: Vec<f64>,
    /// The trace's own timing, sped up by these factors [default: 1]
    #[arg(long, value_name = "TIMES", value_delimiter = ',', value_parser = positive, group = "timing")]
    speedup: Vec<f64>,
    /// How long requests are sent for in each run
    #[arg(long, value_name = "TIME")]
    duration: Option<Span>,
    /// How much of the start of each run is left out of the figures
    #[arg(long, value_name = "TIME", default_value = "0s")]
    warm_up: Span,
    /// A sender: NAME[,class=CLASS][,share=N], and for `load` [,key-env=VARIABLE][,url=URL]
    #[arg(long, value_name = "SPEC")]
    pub tenant: Vec<Client>,
    /// Ask for whole replies, not streams
    #[arg(long)]
    pub no_stream: bool,
    /// Retry refusals this often, as the SDKs do (they make 2)
    #[arg(long, default_value_t = 0, value_parser = clap::value_parser!(u32).range(..=1000))]
    retries: u32,
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
    /// The first-token objective that goodput is judged by [default: the pool's, or 3s]
    #[arg(long, value_name = "TIME", help_heading = "Report")]
    ttft: Option<Span>,
    /// The objective between tokens [default: the pool's, or 50ms]
    #[arg(long, value_name = "TIME", help_heading = "Report")]
    inter_token: Option<Span>,
    /// Also write the results as JSON; - for standard output, in place of the table
    #[arg(long, value_name = "FILE", help_heading = "Report")]
    json: Option<PathBuf>,
    /// Also write a self-contained HTML report with plots
    #[arg(long, value_name = "FILE", help_heading = "Report")]
    html: Option<PathBuf>,
    /// How many backends serve the traffic [default: the pool's backends, or 1]
    #[arg(long, value_parser = 1..=1000, help_heading = "Simulated engine")]
    pub engines: Option<i64>,
    #[command(flatten)]
    pub engine: EngineFlags,
}

/// What `load` or `simulate` adds to the shared flags.
pub struct RunContext<'a> {
    pub subject: String,
    pub simulated: bool,
    pub clients: &'a [Client],
    pub profile: Profile,
    pub servers: usize,
    pub objectives: Objectives,
    /// The measured seconds, from [`Replay::window`].
    pub window: Range<f64>,
}

pub fn progress_bar(length: u64, message: String) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {percent}% {elapsed}");
    ProgressBar::new(length)
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
        .with_message(message)
}

impl Replay {
    pub fn retry(&self) -> Retry {
        Retry { attempts: self.retries, constant: None }
    }

    pub fn objectives(&self, configured: Objectives) -> Objectives {
        Objectives {
            ttft: self.ttft.or(configured.ttft).or(Some(Span::from_secs(3))),
            inter_token: self
                .inter_token
                .or(configured.inter_token)
                .or(Some(Span::from_millis(50))),
        }
    }

    /// From the end of the warm-up to the end of the run.
    pub fn window(&self, default_duration: Span) -> anyhow::Result<Range<f64>> {
        let window = self.warm_up.seconds()..self.duration.unwrap_or(default_duration).seconds();
        ensure!(!window.is_empty(), "--duration must be longer than --warm-up");
        Ok(window)
    }

    pub fn traces(&self) -> anyhow::Result<Vec<Trace>> {
        match self.trace.as_slice() {
            [] => Ok(vec![self.generate.generate(self.seed)]),
            paths => paths.iter().map(|path| Trace::read(path)).collect(),
        }
    }

    /// The load of each run, and its unit.
    pub fn levels(&self) -> (&[f64], &'static str) {
        match (&self.load[..], &self.rate[..], &self.speedup[..]) {
            ([], [], []) => (&[1.0], "x recorded speed"),
            ([], [], levels) => (levels, "x recorded speed"),
            ([], levels, _) => (levels, " a second"),
            (levels, ..) => (levels, "x capacity"),
        }
    }

    /// Makes each run with `play`, which moves the progress bar as the run's seconds pass.
    pub fn run(
        &self,
        context: RunContext,
        mut play: impl FnMut(&[Planned], &ProgressBar) -> Vec<Record>,
    ) -> anyhow::Result<()> {
        let traces = self.traces()?;
        let duration = context.window.end;
        let objectives = self.objectives(context.objectives);
        let scorer = Scorer {
            ttft: objectives.ttft.unwrap_or_default().seconds(),
            inter_token: objectives.inter_token.unwrap_or_default().seconds(),
            profile: context.profile,
            servers: context.servers,
            window: context.window,
        };
        let shares: Vec<f64> = context.clients.iter().map(|client| client.share).collect();
        let (levels, unit) = self.levels();
        let mut runs = Vec::new();
        // Each run has prompts of its own, or a real server would find the last run's cached.
        for (&level, seed) in levels.iter().zip((0..).map(|run| self.seed.wrapping_add(run))) {
            let turn = duration / traces.len() as f64;
            let schedule =
                traces.iter().zip(0..).fold(Schedule::new(seed), |schedule, (trace, index)| {
                    let timing = match (self.load.is_empty(), self.rate.is_empty()) {
                        (false, _) => Timing::Poisson(
                            level * trace.capacity(&scorer.profile) * scorer.servers as f64,
                        ),
                        (_, false) => Timing::Poisson(level),
                        _ => Timing::Recorded(level),
                    };
                    schedule.add(
                        trace,
                        timing,
                        turn * f64::from(index)..turn * f64::from(index + 1),
                        &shares,
                    )
                });
            let (planned, label) = (schedule.build(), format!("{level}{unit}"));
            ensure!(
                planned.len() < MAX_REQUESTS,
                "{label} makes over {MAX_REQUESTS} requests; shorten --duration"
            );
            let bar = progress_bar(duration as u64, label.clone());
            let records = play(&planned, &bar);
            bar.finish_and_clear();
            runs.push(Run::new(label, &scorer, context.clients, &planned, &records));
        }
        let names: Vec<&str> = traces.iter().map(|trace| trace.name.as_str()).collect();
        let subject = format!(
            "{}; {duration} s of {}.\nEngine: {}.",
            context.subject,
            names.join(", then "),
            scorer.profile
        );
        self.publish(&Report::new(subject, context.simulated, &scorer, runs))
    }

    fn publish(&self, report: &Report) -> anyhow::Result<()> {
        let json = serde_json::to_string_pretty(report)?;
        let (to_output, to_file) =
            self.json.iter().partition::<Vec<_>, _>(|path| path.as_os_str() == "-");
        crate::say(if to_output.is_empty() { report.text() } else { json.clone() })?;
        let files = to_file
            .into_iter()
            .map(|path| (path, json.clone()))
            .chain(self.html.iter().map(|path| (path, report.html())));
        for (path, content) in files {
            std::fs::write(path, content).with_context(|| path.display().to_string())?;
        }
        Ok(())
    }
}
