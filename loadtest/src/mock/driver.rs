//! Runs the simulated engine in real time.

use std::sync::Arc;
use std::time::Duration;

use anteroom_admission::Histogram;
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};
use tokio::time::Instant;

use crate::engine::{Engine, Profile, Refusal, Request, Token};

pub struct Driver {
    pub state: Mutex<State>,
    work: Notify,
}

pub struct State {
    pub engine: Engine,
    pub ttft: Histogram,
    pub inter_token: Histogram,
    listeners: HashMap<u64, Listener>,
    next_id: u64,
}

struct Listener {
    /// Holds at most the request's output, which the context length bounds.
    tokens: mpsc::UnboundedSender<Token>,
    last: Instant,
}

/// A request's sequences in the engine. Dropping it aborts them, as a disconnect does in vLLM.
pub struct Generation {
    driver: Arc<Driver>,
    pub ids: std::ops::Range<u64>,
    pub tokens: mpsc::UnboundedReceiver<Token>,
}

impl Drop for Generation {
    fn drop(&mut self) {
        let mut state = self.driver.state.lock();
        for id in self.ids.clone() {
            if state.listeners.remove(&id).is_some() {
                state.engine.abort(id);
            }
        }
    }
}

impl Driver {
    pub fn new(profile: Profile) -> Self {
        let (ttft, inter_token, listeners) = Default::default();
        let state =
            State { engine: Engine::new(profile), ttft, inter_token, listeners, next_id: 0 };
        Self { state: Mutex::new(state), work: Notify::new() }
    }

    /// Adds all of the sequences or none. Their ids are assigned here.
    pub fn submit(self: &Arc<Self>, sequences: Vec<Request>) -> Result<Generation, Refusal> {
        let (sender, tokens) = mpsc::unbounded_channel();
        let mut generation = Generation { driver: self.clone(), ids: 0..0, tokens };
        let mut state = self.state.lock();
        generation.ids = state.next_id..state.next_id + sequences.len() as u64;
        state.next_id = generation.ids.end;
        let added = generation.ids.clone().zip(sequences).try_for_each(|(id, request)| {
            state.listeners.insert(id, Listener { tokens: sender.clone(), last: Instant::now() });
            state.engine.add(Request { id, ..request })
        });
        drop(state);
        self.work.notify_one();
        added.map(|()| generation)
    }

    pub async fn run(&self) {
        let (mut clock, mut tokens) = (Instant::now(), Vec::new());
        loop {
            let step = self.state.lock().engine.begin_step();
            let Some(step) = step else {
                self.work.notified().await;
                clock = Instant::now();
                continue;
            };
            // Steps follow the model's clock, so that a late timer does not slow the engine.
            let oldest = Instant::now().checked_sub(Duration::from_millis(20)).unwrap_or(clock);
            clock = clock.max(oldest) + Duration::from_secs_f64(step);
            tokio::time::sleep_until(clock).await;
            let state = &mut *self.state.lock();
            state.engine.end_step(&mut tokens);
            for token in tokens.drain(..) {
                let Some(listener) = state.listeners.get_mut(&token.id) else { continue };
                let gap =
                    clock.saturating_duration_since(std::mem::replace(&mut listener.last, clock));
                let histogram =
                    if token.number == 1 { &mut state.ttft } else { &mut state.inter_token };
                histogram.record(gap.as_secs_f64());
                let _ = listener.tokens.send(token);
                if token.is_last {
                    state.listeners.remove(&token.id);
                }
            }
        }
    }
}
