//! Where one HTTP/1.1 request ends and the next begins, and what is the same over every protocol.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::harness::*;

fn numbered(number: usize) -> String {
    merged(chat(), json!({"n": 1, "seed": number})).to_string()
}

fn with_length(body: &str) -> String {
    head(body.len()) + body
}

/// A request with these headers in place of its length.
fn framed(headers: &str, body: &str) -> String {
    head(0).replace("content-length: 0", headers) + body
}

fn chunked(body: &str) -> String {
    framed("transfer-encoding: chunked", &format!("{:x}\r\n{body}\r\n0\r\n\r\n", body.len()))
}

const LAST: &str =
    "GET /v1/models HTTP/1.1\r\nhost: x\r\nx-api-key: sk-a\r\nconnection: close\r\n\r\n";

/// A gateway whose backend answers with the request's body.
async fn echoing(patch: Value) -> Gateway {
    let (backend, gateway) =
        pair(merged(json!({"pools": {"isolate_prefix_cache": false}}), patch)).await;
    backend.automate(async |call| {
        let body = call.body.clone();
        call.respond(body);
    });
    gateway
}

/// Writes the pieces a moment apart. Returns each reply's status and body, up to the close.
async fn converse(gateway: &Gateway, pieces: &[&str]) -> Vec<(u16, String)> {
    let mut stream = TcpStream::connect(&gateway.address).await.unwrap();
    stream.set_nodelay(true).unwrap();
    for piece in pieces {
        stream.write_all(piece.as_bytes()).await.unwrap();
        pause(2).await;
    }
    let mut said = String::new();
    tokio::time::timeout(PATIENCE, stream.read_to_string(&mut said)).await.unwrap().unwrap();
    let reply = |text: &str| {
        (text[2..5].parse().unwrap(), text.split_once("\r\n\r\n").unwrap().1.to_owned())
    };
    said.split("HTTP/1.").skip(1).map(reply).collect()
}

async fn statuses(gateway: &Gateway, pieces: &[&str]) -> Vec<u16> {
    converse(gateway, pieces).await.into_iter().map(|(status, _)| status).collect()
}

#[tokio::test]
async fn requests_sent_without_waiting_are_answered_in_order_wherever_they_are_cut() {
    let gateway = echoing(json!({})).await;
    let bodies = [0, 1, 2, 3].map(numbered);
    let all = [
        with_length(&bodies[0]),
        with_length(&bodies[1]),
        chunked(&bodies[2]),
        with_length(&bodies[3]),
    ];
    let all = all.concat() + LAST;
    for cut in (0..all.len()).step_by(7) {
        let replies = converse(&gateway, &[&all[..cut], &all[cut..]]).await;
        assert_eq!(replies[..4], bodies.clone().map(|body| (200, body)), "cut at {cut}");
        assert_eq!(replies.len(), 5);
    }
    gateway.settled().await;
}

#[tokio::test]
async fn a_large_body_ends_where_its_length_says() {
    let gateway = echoing(json!({})).await;
    for size in [8000, 8200, 300_000] {
        let bodies = [json!({"model": "m", "user": "x".repeat(size)}).to_string(), numbered(1)];
        let all = with_length(&bodies[0]) + &with_length(&bodies[1]) + LAST;
        assert_eq!(converse(&gateway, &[&all]).await[..2], bodies.map(|body| (200, body)));
    }
}

#[tokio::test]
async fn the_body_of_a_refused_request_is_never_taken_for_a_request() {
    let gateway = echoing(json!({})).await;
    for body in [with_length(&numbered(0)), with_length(&numbered(0)).repeat(100)] {
        let heads = [
            (head(body.len()).replace("sk-a", "wrong"), 401),
            (head(body.len()).replace(CHAT, "/elsewhere"), 404),
            (head(body.len()).replace(&format!("POST {CHAT}"), "GET /v1/models"), 200),
        ];
        for (head, status) in heads {
            let (next, whole) = (with_length(&numbered(1)), head.clone() + &body);
            for pieces in [[&*head, &body, &next, LAST], [&whole, "", &next, LAST]] {
                let replies = converse(&gateway, &pieces).await;
                assert_eq!((replies.len(), replies[0].0), (3, status));
                assert_eq!(replies[1], (200, numbered(1)));
            }
        }
    }
}

#[tokio::test]
async fn a_length_in_doubt_gets_400_and_ends_the_connection() {
    let (mut backend, gateway) = pair(json!({})).await;
    let lengths = ["2\r\ncontent-length: 3", "+2", "-2", "0x2", "2, 3", "", "99999999999999999999"];
    let others = ["content-length : 2", "content-length:\r\n 2", "transfer-encoding: gzip"];
    let lengths = lengths.map(|length| format!("content-length: {length}"));
    for headers in lengths.iter().map(String::as_str).chain(others) {
        assert_eq!(
            statuses(&gateway, &[&(framed(headers, "{}") + LAST)]).await,
            [400],
            "{headers}"
        );
    }
    assert!(backend.pending().is_empty());
}

#[tokio::test]
async fn older_and_rarer_forms_of_http_are_served() {
    let (gateway, body) = (echoing(json!({})).await, numbered(0));
    let old = with_length(&body).replace("HTTP/1.1", "HTTP/1.0");
    assert_eq!(converse(&gateway, &[&old]).await, [(200, body.clone())]);
    let absolute = with_length(&body).replace(CHAT, &format!("http://x{CHAT}?a=b"));
    assert_eq!(statuses(&gateway, &[&absolute, LAST]).await, [200, 200]);
    let asks = framed(&format!("content-length: {}\r\nexpect: 100-continue", body.len()), "");
    assert!(gateway.raw(&asks).await.starts_with("HTTP/1.1 100"));
    let bodiless = converse(&gateway, &["HEAD / HTTP/1.1\r\nhost: x\r\n\r\n", LAST]).await;
    assert_eq!(bodiless[0], (404, String::new()));
}

#[tokio::test]
async fn between_requests_a_line_break_is_skipped_and_http2_is_not_begun() {
    let (gateway, request) = (echoing(json!({})).await, with_length(&numbered(0)));
    assert_eq!(statuses(&gateway, &[&request, "\r\n", &request, "\r\n", LAST]).await, [200; 3]);
    let replies = converse(&gateway, &[&request, "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"]).await;
    assert_eq!(replies, [(200, numbered(0))]);
}

#[tokio::test]
async fn replies_are_the_same_over_every_protocol() {
    let (mut backend, mut gateway) = pair(limits(json!({"requests_per_minute": 60}))).await;
    let mut seen = Vec::new();
    for http in every_protocol() {
        gateway.http = http;
        let mut replies = vec![gateway.round_trip(&mut backend, "a").await];
        let (stream, reply) = gateway.open_stream(&mut backend, "a").await;
        stream.finish().await;
        replies.push(reply);
        for status in [204, 422] {
            let reply = gateway.ask("a", &chat());
            let status = reqwest::StatusCode::from_u16(status).unwrap();
            backend.next().await.respond((status, [("X-Request-Id", "theirs")]));
            replies.push(reply.await.unwrap());
        }
        replies.push(gateway.ask("nobody", &chat()).await.unwrap());
        let mut summaries = Vec::new();
        for reply in replies {
            assert!(header(&reply, "x-request-id").starts_with("req_"));
            assert!(header(&reply, "date").ends_with(" GMT"));
            let mut names: Vec<_> =
                reply.headers().iter().map(|(name, _)| name.to_string()).collect();
            names.retain(|name| !["transfer-encoding", "content-length"].contains(&name.as_str()));
            names.sort();
            summaries.push((reply.status(), names, reply.text().await.unwrap()));
        }
        seen.push(summaries);
    }
    assert_eq!(seen[1..], [seen[0].clone(), seen[0].clone()]);
}

#[tokio::test]
async fn a_disconnect_cancels_the_work_over_every_protocol() {
    let (mut backend, mut gateway) = pair(json!({})).await;
    for http in every_protocol() {
        gateway.http = http;
        let waiting = gateway.ask("a", &chat());
        let mut call = backend.next().await;
        waiting.abort();
        call.cancelled().await;
        let (stream, reply) = gateway.open_stream(&mut backend, "a").await;
        drop(reply);
        stream.cancelled().await;
    }
    gateway.reaches("requests_total", &[("outcome", "client_closed")], 6.0).await;
    gateway.settled().await;
}
