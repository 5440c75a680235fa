use std::path::PathBuf;

use anteroom_config::autoscaler::InferenceAutoscaler;
use anteroom_config::policy::{GpuPolicy, Policy};
use anteroom_config::resource::{Validated, read_each};
use anteroom_config::{Host, Problems, yaml};
use anyhow::Context;

/// Validate a gateway configuration, GpuPolicy or InferenceAutoscaler: every mistake, with its line and field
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
        let kinds = read_each(&text, &args.file, |document| {
            match document.to_json()["kind"] == "InferenceAutoscaler" {
                true => InferenceAutoscaler::read(document).map(|_| "autoscalers"),
                false => GpuPolicy::read_with(document, Policy::warnings).map(|_| "policies"),
            }
        })?;
        let counts = ["policies", "autoscalers"].into_iter().filter_map(|kind| {
            let count = kinds.iter().filter(|&&found| found == kind).count();
            (count > 0).then(|| format!("{kind}: {count}"))
        });
        return crate::say(format!("{name}: ok ({})", counts.collect::<Vec<_>>().join(", ")));
    }
    let config = anteroom_config::parse(&text, &args.file, &Host)?;
    if !config.warnings.is_empty() {
        return Err(Problems { file: name.to_string(), list: config.warnings }.into());
    }
    anteroom_gateway::verify(&config).with_context(|| name.to_string())?;
    let keys: usize = config.tenants.iter().map(|tenant| tenant.keys.len()).sum();
    crate::say(format!(
        "{name}: ok (pools: {}, tenants: {}, keys: {keys})",
        config.pools.len(),
        config.tenants.len()
    ))
}
