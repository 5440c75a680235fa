//! A running mean that forgets.

/// The plain mean of the first `MEMORY` samples, and an exponentially weighted one after that.
#[derive(Clone, Copy, Debug, Default)]
pub struct Average<const MEMORY: u32> {
    mean: f64,
    samples: u32,
}

impl<const MEMORY: u32> Average<MEMORY> {
    pub fn add(&mut self, sample: f64) {
        self.samples = (self.samples + 1).min(MEMORY);
        self.mean += (sample - self.mean) / f64::from(self.samples);
    }

    pub fn get(self) -> Option<f64> {
        self.after(1)
    }

    /// The mean, once it rests on this many samples.
    pub fn after(self, samples: u32) -> Option<f64> {
        (self.samples >= samples).then_some(self.mean)
    }

    pub fn or(self, default: f64) -> f64 {
        self.get().unwrap_or(default)
    }
}
