//! Crosses tables of step times with shapes of traffic and server, and compares pacing in each
//! cell with no gateway, with the best fixed cap and with an AIMD limiter.

mod cell;
mod shape;

pub use self::cell::{Baselines, Cell, Paced, inter_token_objective};
pub use self::shape::Shape;
use crate::report::table;
use crate::score::{quantile, sorted};

pub struct CellResult {
    pub table: String,
    pub shape: Shape,
    pub baselines: Baselines,
    pub paced: Paced,
}

/// A figure that every cell has, and the least that it should be.
struct Measure {
    name: &'static str,
    target: f64,
    of: fn(&Baselines, &Paced) -> f64,
}

const MEASURES: [Measure; 5] = [
    Measure {
        name: "0.8x: of direct",
        target: 0.97,
        of: |base, paced| ratio(paced.light, base.direct),
    },
    Measure {
        name: "0.8x, no objectives: of direct",
        target: 0.97,
        of: |base, paced| ratio(paced.light_without_objectives, base.direct),
    },
    Measure {
        name: "2x: of the best cap",
        target: 0.95,
        of: |base, paced| ratio(paced.heavy, base.capped),
    },
    Measure { name: "2x: of AIMD", target: 1.0, of: |base, paced| ratio(paced.heavy, base.aimd) },
    Measure { name: "2x: admitted that met both", target: 0.95, of: |_, paced| paced.attainment },
];

/// Two goodputs of 0 are a tie.
fn ratio(goodput: f64, baseline: f64) -> f64 {
    if goodput == baseline { 1.0 } else { goodput / baseline }
}

impl CellResult {
    pub fn new(cell: &Cell, baselines: Baselines) -> Self {
        Self {
            table: cell.table.clone(),
            shape: cell.shape,
            paced: cell.paced(&baselines),
            baselines,
        }
    }

    fn value(&self, measure: &Measure) -> f64 {
        (measure.of)(&self.baselines, &self.paced)
    }
}

/// For each measure: its median, its worst cell, and how many cells miss its target.
pub fn summary(results: &[CellResult]) -> String {
    let row = |measure: &Measure| {
        let values = sorted(results.iter().map(|result| result.value(measure)));
        let worst = results.iter().min_by(|a, b| a.value(measure).total_cmp(&b.value(measure)))?;
        let misses = values.partition_point(|&value| value < measure.target);
        Some(vec![
            measure.name.to_owned(),
            format!("{:.3}", quantile(&values, 0.5)),
            format!("{:.3}", values[0]),
            format!("{}, {}", worst.table, worst.shape.name()),
            format!("{misses} of {} below {}", values.len(), measure.target),
        ])
    };
    let header = ["Measure", "Median", "Worst", "Worst cell", "Cells"].map(str::to_owned).to_vec();
    table(&std::iter::once(header).chain(MEASURES.iter().filter_map(row)).collect::<Vec<_>>())
}

/// A row for each cell. A `!` marks a value that misses its target.
pub fn cells(results: &[CellResult]) -> String {
    let names = ["Table", "Shape", "Serves alone", "Best cap"].into_iter();
    let header = names.chain(MEASURES.iter().map(|measure| measure.name)).map(str::to_owned);
    let rows = results.iter().map(|result| {
        let Baselines { alone, best_cap, capped, .. } = result.baselines;
        let values = MEASURES.iter().map(|measure| {
            let value = result.value(measure);
            format!("{value:.3}{}", if value < measure.target { " !" } else { "" })
        });
        let (alone, capped) = (format!("{alone:.3}"), format!("{capped:.3} at {best_cap}"));
        [result.table.clone(), result.shape.name(), alone, capped]
            .into_iter()
            .chain(values)
            .collect()
    });
    table(&std::iter::once(header.collect()).chain(rows).collect::<Vec<_>>())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::EngineSpec;

    #[test]
    fn a_cell_s_baselines_are_sound_and_the_summary_names_the_worst_cell() {
        let profile = EngineSpec::shipped()[1].profile().unwrap();
        let mut results = [Shape::Labels, Shape::Embeddings].map(|shape| {
            let cell = Cell::new(&profile, shape, 1);
            CellResult::new(&cell, cell.baselines())
        });
        for CellResult { baselines: base, .. } in &results {
            assert!((0.75..0.85).contains(&(base.direct / base.alone)), "{base:?}");
            assert!(0.5 < base.alone && base.alone < base.capped, "{base:?}");
        }
        results[1].paced.heavy = 0.5 * results[1].baselines.capped;
        let summary = summary(&results).replace(' ', "");
        assert!(summary.contains("|0.500|rtx4090-llama-8b,embeddings|"), "{summary}");
    }
}
