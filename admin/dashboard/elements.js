// The pieces that both pages are made of. Strings only ever become text nodes.

/** @typedef {Node | string} Content */
/** @typedef {"good" | "warn" | "bad" | "quiet" | ""} Tone */

/** @type {(tag: string, classes: string, ...children: Content[]) => HTMLElement} */
export function make(tag, classes, ...children) {
  const element = document.createElement(tag);
  element.className = classes;
  element.append(...children);
  return element;
}

export const NONE = "–";
const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

/** @type {(value: number | null | undefined) => string} */
export const amount = (value) => (value == null ? NONE : COMPACT.format(value));

/** @type {(seconds: number | null | undefined) => string} */
export function duration(seconds) {
  if (seconds == null) return NONE;
  if (seconds >= 7200) return `${amount(seconds / 3600)} h`;
  if (seconds >= 120) return `${amount(seconds / 60)} min`;
  return seconds < 1 ? `${amount(seconds * 1000)} ms` : `${amount(seconds)} s`;
}

/** @type {(part: number) => string} */
export const percent = (part) => `${Math.round(part * 1000) / 10}%`;

/** @type {(time: string) => string} */
export function clock(time) {
  const date = new Date(time);
  const isToday = date.toDateString() === new Date().toDateString();
  return date.toLocaleString([], { dateStyle: isToday ? undefined : "short", timeStyle: "medium" });
}

/** Renders one of our own sentences, with text in backticks shown as code.
 * @type {(sentence: string) => HTMLElement} */
export const prose = (sentence) =>
  make("span", "", ...sentence.split("`").map((part, index) => (index % 2 ? make("code", "", part) : part)));

/** @type {(part: number, label: string, tone?: Tone) => HTMLElement} */
export function gauge(part, label, tone = "") {
  const fill = make("span", "");
  fill.style.width = percent(Math.min(Math.max(part || 0, 0), 1));
  return make("span", "gauge", make("span", `track ${tone || "plain"}`, fill), label);
}

/** @type {(title: string, scope: string, content: Content, classes?: string) => HTMLElement} */
export const panel = (title, scope, content, classes = "") =>
  make("section", classes, make("h2", "", title, make("span", "", scope)), content);

/** @type {(title: string, value: string, note: string, tone?: Tone) => HTMLElement} */
export const tile = (title, value, note, tone = "") =>
  make("section", "tile", make("h2", "", title), make("strong", tone, value), make("p", "quiet", note));

/** Renders the sentences whose condition is true.
 * @type {(all: [boolean, Tone, Content][]) => HTMLElement} */
export const notices = (all) =>
  make(
    "div",
    "notices",
    ...all
      .filter(([holds]) => holds)
      .map(([, tone, text]) => make("p", `notice ${tone}`, text instanceof Node ? text : prose(text))),
  );

/**
 * @template Row
 * @param {Row[]} rows
 * @param {string} otherwise What to say when there are none.
 * @param {[title: string, cell: (row: Row) => Content, classes?: string][]} columns
 * @returns {HTMLElement}
 */
export function table(rows, otherwise, columns) {
  if (rows.length === 0) return make("p", "quiet", prose(otherwise));
  const head = make("tr", "", ...columns.map(([title, , classes]) => make("th", classes ?? "", title)));
  const body = rows.map((row) => {
    const cells = columns.map(([title, content, classes]) => {
      const cell = make("td", classes ?? "", make("div", "", content(row)));
      cell.dataset.label = title;
      return cell;
    });
    return make("tr", "", ...cells);
  });
  return make("table", "", make("thead", "", head), make("tbody", "", ...body));
}
