//! Tenants' files, in chunks.

use sqlx::any::AnyRow;
use sqlx::{AnyConnection, AssertSqlSafe, Row};

use crate::database::Write;
use crate::{Result, Store, Time};

pub const CHUNK_BYTES: usize = 512 << 10;

#[derive(Clone, Debug)]
pub struct File {
    pub id: String,
    pub tenant: String,
    pub purpose: String,
    pub filename: String,
    pub bytes: i64,
    pub created_at: Time,
    pub expires_at: Time,
}

/// A part of a list that is in order of creation.
pub struct Page<'a> {
    /// The id of the last item of the page before.
    pub after: Option<&'a str>,
    pub limit: usize,
    pub is_ascending: bool,
}

impl Page<'_> {
    /// Ends a query whose `$1` is `after`. It asks for one row more, to tell whether there are more.
    pub(crate) fn clause(&self) -> String {
        let (beyond, order) = if self.is_ascending { (">", "ASC") } else { ("<", "DESC") };
        format!("AND ($1 = '' OR id {beyond} $1) ORDER BY id {order} LIMIT {}", self.limit + 1)
    }
}

fn read(row: &AnyRow) -> sqlx::Result<File> {
    Ok(File {
        id: row.try_get("id")?,
        tenant: row.try_get("tenant")?,
        purpose: row.try_get("purpose")?,
        filename: row.try_get("filename")?,
        bytes: row.try_get("bytes")?,
        created_at: row.try_get("created_at")?,
        expires_at: row.try_get("expires_at")?,
    })
}

/// A deleted file counts for as long as a batch has yet to read it.
pub(crate) async fn stored_bytes(db: &mut AnyConnection, now: Time, tenant: &str) -> Result<u64> {
    let sum = sql!(
        "SELECT CAST(COALESCE(SUM(bytes), 0) AS BIGINT) FROM files WHERE tenant = $1 AND (expires_at > $2
         OR id IN (SELECT input_file_id FROM batches WHERE ended_at IS NULL AND status = 'validating'))",
        tenant,
        now,
    );
    Ok(sum.fetch_one(db).await?.try_get::<i64, _>(0)? as u64)
}

impl Write<'_> {
    /// The file starts empty and hidden.
    pub(crate) async fn create_file(&mut self, file: &File) -> Result<()> {
        let insert = sql!(
            "INSERT INTO files VALUES ($1, $2, $3, $4, 0, 0, $5, $6) ON CONFLICT DO NOTHING",
            &*file.id,
            &*file.tenant,
            &*file.purpose,
            &*file.filename,
            file.created_at,
            file.expires_at,
        );
        insert.execute(self.db()).await?;
        Ok(())
    }

    pub(crate) async fn append(&mut self, id: &str, data: &[u8]) -> Result<()> {
        for chunk in data.chunks(CHUNK_BYTES) {
            let insert = "INSERT INTO file_chunks SELECT id, bytes, $2 FROM files WHERE id = $1";
            sql!(insert, id, chunk.to_vec()).execute(self.db()).await?;
            let grow = "UPDATE files SET bytes = bytes + $2 WHERE id = $1";
            sql!(grow, id, chunk.len() as i64).execute(self.db()).await?;
        }
        Ok(())
    }
}

impl Store {
    /// Adds to a file that is being uploaded, which the first call creates. Returns false, and adds nothing, if
    /// the tenant would then hold more than `bound`.
    pub async fn upload(&self, now: Time, file: &File, data: &[u8], bound: u64) -> Result<bool> {
        let mut write = self.write().await?;
        if stored_bytes(write.db(), now, &file.tenant).await? + data.len() as u64 > bound {
            return Ok(false);
        }
        write.create_file(file).await?;
        write.append(&file.id, data).await?;
        // An upload that makes no progress expires.
        let renew = "UPDATE files SET expires_at = $2 WHERE id = $1 AND expires_at > 0";
        sql!(renew, &*file.id, file.expires_at).execute(write.db()).await?;
        write.commit().await?;
        Ok(true)
    }

    /// Shows an uploaded file to its tenant. Returns false if a part of it has expired meanwhile.
    pub async fn complete_file(&self, now: Time, file: &File) -> Result<bool> {
        self.change(sql!(
            "UPDATE files SET is_complete = 1, expires_at = $2 WHERE id = $1 AND bytes = $3 AND expires_at > $4",
            &*file.id,
            file.expires_at,
            file.bytes,
            now,
        ))
        .await
    }

    pub async fn stored_bytes(&self, now: Time, tenant: &str) -> Result<u64> {
        stored_bytes(&mut *self.pool().await?.acquire().await?, now, tenant).await
    }

    pub async fn file(&self, now: Time, tenant: &str, id: &str) -> Result<Option<File>> {
        let find = "SELECT * FROM files WHERE id = $1 AND tenant = $2 AND is_complete = 1 AND expires_at > $3";
        Ok(self.read(sql!(find, id, tenant, now), read).await?.pop())
    }

    pub async fn files(
        &self,
        now: Time,
        tenant: &str,
        purpose: Option<&str>,
        page: &Page<'_>,
    ) -> Result<Vec<File>> {
        let list = AssertSqlSafe(format!(
            "SELECT * FROM files WHERE tenant = $2 AND is_complete = 1 AND expires_at > $3
             AND ($4 = '' OR purpose = $4) {}",
            page.clause()
        ));
        let (after, purpose) = (page.after.unwrap_or_default(), purpose.unwrap_or_default());
        self.read(sql!(list, after, tenant, now, purpose), read).await
    }

    /// Hides the file. Its chunks go at the next sweep.
    pub async fn delete_file(&self, id: &str) -> Result<()> {
        self.change(sql!("UPDATE files SET expires_at = 0 WHERE id = $1", id)).await.map(drop)
    }

    /// The chunk that begins at byte `start`. `None` at the end, or if the file has been swept away.
    pub async fn chunk(&self, id: &str, start: i64) -> Result<Option<Vec<u8>>> {
        let find =
            sql!("SELECT data FROM file_chunks WHERE file_id = $1 AND start = $2", id, start);
        Ok(self.read(find, |row| row.try_get(0)).await?.pop())
    }
}
