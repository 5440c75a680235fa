//! Refuses a request whose key or tenant has used up a budget.

use anteroom_admission::Limit;
use anteroom_config::Mode;

use super::{Caller, Rejection};
use crate::telemetry::{Outcome, Record};

/// In dry-run it only notes the refusal in `record`. It reads the ledger, and never the store.
pub fn check(caller: &Caller, mode: Mode, record: &mut Record) -> Result<(), Rejection> {
    let (tenant, of_tenant) = (&*caller.tenant.name, &caller.tenant.config.budgets);
    let has_budgets = !(caller.budgets.is_empty() && of_tenant.is_empty());
    let Some(ledger) = record.ledger().filter(|_| has_budgets) else { return Ok(()) };
    let now = anteroom_store::now();
    let own = ledger.standings(now, (tenant, Some(&caller.identity.key)), &caller.budgets);
    let standings = own.chain(ledger.standings(now, (tenant, None), of_tenant));
    // Of several, the one that blocks for longest.
    let Some(worst) = standings.filter(|it| it.is_exhausted()).max_by_key(|it| it.resets_at) else {
        return Ok(());
    };
    let of = if worst.key.is_some() { "key" } else { "tenant" };
    record.limit = Some(Limit { of, field: "budgets", value: 0 });
    if mode == Mode::DryRun {
        record.dry_run = Some(Outcome::BUDGET_EXHAUSTED);
        return Ok(());
    }
    let resets_at = anteroom_store::rfc3339(worst.resets_at);
    let message = format!("{worst}, is used up. It resets at {resets_at}.");
    Err(Rejection::BudgetExhausted(message, (worst.resets_at - now) as f64))
}
