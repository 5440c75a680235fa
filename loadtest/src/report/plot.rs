//! Line and bar plots as self-contained SVG.

use html_escape::encode_text;

const WIDTH: f64 = 560.0;
const LEFT: f64 = 58.0;
const RIGHT: f64 = WIDTH - 16.0;
const TOP: f64 = 36.0;
const BOTTOM: f64 = 256.0;
/// Told apart by most colour-blind readers, on light and on dark.
const COLOURS: [&str; 7] =
    ["#2f7ed8", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#8a8a8a"];
const STYLE: &str = "<style>.p{font:12px system-ui,sans-serif;fill:#333}.b{fill:#fff}.g{stroke:#8884}\
                     @media(prefers-color-scheme:dark){.p{fill:#ddd}.b{fill:#16181d}}</style>";

pub struct Series {
    pub name: String,
    pub points: Vec<(f64, f64)>,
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

/// Wraps a drawing that ends at `bottom` with its title and legend.
fn frame(title: &str, drawing: &str, bottom: f64, names: &[&str]) -> String {
    let mut legend = String::new();
    for (index, name) in names.iter().enumerate() {
        let (x, y) = (LEFT + (index % 3) as f64 * 165.0, bottom + 18.0 * (index / 3) as f64);
        legend += &format!(
            r#"<rect x="{x}" y="{y}" width="10" height="10" fill="{}"/>"#,
            COLOURS[index % COLOURS.len()]
        );
        legend += &text(x + 15.0, y + 9.5, "start", name);
    }
    let (height, title) =
        (bottom + 18.0 * names.len().div_ceil(3) as f64 + 6.0, encode_text(title));
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" class="p" viewBox="0 0 {WIDTH} {height}" role="img"><title>{title}</title>{STYLE}<rect class="b" width="100%" height="100%"/><text x="12" y="20" font-size="14" font-weight="600">{title}</text>{drawing}{legend}</svg>"#
    )
}

pub fn lines(title: &str, [x_label, y_label]: [&str; 2], series: &[Series]) -> String {
    let most = |pick: fn(&(f64, f64)) -> f64| {
        series.iter().flat_map(|line| &line.points).map(pick).fold(0.0, f64::max)
    };
    let (across, up) = (axis(most(|point| point.0)), axis(most(|point| point.1)));
    let x = |value: f64| LEFT + value / across.1 * (RIGHT - LEFT);
    let y = |value: f64| BOTTOM - value / up.1 * (BOTTOM - TOP);
    let mut drawing = text((LEFT + RIGHT) / 2.0, BOTTOM + 34.0, "middle", x_label);
    drawing += &format!(
        r#"<g transform="rotate(-90)">{}</g>"#,
        text(-(TOP + BOTTOM) / 2.0, 16.0, "middle", y_label)
    );
    for tick in ticks(up) {
        drawing += &format!(r#"<path class="g" d="M{LEFT} {:.1}H{RIGHT}"/>"#, y(tick));
        drawing += &text(LEFT - 6.0, y(tick) + 4.0, "end", &tick.to_string());
    }
    drawing.extend(
        ticks(across).map(|tick| text(x(tick), BOTTOM + 16.0, "middle", &tick.to_string())),
    );
    for (line, colour) in series.iter().zip(COLOURS.iter().cycle()) {
        let places = line.points.iter().map(|point| (x(point.0), y(point.1)));
        let points: Vec<String> = places.clone().map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
        drawing += &format!(
            r#"<polyline fill="none" stroke="{colour}" stroke-width="2" points="{}"/>"#,
            points.join(" ")
        );
        if points.len() <= 12 {
            drawing.extend(places.map(|(x, y)| {
                format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="3" fill="{colour}"/>"#)
            }));
        }
    }
    frame(
        title,
        &drawing,
        BOTTOM + 46.0,
        &series.iter().map(|line| line.name.as_str()).collect::<Vec<_>>(),
    )
}

/// One group of bars for each row; the values are fractions, in the order of `names`.
pub fn shares(title: &str, names: &[&str], rows: &[(String, Vec<f64>)]) -> String {
    let (mut drawing, mut y) = (String::new(), TOP);
    for (label, values) in rows {
        drawing += &text(LEFT, y + 10.0, "start", label);
        y += 15.0;
        for (value, colour) in values.iter().zip(COLOURS.iter().cycle()) {
            let width = value * (RIGHT - LEFT - 40.0);
            drawing += &format!(
                r#"<rect x="{LEFT}" y="{y}" width="{width:.1}" height="11" fill="{colour}"/>"#
            );
            drawing +=
                &text(LEFT + width + 5.0, y + 10.0, "start", &format!("{:.0}%", value * 100.0));
            y += 13.0;
        }
        y += 6.0;
    }
    frame(title, &drawing, y + 6.0, names)
}
