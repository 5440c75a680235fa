use std::net::SocketAddr;
use std::path::PathBuf;

use anteroom_config::Span;
use anteroom_controller::{IpNet, Options, OwnGateways, TokenFile};
use anyhow::Context;

/// Run the GPU admission webhook, the pod queue and the autoscaler; honours KUBECONFIG
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  anteroom controller --namespace anteroom --webhook-listen 0.0.0.0:8443 --admin-listen 0.0.0.0:9090"
)]
pub struct Args {
    /// Where it keeps its state; pods there are never judged
    #[arg(long, value_name = "NS")]
    namespace: String,
    /// Serves /validate and /mutate over TLS
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8443")]
    webhook_listen: SocketAddr,
    /// Serves health, metrics and the dashboard
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9091")]
    admin_listen: SocketAddr,
    /// The token for the admin port's data, which off loopback is closed without one
    #[arg(long, value_name = "FILE")]
    admin_token_file: Option<PathBuf>,
    /// Serve /metrics with no token, also off loopback. They name namespaces and their spend
    #[arg(long)]
    public_metrics: bool,
    /// Serve this PEM certificate, reloaded as it changes, in place of its own
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// That certificate's key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// The Service that its own certificate names
    #[arg(long, value_name = "NAME", default_value = "anteroom-webhook")]
    service: String,
    /// The mutating and validating configurations whose caBundle it keeps
    #[arg(long, value_name = "NAME", default_value = "anteroom")]
    webhook_configuration: String,
    /// How often it replaces its own certificate
    #[arg(long, value_name = "TIME", default_value = "30d")]
    certificate_rotation: Span,
    /// The labels of the gateways in its namespace, for autoscalers that name none. They are sent
    /// the admin token
    #[arg(long, value_name = "LABELS")]
    gateway_selector: Option<String>,
    /// Those gateways' admin port
    #[arg(long, value_name = "PORT", default_value_t = 9090)]
    gateway_port: u16,
    /// The only networks in which an autoscaler may name gateways, as 10.8.0.0/16,fd12::/48
    /// [default: any but loopback]. Link-local and metadata addresses are always refused
    #[arg(long, value_name = "CIDRS", value_delimiter = ',')]
    gateway_networks: Vec<IpNet>,
}

#[tokio::main]
pub async fn run(args: Args) -> anyhow::Result<()> {
    crate::log::start(tracing::Level::INFO);
    let token = args.admin_token_file.map(TokenFile);
    token.iter().try_for_each(|file| file.read().map(drop))?;
    anteroom_controller::run(Options {
        namespace: args.namespace,
        webhook_listen: args.webhook_listen,
        admin_listen: args.admin_listen,
        admin_token: token.clone(),
        has_public_metrics: args.public_metrics,
        tls: args.tls_cert.zip(args.tls_key),
        service: args.service,
        webhook_configuration: args.webhook_configuration,
        rotation: args.certificate_rotation.0,
        gateway_networks: args.gateway_networks,
        gateways: args.gateway_selector.map(|selector| OwnGateways {
            selector,
            port: args.gateway_port,
            token,
        }),
    })
    .await
}

#[tokio::main]
pub async fn release_pods() -> anyhow::Result<()> {
    crate::say(format!("{} pods released", anteroom_controller::release_all().await?))
}

/// Give Secrets a random entry unless they have it, as the chart does under Argo CD
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  anteroom fill-secrets --namespace anteroom anteroom-admin=token"
)]
pub struct FillSecrets {
    /// The Secrets' namespace
    #[arg(long, value_name = "NS")]
    namespace: String,
    /// A Secret that exists, and the entry that it must have
    #[arg(value_name = "SECRET=ENTRY", required = true)]
    entries: Vec<String>,
}

#[tokio::main]
pub async fn fill_secrets(args: FillSecrets) -> anyhow::Result<()> {
    for pair in &args.entries {
        let (secret, entry) =
            pair.split_once('=').with_context(|| format!("`{pair}` is not SECRET=ENTRY"))?;
        let is_new = anteroom_controller::fill_secret(&args.namespace, secret, entry).await?;
        crate::say(format!(
            "{secret}: `{entry}` {}",
            if is_new { "was generated" } else { "is kept" }
        ))?;
    }
    Ok(())
}
