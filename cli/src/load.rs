use std::path::PathBuf;
use std::sync::Arc;

use anteroom_config::{BackendUrl, Objectives, Span};
use anteroom_loadtest::http_load::{self, Caller, Target};
use anteroom_loadtest::traffic::Client;
use anteroom_loadtest::{real_run, score};
use anyhow::{Context, ensure};

use crate::replay::{Replay, RunContext};

/// Replay traffic against any OpenAI-style URL, open-loop, for 60s unless told otherwise
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  anteroom load --url http://127.0.0.1:8080 --rate 2,5,10 --html report.html"
)]
pub struct Args {
    /// The server, with or without /v1
    #[arg(long)]
    url: BackendUrl,
    /// The model to ask for [default: the first that the server lists]
    #[arg(long)]
    model: Option<String>,
    /// The environment variable that holds the API key
    #[arg(long, value_name = "VARIABLE")]
    key_env: Option<String>,
    /// How long one request may take, retries included
    #[arg(long, value_name = "TIME", default_value = "2m")]
    timeout: Span,
    /// Also write each served stream's lengths and latencies, for `simulate --real-run`
    #[arg(long, value_name = "FILE", conflicts_with = "no_stream")]
    record: Option<PathBuf>,
    #[command(flatten)]
    replay: Replay,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let replay = &args.replay;
    let (profile, window) = (replay.engine.profile()?, replay.window(Span::from_secs(60))?);
    ensure!(args.record.is_none() || replay.levels().0.len() == 1, "--record takes a single run");
    let _ = rlimit::increase_nofile_limit(u64::MAX);
    let clients = if replay.tenant.is_empty() {
        vec![Client::new("all", 1.0)]
    } else {
        replay.tenant.clone()
    };
    let caller = |client: &Client| {
        let variable = client.key_env.as_ref().or(args.key_env.as_ref());
        let key = variable.map(|name| {
            std::env::var(name).context("the variable named for an API key is not set")
        });
        let url = client.url.clone().unwrap_or_else(|| args.url.to_string());
        anyhow::Ok(Caller { url, key: key.transpose()?, class: client.class.clone() })
    };
    let callers: Vec<Caller> = clients.iter().map(caller).collect::<Result<_, _>>()?;
    let (runtime, http) = (tokio::runtime::Runtime::new()?, http_load::http_client()?);
    let model = match &args.model {
        Some(model) => model.clone(),
        None => runtime
            .block_on(callers[0].first_model(&http))
            .context("cannot learn the server's model; check --url, or give --model")?,
    };
    let context = RunContext {
        subject: format!("Measured over HTTP against {model} at {}", args.url),
        simulated: false,
        clients: &clients,
        profile,
        servers: replay.engines.unwrap_or(1) as usize,
        objectives: Objectives::default(),
        window: window.clone(),
    };
    let target = Arc::new(Target {
        http,
        model,
        callers,
        streamed: !replay.no_stream,
        retry: replay.retry(),
        timeout: args.timeout.0,
        window,
    });
    let mut recording = None;
    replay.run(context, |planned, bar| {
        let records = runtime.block_on(http_load::replay(target.clone(), planned, |request| {
            bar.set_position(request.at as u64)
        }));
        let csv = |path| (path, real_run::to_csv(&score::samples(planned, &records)));
        recording = args.record.as_ref().map(csv);
        records
    })?;
    recording.map_or(Ok(()), |(path, csv)| {
        std::fs::write(path, csv).with_context(|| path.display().to_string())
    })
}
