//! Where the database is, and how the connection to it is secured.

use std::collections::BTreeMap;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use sqlx::any::AnyConnectOptions;

use crate::{Error, Result};

const FILES: [&str; 3] = ["sslrootcert", "sslcert", "sslkey"];
const OTHER_PARAMETERS: [&str; 9] = [
    "sslmode",
    "host",
    "hostaddr",
    "port",
    "dbname",
    "user",
    "password",
    "application_name",
    "options",
];

/// Creates the file if need be, for its owner alone, since it will hold prompts.
pub fn sqlite(path: &Path) -> Result<AnyConnectOptions> {
    let mut options = std::fs::OpenOptions::new();
    let opened = options.append(true).create(true).mode(0o600).open(path);
    let path = (opened.and_then(|_| std::path::absolute(path)))
        .map_err(|error| Error::permanent(error.to_string()))?;
    let path = percent_encode(path.as_os_str().as_encoded_bytes(), NON_ALPHANUMERIC);
    Ok(format!("sqlite:{path}").parse()?)
}

/// Reads the URL as `psql` would. sqlx alone skips a misspelt `sslmode`, logs the values of parameters that it does
/// not know, and checks no certificate under `require`.
pub fn postgres(url: &str) -> Result<AnyConnectOptions> {
    let mut options: AnyConnectOptions = url.parse()?;
    let mut parameters: BTreeMap<_, _> = options.database_url.query_pairs().into_owned().collect();
    let mode = parameters.get("sslmode").map(String::as_str);
    match (parameters.get("sslrootcert").map(String::as_str), mode) {
        (Some("system"), _) => {
            parameters.remove("sslrootcert");
            parameters.insert("sslmode".into(), "verify-full".into());
        }
        (Some(_), Some("require")) => _ = parameters.insert("sslmode".into(), "verify-ca".into()),
        _ => {}
    }
    for (name, value) in &parameters {
        if FILES.contains(&&**name) {
            let unreadable =
                |why| Error::permanent(format!("cannot read its `{name}`, {value}: {why}"));
            std::fs::read(value).map_err(unreadable)?;
        } else if !OTHER_PARAMETERS.contains(&&**name) {
            let known = [&OTHER_PARAMETERS[..], &FILES].concat().join(", ");
            return Err(Error::permanent(format!("its parameter `{name}` is not one of {known}")));
        }
    }
    options.database_url.query_pairs_mut().clear().extend_pairs(parameters);
    Ok(options)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn query(given: &str) -> std::result::Result<String, String> {
        let options =
            postgres(&format!("postgres://a@db/a?{given}")).map_err(|it| it.to_string())?;
        Ok(options.database_url.query().unwrap().to_owned())
    }

    #[test]
    fn a_named_authority_is_checked() {
        let named = query("sslmode=require&sslrootcert=Cargo.toml");
        assert_eq!(named.unwrap(), "sslmode=verify-ca&sslrootcert=Cargo.toml");
        assert_eq!(query("sslrootcert=system").unwrap(), "sslmode=verify-full");
        assert_eq!(query("sslmode=require").unwrap(), "sslmode=require");
    }

    #[test]
    fn a_parameter_that_would_have_no_effect_is_named_without_its_value() {
        assert!(query("sslmod=verify-full").unwrap_err().contains("`sslmod`"));
        assert!(!query("pasword=secret").unwrap_err().contains("secret"));
        assert!(query("sslrootcert=absent.pem").unwrap_err().contains("`sslrootcert`, absent.pem"));
    }
}
