// A line chart of samples taken once a second.

import { make } from "./elements.js";

/** @typedef {{name: string, color: string, values: (number | null)[]}} Series */

const SVG = "http://www.w3.org/2000/svg";

/** A round number that is no less than `most`.
 * @type {(most: number) => number} */
function ceiling(most) {
  const unit = 10 ** Math.floor(Math.log10(most));
  return unit * ([1, 2, 3, 4, 6, 8].find((step) => step * unit >= most) ?? 10);
}

/** @type {(commands: string, classes: string, color?: string) => SVGElement} */
function path(commands, classes, color = "") {
  const line = document.createElementNS(SVG, "path");
  line.setAttribute("d", commands);
  line.setAttribute("class", classes);
  line.style.color = color;
  return line;
}

/**
 * @param {Series[]} series Their last values are now.
 * @param {(value: number | null | undefined) => string} format
 * @param {number | null} objective Drawn as a dashed line.
 * @returns {HTMLElement}
 */
export function chart(series, format, objective = null) {
  const minutes = Math.max(1, ...series.map(({ values }) => Math.ceil(values.length / 60)));
  const most = Math.max((objective ?? 0) * 1.1, ...series.flatMap(({ values }) => values.map(Number)));
  const [width, top] = [minutes * 60, ceiling(most || 1)];
  const height = (/** @type {number} */ value) => (100 - (100 * value) / top).toFixed(1);
  const picture = document.createElementNS(SVG, "svg");
  picture.setAttribute("viewBox", `0 0 ${width} 100`);
  picture.setAttribute("preserveAspectRatio", "none");
  picture.setAttribute("aria-hidden", "true");
  picture.append(path(`M0 0H${width}M0 50H${width}M0 100H${width}`, "grid"));
  const legend = make("figcaption", "");
  for (const { name, color, values } of series) {
    const steps = values.map((value, index) => {
      if (value == null) return "";
      const point = `${width - values.length + 1 + index} ${height(value)}`;
      return values[index - 1] == null ? `M${point}h0` : `L${point}`;
    });
    picture.append(path(steps.join(""), "series", `var(--${color})`));
    const entry = make("span", "", `● ${name} ${format(values.at(-1))}`);
    entry.style.color = `var(--${color})`;
    legend.append(entry);
  }
  if (objective != null) {
    picture.append(path(`M0 ${height(objective)}H${width}`, "limit"));
    legend.append(make("span", "", `- - objective ${format(objective)}`));
  }
  const ticks = make("div", "ticks", ...[format(top), format(top / 2), "0"].map((text) => make("span", "", text)));
  const times = make("div", "times", make("span", "", `${minutes} min ago`), make("span", "", "now"));
  return make("figure", "", ticks, picture, times, legend);
}
