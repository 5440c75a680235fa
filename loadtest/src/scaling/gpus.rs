//! A cluster's GPUs, and when each passes from one model to another.

use anteroom_admission::Seconds;

#[derive(Clone, Default)]
struct Gpu {
    is_taken: bool,
    /// The model that has it or had it last, and when it came to that model from another.
    model: Option<usize>,
    changed_hands: Option<Seconds>,
}

pub struct Gpus {
    all: Vec<Gpu>,
    /// For each change of hands, the time since that GPU's last one; infinite for its first.
    pub handovers: Vec<Seconds>,
}

impl Gpus {
    pub fn new(count: u32) -> Self {
        Self { all: vec![Gpu::default(); count as usize], handovers: Vec::new() }
    }

    pub fn free(&self) -> usize {
        self.all.iter().filter(|gpu| !gpu.is_taken).count()
    }

    /// Free GPUs are alike, so a model gets one that it had itself before one that another had.
    pub fn take(&mut self, now: Seconds, model: usize) -> Option<usize> {
        let free = self.all.iter_mut().enumerate().filter(|(_, gpu)| !gpu.is_taken);
        let (at, gpu) =
            free.min_by_key(|(_, gpu)| (gpu.model != Some(model), gpu.model.is_some()))?;
        gpu.is_taken = true;
        if gpu.model.replace(model).is_some_and(|last| last != model) {
            let last = gpu.changed_hands.replace(now);
            self.handovers.push(last.map_or(f64::INFINITY, |last| now - last));
        }
        Some(at)
    }

    pub fn give_back(&mut self, gpu: usize) {
        self.all[gpu].is_taken = false;
    }
}
