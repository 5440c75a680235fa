//! The process: its listeners, its threads and its signals.
//!
//! pingora owns the listening sockets and the threads that serve them: `threads` for clients
//! and one for the admin port. One more thread runs timers and probes, and another reloads.

mod accounts;
mod admin;
mod connection;
mod gateway;
mod limits;
mod linger;
mod reload;
mod shutdown;
mod storage;
mod tls;
mod watchdog;

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anteroom_config::Config;
use anyhow::Context;
use pingora_core::apps::ServerApp;
use pingora_core::listeners::ListenerConfig;
use pingora_core::protocols::l4::stream::L4BufferSettings;
use pingora_core::server::configuration::{Opt, ServerConf};
use pingora_core::server::{RunArgs, Server};
use pingora_core::services::listening::Service;

use self::connection::{AdminPort, ClientPort};
use self::gateway::Gateway;
pub use self::gateway::verify;
use self::limits::{Connections, ProcessLimits};
use self::shutdown::Phase;

const DEFAULT_ADMIN: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 9090);

pub struct Launch {
    pub config: Config,
    /// The file to reload it from.
    pub path: Option<PathBuf>,
    /// Takes the listeners over from a running gateway.
    pub upgrade: bool,
    /// A folder to remove when a signal ends the process.
    pub scratch: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug)]
pub struct Addresses {
    pub listen: SocketAddr,
    pub admin: Option<SocketAddr>,
}

/// Runs the gateway until a signal ends the process. `on_ready` is called once it is ready.
pub fn serve(
    launch: Launch,
    on_ready: impl FnOnce(Addresses) + Send + 'static,
) -> anyhow::Result<()> {
    let Launch { config, path, upgrade, scratch } = launch;
    anyhow::ensure!(
        !upgrade || config.upgrade_socket.is_some(),
        "--upgrade needs `upgrade_socket` in the configuration"
    );
    let addresses = choose_addresses(&config, upgrade)?;
    let threads = config.threads.map(|threads| threads.get().into());
    let threads = threads
        .unwrap_or_else(|| std::thread::available_parallelism().map_or(1, NonZeroUsize::get));
    let settings = ServerConf {
        // With one thread there is nothing to steal, and the plainer runtime is cheaper.
        work_stealing: threads > 1,
        // `shutdown` ends the process when it has drained, which pingora cannot tell.
        grace_period_seconds: Some(u32::MAX.into()),
        upgrade_sock: config.upgrade_socket.clone().unwrap_or_default().display().to_string(),
        upgrade_sock_connect_accept_max_retries: Some(30),
        ..ServerConf::default()
    };

    let background = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .thread_name("background")
        .enable_all()
        .build()?;
    let entered = background.enter();
    let limits = ProcessLimits::read(threads);
    let gateway = Arc::new(Gateway::new(config, limits)?);
    let mut server = Server::new_with_opt_and_conf(Opt { upgrade, ..Opt::default() }, settings);
    let shutdown_signal =
        Box::new(shutdown::listen(gateway.clone(), server.watch_execution_phase(), scratch)?);
    // Reloads get a thread of their own: a large file takes seconds, and the allocator keeps its memory
    // for the thread that freed it.
    let (reloads, runtime) = (reload::watch(gateway.clone(), path)?, background.handle().clone());
    std::thread::Builder::new().name("reload".into()).spawn(move || runtime.block_on(reloads))?;
    background.spawn(sample_each_second(gateway.clone()));
    drop(entered);

    if upgrade {
        // Requests arrive as soon as the listeners do, so backends must be known by then.
        background.block_on(gateway.warmed_up());
        tracing::info!("waiting for the listeners; send SIGQUIT to the running gateway");
    }
    server.bootstrap();
    server.add_service(service("clients", addresses.listen, threads, ClientPort(gateway.clone())));
    if let Some(address) = addresses.admin {
        server.add_service(service(
            "admin",
            address,
            1,
            AdminPort(
                admin::router(gateway.clone(), address),
                Connections::new(limits.admin_connections),
            ),
        ));
    }
    background.spawn(async move {
        gateway.warmed_up().await;
        for address in addresses.admin.into_iter().chain([addresses.listen]) {
            accepting(address).await;
        }
        gateway.process.advance(Phase::Serving);
        gateway.storage.iter().for_each(|storage| storage.start_batches());
        let admin = addresses.admin.map(|address| address.to_string());
        tracing::info!(listen = %addresses.listen, admin, max_connections = limits.connections.min(gateway.frontend.routing().config.http.max_connections as usize), "ready");
        on_ready(addresses);
    });
    server.run(RunArgs { shutdown_signal });
    Ok(())
}

async fn sample_each_second(gateway: Arc<Gateway>) {
    let second = Duration::from_secs(1);
    let mut ticks = tokio::time::interval_at(tokio::time::Instant::now() + second, second);
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        gateway.telemetry.sample(gateway.scheduler.uptime(), gateway.scheduler.signals());
    }
}

fn service<A: ServerApp>(name: &str, address: SocketAddr, threads: usize, app: A) -> Service<A> {
    let mut service = Service::new(name.to_owned(), app);
    // hyper has buffers of its own.
    service.add_listener(
        ListenerConfig::tcp(address.to_string()).l4_buffer(L4BufferSettings::unbuffered()),
    );
    service.threads = Some(threads);
    service
}

/// Tries each address first: pingora would retry a busy one for half a minute and then carry
/// on without it. This also turns port 0 into a real port.
fn choose_addresses(config: &Config, upgrade: bool) -> anyhow::Result<Addresses> {
    if upgrade {
        return Ok(Addresses {
            listen: config.listen,
            admin: Some(config.admin.listen.unwrap_or(DEFAULT_ADMIN)),
        });
    }
    let bind =
        |address| TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"));
    let clients = bind(config.listen)?;
    let admin = match config.admin.listen {
        Some(address) => Some(bind(address)?),
        None => bind(DEFAULT_ADMIN)
            .map_err(|error| tracing::warn!("no admin port: {error:#}; set `admin.listen`"))
            .ok(),
    };
    Ok(Addresses {
        listen: clients.local_addr()?,
        admin: admin.map(|admin| admin.local_addr()).transpose()?,
    })
}

/// Resolves when the listener accepts connections.
async fn accepting(mut address: SocketAddr) {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() {
            Ipv4Addr::LOCALHOST.into()
        } else {
            Ipv6Addr::LOCALHOST.into()
        });
    }
    while tokio::net::TcpStream::connect(address).await.is_err() {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}
