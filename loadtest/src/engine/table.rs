//! A table of step times: a full grid over four axes, interpolated between its points.

use std::collections::BTreeMap;

use anteroom_admission::Seconds;
use anyhow::{Context, ensure};

use crate::csv_file;

const COLUMNS: [&str; 5] =
    ["prefill_tokens", "prefill_context", "sequences", "context_per_sequence", "step_ms"];

/// A value for each axis, in the order of [`COLUMNS`].
pub type Point = [f64; 4];

pub struct Table {
    /// Each is sorted and not empty.
    pub axes: [Vec<f64>; 4],
    /// In the order of [`grid`].
    times: Vec<Seconds>,
}

/// Every combination of the axes' values, with the last axis changing fastest.
pub fn grid([a, b, c, d]: &[Vec<f64>; 4]) -> impl Iterator<Item = Point> {
    a.iter().flat_map(move |&a| {
        b.iter()
            .flat_map(move |&b| c.iter().flat_map(move |&c| d.iter().map(move |&d| [a, b, c, d])))
    })
}

fn describe(point: [u32; 4]) -> String {
    let parts: Vec<_> =
        COLUMNS.iter().zip(point).map(|(name, at)| format!("{name} {at}")).collect();
    parts.join(", ")
}

impl Table {
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        let mut rows = BTreeMap::new();
        csv_file::rows(text, COLUMNS, |[a, b, c, d, time]| {
            let (point, time) = ([a.count()?, b.count()?, c.count()?, d.count()?], time.number()?);
            ensure!((0.001..=1e6).contains(&time), "step_ms must be from 0.001 to a million");
            let earlier = rows.insert(point, time).unwrap_or(time);
            ensure!(earlier == time, "a second, different time for {}", describe(point));
            Ok(())
        })?;
        let axes: [Vec<f64>; 4] = std::array::from_fn(|axis| {
            let mut values = crate::score::sorted(rows.keys().map(|point| point[axis].into()));
            values.dedup();
            values
        });
        for axis in [0, 2] {
            ensure!(
                axes[axis].len() > 1 && axes[axis][0] == 0.0,
                "{} needs rows at 0 and above 0",
                COLUMNS[axis]
            );
        }
        let times = grid(&axes).map(|point| {
            let point = point.map(|at| at as u32);
            let missing = || format!("the grid is not full: no row has {}", describe(point));
            rows.get(&point).map(|millis| millis / 1e3).with_context(missing)
        });
        Ok(Self { times: times.collect::<Result<_, _>>()?, axes })
    }

    /// The far corner of the grid.
    pub fn largest(&self) -> Point {
        self.axes.each_ref().map(|axis| axis[axis.len() - 1])
    }

    /// Interpolates linearly along each axis. Beyond an axis's end, time grows at the mean slope
    /// of the whole axis, which noise in one row disturbs little, and never falls.
    pub fn time(&self, point: Point) -> Seconds {
        let (mut corners, mut fractions, mut stride) = ([0; 16], [0.0; 4], 1);
        for (at, axis) in self.axes.iter().enumerate().rev() {
            let above = axis.partition_point(|&value| value <= point[at]);
            let (low, high) =
                if above == axis.len() { (0, above - 1) } else { (above.saturating_sub(1), above) };
            if high > low {
                fractions[at] = (point[at] - axis[low]) / (axis[high] - axis[low]);
            }
            for (corner, index) in corners.iter_mut().enumerate() {
                *index += stride * if corner >> at & 1 == 0 { low } else { high };
            }
            stride *= axis.len();
        }
        let mut times = corners.map(|index| self.times[index]);
        for (at, fraction) in fractions.into_iter().enumerate().rev() {
            for corner in 0..1 << at {
                let (low, high) = (times[corner], times[corner + (1 << at)]);
                let time = low + (high - low) * fraction;
                times[corner] = if fraction > 1.0 { time.max(high) } else { time };
            }
        }
        times[0]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// 10 ms, plus 0.1 a prefilled token, plus 0.001 a token of the sequences' context.
    fn text() -> String {
        let axes = [vec![0.0, 100.0], vec![0.0], vec![0.0, 1.0, 8.0], vec![0.0, 1000.0]];
        grid(&axes).fold(COLUMNS.join(","), |text, [a, b, c, d]| {
            format!("{text}\n{a},{b},{c},{d},{}", 10.0 + 0.1 * a + 0.001 * c * d)
        })
    }

    #[test]
    fn times_are_interpolated_inside_the_grid_and_extrapolated_beyond_it() {
        let table = Table::parse(&text()).unwrap();
        for (point, millis) in [
            ([100.0, 0.0, 8.0, 1000.0], 28.0),
            ([50.0, 77.0, 4.0, 500.0], 17.0),
            ([200.0, 0.0, 16.0, 4000.0], 94.0),
        ] {
            assert!((table.time(point) * 1e3 - millis).abs() < 1e-9, "{point:?}");
        }
    }

    #[test]
    fn a_missing_or_contradicting_row_is_named() {
        let error = |text: String| format!("{:#}", Table::parse(&text).err().unwrap());
        let point = "prefill_tokens 0, prefill_context 0, sequences 1, context_per_sequence 0";
        assert_eq!(
            error(text().replace("\n0,0,1,0,10", "")),
            format!("the grid is not full: no row has {point}")
        );
        assert_eq!(
            error(text() + "\n0,0,1,0,11"),
            format!("line 14: a second, different time for {point}")
        );
        assert_eq!(error(COLUMNS.join(",")), "prefill_tokens needs rows at 0 and above 0");
    }
}
