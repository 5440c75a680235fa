//! The built program, as real processes on loopback. Tests that need outside servers are marked
//! `ignore` and run by `make e2e`.

mod autoscaler;
mod backends;
mod bad_input;
mod chart;
mod commands;
mod discovery;
mod failures;
mod harness;
mod limits;
mod metering;
mod operation;
mod queueing;
mod replicas;
mod routes;
mod streaming;
mod webhook;
