//! Issued keys, and single sign-on.

use std::sync::{Arc, Mutex};

use axum::routing::get;
use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use reqwest::Method;

use crate::harness::*;

#[tokio::test]
async fn an_issued_key_keeps_its_limits_through_a_reload_and_ends_when_it_is_revoked() {
    let (database, mut backend) = (Database::sqlite(), Backend::start().await);
    let patch = json!({"pools": {"models": ["m", "n"], "max_concurrency_per_backend": 1}});
    let gateway = Gateway::start(&database.config(&backend.url, patch)).await;
    let create = "keys create --tenant a --name c/i --models m --class batch --expires 730d \
        --requests-per-minute 1 --burst-requests 2 --budget-tokens 1000/month --json";
    let created: Value = gateway.command(create).unwrap().parse().unwrap();
    let key = &created["key"].as_str().unwrap()["sk-".len()..];
    assert!(gateway.command(create).unwrap_err().contains("already has a key"));
    let other = gateway.post(key, CHAT, &merged(chat(), json!({"model": "n"})));
    assert_eq!(refusal(other).await, "403 model_not_allowed");
    let reply = gateway.round_trip(&mut backend, key).await;
    let line = gateway.logged(&header(&reply, "x-request-id")).await;
    assert_eq!([&line["tenant"], &line["key"], &line["class"]], ["a", "c/i", "batch"]);

    let (_running, call) = (gateway.ask("a", &chat()), backend.next().await);
    let waiting = gateway.queue(gateway.post(key, CHAT, &chat())).await;
    gateway.process.signal("HUP");
    gateway.process.stderr.containing("reloaded").await;
    assert_eq!(refusal(gateway.post(key, CHAT, &chat())).await, "429 rate_limit_requests");
    assert!(!waiting.is_finished());
    gateway.command("keys revoke --tenant a --name c/i").unwrap();
    assert_eq!(error(waiting.await.unwrap()).await, "401 invalid_api_key");
    assert_eq!(refusal(gateway.post(key, CHAT, &chat())).await, "401 invalid_api_key");
    call.ok();

    let again = gateway.issue(json!({"tenant": "a", "name": "c/i"})).await;
    gateway.round_trip(&mut backend, &again).await;
    let listed = gateway.admin_json("/keys").await["data"].take();
    assert_eq!([&listed[0]["status"], &listed[1]["status"]], ["revoked", "active"]);
    assert!(
        gateway.command("keys list").unwrap().contains(listed[0]["revoked_at"].as_str().unwrap())
    );
    let logs = gateway.process.stderr.clone();
    gateway.stop().await;
    let stored = String::from_utf8_lossy(&std::fs::read(database.file()).unwrap()).into_owned();
    assert!(stored.contains("c/i"));
    assert!(![stored, listed.to_string(), logs.all().concat()].concat().contains(key));
}

#[tokio::test]
async fn keys_need_the_admin_token_even_on_loopback_and_a_bad_one_is_explained() {
    let (database, url) = (Database::sqlite(), answering().await);
    let open = json!({"admin": {"token": null}, "anonymous": true, "tenants": [{"name": "a"}]});
    let (gateway, open) = (
        Gateway::start(&database.config(&url, json!({}))).await,
        Gateway::start(&database.config(&url, open)).await,
    );
    assert!(open.command("keys list").unwrap_err().contains("always needs a token"));
    assert_eq!(gateway.admin("/keys").await.status(), 401);
    let mistakes = [
        (json!({"tenant": "z"}), 400, "tenant"),
        (json!({"name": "a"}), 409, "already"),
        (json!({"name": "\u{0}"}), 400, "name"),
        (json!({"name": "(other)"}), 400, "reserved"),
        (json!({"name": "jwt:ann"}), 400, "reserved"),
        (json!({"expires": "1d"}), 400, "pool, expires_at, expires_in"),
        (json!({"expires_in": "1mth"}), 400, "30d"),
        (json!({"class": "gold"}), 400, "class"),
        (json!({"models": ["z"]}), 400, "models[0]"),
        (json!({"limits": {"rpm": 1}}), 400, "rpm"),
        (json!({"file": "key"}), 400, "makes the secret"),
        (json!({"expires_at": "2020-01-01"}), 400, "expired"),
    ];
    for (patch, status, word) in mistakes {
        let fields = merged(json!({"tenant": "a", "name": "new"}), patch);
        let reply = gateway.as_admin(Method::POST, "/keys").json(&fields).send().await.unwrap();
        assert_eq!(reply.status(), status, "{fields}");
        assert!(reply.text().await.unwrap().contains(word), "{fields}");
    }
    // An expired key must not pass as anonymous.
    let brief = gateway.issue(json!({"tenant": "a", "name": "brief", "expires_in": "1s"})).await;
    let status = async || open.look(&brief, "/v1/models").send().await.unwrap().status();
    eventually("it to expire", async || (status().await == 401).then_some(())).await;
    gateway.issue(json!({"tenant": "a", "name": "brief"})).await;
}

/// An OpenID provider on loopback.
struct Provider {
    issuer: String,
    published: Arc<Mutex<Vec<Jwk>>>,
}

struct Signer(Header, EncodingKey);

impl Signer {
    fn new(id: &str) -> Self {
        let pair = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        let key = EncodingKey::from_ec_der(&pair.serialize_der());
        let mut header = Header::new(Algorithm::ES256);
        header.kid = Some(id.to_owned());
        Self(header, key)
    }
}

impl Provider {
    async fn start() -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let issuer = format!("http://{}/realm", listener.local_addr().unwrap());
        let discovery = json!({"issuer": issuer, "jwks_uri": format!("{issuer}/keys")});
        let published = Arc::<Mutex<Vec<Jwk>>>::default();
        let keys = published.clone();
        let routes = axum::Router::new()
            .route("/realm/.well-known/openid-configuration", get(axum::Json(discovery)))
            .route(
                "/realm/keys",
                get(async move || axum::Json(json!({"keys": *keys.lock().unwrap()}))),
            );
        tokio::spawn(axum::serve(listener, routes).into_future());
        Self { issuer, published }
    }

    fn publish(&self, Signer(header, key): &Signer) {
        let mut jwk = Jwk::from_encoding_key(key, header.alg).unwrap();
        jwk.common.key_id = header.kid.clone();
        *self.published.lock().unwrap() = vec![jwk];
    }

    /// A patch that accepts its tokens.
    fn patch(&self, jwt: Value) -> Value {
        let base =
            json!({"issuer": self.issuer, "audience": "anteroom", "tenant_claim": "access.groups"});
        json!({"jwt": merged(base, jwt)})
    }

    async fn gateway(&self, jwt: Value) -> Gateway {
        Gateway::start(&config(&answering().await, self.patch(jwt))).await
    }

    /// Sends a chat with a token. Returns its `tenant/key` in the log, or else its status and message.
    async fn ask(&self, gateway: &Gateway, Signer(head, key): &Signer, patch: Value) -> String {
        let claims = json!({
            "iss": self.issuer, "aud": ["other", "anteroom"], "sub": "ann", "exp": anteroom_store::now() + 600,
            "access": {"groups": ["staff", "b", "a"]},
        });
        let token = jsonwebtoken::encode(head, &merged(claims, patch), key).unwrap();
        let request = gateway.http.post(format!("http://{}{CHAT}", gateway.address));
        let reply = request.bearer_auth(token).json(&chat()).send().await.unwrap();
        if reply.status() != 200 {
            return format!("{} {}", reply.status().as_u16(), reply.text().await.unwrap());
        }
        let line = gateway.logged(&header(&reply, "x-request-id")).await;
        format!("{}/{}", line["tenant"].as_str().unwrap(), line["key"].as_str().unwrap())
    }
}

#[tokio::test]
async fn a_token_is_checked_in_every_part_and_keys_rotate() {
    let (provider, old, new) = (Provider::start().await, Signer::new("1"), Signer::new("2"));
    provider.publish(&old);
    let (gateway, now) = (provider.gateway(json!({})).await, anteroom_store::now());
    let cases = [
        (json!({}), "a/ann"),
        (json!({"access": {"groups": "b"}}), "b/ann"),
        (json!({"access": {"groups": ["staff"]}}), "tenant_not_found"),
        (json!({"iss": "https://elsewhere.example"}), "another issuer"),
        (json!({"aud": "other"}), "another audience"),
        (json!({"aud": null}), "no `aud`"),
        (json!({"exp": now - 120}), "has expired"),
        (json!({"exp": null}), "no `exp`"),
        (json!({"nbf": now + 120}), "not valid yet"),
        (json!({"sub": "a\nb"}), "no `sub`"),
    ];
    for (patch, expected) in cases {
        let said = provider.ask(&gateway, &old, patch.clone()).await;
        assert!(said.contains(expected), "{patch}: {said}");
    }
    let shared =
        Signer(Header::new(Algorithm::HS256), EncodingKey::from_secret(b"a secret").unwrap());
    assert!(provider.ask(&gateway, &shared, json!({})).await.contains("public-key"));
    assert_eq!(gateway.ask("a", &chat()).await.unwrap().status(), 200);

    provider.publish(&new);
    assert_eq!(provider.ask(&gateway, &new, json!({})).await, "a/ann");
    for stranger in [old, Signer::new("2")] {
        assert!(provider.ask(&gateway, &stranger, json!({})).await.starts_with("401"));
    }
}

#[tokio::test]
async fn each_subject_has_its_own_limits_up_to_a_bound() {
    let (provider, signer) = (Provider::start().await, Signer::new("1"));
    provider.publish(&signer);
    let jwt = json!({
        "jwks_url": format!("{}/keys", provider.issuer), "tenants": {"staff": "b"}, "max_subjects": 2,
        "limits": {"requests_per_minute": 1},
    });
    let (gateway, limited) = (provider.gateway(jwt).await, "rate_limit_requests");
    let cases = [("x", "b/x"), ("x", limited), ("y", "b/y"), ("z", "b/(other)"), ("w", limited)];
    for (subject, expected) in cases {
        let said = provider.ask(&gateway, &signer, json!({"sub": subject})).await;
        assert!(said.contains(expected), "{subject}: {said}");
    }
}

#[tokio::test]
async fn a_subject_s_budget_is_its_own_whatever_its_name_and_however_many_there_are() {
    let (provider, signer) = (Provider::start().await, Signer::new("1"));
    provider.publish(&signer);
    let (database, url) = (Database::sqlite(), answering().await);
    let start = async |max_subjects: u32| {
        let jwt =
            json!({"max_subjects": max_subjects, "budgets": [{"period": "month", "tokens": 1}]});
        Gateway::start(&database.config(&url, provider.patch(jwt))).await
    };
    let check = async |gateway: &Gateway, cases: &[(&str, &str, &str)]| {
        for (tenant, subject, expected) in cases {
            let claims = json!({"sub": subject, "access": {"groups": tenant}});
            let said = provider.ask(gateway, &signer, claims).await;
            assert!(said.contains(expected), "{subject}: {said}");
        }
    };
    let gateway = start(9).await;
    let issued = gateway.issue(json!({"tenant": "a", "name": "ci"})).await;
    for key in ["a", issued.as_str()] {
        assert_eq!(gateway.ask(key, &chat()).await.unwrap().status(), 200);
    }
    gateway.command("keys revoke --tenant a --name ci").unwrap();
    let clashes = [
        ("a", "a", "a/jwt:a"),
        ("a", "ci", "a/jwt:ci"),
        ("a", "jwt:ci", "a/jwt:jwt:ci"),
        ("a", "(other)", "a/jwt:(other)"),
        ("a", "ann", "a/ann"),
    ];
    check(&gateway, &clashes).await;
    gateway.stop().await;

    let gateway = start(1).await;
    let said = gateway.command("keys create --tenant a --name ann").unwrap_err();
    assert!(said.contains("a token's subject"), "{said}");
    gateway.command("keys create --tenant a --name ci").unwrap();
    let crowd = [
        ("a", "x", "a/x"),
        ("a", "ann", "budget of key `ann`"),
        ("a", "y", "a/(other)"),
        ("b", "z", "b/z"),
    ];
    check(&gateway, &crowd).await;
}
