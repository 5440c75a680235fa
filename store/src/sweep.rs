//! Removes what has expired. Usage and the record of keys are kept for good.

use sqlx::Row;

use crate::{DAY, Result, Span, Store, Time};

/// How long a batch is listed after its end. No result file is kept for longer.
const BATCH_LIFE: Time = 30 * DAY;
/// A gateway that has written nothing for this long is taken to be gone.
const GATEWAY_LIFE: Time = 90 * DAY;
/// The most chunks that one transaction removes.
const MAX_CHUNKS: i64 = 16;

impl Store {
    /// Removes a part of one expired file, unless a batch has yet to read it. Returns whether there was one.
    pub async fn sweep_file(&self, now: Time) -> Result<bool> {
        let expired = "SELECT id FROM files WHERE expires_at <= $1 AND id NOT IN
            (SELECT input_file_id FROM batches WHERE ended_at IS NULL AND status = 'validating') LIMIT 1";
        if self.read(sql!(expired, now), |_| Ok(())).await?.is_empty() {
            return Ok(false);
        }
        let mut write = self.write().await?;
        let Some(file) = sql!(expired, now).fetch_optional(write.db()).await? else {
            return Ok(false);
        };
        let id: String = file.try_get(0)?;
        let chunks = "DELETE FROM file_chunks WHERE file_id = $1
            AND start IN (SELECT start FROM file_chunks WHERE file_id = $1 LIMIT $2)";
        let removed = sql!(chunks, &*id, MAX_CHUNKS).execute(write.db()).await?.rows_affected();
        let file = match removed < MAX_CHUNKS as u64 {
            true => "DELETE FROM files WHERE id = $1",
            // A gateway whose clock is behind must not take what is left for the whole file.
            false => "UPDATE files SET expires_at = 0 WHERE id = $1",
        };
        sql!(file, &*id).execute(write.db()).await?;
        write.commit().await?;
        Ok(true)
    }

    /// Removes old batches, gateways that are gone, and the totals of past months.
    pub async fn sweep_records(&self, now: Time) -> Result<()> {
        let old = [
            ("DELETE FROM batches WHERE ended_at < $1", now - BATCH_LIFE),
            ("DELETE FROM gateways WHERE leased_until < $1", now - GATEWAY_LIFE),
            ("DELETE FROM totals WHERE start < $1", Span::Month.start(now - DAY)),
        ];
        for (delete, before) in old {
            self.change(sql!(delete, before)).await?;
        }
        Ok(())
    }
}
