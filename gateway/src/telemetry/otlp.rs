//! The exporter of spans. Its library reads the standard variables, except those for TLS.

use std::time::Duration;

use anyhow::Context;
use opentelemetry_otlp::tonic_types::transport::{Certificate, ClientTlsConfig, Identity};
use opentelemetry_otlp::{
    OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT, SpanExporter, WithHttpConfig, WithTonicConfig,
};

/// The name and value of a setting's variable: that for traces, or else that for all signals.
pub fn variable(setting: &str) -> Option<(String, String)> {
    ["TRACES_", ""].into_iter().find_map(|signal| {
        let name = format!("OTEL_EXPORTER_OTLP_{signal}{setting}");
        let value = std::env::var(&name).ok()?.trim().to_owned();
        (!value.is_empty()).then_some((name, value))
    })
}

fn pem_file(setting: &str) -> anyhow::Result<Option<String>> {
    let Some((name, path)) = variable(setting) else { return Ok(None) };
    let text =
        std::fs::read_to_string(&path).with_context(|| format!("cannot read {name}, {path}"))?;
    anyhow::ensure!(text.contains("-----BEGIN "), "{name}, {path}, is not in PEM format");
    Ok(Some(text))
}

pub fn exporter() -> anyhow::Result<SpanExporter> {
    let authority = pem_file("CERTIFICATE")?;
    let identity = match (pem_file("CLIENT_CERTIFICATE")?, pem_file("CLIENT_KEY")?) {
        (Some(certificate), Some(key)) => Some((certificate, key)),
        (None, None) => None,
        _ => anyhow::bail!("a CLIENT_CERTIFICATE and a CLIENT_KEY must be given together"),
    };
    if variable("PROTOCOL").is_some_and(|(_, it)| it.eq_ignore_ascii_case("grpc")) {
        let builder = SpanExporter::builder().with_tonic();
        if variable("ENDPOINT").is_none_or(|(_, it)| it.starts_with("http://")) {
            return Ok(builder.build()?);
        }
        // Left to itself, the library would trust no authority at all.
        let mut tls = match authority {
            Some(pem) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)),
            None => ClientTlsConfig::new().with_native_roots(),
        };
        if let Some((certificate, key)) = identity {
            tls = tls.identity(Identity::from_pem(certificate, key));
        }
        return Ok(builder.with_tls_config(tls).build()?);
    }
    let timeout = variable("TIMEOUT").and_then(|(_, milliseconds)| milliseconds.parse().ok());
    let mut client = reqwest::blocking::Client::builder()
        .timeout(timeout.map_or(OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT, Duration::from_millis));
    if let Some(pem) = authority {
        client = client.tls_certs_only(reqwest::Certificate::from_pem_bundle(pem.as_bytes())?);
    }
    if let Some((certificate, key)) = identity {
        client = client
            .identity(reqwest::Identity::from_pem(format!("{certificate}\n{key}").as_bytes())?);
    }
    Ok(SpanExporter::builder().with_http().with_http_client(client.build()?).build()?)
}
