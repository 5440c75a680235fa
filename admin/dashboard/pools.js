// The gateway's pools, and the charts and backends of the one that the address names.

import { adviceOnBottleneck } from "./advice.js";
import { chart } from "./chart.js";
import { amount, clock, duration, gauge, make, NONE, panel, percent, prose, table } from "./elements.js";
import { attainmentOf, stateOf, toneOf, worstFirst } from "./verdict.js";

/** @import { Backend, BackendEvent, History, Overview, PoolSummary, Traffic } from "./overview.js" */

const MAX_POOLS = 50;
const MAX_EVENTS = 6;

export const chosenPool = () => new URLSearchParams(location.hash.slice(1)).get("pool") ?? "";

/** @type {(overview: Overview) => HTMLElement} */
export function poolList({ pools, pool: chosen, dry_run }) {
  const link = (/** @type {PoolSummary} */ { name }) => {
    const anchor = make("a", "", name);
    anchor.setAttribute("href", `#${new URLSearchParams({ pool: name })}`);
    anchor.setAttribute("aria-current", String(name === chosen?.name));
    return anchor;
  };
  // Rows keep their order while they all fit, so that a link does not move from under the pointer.
  const rows = table(pools.length > MAX_POOLS ? worstFirst(pools).slice(0, MAX_POOLS) : pools, "None.", [
    ["Pool", link, "name"],
    ["Backends up", ({ up, backends }) => `${up} of ${backends}`, "figure"],
    ["Requests", ({ tally }) => amount(tally.requests), "figure"],
    ["In time", (pool) => (attainmentOf(pool) == null ? NONE : percent(attainmentOf(pool) ?? 0)), "figure"],
    ["Waiting", ({ waiting }) => amount(waiting), "figure"],
    ["Preemptions", ({ preemptions }) => amount(preemptions), "figure"],
    ["State", (pool) => make("span", toneOf(pool), ...stateOf(pool, dry_run))],
  ]);
  return panel("Pools", pools.length > 1 ? "last minute; choose one for its charts and backends" : "last minute", rows);
}

/** @type {(overview: Overview) => HTMLElement[]} */
export function charts({ traffic, pool, dry_run }) {
  /** @type {(field: keyof Traffic, color: string) => import("./chart.js").Series} */
  const flow = (field, color) => ({ name: field.replace("_", " "), color, values: traffic.map((it) => it[field]) });
  const flows = [flow("offered", "quiet"), flow("served", "good"), flow("refused", "warn"), flow("failed", "bad")];
  const lanes = (/** @type {keyof History} */ field) =>
    (pool?.classes ?? []).map((lane, index) => ({
      ...lane,
      color: `series-${index % 5}`,
      values: lane.history[field],
    }));
  // A best-effort class waits far past the objective by design, and would flatten the others.
  const bound = lanes("ttft").filter((lane) => !lane.best_effort);
  const requests = chart(dry_run ? [...flows, flow("would_refuse", "series-1")] : flows, amount);
  return [
    panel("Requests", "a second, all pools", requests, "plot"),
    panel("Queue", pool?.name ?? "", chart(lanes("queue_depth"), amount), "plot"),
    panel("Time to first token", "p95", chart(bound, duration, pool?.ttft_objective), "plot"),
    panel("Time between tokens", "p95", chart(lanes("inter_token"), duration, pool?.inter_token_objective), "plot"),
  ];
}

/** @type {(event: BackendEvent) => string} */
const change = ({ time, backend, health, why }) =>
  `${clock(time)}: ${backend} ${health ? `is ${health}` : "has left"}${why ? `: ${why}` : ""}.`;

/** @type {(overview: Overview) => HTMLElement} */
export function backends({ pool }) {
  if (!pool) return make("div", "");
  const { cap, events } = pool;
  const advice = (/** @type {Backend} */ { health, bottleneck }) =>
    health === "up" ? adviceOnBottleneck(bottleneck, cap != null) : undefined;
  const state = (/** @type {Backend} */ backend) => {
    const event = events.findLast((it) => it.backend === backend.name);
    if (backend.health !== "up") return event ? `Since ${clock(event.time)}: ${event.why}` : NONE;
    return advice(backend) ? prose(`Full: ${advice(backend)?.[0]}`) : "It has room";
  };
  const running = (/** @type {Backend} */ { in_flight }) =>
    cap == null ? amount(in_flight) : gauge(in_flight / cap, `${amount(in_flight)}, cap ${amount(cap)}`);
  const all = [...pool.backends, ...(pool.draining ?? []).map((it) => ({ ...it, health: "draining" }))];
  const rows = table(all, "None has been found.", [
    ["Backend", (backend) => backend.name, "name"],
    ["Health", ({ health }) => make("span", health === "up" ? "good" : "bad", health), "brief"],
    ["Running", running, "brief"],
    ["Step time", (backend) => duration(backend.step_time), "figure"],
    ["State", state],
    ["To run more", (backend) => prose(advice(backend)?.[1] ?? NONE)],
  ]);
  const latest = events.slice(-MAX_EVENTS).map((event) => make("p", "quiet", change(event)));
  return panel("Backends", pool.name, make("div", "", rows, ...latest.reverse()));
}
