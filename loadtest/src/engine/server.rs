//! Everything behind one URL: one or more engines, and what happens before and after them.

use anteroom_admission::{EngineReport, Seconds};
use foldhash::HashMap;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use rand_distr::Exp1;

use super::profile::{Irregularities, Profile};
use super::scheduler::{Refusal, Request, Scheduler, Token};
use crate::event_queue::EventQueue;
use crate::stable_hash;

struct Engine {
    scheduler: Scheduler,
    /// When the step that is under way ends.
    step_end: Option<Seconds>,
}

/// A state machine that is told the time. Call [`advance`](Self::advance) at
/// [`next_event`](Self::next_event).
pub struct Server {
    profile: Profile,
    /// First the engines that decode, then those that only prefill.
    engines: Vec<Engine>,
    /// Requests that have not reached a queue yet.
    delayed: EventQueue<Request>,
    /// Requests that are on a prefill engine, by id.
    prefilling: HashMap<u64, Request>,
    /// The length of all the steps that have begun.
    busy: Seconds,
    seed: u64,
    random: SmallRng,
}

impl Server {
    pub fn new(profile: Profile, seed: u64) -> Self {
        let engine = |_| Engine { scheduler: Scheduler::new(profile.clone()), step_end: None };
        Self {
            engines: (0..profile.engines()).map(engine).collect(),
            profile,
            delayed: EventQueue::default(),
            prefilling: HashMap::default(),
            busy: 0.0,
            seed,
            random: SmallRng::seed_from_u64(seed),
        }
    }

    pub fn profile(&self) -> &Profile {
        &self.profile
    }

    /// The requests that it holds, wherever they are.
    pub fn len(&self) -> usize {
        self.delayed.len() + self.engines.iter().map(|engine| engine.scheduler.len()).sum::<usize>()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The mean time that its engines have spent in steps, which is what GPU use measures.
    pub fn busy_time(&self) -> Seconds {
        self.busy / self.engines.len() as f64
    }

    /// The engines that its metrics show.
    pub fn schedulers(&self) -> impl Iterator<Item = &Scheduler> {
        self.engines[..self.decoders()].iter().map(|engine| &engine.scheduler)
    }

    /// Its metrics, combined over its engines as the gateway combines them.
    pub fn report(&self) -> EngineReport {
        let sum = |a: Option<f64>, b: Option<f64>| Some(a? + b?);
        let combined = self.schedulers().map(Scheduler::report).reduce(|a, b| EngineReport {
            running: sum(a.running, b.running),
            waiting: sum(a.waiting, b.waiting),
            kv_usage: a.kv_usage.zip(b.kv_usage).map(|(a, b)| a.max(b)),
            kv_tokens: sum(a.kv_tokens, b.kv_tokens),
            activity: a.activity + b.activity,
        });
        combined.unwrap_or_default()
    }

    /// Multiplies the time of every later step.
    pub fn slow_down(&mut self, factor: f64) {
        for engine in &mut self.engines {
            engine.scheduler.profile.step_times.scale *= factor;
        }
    }

    /// Takes all the sequences of one HTTP request, or none of them.
    pub fn submit(&mut self, now: Seconds, sequences: Vec<Request>) -> Result<(), Refusal> {
        let longest = self.profile.longest_sequence();
        if sequences.iter().any(|request| request.prompt >= longest) {
            return Err(Refusal::TooLong);
        } else if self.len() + sequences.len() > self.profile.max_num_queued_reqs {
            return Err(Refusal::QueueFull);
        }
        let delay = self.profile.irregularities.delay_before_queue.seconds()
            * self.random.random_range(0.5..1.5);
        for mut request in sequences {
            request.prompt = request.prompt.max(1);
            request.output = request.output.clamp(1, longest - request.prompt);
            if delay > 0.0 {
                self.delayed.push(now + delay, request)
            } else {
                self.enqueue(request)
            }
        }
        self.begin_steps(now);
        Ok(())
    }

    /// Returns the tokens that had been computed for it.
    pub fn abort(&mut self, id: u64) -> u32 {
        self.delayed.retain(|request| request.id != id);
        self.prefilling.remove(&id);
        self.engines.iter_mut().map(|engine| engine.scheduler.abort(id)).sum()
    }

    pub fn next_event(&self) -> Option<Seconds> {
        let steps = self.engines.iter().filter_map(|engine| engine.step_end);
        steps.chain(self.delayed.next_time()).reduce(f64::min)
    }

    /// Does what is due by `now`, and appends the tokens generated to `tokens`. Like a real
    /// engine, it begins its next step before anyone has seen them.
    pub fn advance(&mut self, now: Seconds, tokens: &mut Vec<Token>) {
        while self.delayed.next_time().is_some_and(|at| at <= now)
            && let Some(request) = self.delayed.pop()
        {
            self.enqueue(request);
        }
        for at in 0..self.engines.len() {
            if self.engines[at].step_end.take_if(|end| *end <= now).is_none() {
                continue;
            }
            let first = tokens.len();
            self.engines[at].scheduler.end_step(tokens);
            if at < self.decoders() {
                self.group_into_chunks(&mut tokens[first..]);
                continue;
            }
            // As in vLLM, a prefill engine's token is discarded, and a decode engine computes it again.
            for token in tokens.drain(first..) {
                if let Some(request) = self.prefilling.remove(&token.id) {
                    self.least_loaded(0..self.decoders()).add(request, true);
                }
            }
        }
        self.begin_steps(now);
    }

    fn decoders(&self) -> usize {
        self.profile.irregularities.data_parallel_size as usize
    }

    fn least_loaded(&mut self, among: std::ops::Range<usize>) -> &mut Scheduler {
        let at = among.min_by_key(|&at| self.engines[at].scheduler.len()).unwrap_or(0);
        &mut self.engines[at].scheduler
    }

    fn enqueue(&mut self, request: Request) {
        if self.profile.irregularities.separate_prefill {
            let prefill = Request { output: 1, ..request.clone() };
            self.prefilling.insert(request.id, request);
            self.least_loaded(self.decoders()..self.engines.len()).add(prefill, false);
        } else {
            self.least_loaded(0..self.decoders()).add(request, false);
        }
    }

    fn begin_steps(&mut self, now: Seconds) {
        let Irregularities { step_noise, pause, pause_every, .. } = self.profile.irregularities;
        for engine in self.engines.iter_mut().filter(|engine| engine.step_end.is_none()) {
            let Some(mut time) = engine.scheduler.begin_step() else { continue };
            time *= 1.0 + step_noise * self.random.sample::<f64, _>(Exp1);
            if self.random.random::<f64>() < time / pause_every.seconds() {
                time += pause.seconds();
            }
            self.busy += time;
            engine.step_end = Some(now + time);
        }
    }

    fn group_into_chunks(&self, tokens: &mut [Token]) {
        let Irregularities { silent_streams, tokens_per_chunk, .. } = self.profile.irregularities;
        if silent_streams == 0.0 && tokens_per_chunk == 1 {
            return;
        }
        for token in tokens {
            let is_silent =
                (stable_hash((self.seed, token.id)) as f64) < silent_streams * u64::MAX as f64;
            token.ends_chunk = token.is_last
                || (!is_silent && (token.number - 1).is_multiple_of(tokens_per_chunk));
        }
    }
}
