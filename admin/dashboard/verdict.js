// The top of the gateway's page: whether anything is wrong, for whom, why, and what to change.

import { adviceOn, adviceOnBottleneck } from "./advice.js";
import { amount, clock, make, NONE, notices, panel, percent, prose, table, tile } from "./elements.js";

/** @import { Content, Tone } from "./elements.js" */
/** @import { Cause, Overview, PoolSummary, Traffic } from "./overview.js" */

/** Below this part of its requests served in time, a pool is in trouble. */
const GOOD_ATTAINMENT = 0.95;
/** So that the first causes stay on the first screen. The table of pools has the rest. */
const MAX_POOL_NOTICES = 2;

/** A pool with no backend up serves nothing, unless it is scaled to zero and nobody has asked for it.
 * @type {(pool: PoolSummary) => number | null} */
export const attainmentOf = ({ up, backends, tally, waiting, attainment }) =>
  up === 0 && backends + tally.requests + waiting > 0 ? 0 : attainment;

/** @type {(pool: PoolSummary) => boolean} */
const isLate = (pool) => (attainmentOf(pool) ?? 1) < GOOD_ATTAINMENT;

/** @type {(pools: PoolSummary[]) => PoolSummary[]} */
export const worstFirst = (pools) => pools.toSorted((a, b) => (attainmentOf(a) ?? 2) - (attainmentOf(b) ?? 2));

/** @type {(pool: PoolSummary) => Tone} */
export const toneOf = (pool) => (isLate(pool) ? "bad" : pool.up < pool.backends || pool.up === 0 ? "warn" : "good");

/** @type {(pool: PoolSummary, isDryRun: boolean) => Content[]} */
export function stateOf(pool, isDryRun) {
  const { up, backends, loss, attainment, tally } = pool;
  const lost = loss ? ` ${loss.backend} was lost at ${clock(loss.time)}: ${loss.why}.` : "";
  if (up === 0) return [`No backend is up.${lost} `, prose("Start one, or correct `backends` or `health.path`.")];
  const missing = up < backends ? `${up} of ${backends} backends are up.${lost} ` : "";
  if (!isLate(pool)) return [missing || "Well."];
  const full = adviceOnBottleneck(pool.bottleneck, pool.is_capped);
  const remedies = [
    tally.shortfalls > 0 && !full && ". The table of who is not served says why.",
    isDryRun && ", as nothing is held back. With `mode: enforce`, some are refused and the rest kept in time.",
    full && `: ${full[0]}. ${full[1]}`,
  ];
  const remedy = remedies.find(Boolean) || ". Replies are slower than its objectives. Add backends, or loosen them.";
  return [`${missing}${percent(attainment ?? 0)} served in time`, prose(remedy)];
}

/** @type {(overview: Overview) => HTMLElement} */
export function alarms({ dry_run, draining, config_is_current, redis_fallback, usage, batches, pools, causes }) {
  const troubled = worstFirst(pools).filter((pool) => toneOf(pool) !== "good");
  const more = troubled.length - MAX_POOL_NOTICES;
  /** @type {[boolean, Tone, Content][]} */
  const all = [
    [draining, "bad", "This gateway is shutting down. It finishes the requests that it has."],
    [!config_is_current, "bad", "The configuration was refused, and the last good one serves. The log says why."],
    [redis_fallback, "bad", "Redis is out of reach, so limits are not shared with the other gateways."],
    [usage?.store_is_up === false, "bad", "The store is out of reach. Usage waits in memory, and batches are paused."],
    [!!batches?.some((batch) => batch.is_late), "warn", "A batch would miss its window at this pace. Add backends."],
  ];
  for (const pool of troubled.slice(0, MAX_POOL_NOTICES)) {
    all.push([
      true,
      toneOf(pool),
      make("span", "", make("strong", "", `Pool ${pool.name}. `), ...stateOf(pool, dry_run)),
    ]);
  }
  all.push([more > 0, "warn", `Further pools in trouble: ${more}.`]);
  const isWell = !dry_run && causes.length === 0 && !all.some(([holds]) => holds);
  return notices([
    ...all,
    [isWell, "good", "Nothing is wrong."],
    [dry_run, "warn", "Dry run: nothing is held back. Predictions cannot know how clients would retry once refused."],
  ]);
}

/** @type {(overview: Overview) => HTMLElement} */
export function tiles({ traffic, dry_run, pools }) {
  const latest = traffic.slice(-60);
  /** @type {(title: string, field: keyof Traffic, tone?: Tone) => HTMLElement} */
  const count = (title, field, tone = "") => {
    const total = Math.round(latest.reduce((sum, sample) => sum + sample[field], 0));
    return tile(title, amount(total), "in the last minute", total > 0 ? tone : "");
  };
  const [worst] = worstFirst(pools);
  const met = worst ? attainmentOf(worst) : null;
  const aside = worst && worst.tally.unserved > worst.tally.shortfalls ? "; tenants' own limits aside" : "";
  const scope = pools.length > 1 ? `worst pool: ${worst?.name}` : "worst class, last minute";
  return make(
    "div",
    "tiles",
    count("Offered", "offered"),
    count("Served", "served"),
    count("Refused", "refused", "warn"),
    count("Failed", "failed", "bad"),
    ...(dry_run ? [count("Would be refused", "would_refuse", "warn")] : []),
    met == null
      ? tile("Served in time", NONE, "no requests in the last minute")
      : tile("Served in time", percent(met), `${scope}${aside}`, toneOf(worst)),
  );
}

/** @type {(cause: Pick<Cause, "tenant" | "key">) => string} */
export const who = ({ tenant, key }) => (tenant == null ? "(unknown)" : `${tenant} / ${key}`);

/** @type {(cause: Cause, pools: PoolSummary[]) => PoolSummary | undefined} */
export const poolOf = (cause, pools) => pools.find((pool) => pool.name === cause.pool);

/** @type {(cause: Cause, pool?: PoolSummary) => HTMLElement} */
export function reason(cause, pool) {
  const detail = cause.code.startsWith("backend_") ? cause.backend : cause.code.startsWith("model_") && cause.model;
  const words = prose(adviceOn(cause, pool)[0]);
  return make("span", "", words, detail ? ` (${detail}) ` : " ", make("code", "quiet", cause.code));
}

/** @type {(causes: Cause[], pools: PoolSummary[], otherwise: string) => HTMLElement} */
function causeTable(causes, pools, otherwise) {
  return table(causes, otherwise, [
    ["Tenant / key", (cause) => make("strong", "", who(cause)), "name"],
    ["Pool, class", (cause) => [cause.pool, cause.class].filter(Boolean).join(", ") || NONE, "name"],
    ["Requests", (cause) => amount(cause.requests), "figure"],
    ["Why", (cause) => reason(cause, poolOf(cause, pools))],
    ["What to change", (cause) => prose(adviceOn(cause, poolOf(cause, pools))[1] || NONE)],
  ]);
}

/** @type {(overview: Overview) => HTMLElement} */
export const unserved = ({ causes, pools, dry_run }) =>
  panel("Who is not served", `last minute${dry_run ? ", in fact" : ""}`, causeTable(causes, pools, "Nobody."));

/** @type {(overview: Overview) => HTMLElement} */
export function predicted({ predictions, pools, dry_run }) {
  if (!dry_run) return make("div", "");
  const used = pools.filter(({ tally }) => tally.served > 0);
  const doubts = [
    used.length === 0 && "Cannot tell: no reply has ended in the last minute.",
    used.some(({ is_timed }) => !is_timed) && "Cannot tell yet for capacity and caps: the backends are being timed.",
    used.some(isLate) && "Cannot tell: objectives are being missed, so enforcing may refuse some.",
  ];
  const doubt = doubts.find(Boolean);
  const rows = causeTable(predictions, pools, doubt || "Nobody. Set `mode: enforce` once this has seen a peak.");
  // Where a pool's own overload is among the predictions, its missed objectives are accounted for.
  const isExplained = (/** @type {PoolSummary} */ { name }) => predictions.some((it) => it.pool === name && !it.limit);
  const others = used.filter((pool) => (!pool.is_timed || isLate(pool)) && !isExplained(pool));
  const names = others.slice(0, MAX_POOL_NOTICES).map(({ name }) => name);
  const why = others.some(isLate) ? "objectives are being missed" : "the backends are being timed";
  const caveat = `Cannot tell whether more would be refused for capacity in ${names.join(", ")}: ${why}.`;
  const more = predictions.length > 0 && others.length > 0 ? caveat : "";
  return panel("Who would be refused", "last minute, predicted", make("div", "", rows, make("p", "quiet", more)));
}
