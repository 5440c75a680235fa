use std::collections::BTreeMap;
use std::io::Write;

use reqwest::Method;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::admin::AdminPort;

/// Report requests, tokens and cost; this month's by tenant, unless told otherwise
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  anteroom usage --month last --by tenant,model --csv\n  anteroom usage --tenant acme --by day,key"
)]
pub struct Args {
    /// What to group by: any of hour, day, month, tenant, key and model, with commas
    #[arg(long, visible_alias = "group-by", value_name = "LIST")]
    by: Option<String>,
    /// One calendar month in UTC, such as 2026-11, or `last`
    #[arg(long, conflicts_with_all = ["from", "to"])]
    month: Option<String>,
    /// From the start of this month, day or hour in UTC, such as 2026-11-30 or 2026-11-30T14
    #[arg(long, value_name = "TIME")]
    from: Option<String>,
    /// Up to the start of this one, which is not included
    #[arg(long, value_name = "TIME")]
    to: Option<String>,
    /// Only this tenant
    #[arg(long)]
    tenant: Option<String>,
    /// Only keys of this name
    #[arg(long)]
    key: Option<String>,
    /// Only this model
    #[arg(long)]
    model: Option<String>,
    /// Print JSON
    #[arg(long, conflicts_with = "csv")]
    json: bool,
    /// Print CSV
    #[arg(long)]
    csv: bool,
    #[command(flatten)]
    admin: AdminPort,
}

/// Numbers stay as they were written, so that costs are exact.
type Row = BTreeMap<String, Box<RawValue>>;

#[derive(Deserialize)]
struct Report {
    from: String,
    to: String,
    by: Vec<String>,
    data: Vec<Row>,
    total: Row,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let query = [
        ("by", &args.by),
        ("month", &args.month),
        ("from", &args.from),
        ("to", &args.to),
        ("tenant", &args.tenant),
        ("key", &args.key),
        ("model", &args.model),
        ("format", &args.csv.then(|| "csv".to_owned())),
    ];
    let text = args.admin.call((Method::GET, &["usage"]), &query, None)?;
    if args.csv {
        return Ok(std::io::stdout().write_all(text.as_bytes())?);
    } else if args.json {
        return crate::say(text);
    }
    let Report { from, to, by, data, total } = serde_json::from_str(&text)?;
    let counts = ["requests", "input_tokens", "cached_tokens", "output_tokens", "cost"];
    let names = Vec::from_iter(by.into_iter().chain(counts.map(str::to_owned)));
    let cells = |row: &Row| {
        let texts = names.iter().map(|name| row.get(name).map_or("", |value| value.get()));
        Vec::from_iter(texts.map(|text| serde_json::from_str(text).unwrap_or(text.to_owned())))
    };
    let mut total = cells(&total);
    total[0] = "Total".to_owned();
    let rows = [names.clone()].into_iter().chain(data.iter().map(cells)).chain([total]);
    let table = anteroom_loadtest::report::table(&Vec::from_iter(rows));
    crate::say(format!("From {from} up to {to}\n\n{table}"))
}
