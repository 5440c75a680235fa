//! Starts the controller's tasks and its two ports.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use arc_swap::ArcSwapOption;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;

use crate::autoscale::{self, OwnGateways};
use crate::cluster::certificate::{self, Source};
use crate::cluster::lease::Candidate;
use crate::cluster::{Ledgers, dcgm, policies, spend, tenancy, watch};
use crate::inventory::Kind;
use crate::state::{Controller, View};
use crate::token::TokenFile;
use crate::{admin, fetch, webhook};

const MAX_CONNECTIONS: usize = 4096;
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
    /// A certificate and its key. With none, it issues its own for these settings.
    pub tls: Option<(PathBuf, PathBuf)>,
    pub service: String,
    pub webhook_configuration: String,
    pub rotation: Duration,
    pub gateways: Option<OwnGateways>,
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
            let address = Some(webhook_listen.ip())
                .filter(|address| !address.is_unspecified())
                .map(|address| address.to_string());
            let names = address
                .into_iter()
                .chain([format!("{}.{namespace}.svc", options.service)])
                .collect();
            Source::Own {
                names,
                configuration: options.webhook_configuration.clone(),
                rotation: options.rotation,
            }
        }
    };
    let bind = async |address: SocketAddr| {
        TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))
    };
    let (reviews, admin) = (bind(*webhook_listen).await?, bind(*admin_listen).await?);
    let (listen, admin_address) = (reviews.local_addr()?, admin.local_addr()?);
    let mut terminate = signal(SignalKind::terminate())?;
    let client =
        kube::Client::try_default().await.context("no cluster was found; set KUBECONFIG")?;
    let awaited = [policies::AWAITED, spend::AWAITED, certificate::AWAITED]
        .into_iter()
        .chain(Kind::ALL.map(|kind| kind.1))
        .collect();
    let controller = Arc::new(Controller {
        ledgers: Ledgers::new(&client, namespace),
        namespace: namespace.clone(),
        client,
        http: fetch::client()?,
        gateways: options.gateways.clone(),
        promises: Default::default(),
        leads_until: None.into(),
        view: View { awaited, ..View::default() }.into(),
        observer: Default::default(),
        last_contact: Instant::now().into(),
        last_watch_error: None.into(),
    });

    let tls = Arc::new(ArcSwapOption::empty());
    tokio::spawn(certificate::keep(controller.clone(), source, tls.clone()));
    tokio::spawn(policies::keep(controller.clone()));
    tokio::spawn(watch::keep_inventory(controller.clone()));
    tokio::spawn(spend::keep(controller.clone()));
    tokio::spawn(tenancy::keep(controller.clone()));
    tokio::spawn(dcgm::keep(controller.clone()));
    tokio::spawn(autoscale::keep(controller.clone()));
    let router = admin::router(
        controller.clone(),
        options.admin_token.clone(),
        admin_listen.ip().is_loopback(),
    );
    tokio::spawn(axum::serve(admin, router).into_future());
    let mut candidate = Candidate::new(controller.clone());
    let work = async {
        // With no policy read yet, every answer would be a yes.
        while !controller.is_ready() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        tracing::info!(%listen, admin = %admin_address, "ready");
        tokio::spawn(serve_reviews(reviews, webhook::router(controller), tls));
        candidate.stand().await;
    };
    tokio::select! {
        () = work => {}
        _ = terminate.recv() => {}
    }
    let _ =
        tokio::join!(tokio::time::timeout(DRAIN, candidate.resign()), tokio::time::sleep(DRAIN));
    Ok(())
}

async fn serve_reviews(
    mut listener: TcpListener,
    router: axum::Router,
    tls: Arc<ArcSwapOption<rustls::ServerConfig>>,
) {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(place) = places.clone().acquire_owned().await {
        let (stream, _) = axum::serve::Listener::accept(&mut listener).await;
        let (config, service) = (tls.load_full(), TowerToHyperService::new(router.clone()));
        tokio::spawn(async move {
            let _place = place;
            stream.set_nodelay(true).ok()?;
            let stream =
                tokio::time::timeout(HANDSHAKE_TIMEOUT, TlsAcceptor::from(config?).accept(stream))
                    .await
                    .ok()?
                    .ok()?;
            let mut builder = hyper::server::conn::http1::Builder::new();
            builder
                .timer(TokioTimer::new())
                .header_read_timeout(IDLE_TIMEOUT)
                .serve_connection(TokioIo::new(stream), service)
                .await
                .ok()
        });
    }
}
