use std::path::PathBuf;

use anteroom_config::Host;
use anyhow::Context;

/// Validate a configuration: every mistake, with its line and field
#[derive(clap::Args)]
#[command(after_help = "Example:\n  anteroom check anteroom.yaml")]
pub struct Args {
    file: PathBuf,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let name = args.file.display();
    let config = anteroom_config::load(&args.file, &Host)?;
    anteroom_gateway::verify(&config).with_context(|| name.to_string())?;
    let keys: usize = config.tenants.iter().map(|tenant| tenant.keys.len()).sum();
    crate::say(format!(
        "{name}: ok (pools: {}, tenants: {}, keys: {keys})",
        config.pools.len(),
        config.tenants.len()
    ))
}
