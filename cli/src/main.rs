//! The `anteroom` command: argument parsing and wiring.

mod admin;
mod check;
mod controller;
mod demo;
mod key;
mod keys;
mod load;
mod log;
mod mock;
mod replay;
mod review;
mod serve;
mod simulate;
mod usage;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// A queue-based admission gateway for LLM inference
#[derive(Parser)]
#[command(
    name = "anteroom",
    version,
    after_help = "Example:\n  anteroom serve --backend http://127.0.0.1:8000"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Serve(serve::Args),
    Demo(demo::Args),
    Check(check::Args),
    Key(key::Args),
    Keys(keys::Args),
    Usage(usage::Args),
    Mock(mock::Args),
    Load(load::Args),
    Simulate(simulate::Args),
    Controller(controller::Args),
    /// Print the CustomResourceDefinitions
    #[command(after_help = "Example:\n  anteroom crds | kubectl apply -f -")]
    Crds,
    Review(review::Args),
    /// Release every held pod once the webhook is gone; honours KUBECONFIG
    #[command(after_help = "Example:\n  anteroom release-pods")]
    ReleasePods,
    FillSecrets(controller::FillSecrets),
    /// Print a shell's completion script
    #[command(
        after_help = "Example:\n  anteroom completions bash > ~/.local/share/bash-completion/completions/anteroom"
    )]
    Completions {
        shell: clap_complete::Shell,
    },
}

fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Serve(args) => serve::run(args),
        Command::Demo(args) => demo::run(args),
        Command::Check(args) => check::run(&args),
        Command::Key(args) => key::run(&args),
        Command::Keys(args) => keys::run(&args),
        Command::Usage(args) => usage::run(&args),
        Command::Mock(args) => mock::run(args),
        Command::Load(args) => load::run(&args),
        Command::Simulate(args) => simulate::run(&args),
        Command::Controller(args) => controller::run(args),
        Command::Crds => anteroom_config::resource::crds().map_err(Into::into).and_then(say),
        Command::Review(args) => return review::run(&args),
        Command::ReleasePods => controller::release_pods(),
        Command::FillSecrets(args) => controller::fill_secrets(args),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "anteroom", &mut script);
            say(String::from_utf8_lossy(&script))
        }
    };
    anteroom_admin::STDERR.close();
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(std::io::stderr(), "{error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Prints a line. Unlike `println!`, it does not panic when the reader has gone.
fn say(text: impl std::fmt::Display) -> anyhow::Result<()> {
    Ok(writeln!(std::io::stdout(), "{text}")?)
}

fn read_text(path: &std::path::Path) -> anyhow::Result<String> {
    anyhow::Context::with_context(std::fs::read_to_string(path), || path.display().to_string())
}
