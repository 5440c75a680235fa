// Single requests: the latest that were not served, and what became of any one.

import { adviceOn, adviceOnBottleneck } from "./advice.js";
import { amount, clock, duration, make, NONE, panel, prose, table } from "./elements.js";
import { read } from "./poll.js";
import { poolOf, reason, who } from "./verdict.js";

/** @import { EndedRequest, Overview, Step } from "./overview.js" */

const MAX_RECENT = 12;
/** @type {Record<string, string>} */
const WAITS = { concurrency: "its own cap is reached", no_backend: "no backend is up" };

/** @type {(overview: Overview) => HTMLElement} */
export function recent({ recent, pools }) {
  const rows = table(recent.slice(0, MAX_RECENT), "None since the gateway started.", [
    ["Time", (cause) => clock(cause.time), "brief"],
    ["Tenant / key", who, "name"],
    ["Pool", (cause) => cause.pool ?? NONE, "name"],
    ["Requests", (cause) => amount(cause.requests), "figure"],
    ["Why", (cause) => make("span", "", cause.dry_run ? "Predicted: " : "", reason(cause, poolOf(cause, pools)))],
    ["Retry after", (cause) => duration(cause.retry_after), "figure"],
    ["First request id", (cause) => make("code", "", cause.id ?? NONE), "brief"],
  ]);
  return panel("Recent refusals and failures", "", rows);
}

/** @type {(request: EndedRequest) => HTMLElement[]} */
function story(request) {
  const { outcome, dry_run, status, seconds, time } = request;
  const what = (/** @type {Step} */ { backend, reason }) =>
    backend ? `Ran on ${backend}` : prose(`Waited: ${WAITS[reason ?? ""] ?? adviceOnBottleneck(reason)?.[0]}`);
  const route = [who(request), request.class, request.pool, request.model].filter(Boolean).join(", ");
  const tokens = `${request.prompt_tokens} tokens in and ${request.output_tokens} out`;
  const why = prose(adviceOn({ ...request, code: dry_run ?? outcome })[0]);
  const steps = table(request.steps, "It neither waited nor reached a backend.", [
    ["After", (step) => duration(step.after), "brief"],
    ["What", what],
    ["For", (step) => duration(step.seconds), "brief"],
    ["Result", (step) => make("code", "", step.result), "brief"],
  ]);
  return [
    make("p", "", `${route}. Ended at ${clock(time)} after ${duration(seconds)}, with ${tokens}.`),
    make("p", "", make("strong", "", `${status ?? ""} ${outcome}`), dry_run ? `; enforcing: ${dry_run}. ` : ". ", why),
    steps,
  ];
}

/** The panel keeps its own state, so make it once. @type {() => HTMLElement} */
export function lookup() {
  const [field, answer] = [document.createElement("input"), make("div", "story")];
  Object.assign(field, { id: "request", placeholder: "x-request-id", ariaLabel: "Request id", required: true });
  answer.role = "status";
  const form = make("form", "lookup", field, make("button", "", "Look up"));
  form.onsubmit = async (event) => {
    event.preventDefault();
    try {
      answer.replaceChildren(...story(await read(`requests/${encodeURIComponent(field.value.trim())}`)));
    } catch (error) {
      answer.replaceChildren(make("p", "warn", error instanceof Error ? error.message : ""));
    }
  };
  return panel("A request", "by the gateway's id or the client's own", make("div", "", form, answer));
}
