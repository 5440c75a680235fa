use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anteroom_config::{BackendUrl, Config, Host, Span};
use anteroom_gateway::Launch;
use anyhow::ensure;
use serde_json::json;

/// Run the gateway
#[derive(clap::Args)]
#[command(
    group = clap::ArgGroup::new("source").required(true),
    after_help = "Examples:\n  anteroom serve --config anteroom.yaml\n  anteroom serve --backend http://127.0.0.1:8000 --ttft 3s --inter-token 50ms"
)]
pub struct Args {
    /// The configuration file; reloaded on SIGHUP or when it changes
    #[arg(long, value_name = "FILE", group = "source")]
    config: Option<PathBuf>,
    /// Serve this backend with no file and no keys; repeat it for several
    #[arg(long, value_name = "URL", group = "source")]
    backend: Vec<BackendUrl>,
    /// Where clients connect [default: 127.0.0.1:8080]
    #[arg(long, value_name = "ADDR", conflicts_with = "config")]
    listen: Option<SocketAddr>,
    /// The admin port [default: 127.0.0.1:9090, if free]
    #[arg(long, value_name = "ADDR", conflicts_with = "config")]
    admin_listen: Option<SocketAddr>,
    /// The objective for the time to a first token, such as 3s
    #[arg(long, value_name = "TIME", conflicts_with = "config")]
    ttft: Option<Span>,
    /// The objective for the time between tokens, such as 50ms
    #[arg(long, value_name = "TIME", conflicts_with = "config")]
    inter_token: Option<Span>,
    /// The longest a request waits for a backend [default: 10m; with an objective, its class's]
    #[arg(long, value_name = "TIME", conflicts_with = "config")]
    queue_timeout: Option<Span>,
    /// Listen off loopback although anyone who can connect is served
    #[arg(long, conflicts_with = "config")]
    allow_anonymous: bool,
    /// Take the listeners over from a running gateway, which is then sent SIGQUIT
    #[arg(long, conflicts_with = "backend")]
    upgrade: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let config = match &args.config {
        Some(path) => anteroom_config::load(path, &Host)?,
        None => from_flags(&args)?,
    };
    crate::log::start(tracing::Level::INFO);
    anteroom_gateway::serve(
        Launch { config, path: args.config, upgrade: args.upgrade, scratch: None },
        |_| {},
    )
}

fn from_flags(args: &Args) -> anyhow::Result<Config> {
    ensure!(
        args.allow_anonymous || args.listen.is_none_or(|address| address.ip().is_loopback()),
        "with no keys, anyone who can reach that address could use the model; add --allow-anonymous, or use --config"
    );
    let objectives = json!({"ttft": args.ttft, "inter_token": args.inter_token});
    let document = json!({
        "listen": args.listen,
        "admin": {"listen": args.admin_listen},
        "anonymous": true,
        "pools": [{"name": "default", "backends": args.backend, "objectives": objectives}],
    });
    let mut config = anteroom_config::parse(&document.to_string(), Path::new("flags"), &Host)?;
    // With no objective nothing is too late, so requests wait as they would in the engine: for as
    // long as the official SDKs do.
    let patient = args.ttft.or(args.inter_token).is_none().then_some(Span::from_secs(600));
    if let Some(timeout) = args.queue_timeout.or(patient) {
        config.classes.iter_mut().for_each(|class| class.queue_timeout = timeout);
    }
    Ok(config)
}

#[cfg(test)]
mod tests {
    use clap::{Args as _, FromArgMatches};

    use super::*;

    /// Each class's queue timeout, in seconds.
    fn timeouts(flags: &str) -> Vec<f64> {
        let words = "serve --backend http://engine".split(' ').chain(flags.split_whitespace());
        let matches = Args::augment_args(clap::Command::new("serve")).get_matches_from(words);
        let config = from_flags(&Args::from_arg_matches(&matches).unwrap()).unwrap();
        config.classes.iter().map(|class| class.queue_timeout.seconds()).collect()
    }

    #[test]
    fn requests_wait_as_long_as_an_sdk_does_unless_a_flag_says_otherwise() {
        assert_eq!(timeouts(""), [600.0; 3]);
        assert_eq!(timeouts("--ttft 3s"), [2.0, 10.0, 120.0]);
        assert_eq!(timeouts("--ttft 3s --queue-timeout 5s"), [5.0; 3]);
    }
}
