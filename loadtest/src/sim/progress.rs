//! How the gateway reports a stream's progress to admission: the first token at once, then in
//! batches, and with a count that is estimated from the chunks.

use anteroom_admission::Seconds;

use super::gateway::BYTES_PER_TOKEN;

const REPORT_INTERVAL: Seconds = 0.1;
/// The gateway counts one token for each chunk, or one for this many bytes if that gives more.
const MOST_BYTES_PER_TOKEN: f64 = 6.0;

#[derive(Clone, Copy, Default)]
pub struct Progress {
    chunks: u64,
    reported: u64,
    next_report: Seconds,
}

impl Progress {
    /// A chunk has brought the stream to `tokens`. Returns how many more to report, if a report
    /// is due.
    pub fn on_chunk(&mut self, now: Seconds, tokens: u32, is_last: bool) -> Option<u64> {
        self.chunks += 1;
        if now < self.next_report && !is_last {
            return None;
        }
        self.next_report = now + REPORT_INTERVAL;
        let by_bytes = f64::from(tokens) * BYTES_PER_TOKEN / MOST_BYTES_PER_TOKEN;
        let counted = self.chunks.max(by_bytes as u64);
        Some(counted - std::mem::replace(&mut self.reported, counted)).filter(|&more| more > 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_token_is_reported_at_once_and_the_rest_in_batches() {
        let mut progress = Progress::default();
        let reports = (1..=10).filter_map(|token| {
            Some((token, progress.on_chunk(0.03 * f64::from(token), token, token == 10)?))
        });
        assert_eq!(reports.collect::<Vec<_>>(), [(1, 1), (5, 4), (9, 4), (10, 1)]);
    }
}
