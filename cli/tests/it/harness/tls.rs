//! Serves routes over TLS on loopback, for the API server to call.

use base64::prelude::{BASE64_STANDARD, Engine};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs::default_provider;

/// Returns the port, and the certificate as a `caBundle`.
pub async fn serve_tls(routes: axum::Router) -> (u16, String) {
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let key = identity.signing_key.serialize_der().try_into().unwrap();
    let config = ServerConfig::builder_with_provider(default_provider().into());
    let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let config = config.with_single_cert(vec![identity.cert.der().clone()], key).unwrap();
    let acceptor = TlsAcceptor::from(std::sync::Arc::new(config));
    let plain = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let secure = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (inner, port) = (plain.local_addr().unwrap(), secure.local_addr().unwrap().port());
    tokio::spawn(axum::serve(plain, routes).into_future());
    tokio::spawn(async move {
        while let Ok((client, _)) = secure.accept().await {
            let handshake = acceptor.accept(client);
            tokio::spawn(async move {
                let mut server = tokio::net::TcpStream::connect(inner).await?;
                tokio::io::copy_bidirectional(&mut handshake.await?, &mut server).await
            });
        }
    });
    (port, BASE64_STANDARD.encode(identity.cert.pem()))
}
