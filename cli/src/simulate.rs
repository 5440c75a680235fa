use std::path::{Path, PathBuf};

use anteroom_config::{Config, Objectives, Span};
use anteroom_loadtest::engine::EngineSpec;
use anteroom_loadtest::matrix::{self, Cell, CellResult, Shape};
use anteroom_loadtest::priority::{self, Comparison};
use anteroom_loadtest::real_run::RealRun;
use anteroom_loadtest::report;
use anteroom_loadtest::scaling::{Experiment, Study};
use anteroom_loadtest::sim::{self, Setup, Simulation};
use anteroom_loadtest::suite::{self, EXPERIMENTS, Effort, Suite};
use anteroom_loadtest::traffic::Kind;
use anyhow::{Context, anyhow};
use clap::ValueEnum;
use serde_json::json;

use crate::replay::{Replay, RunContext, progress_bar};

/// Replay traffic through the real admission code and simulated engines in virtual time, for 10m
/// unless told otherwise
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  anteroom simulate --generate chat --load 0.5,1,2,5 --html report.html"
)]
pub struct Args {
    /// The gateway configuration to try [default: one paced pool]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The pool that the traffic goes to [default: the first]
    #[arg(long, requires = "config")]
    pool: Option<String>,
    /// Use this fixed cap per backend
    #[arg(long)]
    cap: Option<u32>,
    /// Send straight to the engines
    #[arg(long, conflicts_with = "cap")]
    no_gateway: bool,
    /// In place of pacing, use a plain AIMD limiter that follows the pool's objectives
    #[arg(long, conflicts_with_all = ["cap", "no_gateway"])]
    aimd: bool,
    /// At this interval, the next engine in turn drops its requests and is down for 10 s
    #[arg(long, value_name = "TIME")]
    restart_every: Option<Span>,
    /// Compare preemption with the best fixed cap on batch work, beside interactive load that comes
    /// and goes: on each --engine [default: the shipped ones]
    #[arg(long, group = "seeded", conflicts_with_all = ["study", "real_run", "trace", "timing", "config", "cap", "aimd", "json", "html"])]
    priority: bool,
    /// Replay a recorded run of a real engine with no gateway, and compare the latencies. The
    /// CSV's columns are arrival_s, prompt_tokens, output_tokens, ttft_ms and e2e_ms
    #[arg(long, value_name = "FILE", conflicts_with_all = ["study", "matrix", "trace", "timing", "config", "cap", "aimd", "json", "html"])]
    real_run: Option<PathBuf>,
    /// Compare pacing with no gateway, the best fixed cap and AIMD: on each --engine [default: the
    /// shipped ones], under all shapes of traffic and server or those named
    #[arg(long, group = "seeded", value_name = "SHAPE", num_args = 0.., value_delimiter = ',', conflicts_with_all = ["study", "trace", "timing", "config", "cap", "aimd", "json", "html"])]
    matrix: Option<Vec<Shape>>,
    /// With --matrix, --priority or --autoscale, each figure is taken over this many runs
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u64).range(1..=100), requires = "seeded")]
    seeds: u64,
    /// With --matrix, also print every cell
    #[arg(long, requires = "matrix")]
    cells: bool,
    /// Run the experiments that pacing is judged by, all or those named. It takes three traces
    /// (conversation, code, shared prefixes) or generates them, and ignores other flags
    #[arg(long, group = "study", value_name = "NAME", num_args = 0.., value_delimiter = ',', value_parser = EXPERIMENTS.map(|experiment| experiment.0))]
    suite: Option<Vec<String>>,
    /// Compare the autoscaler with fixed fleets and with HPAs, in all experiments or those named.
    /// It takes traces and the first --seed, and ignores other flags
    #[arg(long, groups = ["study", "seeded"], value_name = "NAME", num_args = 0.., value_delimiter = ',')]
    autoscale: Option<Vec<Experiment>>,
    /// With --autoscale, how long a pod takes to start
    #[arg(long, value_name = "TIME", default_value = "100s", requires = "autoscale")]
    startup: Span,
    /// With --suite, use 3 seeds, shorter runs and fewer caps; with --autoscale, fewer targets
    #[arg(long, requires = "study")]
    quick: bool,
    /// Also write a plot as SVG: of goodput against the fixed cap, or of replicas on the ramp
    #[arg(long, value_name = "FILE", requires = "study")]
    plot: Option<PathBuf>,
    #[command(flatten)]
    replay: Replay,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let replay = &args.replay;
    if let Some(names) = &args.suite {
        run_suite(args, names)
    } else if let Some(experiments) = &args.autoscale {
        run_autoscaling(args, experiments)
    } else if let Some(shapes) = &args.matrix {
        run_matrix(args, shapes)
    } else if args.priority {
        run_priority(args)
    } else if let Some(path) = &args.real_run {
        let (profile, servers) = (replay.engine.profile()?, replay.engines.unwrap_or(1) as usize);
        let table = RealRun::read(path)?.compare(profile.clone(), servers)?;
        crate::say(format!("Engine: {profile}.\n\n{table}"))
    } else {
        run_traffic(args)
    }
}

fn run_traffic(args: &Args) -> anyhow::Result<()> {
    let replay = &args.replay;
    let (profile, window) = (replay.engine.profile()?, replay.window(Span::from_secs(600))?);
    let mut config = configuration(args)?;
    let pool = args
        .pool
        .as_ref()
        .map_or(Some(0), |name| config.pools.iter().position(|pool| &pool.name == name));
    let pool = pool.context("the configuration has no pool of that name")?;
    let entry = &mut config.pools[pool];
    entry.max_concurrency_per_backend = args.cap.or(entry.max_concurrency_per_backend);
    let engines = replay.engines.map_or(entry.backends.len().max(1), |engines| engines as usize);
    let objectives = replay.objectives(entry.objectives);
    if args.aimd {
        entry.objectives = objectives;
    }
    let gateway = match entry.max_concurrency_per_backend {
        _ if args.no_gateway => "no gateway".to_owned(),
        _ if args.aimd => "an AIMD limiter".to_owned(),
        Some(cap) => format!("a fixed cap of {cap}"),
        None => "pacing".to_owned(),
    };
    let clients = sim::resolve_clients(replay.tenant.clone(), &config)?;
    let setup = Setup {
        pool,
        streamed: !replay.no_stream,
        retry: replay.retry(),
        aimd: args.aimd,
        restart_every: args.restart_every.map(Span::seconds).filter(|&interval| interval > 0.0),
        window: window.clone(),
        ..Setup::new(
            (!args.no_gateway).then_some(config),
            vec![profile.clone(); engines],
            clients.clone(),
            replay.seed,
        )
    };
    let subject = format!("Simulated: {gateway}, engines: {engines}");
    let context = RunContext {
        subject,
        simulated: true,
        clients: &clients,
        profile,
        servers: engines,
        objectives,
        window,
    };
    replay.run(context, |planned, bar| {
        let mut simulation = Simulation::new(&setup, planned);
        for second in 1..=bar.length().unwrap_or(0) {
            simulation.run_until(second as f64);
            bar.set_position(second);
        }
        simulation.finish()
    })
}

fn configuration(args: &Args) -> anyhow::Result<Config> {
    if let Some(path) = &args.config {
        return sim::config_from(&crate::read_text(path)?, path);
    }
    let mut names: Vec<&str> =
        args.replay.tenant.iter().map(|client| client.tenant.as_str()).collect();
    names.sort_unstable();
    names.dedup();
    let tenants: Vec<_> = names
        .iter()
        .map(|name| json!({"name": name, "keys": [{"name": name, "env": name}]}))
        .collect();
    let Objectives { ttft, inter_token } = args.replay.objectives(Objectives::default());
    let pool = json!({"name": "pool", "backends": ["http://engine"], "objectives": {"ttft": ttft, "inter_token": inter_token}});
    let document = json!({"anonymous": tenants.is_empty(), "tenants": tenants, "pools": [pool]});
    sim::config_from(&document.to_string(), Path::new("flags"))
}

fn run_suite(args: &Args, names: &[String]) -> anyhow::Result<()> {
    let traces = match args.replay.trace.is_empty() {
        true => [Kind::Chat, Kind::Code, Kind::Documents].map(|kind| kind.generate(1)),
        false => args
            .replay
            .traces()?
            .try_into()
            .map_err(|_| anyhow!("--suite takes three traces, or none"))?,
    };
    let suite = Suite {
        traces: &traces,
        effort: if args.quick { Effort::quick() } else { Effort::full() },
    };
    let chosen = EXPERIMENTS
        .iter()
        .filter(|experiment| names.is_empty() || names.iter().any(|name| name == experiment.0));
    let (bar, mut findings) =
        (progress_bar(chosen.clone().count() as u64, String::new()), Vec::new());
    for (name, experiment) in chosen {
        bar.set_message(*name);
        findings.extend(experiment(&suite));
        bar.inc(1);
    }
    bar.finish_and_clear();
    crate::say(report::table(&suite::rows(&findings)))?;
    write_plot(args, || suite.plot())
}

fn run_matrix(args: &Args, shapes: &[Shape]) -> anyhow::Result<()> {
    let profiles = args.replay.engine.profiles(&EngineSpec::shipped())?;
    let shapes = if shapes.is_empty() { Shape::value_variants() } else { shapes };
    let bar = progress_bar((profiles.len() * shapes.len()) as u64, String::new());
    let mut results = Vec::new();
    for profile in &profiles {
        for &shape in shapes {
            bar.set_message(format!("{}, {}", profile.name, shape.name()));
            let cell = Cell::new(profile, shape, args.seeds);
            results.push(CellResult::new(&cell, cell.baselines()));
            bar.inc(1);
        }
    }
    bar.finish_and_clear();
    let cells = if args.cells { matrix::cells(&results) + "\n\n" } else { String::new() };
    crate::say(format!(
        "Goodput with pacing on simulated engines, at 0.8 and 2 times what each serves alone.\n\n{cells}{}",
        matrix::summary(&results)
    ))
}

fn run_priority(args: &Args) -> anyhow::Result<()> {
    let profiles = args.replay.engine.profiles(&EngineSpec::shipped())?;
    let bar = progress_bar(profiles.len() as u64, String::new());
    let results: Vec<_> =
        bar.wrap_iter(profiles.iter()).map(|it| Comparison::new(it, args.seeds)).collect();
    bar.finish_and_clear();
    crate::say(format!(
        "Endless batch work beside interactive load that comes and goes, on simulated engines.\n\n{}",
        priority::report(&results)
    ))
}

fn run_autoscaling(args: &Args, named: &[Experiment]) -> anyhow::Result<()> {
    let experiments = if named.is_empty() { Experiment::value_variants() } else { named };
    let (traces, first) = (args.replay.traces()?, args.replay.seed);
    let seeds = first..first.checked_add(args.seeds).context("--seed is too large")?;
    let study =
        Study { traces: &traces, startup: args.startup.seconds(), seeds, is_quick: args.quick };
    let (bar, mut plot) = (progress_bar(experiments.len() as u64, "autoscaling".to_owned()), None);
    crate::say("Simulated engines. A percentage with a range is the mean over the seeds.")?;
    for &experiment in bar.wrap_iter(experiments.iter()) {
        let report = study.run(experiment)?;
        bar.suspend(|| crate::say(format!("\n{}", report.text)))?;
        plot = plot.or(report.plot);
    }
    bar.finish_and_clear();
    anyhow::ensure!(plot.is_some() || args.plot.is_none(), "--plot needs `traces` or `ramp`");
    write_plot(args, || plot.clone().unwrap_or_default())
}

fn write_plot(args: &Args, plot: impl Fn() -> String) -> anyhow::Result<()> {
    let write =
        |path: &PathBuf| std::fs::write(path, plot()).with_context(|| path.display().to_string());
    args.plot.iter().try_for_each(write)
}
