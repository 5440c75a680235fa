//! Starts the controller's tasks and its two ports.

mod admin;
mod inventory;
mod metrics;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use arc_swap::ArcSwapOption;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use ipnet::IpNet;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;
use tokio_rustls::TlsAcceptor;

use crate::autoscale::{self, OwnGateways};
use crate::kube::address::AddressRule;
use crate::kube::certificate::{self, Source};
use crate::kube::fetch::Fetcher;
use crate::kube::leader::LeaderElector;
use crate::kube::{Cluster, TokenFile, dcgm, policies, registration, spend, tenancy, watch};
use crate::queue;
use crate::webhook::{self, DecisionLog};

const MAX_CONNECTIONS: usize = 4096;
/// Beyond these the oldest makes way, so that idle sockets shut out no probe and leave the webhook its descriptors.
const MAX_ADMIN_CONNECTIONS: usize = 128;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than the API server keeps a connection idle, so that it is the one to close.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// Reviews are still answered for this long after SIGTERM, while the Service stops sending them.
const DRAIN: Duration = Duration::from_secs(3);

pub struct Options {
    pub namespace: String,
    pub webhook_listen: SocketAddr,
    pub admin_listen: SocketAddr,
    pub admin_token: Option<TokenFile>,
    pub has_public_metrics: bool,
    /// A certificate and its key. With none, a self-signed one is made from the next three fields.
    pub tls: Option<(PathBuf, PathBuf)>,
    pub service: String,
    pub webhook_configuration: String,
    pub rotation: Duration,
    pub gateways: Option<OwnGateways>,
    /// Where the gateways that an autoscaler names may be; anywhere but on loopback if empty.
    pub gateway_networks: Vec<IpNet>,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let Options { namespace, webhook_listen, admin_listen, .. } = &options;
    let source = match options.tls.clone() {
        Some((cert, key)) => {
            let (chain, secret) = certificate::read_files(&cert, &key)?;
            certificate::server_config(&chain, &secret)
                .context("--tls-cert and --tls-key must be a PEM certificate and its key")?;
            Source::Files { cert, key }
        }
        None => {
            let address = Some(webhook_listen.ip()).filter(|address| !address.is_unspecified());
            let mut names = Vec::from_iter(address.map(|address| address.to_string()));
            names.push(format!("{}.{namespace}.svc", options.service));
            let configuration = options.webhook_configuration.clone();
            Source::SelfSigned { names, configuration, rotation: options.rotation }
        }
    };
    let bind = async |address: SocketAddr| {
        TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))
    };
    let (reviews, admin) = (bind(*webhook_listen).await?, bind(*admin_listen).await?);
    let (listen, admin_address) = (reviews.local_addr()?, admin.local_addr()?);
    let mut terminate = signal(SignalKind::terminate())?;
    let cluster = Arc::new(Cluster::connect(namespace).await?);
    let log = Arc::new(DecisionLog::default());

    let tls = Arc::new(ArcSwapOption::empty());
    tokio::spawn(certificate::run(cluster.clone(), source, tls.clone()));
    tokio::spawn(policies::run(cluster.clone()));
    tokio::spawn(watch::sync_inventory(cluster.clone()));
    tokio::spawn(spend::run(cluster.clone()));
    tokio::spawn(tenancy::run(cluster.clone()));
    tokio::spawn(registration::run(cluster.clone(), options.webhook_configuration.clone()));
    tokio::spawn(queue::run(cluster.clone()));
    tokio::spawn(dcgm::run(cluster.clone()));
    let is_loopback = admin_listen.ip().is_loopback();
    // A controller that listens on loopback is being run beside its gateways, as in development.
    let networks = options.gateway_networks.clone();
    let fetcher = Fetcher::new(AddressRule { networks, allows_loopback: is_loopback })?;
    tokio::spawn(autoscale::run(cluster.clone(), options.gateways.clone(), fetcher));
    let router = admin::router(
        cluster.clone(),
        log.clone(),
        options.admin_token,
        is_loopback,
        options.has_public_metrics,
    );
    tokio::spawn(serve_admin(admin, router));
    let mut elector = LeaderElector::new(cluster.clone());
    let work = async {
        // Before the policies are read, every pod would be allowed.
        while !cluster.is_ready() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        tracing::info!(%listen, admin = %admin_address, "ready");
        tokio::spawn(serve_reviews(reviews, webhook::router(cluster, log.clone()), tls));
        elector.run().await;
    };
    tokio::select! {
        () = work => {}
        _ = terminate.recv() => {}
    }
    let _ = tokio::join!(tokio::time::timeout(DRAIN, elector.release()), tokio::time::sleep(DRAIN));
    log.close();
    Ok(())
}

fn http() -> hyper::server::conn::http1::Builder {
    let mut builder = hyper::server::conn::http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT);
    builder
}

async fn serve_admin(mut listener: TcpListener, router: axum::Router) {
    let mut connections = VecDeque::<JoinHandle<_>>::new();
    loop {
        let (stream, _) = axum::serve::Listener::accept(&mut listener).await;
        connections.retain(|task| !task.is_finished());
        if connections.len() >= MAX_ADMIN_CONNECTIONS {
            connections.pop_front().iter().for_each(JoinHandle::abort);
        }
        let service = TowerToHyperService::new(router.clone());
        connections.push_back(tokio::spawn(http().serve_connection(TokioIo::new(stream), service)));
    }
}

async fn serve_reviews(
    mut listener: TcpListener,
    router: axum::Router,
    tls: Arc<ArcSwapOption<rustls::ServerConfig>>,
) {
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(permit) = permits.clone().acquire_owned().await {
        let (stream, _) = axum::serve::Listener::accept(&mut listener).await;
        let (config, service) = (tls.load_full(), TowerToHyperService::new(router.clone()));
        tokio::spawn(async move {
            let _permit = permit;
            stream.set_nodelay(true).ok()?;
            let handshake = TlsAcceptor::from(config?).accept(stream);
            let stream = tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake).await.ok()?.ok()?;
            http().serve_connection(TokioIo::new(stream), service).await.ok()
        });
    }
}
