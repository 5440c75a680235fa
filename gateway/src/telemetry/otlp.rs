//! The exporter of spans. Its library reads the standard variables, except those that are read here.

use std::time::Duration;

use anyhow::Context;
use opentelemetry_otlp::tonic_types::transport::{Certificate, ClientTlsConfig, Identity};
use opentelemetry_otlp::{
    OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT, SpanExporter, WithExportConfig, WithHttpConfig,
    WithTonicConfig,
};

/// Stands for a timeout of 0, which means no limit. The library would take that as no time.
const LONGEST_EXPORT: Duration = Duration::from_secs(3600);

/// The name and value of a setting's variable: that for traces, or else that for all signals.
pub fn variable(setting: &str) -> Option<(String, String)> {
    ["TRACES_", ""].into_iter().find_map(|signal| {
        let name = format!("OTEL_EXPORTER_OTLP_{signal}{setting}");
        let value = std::env::var(&name).ok()?.trim().to_owned();
        (!value.is_empty()).then_some((name, value))
    })
}

fn is_set_to(setting: &str, value: &str) -> bool {
    variable(setting).is_some_and(|(_, it)| it.eq_ignore_ascii_case(value))
}

/// For gRPC, where an endpoint may be a Unix socket, or have no scheme.
fn uses_tls(endpoint: &str) -> bool {
    match endpoint.split_once(":/") {
        Some((scheme, _)) => scheme.eq_ignore_ascii_case("https"),
        None => !endpoint.starts_with("unix:") && !is_set_to("INSECURE", "true"),
    }
}

fn pem_file(setting: &str, label: &str) -> anyhow::Result<Option<String>> {
    let Some((name, path)) = variable(setting) else { return Ok(None) };
    let text =
        std::fs::read_to_string(&path).with_context(|| format!("cannot read {name}, {path}"))?;
    anyhow::ensure!(
        text.contains(&format!("{label}-----")),
        "{name}, {path}, holds no {label} in PEM format"
    );
    Ok(Some(text))
}

pub fn exporter() -> anyhow::Result<SpanExporter> {
    let authority = pem_file("CERTIFICATE", "CERTIFICATE")?;
    let identity = match (
        pem_file("CLIENT_CERTIFICATE", "CERTIFICATE")?,
        pem_file("CLIENT_KEY", "PRIVATE KEY")?,
    ) {
        (Some(certificate), Some(key)) => Some((certificate, key)),
        (None, None) => None,
        _ => anyhow::bail!("a CLIENT_CERTIFICATE and a CLIENT_KEY must be given together"),
    };
    let timeout = match variable("TIMEOUT").and_then(|(_, milliseconds)| milliseconds.parse().ok())
    {
        None => OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT,
        Some(0) => LONGEST_EXPORT,
        Some(milliseconds) => Duration::from_millis(milliseconds),
    };
    if is_set_to("PROTOCOL", "grpc") {
        let builder = SpanExporter::builder().with_tonic().with_timeout(timeout);
        if variable("ENDPOINT").is_none_or(|(_, it)| !uses_tls(&it)) {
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
    let mut client = reqwest::blocking::Client::builder().timeout(timeout);
    if let Some(pem) = authority {
        client = client.tls_certs_only(reqwest::Certificate::from_pem_bundle(pem.as_bytes())?);
    }
    if let Some((certificate, key)) = identity {
        client = client
            .identity(reqwest::Identity::from_pem(format!("{certificate}\n{key}").as_bytes())?);
    }
    Ok(SpanExporter::builder()
        .with_http()
        .with_timeout(timeout)
        .with_http_client(client.build()?)
        .build()?)
}

#[cfg(test)]
mod tests {
    #[test]
    fn grpc_is_encrypted_unless_its_endpoint_says_otherwise() {
        assert!(["https://a:4317", "a:4317"].into_iter().all(super::uses_tls));
        assert!(!["http://a:4317", "unix:///run/a", "unix:a"].into_iter().any(super::uses_tls));
    }
}
