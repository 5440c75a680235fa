//! Three times capacity from clients good and bad. Each request has a number, sent as its id.

use std::sync::Arc;
use std::time::Duration;

use rand::{RngExt, SeedableRng, rngs::StdRng};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpSocket;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use super::site::{CAPACITY_EACH, OUTPUT_TOKENS, Size};
use crate::harness::*;

/// Waiters share HTTP/2 connections, or they would outnumber the descriptors.
const WAITERS_EACH: usize = 250;
/// Longer than an interactive request can take.
const HUNG: Duration = Duration::from_secs(60);

/// How a request ended for its client.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Seen {
    /// A whole reply with this status. A stream ended with its last event or an error event.
    Reply(u16),
    /// It left, perhaps before the gateway had read the request.
    Left,
    /// It sent or read too slowly, and should have been cut off.
    Slow,
    /// It was still waiting when the run ended.
    Abandoned,
    Broken,
    Hung,
}

async fn ordinary(request: reqwest::RequestBuilder) -> Seen {
    let Ok(reply) = request.send().await else { return Seen::Broken };
    match (reply.status().as_u16(), reply.text().await) {
        (status, Ok(text)) if text.ends_with(DONE) || text.contains("\"error\"") => {
            Seen::Reply(status)
        }
        _ => Seen::Broken,
    }
}

/// Sends its body a byte a second, or reads nothing of an endless reply.
async fn slow(address: Arc<str>, number: usize, is_sender: bool) -> Seen {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(4096).unwrap();
    let Ok(mut stream) = socket.connect(address.parse().unwrap()).await else {
        return Seen::Broken;
    };
    let body = merged(streamed(), json!({"model": "endless"})).to_string();
    let head = format!(
        "POST {CHAT} HTTP/1.1\r\nhost: x\r\nauthorization: Bearer sk-0\r\nx-request-id: {number}\r\n\
         x-stub: endless\r\ncontent-length: {}\r\n\r\n{}",
        body.len(),
        if is_sender { "" } else { &body }
    );
    let _ = stream.write_all(head.as_bytes()).await;
    for byte in body.bytes().take(20) {
        sleep(Duration::from_secs(1)).await;
        if is_sender && stream.write_u8(byte).await.is_err() {
            break;
        }
    }
    Seen::Slow
}

/// Returns what each saw, by its number.
pub async fn offer(address: &str, size: Size, length: Duration) -> Vec<Seen> {
    let builder = || reqwest::Client::builder().no_proxy();
    let shared: Vec<_> = (0..size.waiting / WAITERS_EACH)
        .map(|_| builder().http2_prior_knowledge().build().unwrap())
        .collect();
    let (own, url, address) =
        (direct(), format!("http://{address}{CHAT}"), Arc::<str>::from(address));
    let (rate, began) = (3.0 * CAPACITY_EACH * size.backends as f64, Instant::now());
    let (mut random, mut running) = (StdRng::seed_from_u64(1), JoinSet::new());
    let mut seen = vec![Seen::Hung; (rate * length.as_secs_f64()) as usize];
    for number in 0..seen.len() {
        sleep_until(began + Duration::from_secs_f64(number as f64 / rate)).await;
        let is_batch = random.random_bool(0.85);
        let http = if is_batch { &shared[number % shared.len()] } else { &own };
        let prompt = format!("{number} {}", "word ".repeat(random.random_range(20..400)));
        let body = json!({"messages": {"content": prompt}, "max_tokens": OUTPUT_TOKENS, "ignore_eos": true});
        let request = (http.post(&url).json(&merged(streamed(), body)))
            .bearer_auth(format!("sk-{}", random.random_range(0..size.keys)))
            .header("x-anteroom-class", if is_batch { "batch" } else { "interactive" })
            .header("x-request-id", number);
        let (kind, patience, address) =
            (random.random_range(0..1000), random.random_range(0..3000), address.clone());
        running.spawn(async move {
            let seen = match kind {
                0 => timeout(HUNG, slow(address, number, false)).await.unwrap_or(Seen::Hung),
                1..=10 => timeout(HUNG, slow(address, number, true)).await.unwrap_or(Seen::Hung),
                11..=60 => timeout(Duration::from_millis(patience), ordinary(request))
                    .await
                    .unwrap_or(Seen::Left),
                _ if is_batch => timeout_at(began + length + HUNG / 2, ordinary(request))
                    .await
                    .unwrap_or(Seen::Abandoned),
                _ => timeout(HUNG, ordinary(request)).await.unwrap_or(Seen::Hung),
            };
            (number, seen)
        });
        while let Some((number, one)) = running.try_join_next().map(Result::unwrap) {
            seen[number] = one;
        }
    }
    running.join_all().await.into_iter().for_each(|(number, one)| seen[number] = one);
    seen
}
