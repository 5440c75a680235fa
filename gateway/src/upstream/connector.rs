//! Opens byte streams to backends, over TCP and TLS.

use std::path::Path;
use std::sync::Arc;

use anteroom_config::{BackendUrl, Pool};
use anyhow::{Context, ensure};
use futures_util::future::BoxFuture;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

pub trait Transport: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Transport for T {}

/// Takes a backend's URL and the name that its certificate must have.
pub type Connector = Box<dyn Fn(BackendUrl, String) -> Connecting + Send + Sync>;
type Connecting = BoxFuture<'static, anyhow::Result<Box<dyn Transport>>>;

pub fn over_tcp(pool: &Pool) -> anyhow::Result<Connector> {
    let needs_tls = pool.backends.iter().chain(&pool.dns).any(|url| url.tls);
    let tls = needs_tls.then(|| tls_connector(pool.ca_file.as_deref())).transpose()?;
    Ok(Box::new(move |url, server_name| {
        let tls = tls.clone().filter(|_| url.tls);
        Box::pin(async move {
            let stream = TcpStream::connect((url.host, url.port)).await?;
            stream.set_nodelay(true)?;
            Ok(match tls {
                Some(tls) => Box::new(tls.connect(server_name.try_into()?, stream).await?) as _,
                None => Box::new(stream) as _,
            })
        })
    }))
}

/// Trusts the authorities in `ca_file`, or else the system's.
fn tls_connector(ca_file: Option<&Path>) -> anyhow::Result<TlsConnector> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match ca_file {
        Some(path) => {
            read_certificates(path).with_context(|| format!("ca_file: {}", path.display()))?
        }
        None => rustls_native_certs::load_native_certs().certs,
    });
    ensure!(!roots.is_empty(), "no certificate authority was found; set `ca_file`");
    let builder = ClientConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()?;
    Ok(Arc::new(builder.with_root_certificates(roots).with_no_client_auth()).into())
}

pub fn read_certificates(path: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let found: Vec<_> = CertificateDer::pem_file_iter(path)?.collect::<Result<_, _>>()?;
    ensure!(!found.is_empty(), "it holds no PEM certificate");
    Ok(found)
}
