// The gateway's tenants: their limits now, what they have used, their budgets and their batches.

import { amount, clock, duration, gauge, make, NONE, panel, percent, prose, table } from "./elements.js";

/** @import { Batch, Bucket, Budget, Limits, Overview, Spent, Tenant } from "./overview.js" */

/** The part of a budget at which its alert fires. */
const BUDGET_WARNING = 0.8;
const COST = new Intl.NumberFormat("en", {
  maximumFractionDigits: 2,
  maximumSignificantDigits: 2,
  roundingPriority: "morePrecision",
});

/** @type {(whose: string, unit: string, bucket: Bucket) => HTMLElement} */
function bucketLevel(whose, unit, { left, of, refilled_in }) {
  const debt = `${amount(-left)} ${unit} over, as replies outran their estimate; repaid in ${duration(refilled_in)}`;
  const label = left < 0 ? debt : `${amount(left)} of ${amount(of)} ${unit} left`;
  return gauge(left / of, `${whose}: ${label}`, left / of < 0.1 ? "bad" : "good");
}

/** @type {(whose: string, limits: Limits) => HTMLElement[]} */
function limitLevels(whose, { running, cap, requests, tokens }) {
  const levels = [
    requests && bucketLevel(whose, "requests", requests),
    tokens && bucketLevel(whose, "tokens", tokens),
    cap == null
      ? null
      : gauge(running / cap, `${whose}: ${running} running, cap ${cap}`, running < cap ? "good" : "bad"),
  ];
  return levels.filter((level) => level != null).map((level) => make("p", "", level));
}

/** @type {(overview: Overview) => HTMLElement} */
export function tenants({ tenants, tokens, dry_run }) {
  const limits = (/** @type {Tenant} */ { limits, keys }) => {
    const levels = [...limitLevels("tenant", limits), ...keys.flatMap((key) => limitLevels(`key ${key.name}`, key))];
    return levels.length > 0 ? make("div", "", ...levels) : make("span", "quiet", "none in use");
  };
  const share = (/** @type {Tenant} */ { tally }) => tally.tokens / (tokens || 1);
  const unserved = (/** @type {Tenant} */ { tally }) =>
    `${amount(tally.unserved)} of ${amount(tally.requests)}${dry_run ? `; ${amount(tally.would_refuse)} predicted` : ""}`;
  const rows = table(tenants, "None has sent anything since the gateway started.", [
    ["Tenant", (tenant) => tenant.name, "name"],
    ["Weight", (tenant) => amount(tenant.weight), "figure"],
    ["Tokens", (tenant) => gauge(share(tenant), `${amount(tenant.tally.tokens)}, ${percent(share(tenant))}`), "brief"],
    ["Running", (tenant) => amount(tenant.running), "figure"],
    ["Waiting", (tenant) => amount(tenant.waiting), "figure"],
    ["Not served", unserved, "figure"],
    ["Last request", ({ running, last_seen }) => (running > 0 || !last_seen ? "now" : clock(last_seen)), "figure"],
    ["Limits now", limits],
  ]);
  return panel("Tenants", "last minute, the busiest first", rows);
}

/** @type {(overview: Overview) => HTMLElement} */
export function usage({ usage }) {
  if (!usage) return make("p", "quiet", prose("Usage by day and month, budgets and batches need `store`."));
  const tokens = (/** @type {Spent} */ spent) => amount(spent.input_tokens + spent.output_tokens);
  const rows = table(usage.tenants, "Nothing has been used this month.", [
    ["Tenant", ({ name }) => name, "name"],
    ["Requests today", ({ day }) => amount(day.requests), "figure"],
    ["Tokens today", ({ day }) => tokens(day), "figure"],
    ["Cost today", ({ day }) => COST.format(day.cost), "figure"],
    ["Requests this month", ({ month }) => amount(month.requests), "figure"],
    ["Tokens this month", ({ month }) => tokens(month), "figure"],
    ["Cost this month", ({ month }) => COST.format(month.cost), "figure"],
  ]);
  return panel("Usage", "all gateways, by UTC", rows);
}

/** @type {(overview: Overview) => HTMLElement} */
export function budgets({ usage }) {
  if (!usage?.budgets.length) return make("div", "");
  const level = (/** @type {Budget} */ { used, limit, unit }) => {
    const label =
      unit === "cost"
        ? `cost ${COST.format(used)} of ${COST.format(limit)}`
        : `${amount(used)} of ${amount(limit)} tokens`;
    return gauge(used / limit, label, used >= limit ? "bad" : used >= BUDGET_WARNING * limit ? "warn" : "good");
  };
  const rows = table(usage.budgets, "", [
    ["Whose", ({ tenant, key }) => (key == null ? `tenant ${tenant}` : `key ${key} of ${tenant}`), "name"],
    ["Each", ({ period }) => period, "brief"],
    ["Used", level],
    ["Resets", ({ resets_at }) => clock(resets_at), "brief"],
  ]);
  return panel("Budgets", "the fullest first", rows);
}

/** @type {(overview: Overview) => HTMLElement} */
export function batches({ batches }) {
  if (!batches?.length) return make("div", "");
  const progress = (/** @type {Batch} */ { completed, failed, total }) =>
    gauge((completed + failed) / total, `${amount(completed + failed)} of ${amount(total)}`);
  const rows = table(batches, "", [
    ["Batch", ({ id }) => make("code", "", id)],
    ["Tenant", ({ tenant }) => tenant, "name"],
    ["Status", ({ status, is_late }) => (is_late ? make("span", "warn", `${status}, late`) : status), "brief"],
    ["Rows", progress, "brief"],
    ["Failed", ({ failed }) => amount(failed), "figure"],
    ["Rows a second", ({ rows_per_second }) => amount(rows_per_second), "figure"],
    ["Due", ({ ended_at, expires_at }) => (ended_at ? NONE : clock(expires_at)), "brief"],
  ]);
  return panel("Batches", "all gateways", rows);
}
