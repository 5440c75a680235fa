//! How much of a budget is used.

use std::fmt;

use anteroom_config::{Amount, Budget, Period};
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};

use crate::usage::Exact;
use crate::{Ledger, Span, Spent, Tally, Time, rfc3339};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Tokens,
    Cost,
}

impl Unit {
    pub fn name(self) -> &'static str {
        ["tokens", "cost"][self as usize]
    }

    fn of(self, tally: &Tally) -> u128 {
        match self {
            Self::Tokens => tally.tokens().into(),
            Self::Cost => tally.cost.0,
        }
    }

    fn text(self, number: u128) -> String {
        match self {
            Self::Tokens => number.to_string(),
            Self::Cost => Amount(number).to_string(),
        }
    }
}

/// One budget at one moment.
#[derive(Clone, Debug)]
pub struct Standing<'a> {
    pub tenant: &'a str,
    /// Absent if the budget is the whole tenant's.
    pub key: Option<&'a str>,
    pub period: Period,
    pub unit: Unit,
    limit: u128,
    used: u128,
    pub resets_at: Time,
}

impl Standing<'_> {
    pub fn is_exhausted(&self) -> bool {
        self.used >= self.limit
    }

    /// Whether it would be used up if each of so many gateways added `more`.
    pub fn is_exhausted_after(&self, more: &Tally, gateways: u64) -> bool {
        self.unit.of(more).saturating_mul(gateways.into()) >= self.limit.saturating_sub(self.used)
    }

    pub fn fraction_used(&self) -> f64 {
        if self.limit == 0 { 1.0 } else { self.used as f64 / self.limit as f64 }
    }
}

impl Ledger {
    /// The standing of these budgets of one key, or with none, of the whole tenant.
    pub fn standings<'a>(
        &self,
        now: Time,
        (tenant, key): (&'a str, Option<&'a str>),
        budgets: &'a [Budget],
    ) -> impl Iterator<Item = Standing<'a>> + use<'a> {
        let spent =
            if budgets.is_empty() { Spent::default() } else { self.spent(now, tenant, key) };
        budgets.iter().flat_map(move |&Budget { period, tokens, cost }| {
            let used = if period == Period::Day { spent.day } else { spent.month };
            let tokens = tokens.map(|limit| (Unit::Tokens, limit.into()));
            let cost = cost.map(|limit| (Unit::Cost, limit.0));
            let resets_at = Span::from(period).end(now);
            tokens.into_iter().chain(cost).map(move |(unit, limit)| Standing {
                tenant,
                key,
                period,
                unit,
                limit,
                used: unit.of(&used),
                resets_at,
            })
        })
    }
}

/// Names the budget, as in "The budget of tenant `acme`, 500 tokens a day".
impl fmt::Display for Standing<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = self.key.map(|key| format!("key `{key}` of ")).unwrap_or_default();
        let limit = match self.unit {
            Unit::Tokens => format!("{} tokens", self.limit),
            Unit::Cost => format!("a cost of {}", Amount(self.limit)),
        };
        write!(f, "The budget of {key}tenant `{}`, {limit} a {}", self.tenant, self.period.name())
    }
}

impl Serialize for Standing<'_> {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        let mut map = output.serialize_map(None)?;
        map.serialize_entry("tenant", self.tenant)?;
        map.serialize_entry("key", &self.key)?;
        map.serialize_entry("period", &self.period)?;
        map.serialize_entry("unit", self.unit.name())?;
        let remaining = self.limit.saturating_sub(self.used);
        for (name, number) in [("limit", self.limit), ("used", self.used), ("remaining", remaining)]
        {
            map.serialize_entry(name, &Exact(self.unit.text(number)))?;
        }
        map.serialize_entry("resets_at", &rfc3339(self.resets_at))?;
        map.end()
    }
}
