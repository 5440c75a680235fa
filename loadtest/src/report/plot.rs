//! Line and bar plots as self-contained SVG.

use html_escape::encode_text;

/// About a phone's screen, so that the text keeps its size there.
const WIDTH: f64 = 400.0;
const LEFT: f64 = 58.0;
const RIGHT: f64 = WIDTH - 20.0;
const PLOT_HEIGHT: f64 = 200.0;
const MARGIN: f64 = 12.0;
const LINE_HEIGHT: f64 = 18.0;
/// How many characters are sure to fit across, at the size of the text.
const COLUMNS: usize = 44;
/// Told apart by most colour-blind readers, on light and on dark.
const COLOURS: [&str; 7] =
    ["#2f7ed8", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#8a8a8a"];
const STYLE: &str = "<style>.p{font:13px system-ui,sans-serif;fill:#333}.b{fill:#fff}.g{stroke:#8884}\
                     @media(prefers-color-scheme:dark){.p{fill:#ddd}.b{fill:#16181d}}</style>";
const GUIDE: &str = r##"stroke="#8a8a8a" stroke-width="1.2" stroke-dasharray="4 4""##;

pub struct Series {
    pub name: String,
    pub points: Vec<(f64, f64)>,
}

/// The colour of one series among `count`. More than the palette holds are spread over the hues, in order.
fn colour(index: usize, count: usize) -> String {
    match count <= COLOURS.len() {
        true => COLOURS[index].to_owned(),
        false => {
            format!("hsl({:.1} 75% {}%)", 290.0 * index as f64 / count as f64, [40, 56][index % 2])
        }
    }
}

fn stroke(colour: &str) -> String {
    format!(r#"stroke="{colour}" stroke-width="2.5""#)
}

/// Returns a round distance between ticks that cuts `0..=most` into at most six parts, and the
/// end of the axis.
fn axis(most: f64) -> (f64, f64) {
    let most = if most > 0.0 && most.is_finite() { most } else { 1.0 };
    let unit = 10f64.powf((most / 6.0).log10().floor());
    let step = [1.0, 2.0, 5.0, 10.0]
        .iter()
        .map(|times| times * unit)
        .find(|step| most / step <= 6.0)
        .unwrap_or(most);
    (step, (most / step - 1e-9).ceil() * step)
}

fn ticks((step, end): (f64, f64)) -> impl Iterator<Item = f64> {
    (0..=(end / step).round() as u32).map(move |n| (f64::from(n) * step * 1e6).round() / 1e6)
}

fn text(x: f64, y: f64, anchor: &str, content: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{}</text>"#, encode_text(content))
}

/// A picture that grows downwards.
struct Canvas {
    svg: String,
    bottom: f64,
}

impl Canvas {
    fn new(title: &str) -> Self {
        let svg = format!(r#"<title>{}</title><g font-weight="600">"#, encode_text(title));
        let mut canvas = Self { svg, bottom: 4.0 };
        canvas.write(MARGIN, title);
        canvas.svg += "</g>";
        canvas.bottom += MARGIN;
        canvas
    }

    /// Adds text, on as many lines as it needs.
    fn write(&mut self, x: f64, content: &str) {
        for line in textwrap::wrap(content, COLUMNS) {
            self.bottom += LINE_HEIGHT;
            self.svg += &text(x, self.bottom - 4.0, "start", &line);
        }
    }

    fn add_legend(&mut self, name: &str, stroke: &str) {
        self.svg += &format!(r#"<path d="M{MARGIN} {}h20" {stroke}/>"#, self.bottom + 10.0);
        self.write(MARGIN + 26.0, name);
    }

    fn finish(self) -> String {
        let (height, svg) = (self.bottom + 6.0, self.svg);
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" class="p" viewBox="0 0 {WIDTH} {height}" role="img">{STYLE}<rect class="b" width="100%" height="100%"/>{svg}</svg>"#
        )
    }
}

/// A `guide`, such as a ceiling or an objective, is a thin dashed line beneath the series.
pub fn lines(
    title: &str,
    [x_label, y_label]: [&str; 2],
    series: &[Series],
    guide: Option<Series>,
) -> String {
    let guides = guide.iter().map(|guide| (guide, GUIDE.to_owned(), None));
    let coloured = series.iter().enumerate().map(|(index, line)| {
        let colour = colour(index, series.len());
        (line, stroke(&colour), Some(colour).filter(|_| line.points.len() <= 12))
    });
    let all: Vec<_> = guides.chain(coloured).collect();
    let most = |pick: fn(&(f64, f64)) -> f64| {
        all.iter().flat_map(|line| &line.0.points).map(pick).fold(0.0, f64::max)
    };
    let (across, up) = (axis(most(|point| point.0)), axis(most(|point| point.1)));
    let mut canvas = Canvas::new(title);
    let base = canvas.bottom + PLOT_HEIGHT;
    let x = |value: f64| LEFT + value / across.1 * (RIGHT - LEFT);
    let y = |value: f64| base - value / up.1 * PLOT_HEIGHT;
    canvas.svg += &text((LEFT + RIGHT) / 2.0, base + 34.0, "middle", x_label);
    canvas.svg += &format!(
        r#"<g transform="rotate(-90)">{}</g>"#,
        text(PLOT_HEIGHT / 2.0 - base, 16.0, "middle", y_label)
    );
    for tick in ticks(up) {
        canvas.svg += &format!(r#"<path class="g" d="M{LEFT} {:.1}H{RIGHT}"/>"#, y(tick));
        canvas.svg += &text(LEFT - 6.0, y(tick) + 4.0, "end", &tick.to_string());
    }
    canvas
        .svg
        .extend(ticks(across).map(|tick| text(x(tick), base + 16.0, "middle", &tick.to_string())));
    canvas.bottom = base + 40.0;
    for (line, stroke, dots) in &all {
        let places = line.points.iter().map(|point| (x(point.0), y(point.1)));
        let points: Vec<String> = places.clone().map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
        canvas.svg += &format!(r#"<polyline fill="none" {stroke} points="{}"/>"#, points.join(" "));
        if let Some(colour) = dots {
            canvas.svg.extend(places.map(|(x, y)| {
                format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="3.5" fill="{colour}"/>"#)
            }));
        }
        canvas.add_legend(&line.name, stroke);
    }
    canvas.finish()
}

/// One group of bars for each row; the values are fractions, in the order of `names`.
pub fn shares(title: &str, names: &[&str], rows: &[(String, Vec<f64>)]) -> String {
    let mut canvas = Canvas::new(title);
    for (label, values) in rows {
        canvas.write(MARGIN, label);
        for (index, value) in values.iter().enumerate() {
            let (y, width, colour) =
                (canvas.bottom, value * (RIGHT - MARGIN - 30.0), colour(index, values.len()));
            canvas.svg += &format!(
                r#"<rect x="{MARGIN}" y="{y}" width="{width:.1}" height="12" fill="{colour}"/>"#
            );
            canvas.svg +=
                &text(MARGIN + width + 5.0, y + 11.0, "start", &format!("{:.0}%", value * 100.0));
            canvas.bottom += 14.0;
        }
        canvas.bottom += 4.0;
    }
    for (index, name) in names.iter().enumerate() {
        canvas.add_legend(name, &stroke(&colour(index, names.len())));
    }
    canvas.finish()
}
