//! `GET /v1/usage`: the caller's own tenant, with its limits and budgets.

use anteroom_config::{Budget, Limits};
use anteroom_store::{Dimension, Query, Report, Spent, Standing};
use serde::Serialize;

use super::stored::{Answer, Context, ask, parameters, wrong};
use crate::lifecycle::Rejection;

const MAX_ROWS: usize = 50_000;

#[derive(Serialize)]
struct Usage<'a> {
    object: &'static str,
    tenant: Owner<'a>,
    key: Owner<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    report: Option<Report>,
}

#[derive(Serialize)]
struct Owner<'a> {
    name: &'a str,
    limits: Limits,
    budgets: Vec<Standing<'a>>,
    usage: Spent,
}

/// Only a URL with parameters asks for a report. All else is in memory, and so is there while the store is down.
pub async fn answer<'a>(context: &Context<'a>) -> Result<Answer, Rejection> {
    let (caller, now) = (context.caller, context.now);
    let ledger = context.frontend.telemetry.ledger().ok_or(Rejection::NeedsStore)?;
    let tenant = &*caller.tenant.name;
    let owner = |key: Option<&'a str>, limits, budgets: &'a [Budget]| Owner {
        name: key.unwrap_or(tenant),
        limits,
        budgets: ledger.standings(now, (tenant, key), budgets).collect(),
        usage: ledger.spent(now, tenant, key),
    };
    let asked = parameters(&context.head.uri);
    let report = if asked.is_empty() { None } else { Some(report(context, &asked).await?) };
    Ok(Answer::json(&Usage {
        object: "usage",
        tenant: owner(None, caller.tenant.config.limits, &caller.tenant.config.budgets),
        key: owner(Some(&caller.identity.key), caller.limits, &caller.budgets),
        report,
    }))
}

async fn report(context: &Context<'_>, asked: &[(String, String)]) -> Result<Report, Rejection> {
    let asked = asked.iter().map(|(name, value)| (&**name, &**value));
    let mut query = Query::parse(context.now, asked).map_err(Rejection::invalid)?;
    query.filters.retain(|(dimension, _)| *dimension != Dimension::Tenant);
    query.filters.push((Dimension::Tenant, context.tenant().to_owned()));
    query.max_rows = MAX_ROWS;
    let too_many = || wrong("by", &format!("gives over {MAX_ROWS} rows; ask for a shorter time"));
    ask(context.store.report(Some(context.tenant()), query)).await?.ok_or_else(too_many)
}
