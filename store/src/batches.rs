//! Batch jobs, from their creation to their end. Their rows are in `rows`.

use serde::Serialize;
use sqlx::any::AnyRow;
use sqlx::{AssertSqlSafe, Row};

use crate::database::Write;
use crate::files::stored_bytes;
use crate::{File, Page, Result, Store, Tally, Time, new_id};

/// The most unfinished batches of one tenant.
pub const MAX_OPEN_BATCHES: i64 = 1000;
/// How long after a batch is cancelled its running rows may take to finish, in seconds.
const CANCEL_TIME: Time = 600;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Validating,
    InProgress,
    Cancelling,
    Completed,
    Failed,
    Expired,
    Cancelled,
}

pub struct NewBatch<'a> {
    pub tenant: &'a str,
    pub key: &'a str,
    pub key_origin: &'a str,
    pub endpoint: &'a str,
    pub input_file_id: &'a str,
    /// JSON.
    pub metadata: String,
    /// How long its results are kept, in seconds.
    pub output_life: Time,
    pub expires_at: Time,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Batch {
    pub id: String,
    pub tenant: String,
    pub key: String,
    pub key_origin: String,
    pub endpoint: String,
    pub model: Option<String>,
    /// JSON, both.
    pub metadata: String,
    pub errors: Option<String>,
    pub input_file_id: String,
    /// Each of these files is shown once the batch has ended, unless it is empty.
    pub output_file_id: String,
    pub error_file_id: String,
    pub status: Status,
    pub total: i64,
    pub completed: i64,
    pub failed: i64,
    /// Only its tokens are counted.
    pub usage: Tally,
    pub created_at: Time,
    pub expires_at: Time,
    pub in_progress_at: Option<Time>,
    pub cancelling_at: Option<Time>,
    pub ended_at: Option<Time>,
}

impl Batch {
    pub fn rows_left(&self) -> i64 {
        self.total - self.completed - self.failed
    }

    /// Whether no more of its rows may start.
    pub fn is_stopped(&self, now: Time) -> bool {
        !matches!(self.status, Status::Validating | Status::InProgress) || now >= self.expires_at
    }

    /// Whether it has been cancelled, and the rows that had started may still finish.
    pub fn is_finishing(&self, now: Time) -> bool {
        self.cancelling_at.is_some_and(|at| now < self.expires_at.min(at + CANCEL_TIME))
    }
}

fn read(row: &AnyRow) -> sqlx::Result<Batch> {
    let count = |name| row.try_get::<i64, _>(name).map(|count| count as u64);
    Ok(Batch {
        id: row.try_get("id")?,
        tenant: row.try_get("tenant")?,
        key: row.try_get("key_name")?,
        key_origin: row.try_get("key_origin")?,
        endpoint: row.try_get("endpoint")?,
        model: row.try_get("model")?,
        metadata: row.try_get("metadata")?,
        errors: row.try_get("errors")?,
        input_file_id: row.try_get("input_file_id")?,
        output_file_id: row.try_get("output_file_id")?,
        error_file_id: row.try_get("error_file_id")?,
        status: match row.try_get("status")? {
            "validating" => Status::Validating,
            "in_progress" => Status::InProgress,
            "cancelling" => Status::Cancelling,
            "completed" => Status::Completed,
            "expired" => Status::Expired,
            "cancelled" => Status::Cancelled,
            _ => Status::Failed,
        },
        total: row.try_get("total")?,
        completed: row.try_get("completed")?,
        failed: row.try_get("failed")?,
        usage: Tally {
            input: count("input_tokens")?,
            cached: count("cached_tokens")?,
            output: count("output_tokens")?,
            ..Tally::default()
        },
        created_at: row.try_get("created_at")?,
        expires_at: row.try_get("expires_at")?,
        in_progress_at: row.try_get("in_progress_at")?,
        cancelling_at: row.try_get("cancelling_at")?,
        ended_at: row.try_get("ended_at")?,
    })
}

pub enum Created {
    Batch(Box<Batch>),
    /// The input file has gone, or is another tenant's.
    NoFile,
    TooManyBatches,
    StorageFull,
}

impl Write<'_> {
    pub(crate) async fn batch(&mut self, id: &str) -> Result<Batch> {
        Ok(read(&sql!("SELECT * FROM batches WHERE id = $1", id).fetch_one(self.db()).await?)?)
    }

    /// Ends a batch that has no rows left, and shows its files.
    pub(crate) async fn end(&mut self, now: Time, batch: &Batch, status: &str) -> Result<()> {
        let end = "UPDATE batches SET status = $2, ended_at = $3 WHERE id = $1";
        sql!(end, &*batch.id, status, now).execute(self.db()).await?;
        let show = sql!(
            "UPDATE files SET is_complete = 1, created_at = $4, expires_at = CASE WHEN bytes = 0 THEN 0
             ELSE $4 + (SELECT output_life FROM batches WHERE batches.id = $1) END WHERE id IN ($2, $3)",
            &*batch.id,
            &*batch.output_file_id,
            &*batch.error_file_id,
            now,
        );
        show.execute(self.db()).await?;
        Ok(())
    }
}

impl Store {
    /// `bound` is the most that the tenant's files may hold.
    pub async fn create_batch(&self, now: Time, new: NewBatch<'_>, bound: u64) -> Result<Created> {
        let (mut write, tenant) = (self.write().await?, new.tenant);
        let input = sql!(
            "SELECT 1 FROM files WHERE id = $1 AND tenant = $2 AND is_complete = 1 AND expires_at > $3",
            new.input_file_id,
            tenant,
            now,
        );
        if input.fetch_optional(write.db()).await?.is_none() {
            return Ok(Created::NoFile);
        }
        let open =
            sql!("SELECT COUNT(*) FROM batches WHERE ended_at IS NULL AND tenant = $1", tenant);
        if open.fetch_one(write.db()).await?.try_get::<i64, _>(0)? >= MAX_OPEN_BATCHES {
            return Ok(Created::TooManyBatches);
        }
        if stored_bytes(write.db(), now, tenant).await? > bound {
            return Ok(Created::StorageFull);
        }
        let id = new_id("batch_");
        let files = ["output", "error"].map(|kind| File {
            id: new_id("file-"),
            tenant: tenant.to_owned(),
            purpose: "batch_output".to_owned(),
            filename: format!("{id}_{kind}.jsonl"),
            bytes: 0,
            created_at: now,
            expires_at: Time::MAX,
        });
        for file in &files {
            write.create_file(file).await?;
        }
        let insert = sql!(
            "INSERT INTO batches (id, tenant, key_name, key_origin, endpoint, metadata, input_file_id,
                output_file_id, error_file_id, output_life, status, created_at, expires_at)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, 'validating', $11, $12)",
            &*id,
            tenant,
            new.key,
            new.key_origin,
            new.endpoint,
            new.metadata,
            new.input_file_id,
            &*files[0].id,
            &*files[1].id,
            new.output_life,
            now,
            new.expires_at,
        );
        insert.execute(write.db()).await?;
        let batch = write.batch(&id).await?;
        write.commit().await?;
        Ok(Created::Batch(batch.into()))
    }

    pub async fn batch(&self, tenant: &str, id: &str) -> Result<Option<Batch>> {
        let find = sql!("SELECT * FROM batches WHERE id = $1 AND tenant = $2", id, tenant);
        Ok(self.read(find, read).await?.pop())
    }

    pub async fn batches(&self, tenant: &str, page: &Page<'_>) -> Result<Vec<Batch>> {
        let list = format!("SELECT * FROM batches WHERE tenant = $2 {}", page.clause());
        self.read(sql!(AssertSqlSafe(list), page.after.unwrap_or_default(), tenant), read).await
    }

    /// The latest batches of all tenants.
    pub async fn recent_batches(&self, limit: i64) -> Result<Vec<Batch>> {
        self.read(sql!("SELECT * FROM batches ORDER BY id DESC LIMIT $1", limit), read).await
    }

    /// Unfinished batches in the order in which they get their turn: each tenant's first, then each tenant's
    /// second, and so on. Those that are stopped come before the tenant's others, since they end quickly.
    pub async fn open_batches(&self, now: Time, limit: i64) -> Result<Vec<Batch>> {
        let open = "SELECT batches.*, ROW_NUMBER() OVER (PARTITION BY tenant ORDER BY
            status IN ('validating', 'in_progress') AND expires_at > $1, id) AS turn
            FROM batches WHERE ended_at IS NULL ORDER BY turn, id LIMIT $2";
        self.read(sql!(open, now, limit), read).await
    }

    pub async fn cancel_batch(&self, now: Time, tenant: &str, id: &str) -> Result<()> {
        let cancel = "UPDATE batches SET status = 'cancelling', cancelling_at = $3
            WHERE id = $1 AND tenant = $2 AND status IN ('validating', 'in_progress')";
        self.change(sql!(cancel, id, tenant, now)).await.map(drop)
    }

    /// Makes this gateway the one that reads the batch's input, unless another that still lives is.
    pub async fn claim_validation(&self, now: Time, id: &str) -> Result<bool> {
        let claim = "UPDATE batches SET validator = $2 WHERE id = $1 AND status = 'validating'
            AND validator NOT IN (SELECT id FROM gateways WHERE leased_until > $3 AND id <> $2)";
        self.change(sql!(claim, id, self.gateway, now)).await
    }

    /// All of the batch's rows have been added, and may run.
    pub async fn start_batch(
        &self,
        now: Time,
        id: &str,
        total: i64,
        model: Option<&str>,
    ) -> Result<()> {
        let start =
            "UPDATE batches SET status = 'in_progress', in_progress_at = $2, total = $3, model = $4
            WHERE id = $1 AND status = 'validating'";
        self.change(sql!(start, id, now, total, model.map(str::to_owned))).await.map(drop)
    }

    /// The batch's input has these mistakes, as JSON.
    pub async fn fail_batch(&self, id: &str, errors: &str) -> Result<()> {
        let fail = "UPDATE batches SET status = 'failed', errors = $2 WHERE id = $1 AND status = 'validating'";
        self.change(sql!(fail, id, errors)).await.map(drop)
    }
}
