//! The rows of batches. Gateways claim them so as not to repeat each other's work, but no result depends on
//! that: a row's result and charge are written by the one transaction that deletes it.

use foldhash::HashSet;
use sqlx::{AssertSqlSafe, Row as _};

use crate::database::Write;
use crate::files::stored_bytes;
use crate::{Batch, Charge, Result, Status, Store, Tally, Time};

/// How long a gateway keeps its claims without renewing them, in seconds.
pub const LEASE: Time = 10;
/// A claim takes rows up to this size in all, and at least one.
const MAX_CLAIM_BYTES: i64 = 1 << 20;
/// The most rows of a stopped batch that one transaction removes.
const MAX_STOPPED_ROWS: i64 = 500;

pub struct NewRow {
    /// Rows run in the order of this, and then of their lines.
    pub sort_key: Vec<u8>,
    pub row: Row,
}

pub struct Row {
    /// In the input file, from 1.
    pub line: i64,
    /// A JSON string.
    pub custom_id: String,
    pub body: Vec<u8>,
}

pub struct RowResult {
    pub line: i64,
    /// It goes to the output file, and otherwise to the error file.
    pub is_success: bool,
    /// With its line break.
    pub text: Vec<u8>,
    pub charge: Option<Charge>,
}

fn list(lines: impl Iterator<Item = i64>) -> String {
    // No row has line 0, and PostgreSQL takes no empty list.
    lines.fold("(0".to_owned(), |list, line| format!("{list},{line}")) + ")"
}

impl Write<'_> {
    /// Deletes these rows, and returns the lines of those that were still there.
    async fn delete_rows(&mut self, id: &str, lines: String) -> Result<HashSet<i64>> {
        let delete = format!(
            "DELETE FROM batch_rows WHERE batch_id = $1 AND line IN {lines} RETURNING line"
        );
        let deleted =
            sql!(AssertSqlSafe(delete), id).persistent(false).fetch_all(self.db()).await?;
        Ok(deleted.iter().map(|row| row.try_get(0)).collect::<sqlx::Result<_>>()?)
    }

    /// Returns how many rows the batch has left.
    async fn add_results(&mut self, batch: &Batch, results: &[RowResult]) -> Result<i64> {
        let mut open = self.delete_rows(&batch.id, list(results.iter().map(|it| it.line))).await?;
        let first = Vec::from_iter(results.iter().filter(|result| open.remove(&result.line)));
        let (mut texts, mut counts) = ([Vec::new(), Vec::new()], [0_i64; 2]);
        for result in &first {
            let at = usize::from(!result.is_success);
            texts[at].extend_from_slice(&result.text);
            counts[at] += 1;
        }
        self.append(&batch.output_file_id, &texts[0]).await?;
        self.append(&batch.error_file_id, &texts[1]).await?;
        let charges = Vec::from_iter(first.iter().filter_map(|result| result.charge.as_ref()));
        self.charge(&charges).await?;
        let mut usage = Tally::default();
        charges.iter().for_each(|(_, tally)| usage.add(tally));
        let count = sql!(
            "UPDATE batches SET completed = completed + $2, failed = failed + $3, input_tokens = input_tokens + $4,
             cached_tokens = cached_tokens + $5, output_tokens = output_tokens + $6 WHERE id = $1",
            &*batch.id,
            counts[0],
            counts[1],
            usage.input as i64,
            usage.cached as i64,
            usage.output as i64,
        );
        count.execute(self.db()).await?;
        Ok(batch.rows_left() - first.len() as i64)
    }
}

impl Store {
    /// Returns false, and adds nothing, if the batch is no longer being validated.
    pub async fn add_rows(&self, id: &str, rows: &[NewRow]) -> Result<bool> {
        let mut write = self.write().await?;
        if write.batch(id).await?.status != Status::Validating {
            return Ok(false);
        }
        let head = "INSERT INTO batch_rows (batch_id, line, sort_key, bytes, custom_id, body)";
        let insert = write.insert((head, 6, "ON CONFLICT DO NOTHING"), rows, |it, new| {
            let NewRow { sort_key, row: Row { line, custom_id, body } } = new;
            let it = it.bind(id).bind(*line).bind(sort_key.clone()).bind(body.len() as i64);
            it.bind(&**custom_id).bind(body.clone())
        });
        insert.await?;
        write.commit().await?;
        Ok(true)
    }

    /// Keeps this gateway's claims until then.
    pub async fn renew_lease(&self, until: Time) -> Result<()> {
        let renew = "INSERT INTO gateways VALUES ($1, 0, $2) ON CONFLICT (id) DO UPDATE SET leased_until = $2";
        self.change(sql!(renew, self.gateway, until)).await.map(drop)
    }

    /// How many gateways hold a lease.
    pub async fn gateways(&self, now: Time) -> Result<i64> {
        let count = sql!("SELECT COUNT(*) FROM gateways WHERE leased_until > $1", now);
        Ok(self.read(count, |row| row.try_get(0)).await?.pop().unwrap_or(0))
    }

    /// Frees the rows of gateways whose lease has ended.
    pub async fn free_abandoned_rows(&self, now: Time) -> Result<()> {
        let free = "UPDATE batch_rows SET owner = 0
            WHERE batch_id IN (SELECT id FROM batches WHERE ended_at IS NULL) AND owner > 0
            AND owner NOT IN (SELECT id FROM gateways WHERE leased_until > $1)";
        self.change(sql!(free, now)).await.map(drop)
    }

    /// Frees this gateway's rows of the batch, but for those at the lines `kept`.
    pub async fn release_rows(&self, id: &str, kept: &[i64]) -> Result<()> {
        let release = AssertSqlSafe(format!(
            "UPDATE batch_rows SET owner = 0 WHERE batch_id = $1 AND owner = $2 AND line NOT IN {}",
            list(kept.iter().copied())
        ));
        self.change(sql!(release, id, self.gateway).persistent(false)).await.map(drop)
    }

    /// Claims the next free rows, in order. It gives none while the tenant's files hold more than `bound`.
    pub async fn claim_rows(&self, now: Time, id: &str, most: i64, bound: u64) -> Result<Vec<Row>> {
        let next = "SELECT line, bytes FROM batch_rows WHERE batch_id = $1 AND owner = 0
            ORDER BY sort_key, line LIMIT $2";
        // With nothing to claim, it need not wait for its turn to write.
        if self.read(sql!(next, id, 1_i64), |_| Ok(())).await?.is_empty() {
            return Ok(Vec::new());
        }
        let mut write = self.write().await?;
        let batch = write.batch(id).await?;
        let may_run = batch.status == Status::InProgress && !batch.is_stopped(now);
        if !may_run || stored_bytes(write.db(), now, &batch.tenant).await? > bound {
            return Ok(Vec::new());
        }
        let (mut lines, mut bytes) = (Vec::<i64>::new(), 0);
        for row in sql!(next, id, most).fetch_all(write.db()).await? {
            bytes += row.try_get::<i64, _>(1)?;
            lines.extend(
                (lines.is_empty() || bytes <= MAX_CLAIM_BYTES).then_some(row.try_get::<i64, _>(0)?),
            );
        }
        let claim = AssertSqlSafe(format!(
            "UPDATE batch_rows SET owner = $2 WHERE batch_id = $1 AND line IN {} RETURNING line, custom_id, body",
            list(lines.iter().copied())
        ));
        let mut rows = Vec::new();
        for row in sql!(claim, id, self.gateway).persistent(false).fetch_all(write.db()).await? {
            rows.push(Row {
                line: row.try_get(0)?,
                custom_id: row.try_get(1)?,
                body: row.try_get(2)?,
            });
        }
        write.commit().await?;
        rows.sort_by_cached_key(|row| lines.iter().position(|&line| line == row.line));
        Ok(rows)
    }

    /// Writes the results and charges of those rows that have none yet. The last one completes the batch.
    pub async fn add_results(&self, now: Time, id: &str, results: &[RowResult]) -> Result<()> {
        let mut write = self.write().await?;
        let batch = write.batch(id).await?;
        if write.add_results(&batch, results).await? == 0 && batch.status == Status::InProgress {
            write.end(now, &batch, "completed").await?;
        }
        write.commit().await
    }

    /// Moves some free rows of a stopped batch to its error file, and ends the batch once no gateway has any.
    /// `explain` makes a row's line from its `custom_id`. Returns whether there may be more to move at once.
    pub async fn stop_rows(
        &self,
        now: Time,
        id: &str,
        explain: impl Fn(Status, &str) -> Vec<u8>,
    ) -> Result<bool> {
        let mut write = self.write().await?;
        let batch = write.batch(id).await?;
        if batch.ended_at.is_some() || !batch.is_stopped(now) {
            return Ok(false);
        }
        let (status, name) = match batch.status {
            Status::Failed => (Status::Failed, "failed"),
            Status::Cancelling => (Status::Cancelled, "cancelled"),
            _ => (Status::Expired, "expired"),
        };
        let free =
            "SELECT line, custom_id FROM batch_rows WHERE batch_id = $1 AND owner = 0 LIMIT $2";
        let mut results = Vec::new();
        for row in sql!(free, id, MAX_STOPPED_ROWS).fetch_all(write.db()).await? {
            let (line, text) = (row.try_get(0)?, explain(status, row.try_get(1)?));
            results.push(RowResult { line, is_success: false, text, charge: None });
        }
        if batch.in_progress_at.is_some() {
            write.add_results(&batch, &results).await?;
        } else {
            // Its input was never read to the end, so it has no results. No validator may start it now.
            write.delete_rows(id, list(results.iter().map(|result| result.line))).await?;
            let stop =
                "UPDATE batches SET status = 'expired' WHERE id = $1 AND status = 'validating'";
            sql!(stop, id).execute(write.db()).await?;
        }
        let any = sql!("SELECT line FROM batch_rows WHERE batch_id = $1 LIMIT 1", id);
        if any.fetch_optional(write.db()).await?.is_none() {
            write.end(now, &batch, name).await?;
        }
        write.commit().await?;
        Ok(results.len() as i64 == MAX_STOPPED_ROWS)
    }
}
