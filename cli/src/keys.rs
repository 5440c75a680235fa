use anteroom_config::Amount;
use anyhow::Context;
use reqwest::Method;
use serde_json::{Value, json};

use crate::admin::AdminPort;

/// Issue, list and revoke keys on a running gateway that has a store
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  anteroom keys create --tenant acme --name ci --expires 90d --budget-tokens 5000000/month\n  anteroom keys list --json\n  anteroom keys revoke --tenant acme --name ci"
)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    admin: AdminPort,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Issue a key, and print its secret, which is not stored
    Create(Box<New>),
    /// List the issued keys, with when each was made and revoked
    List {
        /// Only this tenant's
        #[arg(long)]
        tenant: Option<String>,
    },
    /// Revoke a key on every gateway
    Revoke(Name),
}

#[derive(clap::Args)]
struct Name {
    /// A tenant in the configuration
    #[arg(long)]
    tenant: String,
    /// The key's name in logs and usage
    #[arg(long)]
    name: String,
}

#[derive(clap::Args)]
struct New {
    #[command(flatten)]
    key: Name,
    /// Its class, in place of the tenant's
    #[arg(long)]
    class: Option<String>,
    /// The only models that it may use, with commas
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    models: Option<Vec<String>>,
    /// The pool for requests that name no model
    #[arg(long)]
    pool: Option<String>,
    /// When it stops working: after a time such as 90d, or at one such as 2027-01-31
    #[arg(long, value_name = "TIME")]
    expires: Option<String>,
    /// How fast its request bucket refills
    #[arg(long, value_name = "N")]
    requests_per_minute: Option<u64>,
    /// How fast its token bucket refills
    #[arg(long, value_name = "N")]
    tokens_per_minute: Option<u64>,
    /// The size of its request bucket [default: a minute's worth]
    #[arg(long, value_name = "N")]
    burst_requests: Option<u64>,
    /// The size of its token bucket [default: a minute's worth]
    #[arg(long, value_name = "N")]
    burst_tokens: Option<u64>,
    /// The most of its requests that run at once
    #[arg(long, value_name = "N")]
    max_concurrency: Option<u32>,
    /// A budget such as 5000000/month or 200000/day; repeat it for both
    #[arg(long, value_name = "N/PERIOD", value_parser = tokens_budget)]
    budget_tokens: Vec<Value>,
    /// A budget such as 20/month or 1.50/day; repeat it for both
    #[arg(long, value_name = "N/PERIOD", value_parser = cost_budget)]
    budget_cost: Vec<Value>,
}

fn per_period(text: &str) -> Result<(&str, &str), String> {
    let parts = text.split_once('/').filter(|(_, period)| ["day", "month"].contains(period));
    parts.ok_or("end it in /day or /month".to_owned())
}

fn tokens_budget(text: &str) -> Result<Value, String> {
    let (number, period) = per_period(text)?;
    let tokens: u64 = number.parse().map_err(|_| "give a whole number of tokens")?;
    Ok(json!({"period": period, "tokens": tokens}))
}

fn cost_budget(text: &str) -> Result<Value, String> {
    let (number, period) = per_period(text)?;
    Ok(json!({"period": period, "cost": number.parse::<Amount>()?}))
}

impl New {
    fn to_json(&self) -> Value {
        let mut limits = json!({
            "requests_per_minute": self.requests_per_minute, "burst_requests": self.burst_requests,
            "tokens_per_minute": self.tokens_per_minute, "burst_tokens": self.burst_tokens,
            "max_concurrency": self.max_concurrency,
        });
        limits.as_object_mut().into_iter().for_each(|it| it.retain(|_, value| !value.is_null()));
        let (at, after) = match &self.expires {
            Some(time) if time.contains('-') => (Some(time), None),
            span => (None, span.as_ref()),
        };
        let budgets = [&*self.budget_tokens, &*self.budget_cost].concat();
        json!({
            "tenant": self.key.tenant, "name": self.key.name, "class": self.class, "models": self.models,
            "pool": self.pool, "limits": limits, "budgets": budgets, "expires_at": at, "expires_in": after,
        })
    }
}

fn table(keys: &Value) -> String {
    let names = ["tenant", "name", "status", "class", "created_at", "expires_at", "revoked_at"];
    let cells = |key: &Value| names.map(|name| key[name].as_str().unwrap_or_default().to_owned());
    let rows = keys.as_array().into_iter().flatten().map(cells);
    let rows = [names.map(str::to_owned)].into_iter().chain(rows).map(Vec::from);
    anteroom_loadtest::report::table(&Vec::from_iter(rows))
}

pub fn run(Args { action, json, admin }: &Args) -> anyhow::Result<()> {
    let text = match action {
        Action::Create(new) => admin.call((Method::POST, &["keys"]), &[], Some(new.to_json())),
        Action::List { tenant } => {
            admin.call((Method::GET, &["keys"]), &[("tenant", tenant)], None)
        }
        Action::Revoke(Name { tenant, name }) => {
            admin.call((Method::DELETE, &["keys", tenant, name]), &[], None)
        }
    }?;
    let reply: Value = serde_json::from_str(&text)?;
    crate::say(match action {
        _ if *json => text,
        Action::Create(_) => {
            let key = reply["key"].as_str().context("the reply has no key")?;
            format!("Give this key to the client. It is not shown again:\n\n  {key}")
        }
        Action::List { .. } => table(&reply["data"]),
        Action::Revoke(Name { tenant, name }) => {
            format!("Revoked key `{name}` of tenant `{tenant}`.")
        }
    })
}
