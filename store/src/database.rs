//! Opening the database, its migrations, and transactions.

use std::path::Path;
use std::time::Duration;

use sqlx::any::{AnyArguments, AnyPoolOptions};
use sqlx::migrate::{Migration, MigrationType, Migrator};
use sqlx::{
    Any, AnyConnection, AnyPool, AssertSqlSafe, ConnectOptions, Executor, Row, SqlSafeStr,
    Transaction,
};
use tokio::sync::{Mutex, MutexGuard, OnceCell};

use crate::report::Turns;
use crate::{Error, Result, location};

/// In order, from version 1. Older gateways run on during an upgrade, so a migration may only add.
const MIGRATIONS: [&str; 1] = [include_str!("../migrations/1.sql")];
const CONNECTIONS: u32 = 8;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const TIMEOUT: Duration = Duration::from_secs(20);
/// Keeps a gateway that hangs in a transaction from stopping the other gateways' writes for long.
const POSTGRES_SETTINGS: &str = "SET idle_in_transaction_session_timeout = '5s'; \
    SET lock_timeout = '8s'; SET statement_timeout = '20s'; SET client_min_messages = warning";
/// The most rows in one `INSERT`.
const ROWS_PER_STATEMENT: usize = 64;

pub(crate) type Statement = sqlx::query::Query<'static, Any, AnyArguments>;

pub struct Store {
    pool: AnyPool,
    pub(crate) is_sqlite: bool,
    migrated: OnceCell<()>,
    /// SQLite's own waiting for its lock is not first come, first served, so writers queue here.
    turn: Mutex<()>,
    pub(crate) reports: Turns,
    /// This process's row in `gateways`.
    pub(crate) gateway: i64,
}

/// A transaction, beside which no other writes.
pub(crate) struct Write<'a> {
    transaction: Transaction<'static, Any>,
    pub revision: i64,
    _turn: MutexGuard<'a, ()>,
}

impl Write<'_> {
    pub fn db(&mut self) -> &mut AnyConnection {
        &mut self.transaction
    }

    pub async fn commit(self) -> Result<()> {
        Ok(self.transaction.commit().await?)
    }

    /// Runs `head VALUES ... tail` over all rows. `bind` adds one row's `columns` values.
    pub async fn insert<T>(
        &mut self,
        (head, columns, tail): (&str, usize, &str),
        mut rows: &[T],
        bind: impl Fn(Statement, &T) -> Statement,
    ) -> Result<()> {
        while !rows.is_empty() {
            // Powers of two, so that a few prepared statements serve for any number of rows.
            let (these, rest) = rows.split_at(1 << rows.len().min(ROWS_PER_STATEMENT).ilog2());
            let tuple = |row: usize| {
                let places = (1..=columns).map(|column| format!("${}", row * columns + column));
                format!("({})", places.collect::<Vec<_>>().join(","))
            };
            let values = (0..these.len()).map(tuple).collect::<Vec<_>>().join(",");
            let statement = sql!(AssertSqlSafe(format!("{head} VALUES {values} {tail}")));
            these.iter().fold(statement, &bind).execute(self.db()).await?;
            rows = rest;
        }
        Ok(())
    }
}

/// Bounds the wait for a database that has stopped answering.
pub async fn timed<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let late = || Error::passing(format!("the database gave no answer in {TIMEOUT:?}"));
    tokio::time::timeout(TIMEOUT, work).await.unwrap_or_else(|_| Err(late()))
}

impl Store {
    /// Connects only when it is first used.
    pub fn new(config: &anteroom_config::Store) -> Result<Self> {
        sqlx::any::install_default_drivers();
        let options = match &config.url {
            Some(url) => location::postgres(url.expose())?,
            None => location::sqlite(config.path.as_deref().unwrap_or(Path::new("")))?,
        };
        let is_sqlite = config.url.is_none();
        let pool = AnyPoolOptions::new()
            .max_connections(CONNECTIONS)
            .acquire_timeout(CONNECT_TIMEOUT)
            .acquire_slow_threshold(CONNECT_TIMEOUT)
            .after_connect(move |connection, _| {
                Box::pin(async move {
                    if !is_sqlite {
                        connection.execute(POSTGRES_SETTINGS).await?;
                    }
                    Ok(())
                })
            })
            .connect_lazy_with(options.disable_statement_logging());
        Ok(Self {
            pool,
            is_sqlite,
            migrated: OnceCell::new(),
            turn: Mutex::new(()),
            reports: Turns::default(),
            gateway: rand::random_range(1..i64::MAX),
        })
    }

    /// Connects, and brings the schema up to date. Every other method does this too, the first time.
    pub async fn open(&self) -> Result<()> {
        self.pool().await.map(drop)
    }

    /// Closes the connections, which leaves a SQLite database whole in its one file.
    pub async fn close(&self) {
        self.pool.close().await;
    }

    pub(crate) async fn pool(&self) -> Result<&AnyPool> {
        self.migrated.get_or_try_init(|| Box::pin(self.migrate())).await?;
        Ok(&self.pool)
    }

    async fn migrate(&self) -> Result<()> {
        let migrations = MIGRATIONS.into_iter().zip(1..).map(|(text, version)| {
            Migration::new(version, "".into(), MigrationType::Simple, text.into_sql_str(), false)
        });
        let mut migrator = Migrator::with_migrations(migrations.collect());
        migrator.dangerous_set_table_name("migrations");
        // Kept out of the pool, since a migration that fails leaves its lock with the connection.
        let mut connection = self.pool.acquire().await?.detach();
        if self.is_sqlite {
            connection.execute("PRAGMA journal_mode = WAL").await?;
        }
        Ok(migrator.run_direct(None, &mut connection, false).await?)
    }

    pub(crate) async fn write(&self) -> Result<Write<'_>> {
        let (pool, turn) = (self.pool().await?, self.turn.lock().await);
        let mut transaction = pool.begin().await?;
        let raise = sql!("UPDATE revision SET value = value + 1 RETURNING value");
        let rows = raise.fetch_all(&mut *transaction).await?;
        let revision = rows.first().ok_or(sqlx::Error::RowNotFound)?.try_get(0)?;
        Ok(Write { transaction, revision, _turn: turn })
    }

    /// Runs one statement as a transaction. Returns whether it changed a row.
    pub(crate) async fn change(&self, statement: Statement) -> Result<bool> {
        let mut write = self.write().await?;
        let has_changed = statement.execute(write.db()).await?.rows_affected() > 0;
        write.commit().await?;
        Ok(has_changed)
    }

    pub(crate) async fn read<T>(
        &self,
        statement: Statement,
        convert: impl Fn(&sqlx::any::AnyRow) -> sqlx::Result<T>,
    ) -> Result<Vec<T>> {
        let rows = statement.fetch_all(self.pool().await?).await?;
        Ok(rows.iter().map(convert).collect::<sqlx::Result<_>>()?)
    }
}
