//! Admission in virtual time.

mod engine;
mod fairness;
mod invariants;
mod limits;
mod pacing;
mod preemption;
mod queueing;
mod rig;
