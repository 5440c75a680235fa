//! Kubernetes's HorizontalPodAutoscaler with its default behaviour, to compare with.

use std::collections::VecDeque;

use anteroom_admission::Seconds;

pub const PERIOD: Seconds = 15.0;
const TOLERANCE: f64 = 0.1;
const SCALE_DOWN_WINDOW: Seconds = 300.0;

pub struct Hpa {
    /// The replica counts recommended during the scale-down window, with their times.
    recommendations: VecDeque<(Seconds, u32)>,
}

impl Hpa {
    pub fn new(replicas: u32) -> Self {
        Self { recommendations: [(0.0, replicas)].into() }
    }

    /// For a metric of pods, given as the sum over those that are ready of value over target.
    /// The others count as 0 when scaling up, and as on target when scaling down.
    pub fn by_pods(&mut self, now: Seconds, replicas: u32, ready: u32, load: f64) -> u32 {
        let (all, is_rising) = (f64::from(replicas), load > f64::from(ready));
        let load = if is_rising { load.max(all) } else { load + all - f64::from(ready) };
        self.by_total(now, replicas, load)
    }

    /// For an external metric with an `AverageValue` target, given as value over target.
    pub fn by_total(&mut self, now: Seconds, replicas: u32, load: f64) -> u32 {
        let is_near = (load / f64::from(replicas) - 1.0).abs() <= TOLERANCE;
        let recommendation = if is_near { replicas } else { load.ceil() as u32 };
        self.recommendations.retain(|(at, _)| now - at < SCALE_DOWN_WINDOW);
        self.recommendations.push_back((now, recommendation));
        match recommendation > replicas {
            true => recommendation.min((2 * replicas).max(replicas + 4)),
            false => {
                self.recommendations.iter().map(|past| past.1).max().unwrap_or(0).min(replicas)
            }
        }
    }
}
