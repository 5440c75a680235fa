//! Admission in virtual time.

mod engine;
mod fairness;
mod invariants;
mod limits;
mod pacing;
mod queueing;
mod rig;
