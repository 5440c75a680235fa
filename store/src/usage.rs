//! Charges, and how they are added to the store exactly once.

use std::sync::Arc;

use anteroom_config::{Amount, Period, Price};
use foldhash::HashMap;
use serde::ser::{Error as _, SerializeMap};
use serde::{Serialize, Serializer};
use serde_json::value::RawValue;
use sqlx::Row;
use sqlx::any::AnyRow;

use crate::database::{Statement, Write};
use crate::{DAY, Result, Span, Store, Time};

/// Stands for the key in a total of a whole tenant. No key has this name.
pub(crate) const WHOLE_TENANT: &str = "";
/// A backend may report any number of tokens. Counting at most this many keeps sums within 64 bits.
const MAX_TOKENS: u64 = 1 << 32;
const MAX_COST: u128 = 1_000_000_000 * Amount::UNIT;
const MAX_MODEL_BYTES: usize = 512;
const MILLION: u128 = 1_000_000;

pub(crate) const COUNTS: [&str; 6] = [
    "requests",
    "input_tokens",
    "cached_tokens",
    "output_tokens",
    "cost_millionths",
    "cost_trillionths",
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub requests: u64,
    /// Includes the cached tokens.
    pub input: u64,
    pub cached: u64,
    pub output: u64,
    pub cost: Amount,
}

impl Tally {
    pub fn of_request([input, cached, output]: [u64; 3], price: Option<Price>) -> Self {
        let [input, cached, output] = [input, cached.min(input), output].map(|n| n.min(MAX_TOKENS));
        let cost = price.map_or(0, |price| price.cost(input, cached, output).0.min(MAX_COST));
        Self { requests: 1, input, cached, output, cost: Amount(cost) }
    }

    pub fn tokens(&self) -> u64 {
        self.input + self.output
    }

    pub fn add(&mut self, other: &Self) {
        self.requests += other.requests;
        self.input += other.input;
        self.cached += other.cached;
        self.output += other.output;
        self.cost.0 += other.cost.0;
    }

    pub fn subtract(&mut self, other: &Self) {
        self.requests = self.requests.saturating_sub(other.requests);
        self.input = self.input.saturating_sub(other.input);
        self.cached = self.cached.saturating_sub(other.cached);
        self.output = self.output.saturating_sub(other.output);
        self.cost.0 = self.cost.0.saturating_sub(other.cost.0);
    }

    /// Binds a value for each of [`COUNTS`].
    fn bind(&self, statement: Statement) -> Statement {
        let cost = [self.cost.0 / MILLION, self.cost.0 % MILLION].map(|part| part as u64);
        let counts = [self.requests, self.input, self.cached, self.output, cost[0], cost[1]];
        counts.into_iter().fold(statement, |statement, count| statement.bind(count as i64))
    }

    /// From a row that ends in [`COUNTS`].
    pub(crate) fn read(row: &AnyRow) -> sqlx::Result<Self> {
        let first = row.len() - COUNTS.len();
        let count = |at| row.try_get::<i64, _>(first + at).map(|count| count.max(0) as u64);
        Ok(Self {
            requests: count(0)?,
            input: count(1)?,
            cached: count(2)?,
            output: count(3)?,
            cost: Amount(u128::from(count(4)?) * MILLION + u128::from(count(5)?)),
        })
    }

    pub(crate) fn add_fields<M: SerializeMap>(
        &self,
        map: &mut M,
    ) -> std::result::Result<(), M::Error> {
        let counts = [self.requests, self.input, self.cached, self.output];
        COUNTS
            .iter()
            .zip(counts)
            .try_for_each(|(name, count)| map.serialize_entry(name, &count))?;
        map.serialize_entry("cost", &Exact(self.cost.to_string()))
    }
}

impl Serialize for Tally {
    fn serialize<S: Serializer>(&self, output: S) -> std::result::Result<S::Ok, S::Error> {
        let mut map = output.serialize_map(None)?;
        self.add_fields(&mut map)?;
        map.end()
    }
}

/// A decimal that JSON gets as a number, digit for digit.
pub(crate) struct Exact(pub String);

impl Serialize for Exact {
    fn serialize<S: Serializer>(&self, output: S) -> std::result::Result<S::Ok, S::Error> {
        serde_json::from_str::<&RawValue>(&self.0).map_err(S::Error::custom)?.serialize(output)
    }
}

/// What usage is counted by.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Account {
    /// The start of the hour in which the requests ended.
    pub hour: Time,
    pub tenant: Arc<str>,
    pub key: Arc<str>,
    pub model: Arc<str>,
}

pub type Charge = (Account, Tally);

/// What a key or a tenant has used in one period, through all gateways.
pub(crate) struct Total {
    pub period: Period,
    pub start: Time,
    pub tenant: String,
    pub key: String,
    pub revision: i64,
    pub tally: Tally,
}

impl Write<'_> {
    pub(crate) async fn charge(&mut self, charges: &[&Charge]) -> Result<()> {
        type Sums<'a> = HashMap<(Span, Time, &'a str, &'a str, &'a str), Tally>;
        let (mut usage, mut totals) = (Sums::default(), Sums::default());
        for (Account { hour, tenant, key, model }, tally) in charges {
            // A backend may call its model anything. A name that PostgreSQL refused would block all usage.
            let model = model[..model.floor_char_boundary(MAX_MODEL_BYTES)]
                .split('\0')
                .next()
                .unwrap_or("");
            for span in Span::ALL {
                let start = span.start(*hour);
                usage.entry((span, start, tenant, key, model)).or_default().add(tally);
                for key in [&**key, WHOLE_TENANT].into_iter().filter(|_| span != Span::Hour) {
                    totals.entry((span, start, tenant, key, "")).or_default().add(tally);
                }
            }
        }
        let sums =
            |table| COUNTS.map(|it| format!("{it} = {table}.{it} + excluded.{it}")).join(",");
        let conflict = "ON CONFLICT (span, start, tenant, key_name, model) DO UPDATE SET";
        let statement = ("INSERT INTO usage", 11, &*format!("{conflict} {}", sums("usage")));
        self.insert(statement, &Vec::from_iter(usage), |it, (of, tally)| {
            tally.bind(it.bind(of.0.name()).bind(of.1).bind(of.2).bind(of.3).bind(of.4))
        })
        .await?;
        let conflict = "ON CONFLICT (start, span, tenant, key_name) DO UPDATE SET";
        let tail = format!("{conflict} revision = excluded.revision, {}", sums("totals"));
        let revision = self.revision;
        self.insert(
            ("INSERT INTO totals", 11, &tail),
            &Vec::from_iter(totals),
            |it, (of, tally)| {
                tally.bind(it.bind(of.0.name()).bind(of.1).bind(of.2).bind(of.3).bind(revision))
            },
        )
        .await
    }
}

impl Store {
    /// Adds this gateway's delivery of this `number`, unless that has been added before.
    pub(crate) async fn deliver(&self, now: Time, number: i64, charges: &[Charge]) -> Result<()> {
        let mut write = self.write().await?;
        let note = sql!(
            "INSERT INTO gateways VALUES ($1, $2, $3) ON CONFLICT (id)
             DO UPDATE SET delivered = $2, leased_until = $3 WHERE gateways.delivered < $2",
            self.gateway,
            number,
            now + crate::LEASE,
        );
        if note.execute(write.db()).await?.rows_affected() > 0 {
            write.charge(&Vec::from_iter(charges)).await?;
        }
        write.commit().await
    }

    /// The totals of recent periods that have changed after `revision`.
    pub(crate) async fn totals(&self, now: Time, revision: i64) -> Result<Vec<Total>> {
        let changed = sql!(
            "SELECT * FROM totals WHERE revision > $1
             AND (start >= $2 OR (span = 'month' AND start >= $3))",
            revision,
            Span::Day.start(now),
            Span::Month.start(now - DAY),
        );
        self.read(changed, |row| {
            Ok(Total {
                period: if row.try_get::<&str, _>(0)? == "day" {
                    Period::Day
                } else {
                    Period::Month
                },
                start: row.try_get(1)?,
                tenant: row.try_get(2)?,
                key: row.try_get(3)?,
                revision: row.try_get(4)?,
                tally: Tally::read(row)?,
            })
        })
        .await
    }
}
