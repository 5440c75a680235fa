//! The built program, as real processes on loopback. Tests that need outside servers are marked
//! `ignore` and run by `make e2e`.

mod autoscaler;
mod backends;
mod bad_input;
mod batch;
mod chart;
mod commands;
mod continuing;
mod dashboard;
mod discovery;
mod dry_run;
mod examples;
mod failures;
mod framing;
mod harness;
mod health;
mod identity;
mod isolation;
mod limits;
mod metering;
mod models;
mod monitoring;
mod operation;
mod pod_queue;
mod process;
mod queueing;
mod released;
mod replicas;
mod review;
mod routes;
mod store;
mod streaming;
mod webhook;
