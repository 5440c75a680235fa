//! The admin token. It is read at each use, since gateways take up a new one without a restart.

use std::path::PathBuf;

use anteroom_config::Secret;
use anyhow::{Context, ensure};

#[derive(Clone)]
pub struct TokenFile(pub PathBuf);

impl TokenFile {
    pub fn read(&self) -> anyhow::Result<String> {
        let text =
            std::fs::read_to_string(&self.0).with_context(|| self.0.display().to_string())?;
        let token = Secret::within(&text);
        ensure!(!token.is_empty(), "{} is empty", self.0.display());
        Ok(token.to_owned())
    }
}
