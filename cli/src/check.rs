use std::path::PathBuf;

use anteroom_config::policy::GpuPolicy;
use anteroom_config::{Host, yaml};
use anyhow::Context;

/// Validate a gateway configuration or a GpuPolicy: every mistake, with its line and field
#[derive(clap::Args)]
#[command(after_help = "Example:\n  anteroom check anteroom.yaml")]
pub struct Args {
    file: PathBuf,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let name = args.file.display();
    let text = crate::read_text(&args.file)?;
    let is_resource = |document: &yaml::Document| {
        ["apiVersion", "kind"].iter().any(|field| document.to_json().get(field).is_some())
    };
    if yaml::documents(&text).is_ok_and(|documents| documents.first().is_some_and(is_resource)) {
        return crate::say(format!(
            "{name}: ok (policies: {})",
            GpuPolicy::parse_all(&text, &args.file)?.len()
        ));
    }
    let config = anteroom_config::parse(&text, &args.file, &Host)?;
    anteroom_gateway::verify(&config).with_context(|| name.to_string())?;
    let keys: usize = config.tenants.iter().map(|tenant| tenant.keys.len()).sum();
    crate::say(format!(
        "{name}: ok (pools: {}, tenants: {}, keys: {keys})",
        config.pools.len(),
        config.tenants.len()
    ))
}
