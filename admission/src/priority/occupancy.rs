//! What each class has on one backend, through all gateways, and what it has lately needed.

use std::collections::VecDeque;
use std::iter::Sum;

use serde::{Deserialize, Serialize};

use super::POLICY;
use crate::pacing::Load;
use crate::{Seconds, Ticket};

/// Peaks are kept for intervals of this length.
const INTERVAL: Seconds = 0.5;

#[derive(Clone, Copy, Debug, Default)]
pub struct Need {
    pub load: Load,
    /// The part of the engine's time that goes to prefill.
    pub prefill: f64,
}

impl Need {
    fn max(self, other: Self) -> Self {
        let load = Load {
            sequences: self.load.sequences.max(other.load.sequences),
            tokens: self.load.tokens.max(other.load.tokens),
        };
        Self { load, prefill: self.prefill.max(other.prefill) }
    }
}

impl Sum for Need {
    fn sum<I: Iterator<Item = Self>>(needs: I) -> Self {
        needs.fold(Self::default(), |sum, need| Self {
            load: sum.load + need.load,
            prefill: sum.prefill + need.prefill,
        })
    }
}

/// One class on one backend, as gateways tell each other. Stored in Redis as JSON, so fields may
/// be added and never changed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PeerClass {
    /// Sequences and tokens in flight.
    #[serde(skip_serializing_if = "is_default")]
    pub running: [f32; 2],
    /// The sequences among them that can be cut.
    #[serde(skip_serializing_if = "is_default")]
    pub resumable: f32,
    /// The part of the engine's time that goes to their prefill.
    #[serde(skip_serializing_if = "is_default")]
    pub prefill: f32,
    /// Sequences and tokens that wait for other gateways to make room here.
    #[serde(skip_serializing_if = "is_default")]
    pub waiting: [f32; 2],
    /// Whether the engine seems to have no slot for one of them.
    #[serde(skip_serializing_if = "is_default")]
    pub is_stuck: bool,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

fn load([sequences, tokens]: [f32; 2]) -> Load {
    Load { sequences: sequences.into(), tokens: tokens.into() }
}

impl PeerClass {
    /// Adds another gateway's figures, kept to a sane range.
    pub(crate) fn add(&mut self, other: &Self) {
        let add = |sum: &mut f32, more: f32| *sum += more.clamp(0.0, 1e9);
        for at in 0..2 {
            add(&mut self.running[at], other.running[at]);
            add(&mut self.waiting[at], other.waiting[at]);
        }
        add(&mut self.resumable, other.resumable);
        add(&mut self.prefill, other.prefill);
        self.is_stuck |= other.is_stuck;
    }
}

/// A sum that decays exponentially, with the time constant `memory`.
#[derive(Clone, Copy, Default)]
struct Fading {
    value: f64,
    at: Seconds,
    memory: Seconds,
}

impl Fading {
    fn get(self, now: Seconds) -> f64 {
        if self.value == 0.0 { 0.0 } else { self.value * ((self.at - now) / self.memory).exp() }
    }

    fn add(&mut self, now: Seconds, more: f64, memory: Seconds) {
        *self = Self { value: self.get(now) + more, at: now, memory };
    }
}

#[derive(Default)]
struct ClassLoad {
    own: Load,
    /// The part of `own` that can be cut at any time.
    resumable: Load,
    prefill: Fading,
    peers: PeerClass,
    /// The start and the peak of each interval within `long_memory` in which it was active.
    peaks: VecDeque<(Seconds, Need)>,
    /// When its latest request came, and the usual time between two.
    last_arrival: Option<Seconds>,
    gap: Seconds,
}

impl ClassLoad {
    fn note_arrival(&mut self, now: Seconds) {
        if let Some(last) = self.last_arrival.replace(now) {
            let gap = (now - last).min(POLICY.shortage_memory[1]);
            self.gap += (gap - self.gap) * (gap / POLICY.gap_memory).min(1.0);
        }
    }

    fn running(&self, now: Seconds) -> Need {
        Need {
            load: self.own + load(self.peers.running),
            prefill: self.prefill.get(now) + f64::from(self.peers.prefill),
        }
    }

    fn wanted(&self, now: Seconds) -> Need {
        let running = self.running(now);
        Need { load: running.load + load(self.peers.waiting), ..running }
    }

    fn note_peak(&mut self, now: Seconds) {
        let wanted = self.wanted(now);
        match self.peaks.back_mut() {
            _ if wanted.load.sequences == 0.0 => {}
            Some((start, peak)) if now < *start + INTERVAL => *peak = peak.max(wanted),
            _ => self.peaks.push_back((now, wanted)),
        }
        while self.peaks.pop_front_if(|(start, _)| *start < now - POLICY.long_memory).is_some() {}
    }

    fn peak(&self, now: Seconds, within: Seconds) -> Need {
        let recent = self.peaks.iter().rev().take_while(|(start, _)| *start > now - within);
        recent.fold(self.wanted(now), |most, &(_, peak)| most.max(peak))
    }
}

#[derive(Default)]
pub struct Occupancy {
    /// By class, as far as any has been used.
    classes: Vec<ClassLoad>,
    /// How often a higher class has lately found no room.
    shortages: Fading,
    /// When a class that yields last started a request here.
    pub last_refill: Option<Seconds>,
    /// When a victim last left.
    pub last_freed: Option<Seconds>,
    /// The latest prefill that is too long to share the backend with higher classes, and when it
    /// is surely over.
    pub long_prefill: Option<(Ticket, Seconds)>,
    /// Another gateway has a long prefill here, or has set the backend aside for one.
    pub is_avoided_by_peers: bool,
}

impl Occupancy {
    fn class_mut(&mut self, class: usize) -> &mut ClassLoad {
        if class >= self.classes.len() {
            self.classes.resize_with(class + 1, ClassLoad::default);
        }
        &mut self.classes[class]
    }

    /// Counts `prefill` towards the class's mean over the last `memory`.
    pub fn add_prefill(&mut self, now: Seconds, class: usize, prefill: Seconds, memory: Seconds) {
        self.class_mut(class).prefill.add(now, prefill / memory, memory);
    }

    pub fn add(&mut self, now: Seconds, class: usize, leg: Load, resumable: bool) {
        let class = self.class_mut(class);
        class.note_arrival(now);
        class.own = class.own + leg;
        class.resumable = class.resumable + leg * f64::from(resumable);
        class.note_peak(now);
    }

    pub fn remove(&mut self, now: Seconds, class: usize, leg: Load, resumable: bool) {
        let class = self.class_mut(class);
        class.note_peak(now);
        class.own = class.own - leg;
        class.resumable = class.resumable - leg * f64::from(resumable);
    }

    pub fn set_peers(&mut self, now: Seconds, class: usize, peers: PeerClass) {
        let class = self.class_mut(class);
        let before = class.wanted(now).load.sequences;
        class.peers = peers;
        if class.wanted(now).load.sequences > before {
            class.note_arrival(now);
        }
        class.note_peak(now);
    }

    pub fn clear_peers(&mut self) {
        self.classes.iter_mut().for_each(|class| class.peers = PeerClass::default());
        self.is_avoided_by_peers = false;
    }

    /// This gateway's figures for the others.
    pub fn summarize(&self, now: Seconds, class: usize) -> PeerClass {
        self.classes.get(class).map_or_else(PeerClass::default, |class| PeerClass {
            running: [class.own.sequences, class.own.tokens].map(|figure| figure.round() as f32),
            resumable: class.resumable.sequences as f32,
            prefill: ((class.prefill.get(now) * 1e3).round() / 1e3) as f32,
            ..PeerClass::default()
        })
    }

    /// This gateway's sequences of the class.
    pub fn own_sequences(&self, class: usize) -> f64 {
        self.classes.get(class).map_or(0.0, |class| class.own.sequences)
    }

    pub fn peers(&self, class: usize) -> PeerClass {
        self.classes.get(class).map_or_else(PeerClass::default, |class| class.peers)
    }

    /// This gateway's load of `class` and below that can be cut at any time.
    pub fn resumable_from(&self, class: usize) -> Load {
        self.classes.iter().skip(class).fold(Load::default(), |sum, class| sum + class.resumable)
    }

    fn above(&self, class: usize) -> impl Iterator<Item = &ClassLoad> {
        self.classes.iter().take(class)
    }

    /// What the classes above `class` have running.
    pub fn running_above(&self, now: Seconds, class: usize) -> Need {
        self.above(class).map(|class| class.running(now)).sum()
    }

    /// What they have waiting for this backend at other gateways.
    pub fn waiting_above(&self, class: usize) -> Load {
        self.above(class).fold(Load::default(), |sum, class| sum + load(class.peers.waiting))
    }

    /// The most that they have had running or waiting `within` this time.
    pub fn peak_above(&self, now: Seconds, class: usize, within: Seconds) -> Need {
        self.above(class).map(|class| class.peak(now, within)).sum()
    }

    /// The time until their next request is expected. One that is late is taken to stay away for as
    /// long again.
    pub fn expected_gap_above(&self, now: Seconds, class: usize) -> Seconds {
        let gaps = self.above(class).filter_map(|it| Some((it.last_arrival? + it.gap - now).abs()));
        gaps.fold(f64::INFINITY, f64::min)
    }

    /// A higher class has found no room. Shortages within a second count as one.
    pub fn note_shortage(&mut self, now: Seconds) {
        let [each, _, memory] = POLICY.shortage_memory;
        if self.shortages.value == 0.0 || now >= self.shortages.at + 1.0 {
            self.shortages.add(now, each, memory);
        }
    }

    /// How far back the peak reaches that cuttable work leaves free. It grows with each shortage,
    /// so that room which keeps being taken back is no longer refilled.
    pub fn shortage_memory(&self, now: Seconds) -> Seconds {
        self.shortages.get(now).min(POLICY.shortage_memory[1])
    }

    pub fn has_long_prefill(&self, now: Seconds) -> bool {
        self.long_prefill.is_some_and(|(_, until)| now < until)
    }

    pub fn end_prefill(&mut self, ticket: Ticket) {
        self.long_prefill.take_if(|(long, _)| *long == ticket);
    }
}
