//! Admission in virtual time.

mod fairness;
mod invariants;
mod limits;
mod queueing;
mod rig;
