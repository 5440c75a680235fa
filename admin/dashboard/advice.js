// Why a request was not served or a backend is full, and what to change.

/** @import { Cause, Limit, PoolSummary } from "./overview.js" */
/** @typedef {[why: string, change: string]} Advice */

const ADD_BACKENDS = "Add backends, or lower the class or the limits of the busiest tenant.";
const READ_LOG = "Read the engine's log.";

/** @type {Record<string, Advice>} */
const BOTTLENECKS = {
  slots: ["every slot is taken", "Raise the engine's limit on sequences (vLLM's `--max-num-seqs`), or add backends."],
  cap: ["the fixed cap is reached", "Raise `max_concurrency_per_backend`, or remove it to pace."],
  kv_cache: ["the KV cache is full", "Give the KV cache more memory, quantise it, or add backends."],
  step_time: ["one more reply would miss `inter_token`", "Loosen `objectives.inter_token`, or add backends."],
  prefill: ["prompts take all the time there is", "Turn on prefix caching, shorten prompts, or add backends."],
  engine_queue: ["the engine has a queue of its own", "Send its other clients through the gateway, or add backends."],
  unproven: ["it has not yet run this many", "Nothing: its load doubles as it keeps up."],
};

/** The outcomes that mean a lack of capacity. @type {Record<string, string>} */
const SHORTAGES = {
  overloaded: "It could not be served in time",
  queue_timeout: "No backend had room while it waited",
  queue_full: "The queue was full",
};

/** @type {Record<string, Advice>} */
const OUTCOMES = {
  unknown: [
    "Cannot tell: it would wait, for a time that is not known",
    "If the gateway has just started, look again later.",
  ],
  rate_limit_requests: ["It is over a limit on requests", "Raise `requests_per_minute`."],
  rate_limit_tokens: ["It is over a limit on tokens", "Raise `tokens_per_minute`."],
  rate_limit_concurrency: ["It is at its own cap", "Raise `max_concurrency`."],
  request_exceeds_limit: ["The prompt is larger than its bucket", "Raise `burst_tokens`, or shorten the prompt."],
  budget_exhausted: ["A budget is used up", "Raise it, or wait for it to reset. The panel of budgets shows which."],
  invalid_api_key: ["The key is missing, unknown or expired", "Give the client a valid key. The log has its address."],
  tenant_not_found: ["Its token names no tenant", "Add the tenant, or correct the claim under `jwt`."],
  provider_unavailable: ["The identity provider is out of reach", "Correct `jwt.issuer`, or restore the provider."],
  store_unavailable: ["The store is out of reach", "Restore the database."],
  storage_full: ["Its files are at their bound", "Delete files, or raise the bound under `store`."],
  too_many_batches: ["It has too many unfinished batches", "Cancel some, or wait."],
  not_found: ["It asked for a file or batch that is not there", "Fix the client."],
  model_not_allowed: ["It may not use that model", "Add the model to the `models` of the key and of its tenant."],
  model_not_found: ["No pool serves that model", "Correct the client's `model`, or add the name under `models`."],
  previous_response_not_found: ["It names an unknown response", "Have the client send the whole conversation."],
  unknown_route: ["That path is not served", "Check the client's base URL; for OpenAI clients it ends in `/v1`."],
  websocket_not_supported: ["It offered a WebSocket", "Nothing: clients fall back to HTTP."],
  invalid_request: ["The request is malformed", "Fix the client; the reply names the field."],
  headers_too_large: ["The headers are too large", "Fix the client."],
  body_too_large: ["The body is too large", "Raise `http.max_body_bytes`."],
  request_timeout: ["The body came too slowly", "Raise `http.body_timeout`."],
  client_timeout: ["The client stopped reading", "Fix the client, or raise `http.write_timeout`."],
  no_backend: ["No backend is up", "Start one, or correct the pool's `backends` or `health.path`."],
  backend_error: ["A backend failed it", READ_LOG],
  backend_rejected: ["A backend rejected it", "Fix the client; the backend's reply says why."],
  backend_overloaded: ["A backend gave it up", "Lower `max_concurrency_per_backend`, or remove it to pace."],
  backend_timeout: ["A backend went silent", `${READ_LOG} For long replies raise \`timeouts.response\`.`],
  limits_unavailable: ["Redis is out of reach", "Restore Redis, or set `redis.on_failure` to `share`."],
  draining: ["This gateway is shutting down", "Raise `drain_delay`, so that load balancers move on first."],
};

/** @type {(bottleneck: string | null | undefined, isCapped?: boolean) => Advice | undefined} */
export const adviceOnBottleneck = (bottleneck, isCapped = false) =>
  BOTTLENECKS[bottleneck === "slots" && isCapped ? "cap" : (bottleneck ?? "")];

/** @type {(limit: Limit) => string} */
export const limitName = ({ of, field, value }) => `the ${of}'s \`${field}\` of ${value}`;

/** @type {(cause: Pick<Cause, "code" | "class" | "limit" | "status" | "bottleneck">, pool?: PoolSummary) => Advice} */
export function adviceOn({ code, limit, status, bottleneck, class: className }, pool) {
  if (code in SHORTAGES) {
    const [because, change] = adviceOnBottleneck(bottleneck ?? pool?.bottleneck, pool?.is_capped) ?? ["", ADD_BACKENDS];
    const why = because ? `${SHORTAGES[code]}: ${because}` : SHORTAGES[code];
    if (pool?.best_effort.includes(className ?? "")) {
      return [why, "Nothing, if it can wait: a best-effort class gives way. Its `min_share` sets how far."];
    }
    return [why, code === "queue_full" ? `${change} Or raise \`max_queue\` or \`max_queue_bytes\`.` : change];
  }
  const [why, change] = OUTCOMES[code] ?? ["", ""];
  if (limit?.field === "budgets") return [`A budget of the ${limit.of} is used up`, change];
  if (limit && code === "request_exceeds_limit") return [`${why}: ${limitName(limit)}`, change];
  if (limit) return [`It is over ${limitName(limit)}`, `Raise \`${limit.field}\` on the ${limit.of}.`];
  if (code !== "backend_rejected") return [why, change];
  const missing = "Check that the pool's `models` and the route are what the engine serves.";
  return [`${why} with ${status}`, status === 404 ? missing : change];
}
