//! Runs the simulated server in real time.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anteroom_admission::{Histogram, Seconds};
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};
use tokio::time::Instant;

use crate::engine::{Profile, Refusal, Request, Server, Token};

/// A step that a late timer ends counts as ended on time, so that the engine keeps its speed.
/// After a longer stall than this, the lost time is not made up.
const MOST_CATCH_UP: Seconds = 0.02;

pub struct Driver {
    pub state: Mutex<State>,
    submitted: Notify,
    started: Instant,
}

pub struct State {
    pub server: Server,
    pub ttft: Histogram,
    pub inter_token: Histogram,
    /// By sequence id.
    listeners: HashMap<u64, Listener>,
    next_id: u64,
    /// Every sequence has been aborted, and so is each new one.
    is_shut_down: bool,
}

struct Listener {
    /// Holds at most the request's output, which the context length bounds.
    tokens: mpsc::UnboundedSender<Token>,
    /// When the sequence was submitted, or had its latest token.
    last: Seconds,
}

/// A request's sequences in the server. Dropping it aborts them, as a disconnect does in vLLM.
pub struct Generation {
    driver: Arc<Driver>,
    ids: Range<u64>,
    tokens: mpsc::UnboundedReceiver<Token>,
}

impl Generation {
    /// The next token and the index of its sequence, until all have ended or been aborted.
    pub async fn next(&mut self) -> Option<(usize, Token)> {
        let token = self.tokens.recv().await?;
        Some(((token.id - self.ids.start) as usize, token))
    }

    pub fn abort(&self, index: usize) {
        let (id, mut state) = (self.ids.start + index as u64, self.driver.state.lock());
        if state.listeners.remove(&id).is_some() {
            state.server.abort(id);
        }
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        (0..self.ids.clone().count()).for_each(|index| self.abort(index));
    }
}

impl Driver {
    pub fn new(profile: Profile) -> Self {
        let (ttft, inter_token, listeners) = Default::default();
        let server = Server::new(profile, rand::random());
        let state = State { server, ttft, inter_token, listeners, next_id: 0, is_shut_down: false };
        Self { state: Mutex::new(state), submitted: Notify::new(), started: Instant::now() }
    }

    fn now(&self) -> Seconds {
        self.started.elapsed().as_secs_f64()
    }

    /// Adds all of the sequences or none. Their ids are assigned here.
    pub fn submit(self: &Arc<Self>, mut sequences: Vec<Request>) -> Result<Generation, Refusal> {
        let (sender, tokens) = mpsc::unbounded_channel();
        let (now, state) = (self.now(), &mut *self.state.lock());
        let ids = state.next_id..state.next_id + sequences.len() as u64;
        state.next_id = ids.end;
        sequences.iter_mut().zip(ids.clone()).for_each(|(request, id)| request.id = id);
        if !state.is_shut_down {
            state.server.submit(now, sequences)?;
            let listener = |id| (id, Listener { tokens: sender.clone(), last: now });
            state.listeners.extend(ids.clone().map(listener));
            self.submitted.notify_one();
        }
        Ok(Generation { driver: self.clone(), ids, tokens })
    }

    /// Aborts every sequence, now and from now on.
    pub fn shut_down(&self) {
        let state = &mut *self.state.lock();
        state.is_shut_down = true;
        state.listeners.drain().for_each(|(id, _)| _ = state.server.abort(id));
    }

    pub async fn run(&self) {
        let mut tokens = Vec::new();
        loop {
            let due = self.state.lock().server.next_event();
            let Some(due) = due else {
                self.submitted.notified().await;
                continue;
            };
            tokio::select! {
                biased;
                () = tokio::time::sleep_until(self.started + Duration::from_secs_f64(due)) => {}
                () = self.submitted.notified() => continue,
            }
            let (now, state) = (due.max(self.now() - MOST_CATCH_UP), &mut *self.state.lock());
            state.server.advance(now, &mut tokens);
            tokens.drain(..).for_each(|token| state.deliver(now, token));
        }
    }
}

impl State {
    fn deliver(&mut self, now: Seconds, token: Token) {
        let Some(listener) = self.listeners.get_mut(&token.id) else { return };
        let gap = (now - std::mem::replace(&mut listener.last, now)).max(0.0);
        let histogram = if token.number == 1 { &mut self.ttft } else { &mut self.inter_token };
        histogram.record(gap);
        let _ = listener.tokens.send(token);
        if token.is_last {
            self.listeners.remove(&token.id);
        }
    }
}
