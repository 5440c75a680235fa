//! The results of runs at one or more loads: as a table, as JSON, and as one HTML file.

pub mod plot;

use anteroom_admission::Seconds;
use html_escape::encode_text;
use serde::Serialize;

use self::plot::Series;
use crate::score::{CEILING, Record, Sample, Scorer, Summary, quantile, samples, sorted};
use crate::traffic::{Client, Planned};

/// Points on a curve.
const POINTS: usize = 200;
/// The most tenants that a table or a plot shows.
const MOST_TENANTS: usize = 20;

#[derive(Serialize)]
pub struct Report {
    /// What was measured, and how.
    pub subject: String,
    pub simulated: bool,
    pub ttft_objective: Seconds,
    pub inter_token_objective: Seconds,
    pub ceiling: f64,
    pub runs: Vec<Run>,
}

#[derive(Serialize)]
pub struct Run {
    pub label: String,
    #[serde(flatten)]
    pub summary: Summary,
    pub tenants: Vec<Tenant>,
    /// Seconds against the fraction of admitted requests whose first token came by then.
    pub ttft_curve: Vec<(Seconds, f64)>,
    /// Seconds against the requests that were waiting for a first token or a refusal.
    pub waiting: Vec<(Seconds, f64)>,
}

#[derive(Serialize)]
pub struct Tenant {
    pub name: String,
    #[serde(flatten)]
    pub summary: Summary,
}

impl Run {
    pub fn new(
        label: String,
        scorer: &Scorer,
        clients: &[Client],
        planned: &[Planned],
        records: &[Record],
    ) -> Self {
        let samples = samples(planned, records);
        let tenants = clients.iter().enumerate().map(|(index, client)| Tenant {
            name: client.label(),
            summary: scorer
                .summarize(samples.iter().filter(|sample| sample.planned.client == index)),
        });
        let fractions = (0..=POINTS).map(|point| point as f64 / POINTS as f64);
        let ttfts = sorted(scorer.in_window(&samples).filter_map(Sample::ttft));
        let starts = sorted(records.iter().map(|record| record.sent));
        let stops = sorted(records.iter().filter_map(|record| record.first_token.or(record.ended)));
        let waiting = |at: Seconds| {
            starts.partition_point(|&t| t <= at).saturating_sub(stops.partition_point(|&t| t <= at))
        };
        Self {
            label,
            summary: scorer.summarize(samples.iter()),
            tenants: tenants.collect(),
            ttft_curve: fractions
                .clone()
                .filter(|_| !ttfts.is_empty())
                .map(|part| (quantile(&ttfts, part), part))
                .collect(),
            waiting: fractions
                .map(|part| part * scorer.window.end)
                .map(|at| (at, waiting(at) as f64))
                .collect(),
        }
    }
}

/// A Markdown table whose columns line up in a terminal. The first row is the header.
pub fn table(rows: &[Vec<String>]) -> String {
    let mut table = comfy_table::Table::new();
    table
        .load_preset(comfy_table::presets::ASCII_MARKDOWN)
        .set_header(&rows[0])
        .add_rows(&rows[1..]);
    table.to_string()
}

pub fn percent(fraction: f64) -> String {
    format!("{:.1}%", fraction * 100.0)
}

impl Report {
    pub fn new(subject: String, simulated: bool, scorer: &Scorer, runs: Vec<Run>) -> Self {
        let (ttft_objective, inter_token_objective) = (scorer.ttft, scorer.inter_token);
        Self { subject, simulated, ttft_objective, inter_token_objective, ceiling: CEILING, runs }
    }

    fn rows(&self) -> Vec<Vec<String>> {
        let header = [
            "Run",
            "Requests",
            "Offered",
            "Goodput",
            "Admitted",
            "Of those, met",
            "TTFT p50 / p95",
            "Per token p95",
            "Not served",
            "Preempted / continued / recomputed",
        ];
        let row = |label: String, summary: &Summary| {
            let errors = summary
                .refused
                .iter()
                .chain(&summary.failed)
                .map(|(code, count)| format!("{code} {count}"));
            vec![
                label,
                summary.requests.to_string(),
                format!("{:.2}", summary.offered_load),
                format!("{:.2}", summary.goodput),
                percent(summary.admitted_rate()),
                percent(summary.attainment()),
                summary
                    .ttft
                    .map_or("-".to_owned(), |[median, p95, _]| format!("{median:.2} / {p95:.2} s")),
                summary
                    .inter_token
                    .map_or("-".to_owned(), |[_, p95, _]| format!("{:.1} ms", p95 * 1000.0)),
                errors.collect::<Vec<_>>().join(", "),
                format!(
                    "{} / {} / {}",
                    summary.preemptions,
                    summary.continuations,
                    percent(summary.recomputed_share)
                ),
            ]
        };
        let mut rows = vec![header.map(str::to_owned).to_vec()];
        for run in &self.runs {
            rows.push(row(run.label.clone(), &run.summary));
            let tenants = run.tenants.iter().filter(|_| run.tenants.len() > 1).take(MOST_TENANTS);
            rows.extend(tenants.map(|tenant| row(format!("- {}", tenant.name), &tenant.summary)));
        }
        if self.runs.iter().all(|run| run.summary.preemptions + run.summary.continuations == 0) {
            rows.iter_mut().for_each(|row| _ = row.pop());
        }
        rows
    }

    fn legend(&self) -> String {
        let is_faster =
            !self.simulated && self.runs.iter().any(|run| run.summary.goodput > self.ceiling);
        let advice = " This server is faster than the simulated one; describe it with --engine and --engines.";
        format!(
            "Offered load and goodput are seconds of the simulated engine's work, per second and engine, so goodput's \
             ceiling is {}. It counts requests with a first token in {} s and {} ms a token.",
            self.ceiling,
            self.ttft_objective,
            self.inter_token_objective * 1000.0,
        ) + if is_faster { advice } else { "" }
    }

    pub fn table(&self) -> String {
        table(&self.rows())
    }

    pub fn text(&self) -> String {
        format!("{}\n\n{}\n\n{}", self.subject, self.table(), self.legend())
    }

    fn plots(&self) -> Vec<String> {
        let by_load = |name: &str, pick: &dyn Fn(&Summary) -> f64| {
            let mut points: Vec<_> = self
                .runs
                .iter()
                .map(|run| (run.summary.offered_load, pick(&run.summary)))
                .collect();
            points.sort_by(|a, b| a.0.total_cmp(&b.0));
            Series { name: name.to_owned(), points }
        };
        let by_run = |pick: fn(&Run) -> &Vec<(f64, f64)>| -> Vec<Series> {
            self.runs
                .iter()
                .map(|run| Series { name: run.label.clone(), points: pick(run).clone() })
                .collect()
        };
        let goodput = by_load("goodput", &|run| run.goodput);
        let most = goodput.points.last().map_or(0.0, |point| point.0);
        let corners =
            [0.0, most.min(self.ceiling), most].map(|load| (load, load.min(self.ceiling)));
        let ceiling = Series { name: "ceiling".to_owned(), points: corners.into() };
        let ttft = self.ttft_objective;
        let objective =
            Series { name: format!("objective, {ttft} s"), points: vec![(ttft, 0.0), (ttft, 1.0)] };
        let mut plots = vec![
            plot::lines(
                "Goodput against offered load",
                ["offered load", "goodput"],
                &[goodput],
                Some(ceiling),
            ),
            plot::lines(
                "Time to first token",
                ["seconds", "fraction of admitted requests"],
                &by_run(|run| &run.ttft_curve),
                Some(objective),
            ),
            plot::lines(
                "Waiting for a first token",
                ["seconds into the run", "requests"],
                &by_run(|run| &run.waiting),
                None,
            ),
        ];
        if let Some(Run { label, summary: all, tenants, .. }) = self.runs.last() {
            let shares = tenants.iter().take(MOST_TENANTS).map(|Tenant { name, summary }| {
                (
                    name.clone(),
                    vec![
                        summary.offered_load / all.offered_load.max(1e-12),
                        summary.served_load / all.served_load.max(1e-12),
                    ],
                )
            });
            plots.push(plot::shares(
                &format!("Tenant shares of work, {label}"),
                &["offered", "served"],
                &shares.collect::<Vec<_>>(),
            ));
        }
        plots
    }

    pub fn html(&self) -> String {
        let rows = self.rows().into_iter().enumerate().map(|(index, cells)| {
            let tag = if index == 0 { "th" } else { "td" };
            format!(
                "<tr>{}</tr>",
                cells
                    .iter()
                    .map(|cell| format!("<{tag}>{}</{tag}>", encode_text(cell)))
                    .collect::<String>()
            )
        });
        format!(
            "{}<p>{}</p><div class=\"wide\"><table>{}</table></div><p>{}</p><main>{}</main>\n",
            include_str!("head.html"),
            encode_text(&self.subject),
            rows.collect::<String>(),
            self.legend(),
            self.plots().concat(),
        )
    }
}
