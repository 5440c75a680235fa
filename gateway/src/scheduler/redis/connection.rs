//! A connection to a single Redis, to a Sentinel's master, or to a cluster.

use std::sync::Arc;
use std::time::Duration;

use anteroom_config::{Redis, Secret};
use anyhow::{Context, anyhow, ensure};
use redis::aio::MultiplexedConnection;
use redis::cluster::ClusterClient;
use redis::cluster_async::ClusterConnection;
use redis::sentinel::{SentinelClientBuilder, SentinelServerType};
use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, ConnectionInfo, FromRedisValue,
    IntoConnectionInfo, ProtocolVersion, PushInfo, PushKind, RedisResult, ScriptInvocation,
    TlsCertificates, TlsMode,
};

/// For all of connecting: Sentinel, TLS, cluster topology and subscribing.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub enum Connection {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

/// The configuration, checked and with its files read.
pub struct Address {
    config: Redis,
    nodes: Vec<ConnectionInfo>,
    certificates: Option<TlsCertificates>,
}

impl Address {
    pub fn new(config: &Redis) -> anyhow::Result<Self> {
        let sentinels = config.sentinel.iter().flat_map(|sentinel| &sentinel.urls);
        let password =
            config.sentinel.as_ref().map_or(&config.password, |sentinel| &sentinel.password);
        let node = |url: &String| {
            // The library's message might quote a password.
            let info = url
                .as_str()
                .into_connection_info()
                .map_err(|_| anyhow!("redis: a URL is malformed"))?;
            let settings = info.redis_settings().clone().set_protocol(ProtocolVersion::RESP3);
            Ok(info.set_redis_settings(
                password
                    .iter()
                    .fold(settings, |settings, word| settings.set_password(word.expose())),
            ))
        };
        let nodes: Vec<_> = config
            .url
            .iter()
            .chain(config.cluster.iter().flatten())
            .chain(sentinels)
            .map(node)
            .collect::<anyhow::Result<_>>()?;
        let authorities =
            config.ca_file.as_ref().map(std::fs::read).transpose().context("redis.ca_file")?;
        let certificates =
            authorities.map(|pem| TlsCertificates { client_tls: None, root_cert: Some(pem) });
        let address = Self { config: config.clone(), nodes, certificates };
        ensure!(
            address.certificates.is_none() || address.is_tls(),
            "redis.ca_file needs rediss:// URLs"
        );
        Ok(address)
    }

    fn is_tls(&self) -> bool {
        self.nodes.iter().all(|node| matches!(node.addr(), ConnectionAddr::TcpTls { .. }))
    }

    /// Connects, and from then on passes each message on `channel` to `on_message`.
    pub async fn connect(
        &self,
        channel: &str,
        on_message: Arc<dyn Fn(&str) + Send + Sync>,
    ) -> anyhow::Result<Connection> {
        let listener = move |push: PushInfo| {
            if let (PushKind::Message, [_, redis::Value::BulkString(message)]) =
                (push.kind, push.data.as_slice())
            {
                on_message(&String::from_utf8_lossy(message));
            }
            Ok::<(), redis::aio::SendError>(())
        };
        let connect = async {
            if self.config.cluster.is_some() {
                let builder = ClusterClient::builder(self.nodes.clone())
                    .use_protocol(ProtocolVersion::RESP3)
                    .retries(3);
                let builder = self
                    .certificates
                    .iter()
                    .cloned()
                    .fold(builder.push_sender(listener), |builder, certs| builder.certs(certs));
                let mut connection = builder.build()?.get_async_connection().await?;
                connection.subscribe(channel).await?;
                return Ok(Connection::Cluster(connection));
            }
            let settings =
                AsyncConnectionConfig::new().set_push_sender(listener).set_response_timeout(None);
            let mut connection = self
                .master()
                .await?
                .get_multiplexed_async_connection_with_config(&settings)
                .await?;
            connection.subscribe(channel).await?;
            Ok(Connection::Single(connection))
        };
        tokio::time::timeout(CONNECT_TIMEOUT, connect).await.context("connecting timed out")?
    }

    async fn master(&self) -> RedisResult<Client> {
        let first = &self.nodes[0];
        let Some(sentinel) = &self.config.sentinel else {
            return match self.certificates.clone() {
                Some(certificates) => Client::build_with_tls(first.clone(), certificates),
                None => Client::open(first.clone()),
            };
        };
        // A sentinel that hangs would hide the others, so each attempt starts with another.
        let mut addresses: Vec<_> = self.nodes.iter().map(|node| node.addr().clone()).collect();
        addresses.rotate_left(rand::random_range(0..self.nodes.len()));
        let mut builder = SentinelClientBuilder::new(
            addresses,
            sentinel.master.as_str(),
            SentinelServerType::Master,
        )?
        .set_client_to_redis_protocol(ProtocolVersion::RESP3);
        if let Some(password) = self.config.password.as_ref().map(Secret::expose) {
            builder = builder.set_client_to_redis_password(password);
        }
        if let Some(password) = first.redis_settings().password() {
            builder = builder.set_client_to_sentinel_password(password);
        }
        if let Some(user) = first.redis_settings().username() {
            builder =
                builder.set_client_to_sentinel_username(user).set_client_to_redis_username(user);
        }
        if self.is_tls() {
            builder = builder
                .set_client_to_redis_tls_mode(TlsMode::Secure)
                .set_client_to_sentinel_tls_mode(TlsMode::Secure);
        }
        if let Some(certificates) = self.certificates.clone() {
            builder = builder
                .set_client_to_redis_certificates(certificates.clone())
                .set_client_to_sentinel_certificates(certificates);
        }
        builder.build()?.async_get_client().await
    }
}

impl Connection {
    /// One round trip, unless Redis has forgotten the script.
    pub async fn run<T: FromRedisValue>(&self, call: &ScriptInvocation<'_>) -> RedisResult<T> {
        match self.clone() {
            Self::Single(mut connection) => call.invoke_async(&mut connection).await,
            Self::Cluster(mut connection) => call.invoke_async(&mut connection).await,
        }
    }
}
