// The gateway's page: who is being refused, why, and what to change.

import { chart } from "./chart.js";
import { amount, clock, duration, gauge, make, NONE, notices, panel, percent, prose, table, tile } from "./elements.js";
import { keepShowing, read } from "./poll.js";

/**
 * @typedef {{offered: number, served: number, refused: number, would_refuse: number}} Traffic
 * @typedef {Record<"queue_depth" | "ttft" | "inter_token", (number | null)[]>} History
 * @typedef {{name: string, best_effort: boolean, history: History, missed: (number | null)[]}} Lane
 * @typedef {{name: string, health: string, in_flight: number}
 *   & Record<"concurrency_limit" | "capacity" | "step_time", number | null>} Backend
 * @typedef {{name: string, sets_objective: boolean, backends: Backend[], classes: Lane[]}
 *   & Record<"ttft_objective" | "inter_token_objective", number | null>} Pool
 * @typedef {{time: string, code: string, dry_run: boolean, requests: number, retry_after: number | null}
 *   & Record<"tenant" | "key" | "pool" | "class" | "id", string | null>} Refusal
 * @typedef {{left: number, of: number} | null} Bucket
 * @typedef {{name: string, request_bucket: Bucket, token_bucket: Bucket}
 *   & Record<"weight" | "running" | "waiting" | "requests" | "refused" | "tokens", number>} Tenant
 * @typedef {{version: string, replicas: number, tokens: number, traffic: Traffic[], pools: string[], pool: Pool | null,
 *   recent: Refusal[], causes: Refusal[], tenants: Tenant[]}
 *   & Record<"dry_run" | "config_is_current" | "redis_fallback", boolean>} Overview
 */

const CAPACITY = "Add backends, or lower the class or the limits of the busiest tenant.";
const ENGINE = "Read the engine's log; the access log names the backend.";
/** For each outcome, why it happens and what to change. @type {Record<string, [string, string]>} */
const ADVICE = {
  overloaded: [
    "It could not be served in time",
    `${CAPACITY} To let more wait, raise \`queue_timeout\` and \`objectives.ttft\`.`,
  ],
  queue_timeout: ["No backend had room while it waited", `${CAPACITY} Or raise the class's \`queue_timeout\`.`],
  queue_full: [
    "The queue was full",
    `${CAPACITY} Or raise \`max_queue\`, \`max_queue_bytes\` or \`http.max_buffered_bytes\`.`,
  ],
  rate_limit_requests: ["Its request bucket is empty", "Raise `requests_per_minute` on the tenant or the key."],
  rate_limit_tokens: ["Its token bucket is empty", "Raise `tokens_per_minute` on the tenant or the key."],
  rate_limit_concurrency: ["It is at its own cap", "Raise `max_concurrency` on the tenant or the key."],
  request_exceeds_limit: ["The prompt is larger than its bucket", "Raise `burst_tokens`, or shorten the prompt."],
  invalid_api_key: ["The key is missing or unknown", "Give the client a key that is listed under `tenants`."],
  model_not_allowed: ["The key may not use that model", "Add the model to the key's `models`."],
  model_not_found: ["No pool serves that model", "Correct the client's `model`, or add it to a pool's `models`."],
  unknown_route: ["That path is not served", "Check the client's base URL; for OpenAI clients it ends in `/v1`."],
  invalid_request: ["The body is malformed", "Fix the client; the reply names the field."],
  body_too_large: ["The body is too large", "Raise `http.max_body_bytes`."],
  request_timeout: ["The body came too slowly", "Raise `http.body_timeout`."],
  client_timeout: ["The client stopped reading", "Fix the client, or raise `http.write_timeout`."],
  no_backend: ["No backend is up", "Start one, or correct the pool's `backends` or `health.path`."],
  backend_error: ["A backend failed it", ENGINE],
  backend_overloaded: ["A backend gave it up", "Lower `max_concurrency_per_backend`, or remove it to pace."],
  backend_timeout: ["A backend went silent", `${ENGINE} For long replies raise \`timeouts.response\`.`],
  limits_unavailable: ["Redis is out of reach", "Restore Redis, or set `redis.on_failure` to `share`."],
  draining: ["This gateway is shutting down", "Raise `drain_delay`, so that load balancers move on first."],
};
const BEST_EFFORT = "Nothing, if it can wait: a best-effort class gives way. Its `min_share` sets how far.";

let chosenPool = "";

/** @type {(overview: Overview) => HTMLElement[]} */
function tiles({ traffic, dry_run, pool }) {
  const latest = traffic.slice(-5);
  const rate = (/** @type {keyof Traffic} */ field) =>
    latest.reduce((sum, sample) => sum + sample[field], 0) / (latest.length || 1);
  const refused = rate(dry_run ? "would_refuse" : "refused");
  const misses = (pool?.classes ?? [])
    .flatMap((lane) => (lane.best_effort ? [] : lane.missed))
    .filter((part) => part != null);
  const hasObjective = pool?.sets_objective;
  const met = hasObjective && misses.length > 0 ? 1 - Math.max(...misses) : null;
  return [
    tile("Offered", amount(rate("offered")), "requests a second"),
    tile("Served", amount(rate("served")), "requests a second"),
    tile(dry_run ? "Would be refused" : "Refused", amount(refused), "requests a second", refused > 0 ? "warn" : ""),
    met == null
      ? tile("Within objectives", NONE, hasObjective ? "no streams in the last minute" : "the pool sets none")
      : tile("Within objectives", percent(met), "worst class, last minute", met >= 0.95 ? "good" : "bad"),
  ];
}

/** @type {(refusal: Refusal) => HTMLElement} */
function reason({ code, dry_run }) {
  const words = ADVICE[code]?.[0] ?? "";
  return make("span", "", dry_run ? "Would be refused: " : "", words, " ", make("code", "quiet", code));
}

/** @type {(overview: Overview) => HTMLElement} */
function causes({ causes, pool, dry_run }) {
  const remedy = (/** @type {Refusal} */ cause) => {
    const advice = ADVICE[cause.code]?.[1] ?? NONE;
    const givesWay = pool?.classes.some((lane) => lane.name === cause.class && lane.best_effort);
    return prose(givesWay && advice.startsWith(CAPACITY) ? BEST_EFFORT : advice);
  };
  const rows = table(causes, "Nobody.", [
    ["Tenant", (cause) => make("strong", "", cause.tenant ?? "(unknown)"), "name"],
    ["Class", (cause) => cause.class ?? NONE, "name"],
    ["Requests", (cause) => amount(cause.requests), "figure"],
    ["Why", reason],
    ["What to change", remedy],
  ]);
  return panel(dry_run ? "Who would be refused" : "Who is being refused", "last minute", rows);
}

/** @type {(overview: Overview) => HTMLElement} */
function poolChoice({ pools, pool }) {
  if (pools.length < 2) return make("div", "");
  const menu = document.createElement("select");
  menu.append(...pools.map((name) => new Option(name, name, name === pool?.name, name === pool?.name)));
  menu.onchange = () => {
    chosenPool = menu.value;
  };
  return make("label", "", "Pool ", menu);
}

/** @type {(overview: Overview) => HTMLElement[]} */
function charts({ traffic, pool, dry_run }) {
  const flow = (/** @type {keyof Traffic} */ field, /** @type {string} */ color) => ({
    name: field.replace("_", " "),
    color,
    values: traffic.map((sample) => sample[field]),
  });
  const flows = [flow("offered", "quiet"), flow("served", "good"), flow("refused", "bad")];
  const lanes = (/** @type {keyof History} */ field) =>
    (pool?.classes ?? []).map((lane, index) => ({
      ...lane,
      color: `series-${index % 5}`,
      values: lane.history[field],
    }));
  // A best-effort class waits far past the objective by design, and would flatten the others.
  const bound = lanes("ttft").filter((lane) => !lane.best_effort);
  return [
    panel(
      "Requests",
      "a second, all pools",
      chart(dry_run ? [...flows, flow("would_refuse", "warn")] : flows, amount),
      "plot",
    ),
    panel("Queue", "requests by class", chart(lanes("queue_depth"), amount), "plot"),
    panel("Time to first token", "p95", chart(bound, duration, pool?.ttft_objective), "plot"),
    panel("Time between tokens", "p95", chart(lanes("inter_token"), duration, pool?.inter_token_objective), "plot"),
  ];
}

/** @type {(overview: Overview) => HTMLElement} */
function backends({ pool }) {
  const load = (/** @type {Backend} */ { in_flight, concurrency_limit: limit }) =>
    limit == null
      ? amount(in_flight)
      : gauge(in_flight / limit, `${amount(in_flight)} (full at about ${amount(Math.round(limit))})`);
  const rows = table(pool?.backends ?? [], "None has been found.", [
    ["Backend", (backend) => backend.name],
    ["Health", ({ health }) => make("span", health === "up" ? "good" : "bad", health), "brief"],
    ["Running", load, "brief"],
    ["Learned capacity", ({ capacity }) => (capacity == null ? "learning" : `${amount(capacity)} work/s`), "figure"],
    ["Step time", (backend) => duration(backend.step_time), "figure"],
  ]);
  return panel("Backends", pool?.name ?? "", rows);
}

/** @type {(overview: Overview) => HTMLElement} */
function tenants({ tenants, tokens, dry_run }) {
  const left = (/** @type {Bucket} */ bucket) => {
    if (bucket == null) return make("span", "quiet", "no limit");
    const part = bucket.left / bucket.of;
    return gauge(part, `${amount(bucket.left)} of ${amount(bucket.of)}`, part < 0.1 ? "bad" : "good");
  };
  const share = (/** @type {Tenant} */ tenant) => tenant.tokens / (tokens || 1);
  const rows = table(tenants, "None has sent anything.", [
    ["Tenant", (tenant) => tenant.name, "name"],
    ["Weight", (tenant) => amount(tenant.weight), "figure"],
    ["Share of tokens", (tenant) => gauge(share(tenant), percent(share(tenant))), "brief"],
    ["Tokens", (tenant) => amount(tenant.tokens), "figure"],
    ["Running", (tenant) => amount(tenant.running), "figure"],
    ["Waiting", (tenant) => amount(tenant.waiting), "figure"],
    [
      dry_run ? "Would be refused" : "Refused",
      (tenant) => `${amount(tenant.refused)} of ${amount(tenant.requests)}`,
      "figure",
    ],
    ["Requests left", (tenant) => left(tenant.request_bucket), "brief"],
    ["Tokens left", (tenant) => left(tenant.token_bucket), "brief"],
  ]);
  return panel("Tenants", "the busiest of the last minute, with limits as their latest request found them", rows);
}

/** @type {(overview: Overview) => HTMLElement} */
function recent({ recent }) {
  const rows = table(recent.slice(0, 12), "None since the gateway started.", [
    ["Time", (refusal) => clock(refusal.time), "brief"],
    ["Tenant / key", ({ tenant, key }) => (tenant == null ? "(unknown)" : `${tenant} / ${key}`), "name"],
    ["Pool", (refusal) => refusal.pool ?? NONE, "name"],
    ["Requests", (refusal) => amount(refusal.requests), "figure"],
    ["Why", reason],
    ["Retry after", (refusal) => duration(refusal.retry_after), "figure"],
    ["First request id", (refusal) => make("code", "", refusal.id ?? NONE)],
  ]);
  return panel("Recent refusals", "", rows);
}

keepShowing("gateway", 1000, async () => {
  /** @type {Overview} */
  const overview = await read(`overview/${encodeURIComponent(chosenPool)}`);
  const { dry_run, config_is_current, redis_fallback, replicas, version } = overview;
  return [
    notices([
      [dry_run, "warn", "Dry run: no limit or queue holds a request back. Set `mode: enforce` when this looks right."],
      [!config_is_current, "bad", "The configuration was refused, and the last good one serves. The log says why."],
      [redis_fallback, "bad", "Redis is out of reach, so limits are not shared with the other gateways."],
    ]),
    ...tiles(overview),
    causes(overview),
    poolChoice(overview),
    ...charts(overview),
    tenants(overview),
    backends(overview),
    recent(overview),
    make(
      "p",
      "quiet",
      `Version ${version}.`,
      replicas > 1 ? ` These figures are of one gateway among ${replicas}.` : "",
    ),
  ];
});
