//! Keys that were issued through the admin port. Only their digests are kept.

use anteroom_config::Digest;
use sqlx::Row;
use sqlx::any::AnyRow;

use crate::{Result, Store, Time};

#[derive(Clone, Debug, PartialEq)]
pub struct IssuedKey {
    pub digest: Digest,
    pub tenant: String,
    pub name: String,
    /// The fields of a key in the configuration file, as JSON.
    pub settings: String,
    pub created_at: Time,
    pub expires_at: Option<Time>,
    pub revoked_at: Option<Time>,
    /// Of its latest change.
    pub revision: i64,
}

fn read(row: &AnyRow) -> sqlx::Result<IssuedKey> {
    let digest = row.try_get::<&str, _>(0)?.parse();
    Ok(IssuedKey {
        digest: digest.map_err(|why: &str| sqlx::Error::Decode(why.into()))?,
        tenant: row.try_get(1)?,
        name: row.try_get(2)?,
        settings: row.try_get(3)?,
        created_at: row.try_get(4)?,
        expires_at: row.try_get(5)?,
        revoked_at: row.try_get(6)?,
        revision: row.try_get(7)?,
    })
}

impl Store {
    /// Returns false if the tenant has a key of that name in force. An expired one is revoked.
    pub async fn issue_key(&self, key: &IssuedKey) -> Result<bool> {
        let IssuedKey { digest, tenant, name, settings, created_at, expires_at, .. } = key;
        let mut write = self.write().await?;
        let revoke = sql!(
            "UPDATE issued_keys SET revoked_at = $3, revision = $4
             WHERE tenant = $1 AND name = $2 AND revoked_at IS NULL AND expires_at <= $3",
            &**tenant,
            &**name,
            *created_at,
            write.revision,
        );
        revoke.execute(write.db()).await?;
        let insert = sql!(
            "INSERT INTO issued_keys VALUES ($1, $2, $3, $4, $5, $6, NULL, $7) ON CONFLICT DO NOTHING",
            digest.to_string(),
            &**tenant,
            &**name,
            &**settings,
            *created_at,
            *expires_at,
            write.revision,
        );
        let is_new = insert.execute(write.db()).await?.rows_affected() > 0;
        write.commit().await?;
        Ok(is_new)
    }

    /// Returns the key, unless there is none of that name to revoke.
    pub async fn revoke_key(
        &self,
        now: Time,
        tenant: &str,
        name: &str,
    ) -> Result<Option<IssuedKey>> {
        let mut write = self.write().await?;
        let revoke = sql!(
            "UPDATE issued_keys SET revoked_at = $3, revision = $4
             WHERE tenant = $1 AND name = $2 AND revoked_at IS NULL RETURNING *",
            tenant,
            name,
            now,
            write.revision,
        );
        let key = revoke.fetch_all(write.db()).await?.first().map(read).transpose()?;
        write.commit().await?;
        Ok(key)
    }

    /// The keys that were issued or revoked after `revision`, in that order.
    pub async fn keys(&self, revision: i64) -> Result<Vec<IssuedKey>> {
        let changed = "SELECT * FROM issued_keys WHERE revision > $1 ORDER BY revision";
        self.read(sql!(changed, revision), read).await
    }
}
