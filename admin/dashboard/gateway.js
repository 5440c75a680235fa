// The gateway's page.

import { make, panel } from "./elements.js";
import { keepShowing, read } from "./poll.js";
import { backends, charts, chosenPool, poolList } from "./pools.js";
import { lookup, recent } from "./requests.js";
import { batches, budgets, tenants, usage } from "./tenants.js";
import { alarms, predicted, tiles, unserved } from "./verdict.js";

/** @import { Overview } from "./overview.js" */

const finder = lookup();
let isDraining = false;

/** @type {(overview: Overview) => HTMLElement} */
function warnings({ warnings }) {
  if (warnings.length === 0) return make("div", "");
  return panel("Configuration", "warnings", make("div", "warn", ...warnings.map((text) => make("p", "", text))));
}

/** It gives the same number of panels each time, so that each is updated in its own place. */
async function render() {
  /** @type {Overview} */
  const overview = await read(`overview/${encodeURIComponent(chosenPool())}`);
  const { replicas, version, draining } = overview;
  isDraining = draining;
  const scope = replicas > 1 ? ` Traffic is that of one gateway among ${replicas}; buckets are those of all.` : "";
  const above = [alarms, tiles, predicted, unserved, poolList, charts, backends, tenants, budgets, usage, batches];
  return [
    ...above.flatMap((draw) => draw(overview)),
    finder,
    recent(overview),
    warnings(overview),
    make("p", "quiet", `Version ${version}.${scope}`),
  ];
}

keepShowing("gateway", 1000, render, () => (isDraining ? "Draining" : "Live"));
