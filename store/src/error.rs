//! What went wrong with the store, in words that say what to do.

use sqlx::migrate::MigrateError;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    message: String,
    /// Trying again will not help until an operator has acted.
    pub is_permanent: bool,
}

impl Error {
    pub(crate) fn passing(message: impl Into<String>) -> Self {
        Self { message: message.into(), is_permanent: false }
    }

    pub(crate) fn permanent(message: impl Into<String>) -> Self {
        Self { message: message.into(), is_permanent: true }
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        let said = match &error {
            sqlx::Error::Database(said) => said,
            sqlx::Error::PoolTimedOut => return Self::passing("the database takes no connections"),
            sqlx::Error::Configuration(why) => return Self::permanent(why.to_string()),
            _ => return Self::passing(error.to_string()),
        };
        let (code, message) = (said.code().unwrap_or_default(), said.message());
        // PostgreSQL's codes have five characters. SQLite's are shorter numbers, whose low byte is the kind.
        let sqlite = code.parse::<u32>().ok().filter(|_| code.len() < 5).map(|code| code & 0xff);
        match (sqlite, &*code) {
            (Some(5 | 6), _) | (_, "55P03") => {
                Self::passing(format!("another program has locked the database ({message})"))
            }
            (Some(13), _) | (_, "53100") => {
                Self::passing(format!("the database's disk is full ({message})"))
            }
            (Some(10), _) => {
                Self::passing(format!("the database's disk is full or failing ({message})"))
            }
            (Some(11 | 26), _) => Self::permanent(format!(
                "the file is corrupt, or is no SQLite database; restore a backup ({message})"
            )),
            // The file cannot be opened or written; a wrong user, password or database; no permission.
            (Some(8 | 14), _) | (_, "28000" | "28P01" | "3D000" | "42501") => {
                Self::permanent(message)
            }
            _ => Self::passing(message),
        }
    }
}

impl From<MigrateError> for Error {
    fn from(error: MigrateError) -> Self {
        match error {
            MigrateError::Execute(error) | MigrateError::ExecuteMigration(error, _) => error.into(),
            MigrateError::VersionMissing(version) => Self::permanent(format!(
                "its schema has version {version}, which is newer than this release knows; \
                 run the newer release, or restore a backup from before the upgrade"
            )),
            other => Self::permanent(other.to_string()),
        }
    }
}
