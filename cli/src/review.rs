use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anteroom_config::policy::GpuPolicy;
use anteroom_config::resource::Validated;
use anyhow::Context;

/// Give the webhook's verdict on manifests with no cluster; exits 1 on a denial, and 2 on input that cannot be read
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  helm template ./chart | anteroom review --policy policy.yaml -"
)]
pub struct Args {
    /// A file of one or more GpuPolicy resources
    #[arg(long, value_name = "FILE")]
    policy: PathBuf,
    /// The namespace of manifests that name none
    #[arg(long, short, value_name = "NS", default_value = "default")]
    namespace: String,
    /// YAML or JSON files, or - for standard input. Nodes, DRA objects and PriorityClasses among them stand in for a cluster's
    #[arg(value_name = "MANIFEST", default_value = "-")]
    manifests: Vec<PathBuf>,
}

pub fn run(args: &Args) -> ExitCode {
    let (code, message) = match is_denied(args) {
        Ok(false) => return ExitCode::SUCCESS,
        Ok(true) => (1, "the policy would deny this".to_owned()),
        Err(error) => (2, format!("{error:#}")),
    };
    let _ = writeln!(std::io::stderr(), "{message}");
    ExitCode::from(code)
}

fn is_denied(args: &Args) -> anyhow::Result<bool> {
    let policies = GpuPolicy::parse_all(&crate::read_text(&args.policy)?, &args.policy)?;
    let read = |path: &PathBuf| match path.as_os_str() == "-" {
        true => anyhow::Ok((
            "stdin".to_owned(),
            std::io::read_to_string(std::io::stdin()).context("stdin")?,
        )),
        false => Ok((path.display().to_string(), crate::read_text(path)?)),
    };
    let files: Vec<_> = args.manifests.iter().map(read).collect::<Result<_, _>>()?;
    let review = anteroom_controller::review(&policies, &files, &args.namespace)?;
    crate::say(review.report)?;
    Ok(review.is_denied)
}
