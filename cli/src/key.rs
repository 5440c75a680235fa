use anteroom_config::Digest;

/// Make an API key, and print the entry to paste into the configuration
#[derive(clap::Args)]
#[command(after_help = "Example:\n  anteroom key --name web")]
pub struct Args {
    /// The key's name in logs
    #[arg(long, default_value = "default")]
    name: String,
}

pub fn generate() -> (String, Digest) {
    let key = anteroom_config::new_key(rand::random());
    let digest = Digest::of(key.as_bytes());
    (key, digest)
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let ((key, digest), name) = (generate(), serde_json::Value::from(args.name.as_str()));
    crate::say(format!(
        "Give this key to the client. It is not stored anywhere:\n\n  {key}\n\n\
         Add this under the tenant's `keys:`\n\n      - {{name: {name}, sha256: \"{digest}\"}}"
    ))
}
