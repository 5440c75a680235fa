//! A pool's configuration, with its files read and its secrets ready to send.

use anteroom_config::Pool;
use anyhow::Context;
use http::HeaderValue;

use super::connector::{self, Connector};

pub struct Settings {
    pub(super) pool: Pool,
    pub(super) authorization: Option<HeaderValue>,
    pub(super) connector: Connector,
}

impl Settings {
    pub fn new(pool: &Pool) -> anyhow::Result<Self> {
        let context = || format!("pool `{}`", pool.name);
        let connector = connector::over_tcp(pool).with_context(context)?;
        let bearer = pool.api_key.as_ref().map(|key| format!("Bearer {}", key.expose()));
        let mut authorization =
            bearer.map(HeaderValue::try_from).transpose().with_context(context)?;
        authorization.iter_mut().for_each(|value| value.set_sensitive(true));
        Ok(Self { pool: pool.clone(), authorization, connector })
    }

    /// Reaches the backends through `connect`, given each one's host, in place of a socket.
    #[cfg(test)]
    pub fn in_memory(
        pool: &Pool,
        connect: impl Fn(&str) -> anyhow::Result<tokio::io::DuplexStream> + Send + Sync + 'static,
    ) -> Self {
        let connector: Connector = Box::new(move |url, _| {
            let stream = connect(&url.host).map(|stream| Box::new(stream) as _);
            Box::pin(async {
                tokio::task::yield_now().await;
                stream
            })
        });
        Self { pool: pool.clone(), authorization: None, connector }
    }
}
