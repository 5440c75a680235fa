use std::net::SocketAddr;

use anteroom_loadtest::engine::Profile;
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
    #[command(flatten)]
    profile: Profile,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(args: Args) -> anyhow::Result<()> {
    crate::start_logging(tracing::Level::INFO);
    let mut terminate = signal(SignalKind::terminate())?;
    let listener = TcpListener::bind(args.listen)
        .await
        .with_context(|| format!("cannot listen on {}", args.listen))?;
    tracing::info!(listen = %listener.local_addr()?, model = args.model, "ready");
    let stop = async move { _ = terminate.recv().await };
    Ok(anteroom_loadtest::mock::serve(listener, args.model, args.profile, stop).await?)
}
