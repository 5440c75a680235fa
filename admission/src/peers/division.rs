//! Divides a pool between gateways as one gateway would between its classes and tenants.

use std::collections::BTreeMap;

use anteroom_config::Class;

use super::PoolSummary;

/// The part of the capacity that is always divided equally, so that an idle gateway can start.
const FLOOR: f64 = 0.03;
/// The smallest fraction of its weight that a tenant has on one gateway.
const MIN_PORTION: f64 = 0.02;

/// One gateway's part.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Division {
    /// Of the pool's work, and of its time for prefill.
    pub work: f64,
    pub prefill: f64,
    /// For each tenant that also uses other gateways, the part of its demand that comes here.
    pub portions: Vec<(String, f64)>,
}

/// One tenant in one class.
struct Flow {
    weight: f64,
    /// By gateway.
    demands: Vec<f64>,
}

impl Flow {
    fn demand(&self) -> f64 {
        self.demands.iter().sum()
    }
}

/// The first summary is this gateway's own.
pub(crate) fn divide(classes: &[Class], summaries: &[&PoolSummary]) -> Division {
    let count = summaries.len();
    let mut by_class: Vec<BTreeMap<&str, Flow>> = classes.iter().map(|_| BTreeMap::new()).collect();
    for (gateway, summary) in summaries.iter().enumerate() {
        for (class, tenant, weight, demand) in
            summary.demand.iter().filter(|entry| entry.2.is_normal() && entry.3.is_normal())
        {
            let class =
                classes.iter().position(|known| &known.name == class).unwrap_or(classes.len() - 1);
            let flow = by_class[class]
                .entry(tenant)
                .or_insert_with(|| Flow { weight: 0.0, demands: vec![0.0; count] });
            flow.weight = flow.weight.max(weight.abs().into());
            flow.demands[gateway] += f64::from(demand.abs());
        }
    }
    let wanted: Vec<f64> =
        by_class.iter().map(|flows| flows.values().map(Flow::demand).sum()).collect();
    let estimates: Vec<f64> = summaries
        .iter()
        .filter_map(|summary| summary.capacity.filter(|c| c.is_normal()))
        .map(f64::from)
        .collect();
    let capacity = if estimates.is_empty() {
        wanted.iter().sum()
    } else {
        estimates.iter().sum::<f64>() / estimates.len() as f64
    };

    let assured: Vec<f64> = classes
        .iter()
        .zip(&wanted)
        .map(|(class, wanted)| wanted.min(class.min_share * capacity))
        .collect();
    let mut left = capacity - assured.iter().sum::<f64>();
    let mut given = vec![0.0; count];
    for ((flows, wanted), assured) in by_class.iter().zip(&wanted).zip(assured) {
        let more = (wanted - assured).min(left).max(0.0);
        left -= more;
        for (flow, amount) in max_min(flows.values().collect(), assured + more) {
            given
                .iter_mut()
                .zip(&flow.demands)
                .for_each(|(given, demand)| *given += amount * demand / flow.demand());
        }
    }
    let each = left.max(FLOOR * capacity).max(f64::MIN_POSITIVE) / count as f64;
    let part = |scale: &dyn Fn(&PoolSummary) -> f64| {
        let parts: Vec<f64> = given
            .iter()
            .zip(summaries)
            .map(|(given, summary)| (given + each) * scale(summary))
            .collect();
        Some(parts[0] / parts.iter().sum::<f64>())
            .filter(|part| part.is_normal())
            .unwrap_or(1.0 / count as f64)
    };

    let mut totals = BTreeMap::<&str, (f64, f64)>::new();
    for (&tenant, flow) in by_class.iter().flatten() {
        let total = totals.entry(tenant).or_default();
        *total = (total.0 + flow.demands[0], total.1 + flow.demand());
    }
    let spread = totals.into_iter().filter(|(_, (here, all))| *here > 0.0 && here < all);
    Division {
        work: part(&|_| 1.0),
        prefill: part(&|summary| f64::from(summary.prefill_part).clamp(0.001, 1.0)),
        portions: spread
            .map(|(tenant, (here, all))| (tenant.to_owned(), (here / all).max(MIN_PORTION)))
            .collect(),
    }
}

/// Weighted max-min shares: flows that ask for less than their share get all of it, and the others
/// divide the rest.
fn max_min(mut flows: Vec<&Flow>, mut capacity: f64) -> impl Iterator<Item = (&Flow, f64)> {
    flows.sort_by(|a, b| (a.demand() / a.weight).total_cmp(&(b.demand() / b.weight)));
    let mut weight: f64 = flows.iter().map(|flow| flow.weight).sum();
    flows.into_iter().map(move |flow| {
        let amount = flow.demand().min(capacity * flow.weight / weight.max(flow.weight));
        capacity -= amount;
        weight -= flow.weight;
        (flow, amount)
    })
}

#[cfg(test)]
mod tests {
    use anteroom_config::Span;

    use super::*;

    /// Each gateway's part of a capacity of 100, in whole percent.
    fn parts(gateways: &[&[(&str, &str, f32)]]) -> Vec<f64> {
        let class = |name: &str, min_share| Class {
            name: name.into(),
            queue_timeout: Span::default(),
            min_share,
            best_effort: false,
            preemptible: None,
            objectives: Default::default(),
        };
        let summaries = gateways.iter().map(|demand| PoolSummary {
            capacity: Some(100.0),
            demand: demand
                .iter()
                .map(|&(class, tenant, work)| (class.into(), tenant.into(), 1.0, work))
                .collect(),
            ..PoolSummary::default()
        });
        let summaries: Vec<PoolSummary> = summaries.collect();
        let mut order: Vec<&PoolSummary> = summaries.iter().collect();
        let next = |_| {
            let part = divide(&[class("high", 0.0), class("low", 0.1)], &order).work;
            order.rotate_left(1);
            (part * 100.0).round()
        };
        (0..gateways.len()).map(next).collect()
    }

    #[test]
    fn tenants_and_classes_fare_as_behind_one_gateway() {
        assert_eq!(
            parts(&[&[("high", "a", 140.0)], &[("high", "b", 50.0)], &[("high", "c", 20.0)]]),
            [40.0, 40.0, 20.0]
        );
        assert_eq!(parts(&[&[("low", "a", 500.0)], &[("high", "b", 500.0)]]), [11.0, 89.0]);
        assert_eq!(
            parts(&[&[("high", "a", 99.0), ("high", "b", 99.0)], &[("high", "a", 99.0)]]),
            [74.0, 26.0]
        );
        assert_eq!(parts(&[&[("high", "a", 20.0)], &[]]), [60.0, 40.0]);
    }
}
