use std::net::SocketAddr;

use anteroom_config::Span;
use anteroom_loadtest::engine::EngineFlags;
use anteroom_loadtest::mock::{self, Options};
use anyhow::Context;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

/// Serve a simulated engine with vLLM's routes and metrics
#[derive(clap::Args)]
#[command(after_help = "Example:\n  anteroom mock --listen 127.0.0.1:8000 --model llama")]
pub struct Args {
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8000")]
    listen: SocketAddr,
    /// The name that it serves
    #[arg(long, default_value = "mock")]
    model: String,
    /// When asked to continue a message, answer from the beginning instead
    #[arg(long)]
    ignore_prefill: bool,
    /// After SIGTERM, how long requests may go on before they end with finish_reason "abort"
    #[arg(long, value_name = "TIME", default_value = "0s")]
    shutdown_timeout: Span,
    #[command(flatten)]
    engine: EngineFlags,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(args: Args) -> anyhow::Result<()> {
    crate::log::start(tracing::Level::INFO);
    let options = Options {
        ignore_prefill: args.ignore_prefill,
        shutdown_timeout: args.shutdown_timeout.0,
        ..Options::new(&args.model, args.engine.profile()?)
    };
    let mut terminate = signal(SignalKind::terminate())?;
    let listener = TcpListener::bind(args.listen)
        .await
        .with_context(|| format!("cannot listen on {}", args.listen))?;
    tracing::info!(listen = %listener.local_addr()?, model = args.model, "ready");
    let stop = async move { _ = terminate.recv().await };
    Ok(mock::serve(listener, options, stop).await?)
}
