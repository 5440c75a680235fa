//! Usage over a range of time, filtered and grouped.

use std::sync::Arc;

use anteroom_config::Amount;
use chrono::DateTime;
use foldhash::HashMap;
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};
use sqlx::any::AnyRow;
use sqlx::{AssertSqlSafe, Row};
use tokio::sync::{Mutex, Semaphore};

use crate::usage::COUNTS;
use crate::{Error, Result, Span, Store, Tally, Time, rfc3339, timed};

/// The connections that the operator's reports may take. Tenants' reports may take as many again.
const REPORTS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dimension {
    Time(Span),
    Tenant,
    Key,
    Model,
}

const NAMED: [Dimension; 3] = [Dimension::Tenant, Dimension::Key, Dimension::Model];

impl Dimension {
    fn name(self) -> &'static str {
        match self {
            Self::Time(span) => span.name(),
            Self::Tenant => "tenant",
            Self::Key => "key",
            Self::Model => "model",
        }
    }

    fn find(name: &str) -> Option<Self> {
        Span::ALL.map(Self::Time).into_iter().chain(NAMED).find(|it| it.name() == name)
    }

    fn column(self) -> &'static str {
        match self {
            Self::Time(_) => "start",
            Self::Key => "key_name",
            other => other.name(),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Query {
    pub from: Time,
    /// Not included.
    pub to: Time,
    /// A span of time, if there is one, comes first.
    pub by: Vec<Dimension>,
    pub filters: Vec<(Dimension, String)>,
    /// The report is an error if it has more rows than this.
    pub max_rows: usize,
}

/// The start of a month, a day or an hour, as in `2026-11`, `2026-11-30` and `2026-11-30T14`. RFC 3339 too.
fn parse_time(name: &str, text: &str) -> std::result::Result<Time, String> {
    let rest = "2026-01-01T00:00:00Z".get(text.len()..).filter(|_| text.len() >= 7);
    let time = DateTime::parse_from_rfc3339(&format!("{text}{}", rest.unwrap_or_default()));
    match time.map(|time| time.timestamp()) {
        Ok(time) if Span::Hour.start(time) == time => Ok(time),
        Ok(_) => Err(format!("`{name}` must be on the hour, since usage is kept by the hour.")),
        Err(_) => {
            Err(format!("`{name}` must be a time such as 2026-11, 2026-11-30 or 2026-11-30T14."))
        }
    }
}

impl Query {
    /// From a URL's parameters. With none, it asks for this month by tenant.
    pub fn parse<'a>(
        now: Time,
        parameters: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> std::result::Result<Self, String> {
        let (mut from, mut to, mut by, mut filters) = (None, None, Vec::new(), Vec::new());
        for (name, value) in parameters {
            match (name, Dimension::find(name)) {
                ("from", _) => from = Some(parse_time(name, value)?),
                ("to", _) => to = Some(parse_time(name, value)?),
                ("month", _) => {
                    let last = Span::Month.start(now) - 1;
                    let time = if value == "last" { last } else { parse_time(name, value)? };
                    (from, to) = (Some(Span::Month.start(time)), Some(Span::Month.end(time)));
                }
                ("by" | "group_by", _) => {
                    let dimensions = value.split(',').map(|name| Dimension::find(name.trim()));
                    let message = "`by` takes any of hour, day, month, tenant, key and model.";
                    by.extend(dimensions.collect::<Option<Vec<_>>>().ok_or(message)?);
                }
                (_, Some(named)) if NAMED.contains(&named) => {
                    if filters.iter().any(|(other, _)| *other == named) || value.contains('\0') {
                        return Err(format!("`{name}` takes one name."));
                    }
                    filters.push((named, value.to_owned()));
                }
                _ => {
                    let known = "from, to, month, by, tenant, key, model and format";
                    return Err(format!("`{name}` is not a parameter; there are {known}."));
                }
            }
        }
        let from = from.unwrap_or(Span::Month.start(to.map_or(now, |to| to - 1)));
        let to = to.unwrap_or(Span::Month.end(now.max(from)));
        if from >= to {
            return Err("`to` must be after `from`; it is not included itself.".to_owned());
        }
        // Keys of different tenants may have the same name.
        let has_tenant = by.is_empty() || by.contains(&Dimension::Key);
        by.extend(has_tenant.then_some(Dimension::Tenant));
        let span = Span::ALL.map(Dimension::Time).into_iter().find(|it| by.contains(it));
        let by = span.into_iter().chain(NAMED.into_iter().filter(|it| by.contains(it))).collect();
        Ok(Self { from, to, by, filters, max_rows: 1_000_000 })
    }
}

pub struct Report {
    query: Query,
    /// Each with its value of every dimension, in order.
    pub rows: Vec<(Vec<String>, Tally)>,
}

/// Reports wait here, so that they leave connections for keys, usage and batches.
pub(crate) struct Turns {
    of_operator: Arc<Semaphore>,
    of_tenants: Arc<Semaphore>,
    /// A tenant runs one report at a time. It has an entry for each tenant that has asked for one.
    by_tenant: parking_lot::Mutex<HashMap<String, Arc<Mutex<()>>>>,
}

impl Default for Turns {
    fn default() -> Self {
        let [of_operator, of_tenants] = [REPORTS; 2].map(Semaphore::new).map(Arc::new);
        Self { of_operator, of_tenants, by_tenant: Default::default() }
    }
}

impl Turns {
    /// The turn lasts until the result is dropped.
    async fn wait(&self, asker: Option<&str>) -> impl Send + use<> {
        let Some(tenant) = asker else {
            return (None, self.of_operator.clone().acquire_owned().await);
        };
        let own = self.by_tenant.lock().entry(tenant.to_owned()).or_default().clone();
        (Some(own.lock_owned().await), self.of_tenants.clone().acquire_owned().await)
    }
}

impl Store {
    /// `asker` is the tenant that wants it, or `None` for the operator. Returns `None` if there would be too many
    /// rows. It reads whole months and days where it can, so its time does not grow with the number of hours.
    pub async fn report(&self, asker: Option<&str>, query: Query) -> Result<Option<Report>> {
        let (pool, is_sqlite) = (self.pool().await?, self.is_sqlite);
        let mut turn = self.reports.wait(asker).await;
        let longest = match query.by.first() {
            Some(&Dimension::Time(span)) => span,
            _ => Span::Month,
        };
        let columns = Vec::from_iter(query.by.iter().map(|it| it.column())).join(",");
        let sums = COUNTS.map(|count| format!("CAST(SUM({count}) AS BIGINT)")).join(",");
        let filters = query.filters.iter().zip(4..);
        let filters: String =
            filters.map(|((it, _), place)| format!(" AND {} = ${place}", it.column())).collect();
        let text = format!(
            "SELECT {columns}, {sums} FROM usage WHERE span = $1 AND start >= $2 AND start < $3{filters}
             GROUP BY {columns} LIMIT {}",
            query.max_rows + 1
        );
        let mut rows = Vec::new();
        for (span, from, to) in longest.cover(query.from, query.to) {
            let statement = sql!(AssertSqlSafe(text.clone()), span.name(), from, to);
            let statement = query.filters.iter().fold(statement, |it, (_, name)| it.bind(&**name));
            // A statement runs on in the database after its asker has left, so its task holds the turn.
            let pool = pool.clone();
            let task = tokio::spawn(async move {
                let fetch = async { Ok::<_, Error>(statement.fetch_all(&pool).await?) };
                // PostgreSQL ends a statement after this time itself. SQLite does not, but always answers.
                let found = if is_sqlite { fetch.await } else { timed(fetch).await };
                (found, turn)
            });
            let found;
            (found, turn) = task.await.map_err(|error| Error::passing(error.to_string()))?;
            let read = found?.into_iter().map(|row: AnyRow| {
                let values = query.by.iter().enumerate().map(|(at, dimension)| match dimension {
                    Dimension::Time(span) => row.try_get(at).map(|start| span.label(start)),
                    _ => row.try_get(at),
                });
                Ok((values.collect::<sqlx::Result<Vec<String>>>()?, Tally::read(&row)?))
            });
            rows.extend(read.collect::<sqlx::Result<Vec<_>>>()?);
            rows.sort_by(|a, b| a.0.cmp(&b.0));
            rows.dedup_by(|later, first| {
                (later.0 == first.0).then(|| first.1.add(&later.1)).is_some()
            });
            if rows.len() > query.max_rows {
                return Ok(None);
            }
        }
        Ok(Some(Report { query, rows }))
    }
}

/// Keeps a spreadsheet from taking a name for a formula or a number.
fn as_text(name: &str) -> String {
    let is_formula = name.trim_start().starts_with(['=', '+', '-', '@', '\'']);
    let is_number = name.trim().parse::<f64>().is_ok_and(f64::is_finite);
    if is_formula || is_number { format!("'{name}") } else { name.to_owned() }
}

impl Report {
    pub fn total(&self) -> Tally {
        let mut total = Tally::default();
        self.rows.iter().for_each(|(_, tally)| total.add(tally));
        total
    }

    pub fn to_csv(&self) -> Vec<u8> {
        let mut csv = csv::Writer::from_writer(Vec::new());
        let names = self.query.by.iter().map(|dimension| dimension.name());
        // Writing to memory cannot fail.
        let _ = csv.write_record(names.chain(COUNTS.into_iter().take(4)).chain(["cost"]));
        for (values, Tally { requests, input, cached, output, cost }) in &self.rows {
            let counts = [requests, input, cached, output].map(u64::to_string);
            let values = values.iter().map(|value| as_text(value));
            let _ = csv.write_record(values.chain(counts).chain([Amount::to_string(cost)]));
        }
        csv.into_inner().unwrap_or_default()
    }
}

struct Line<'a>(&'a [Dimension], &'a (Vec<String>, Tally));

impl Serialize for Line<'_> {
    fn serialize<S: Serializer>(&self, output: S) -> std::result::Result<S::Ok, S::Error> {
        let (Self(by, (values, tally)), mut map) = (self, output.serialize_map(None)?);
        by.iter().zip(values).try_for_each(|(it, value)| map.serialize_entry(it.name(), value))?;
        tally.add_fields(&mut map)?;
        map.end()
    }
}

impl Serialize for Report {
    fn serialize<S: Serializer>(&self, output: S) -> std::result::Result<S::Ok, S::Error> {
        let (Query { from, to, by, .. }, mut map) = (&self.query, output.serialize_map(None)?);
        map.serialize_entry("from", &rfc3339(*from))?;
        map.serialize_entry("to", &rfc3339(*to))?;
        map.serialize_entry("by", &Vec::from_iter(by.iter().map(|it| it.name())))?;
        map.serialize_entry("data", &Vec::from_iter(self.rows.iter().map(|row| Line(by, row))))?;
        map.serialize_entry("total", &self.total())?;
        map.end()
    }
}
