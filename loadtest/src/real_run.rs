//! Replays a recorded run of a real engine on a simulated one, and compares their latencies.

use std::path::Path;

use anteroom_admission::Seconds;
use anyhow::{Context, ensure};

use crate::csv_file;
use crate::engine::Profile;
use crate::report::table;
use crate::score::{Outcome, Sample, quantile, samples, sorted};
use crate::sim::{Setup, Simulation};
use crate::traffic::{Row, Schedule, Timing, Trace, token_count};

const COLUMNS: [&str; 5] = ["arrival_s", "prompt_tokens", "output_tokens", "ttft_ms", "e2e_ms"];

pub struct RealRun {
    trace: Trace,
    latencies: Latencies,
}

/// Each list is sorted.
struct Latencies {
    ttft: Vec<Seconds>,
    /// The mean time per token after the first, for each reply that has several.
    per_token: Vec<Seconds>,
}

/// A run as the CSV that [`RealRun::read`] takes. Only streams that were served have a row.
pub fn to_csv(samples: &[Sample]) -> String {
    let row = |&Sample { planned, record }: &Sample| {
        let millis = |time: Option<Seconds>| Some((time? - record.sent) * 1e3);
        let (ttft, end) = (millis(record.first_token)?, millis(record.ended)?);
        let (at, prompt, output) = (record.sent, planned.prompt, record.tokens);
        (record.outcome == Outcome::Served)
            .then(|| format!("{at:.4},{prompt},{output},{ttft:.1},{end:.1}\n"))
    };
    COLUMNS.join(",") + "\n" + &samples.iter().filter_map(row).collect::<String>()
}

impl RealRun {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        Self::parse(&csv_file::read_text(path)?).with_context(|| path.display().to_string())
    }

    fn parse(text: &str) -> anyhow::Result<Self> {
        let (mut ttft, mut per_token) = (Vec::new(), Vec::new());
        let rows = csv_file::rows(text, COLUMNS, |[at, prompt, output, first, end]| {
            let (prompt, output) = (token_count(prompt.count()?)?, token_count(output.count()?)?);
            let (first, end) = (first.number()? / 1e3, end.number()? / 1e3);
            ensure!(first <= end, "ttft_ms is more than e2e_ms");
            ttft.push(first);
            per_token.extend((output > 1).then(|| (end - first) / f64::from(output - 1)));
            Ok(Row { at: at.number()?, prompt, output, blocks: Default::default() })
        })?;
        let latencies =
            Latencies { ttft: sorted(ttft.into_iter()), per_token: sorted(per_token.into_iter()) };
        Ok(Self { trace: Trace::new("real run", rows)?, latencies })
    }

    fn replay(&self, profile: Profile, servers: usize) -> anyhow::Result<Latencies> {
        let once = 0.0..self.trace.span().next_up();
        let planned =
            Schedule::new(1).add(&self.trace, Timing::Recorded(1.0), once, &[1.0]).build();
        let setup = Setup::new(None, vec![profile; servers], Vec::new(), 1);
        let mut simulation = Simulation::new(&setup, &planned);
        simulation.run_until(f64::INFINITY);
        let records = simulation.finish();
        let lost = records.iter().filter(|record| record.outcome != Outcome::Served).count();
        ensure!(lost == 0, "the simulated engine rejected {lost} requests; check its limits");
        let samples = samples(&planned, &records);
        Ok(Latencies {
            ttft: sorted(samples.iter().filter_map(Sample::ttft)),
            per_token: sorted(samples.iter().filter_map(Sample::inter_token)),
        })
    }

    /// A table of real and simulated latencies.
    pub fn compare(&self, profile: Profile, servers: usize) -> anyhow::Result<String> {
        let (real, simulated) = (&self.latencies, self.replay(profile, servers)?);
        let figures = |times: &[Seconds]| {
            let mean = times.iter().sum::<f64>() / times.len() as f64;
            [("mean", mean), ("median", quantile(times, 0.5)), ("p95", quantile(times, 0.95))]
        };
        let mut rows = vec![["Latency", "Real", "Simulated", "Error"].map(str::to_owned).to_vec()];
        let latencies = [
            ("First token", &real.ttft, &simulated.ttft),
            ("Per token", &real.per_token, &simulated.per_token),
        ];
        for (name, real, simulated) in latencies {
            if real.is_empty() || simulated.is_empty() {
                continue;
            }
            for ((figure, real), (_, simulated)) in
                figures(real).into_iter().zip(figures(simulated))
            {
                rows.push(vec![
                    format!("{name}, {figure}"),
                    format!("{:.1} ms", real * 1e3),
                    format!("{:.1} ms", simulated * 1e3),
                    format!("{:+.1}%", (simulated / real - 1.0) * 100.0),
                ]);
            }
        }
        Ok(table(&rows))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::Formula;
    use crate::traffic::Kind;

    #[test]
    fn each_request_is_replayed_once_and_compared_with_its_recorded_times() {
        // One sequence at a time, 100 ms a step: the second request waits for the first's 11 steps.
        let formula =
            Formula { step_ms: 100.0, prefill_us: 0.0, sequence_us: 0.0, context_ns: 0.0 };
        let profile = Profile { max_num_seqs: 1, ..formula.into() };
        let text = format!("{}\n5.5,10,11,900,2900\n5,10,11,100,2100", COLUMNS.join(","));
        let table = RealRun::parse(&text).unwrap().compare(profile, 1).unwrap().replace(' ', "");
        assert!(table.contains("|Firsttoken,mean|500.0ms|400.0ms|-20.0%|"), "{table}");
        assert!(table.contains("|Pertoken,mean|200.0ms|100.0ms|-50.0%|"), "{table}");
    }

    #[test]
    fn a_recorded_run_replays_with_no_error_on_the_same_engine() {
        let (trace, profile) = (Kind::Chat.generate(1), Profile::from(Formula::DEFAULT));
        let planned =
            Schedule::new(1).add(&trace, Timing::Recorded(1.0), 0.0..20.0, &[1.0]).build();
        let setup = Setup::new(None, vec![profile.clone()], Vec::new(), 1);
        let records = Simulation::new(&setup, &planned).finish();
        let run = RealRun::parse(&to_csv(&samples(&planned, &records))).unwrap();
        let replayed = run.replay(profile, 1).unwrap();
        assert_eq!(replayed.ttft.len(), 20);
        for (real, simulated) in run.latencies.ttft.iter().zip(replayed.ttft) {
            assert!((real - simulated).abs() < 1e-4, "{real} {simulated}");
        }
    }
}
