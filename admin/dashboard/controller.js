// The controller's page: where the GPUs are, which pods were denied, and what each autoscaler decided.

import { amount, clock, gauge, make, NONE, notices, panel, table, tile } from "./elements.js";
import { keepShowing, read } from "./poll.js";

/**
 * @typedef {{name: string, allocatable: number, used: number, headroomBytes: number | null}} Resource
 * @typedef {{name: string, product: string | null, resources: Resource[]}} GpuNode
 * @typedef {{gpus: number, stale: boolean, clusterGpuCap: number | null, nodes: GpuNode[],
 *   modeByPolicy: Record<string, string>, heldByNamespace: Record<string, number>,
 *   spendByNamespace: Record<string, number>,
 *   limitsByNamespace: Record<string, Record<"gpuQuota" | "monthlyBudget", number | null>>}} Inventory
 * @typedef {{rule: string, message: string}} Violation
 * @typedef {{model: string | null, name: string | null, dryRun: boolean, violations: Violation[]}
 *   & Record<"time" | "result" | "user" | "kind" | "namespace", string>} Denial
 * @typedef {Record<"type" | "status" | "reason" | "message", string>} Condition
 * @typedef {Record<"time" | "message", string>} Decision
 * @typedef {{readyReplicas?: number, recommendedReplicas?: number, conditions?: Condition[], decisions?: Decision[]}} Status
 * @typedef {{namespace: string, name: string, spec: {maxReplicas: number}, status: Status | null}} Autoscaler
 */

const MAX_ROWS = 100;

/** @type {(values: number[]) => number} */
const sum = (values) => values.reduce((total, value) => total + value, 0);

/** @type {(used: number, limit: number | null | undefined) => Node | string} */
function against(used, limit) {
  if (limit == null) return amount(used);
  return gauge(limit ? used / limit : 1, `${amount(used)} of ${amount(limit)}`, used >= limit ? "warn" : "");
}

/** @type {(count: number) => string} */
const firstOf = (count) => (count > MAX_ROWS ? `first ${MAX_ROWS} of ${count}` : "");

/** An autoscaler's conditions that need someone's attention.
 * @type {(autoscaler: Autoscaler) => Condition[]} */
const troubles = ({ status }) =>
  (status?.conditions ?? []).filter((condition) => (condition.type === "Active") !== (condition.status === "True"));

/** @type {(denials: Denial[]) => HTMLElement} */
function recentDenials(denials) {
  const verdict = (/** @type {Denial} */ { result, dryRun }) =>
    result === "denied"
      ? make("span", "bad", "denied", dryRun ? " (dry run)" : "")
      : make("span", "warn", "would be denied");
  const reasons = (/** @type {Denial} */ { violations }) =>
    violations.length === 0
      ? "It could not be judged, and the policy fails closed."
      : make(
          "div",
          "",
          ...violations.map(({ rule, message }) => make("p", "", message, " ", make("code", "quiet", rule))),
        );
  const rows = table(denials.slice(0, 15), "None since this controller started.", [
    ["Time", (denial) => clock(denial.time), "brief"],
    ["Who", (denial) => denial.user, "name"],
    ["What", ({ kind, namespace, name }) => `${kind} ${namespace}/${name ?? ""}`, "name"],
    ["Verdict", verdict, "brief"],
    ["Why, and the fix", reasons],
  ]);
  return panel("Recent denials", "", rows);
}

/** @type {(denials: Denial[]) => HTMLElement} */
function denialsByModel(denials) {
  const groups = [...Map.groupBy(denials, (denial) => denial.model)].sort(([, a], [, b]) => b.length - a.length);
  const rules = (/** @type {Denial[]} */ own) =>
    new Set(own.flatMap(({ violations }) => violations.map(({ rule }) => rule)));
  const rows = table(groups, "None.", [
    ["Model", ([model]) => model ?? "(not in the catalogue)"],
    ["Denials", ([, own]) => gauge(own.length / denials.length, amount(own.length)), "brief"],
    ["Rules", ([, own]) => make("code", "", [...rules(own)].join(", "))],
  ]);
  return panel("Denials by model", `of the last ${denials.length}`, rows);
}

/** @type {(autoscalers: Autoscaler[]) => HTMLElement} */
function scaling(autoscalers) {
  const state = (/** @type {Autoscaler} */ autoscaler) => {
    const lines = troubles(autoscaler).map(({ reason, message }) =>
      make("p", "", make("strong", "warn", reason), " ", message),
    );
    if (lines.length > 0) return make("div", "", ...lines);
    return autoscaler.status == null ? "Not read yet" : make("span", "good", "Active");
  };
  const decision = (/** @type {Decision} */ { time, message }) =>
    make("p", "", make("span", "quiet", clock(time)), " ", message);
  const worstFirst = autoscalers.toSorted((a, b) => troubles(b).length - troubles(a).length);
  const rows = table(worstFirst.slice(0, MAX_ROWS), "There is no `InferenceAutoscaler`.", [
    ["Name", ({ namespace, name }) => `${namespace}/${name}`, "name"],
    ["Ready", ({ status }) => amount(status?.readyReplicas ?? 0), "figure"],
    ["Recommended", ({ status }) => amount(status?.recommendedReplicas), "figure"],
    ["Maximum", ({ spec }) => amount(spec.maxReplicas), "figure"],
    ["State", state],
    ["Last decisions", ({ status }) => make("div", "", ...(status?.decisions?.map(decision) ?? [NONE]))],
  ]);
  return panel("Autoscalers", firstOf(autoscalers.length), rows);
}

/** @type {(inventory: Inventory) => HTMLElement} */
function namespaces(inventory) {
  // As maps, since a namespace may be called `constructor`.
  const held = new Map(Object.entries(inventory.heldByNamespace));
  const spend = new Map(Object.entries(inventory.spendByNamespace));
  const limits = new Map(Object.entries(inventory.limitsByNamespace));
  const names = [...new Set([...held.keys(), ...spend.keys(), ...limits.keys()])];
  names.sort((a, b) => (held.get(b) ?? 0) - (held.get(a) ?? 0));
  const rows = table(names.slice(0, MAX_ROWS), "None holds a GPU.", [
    ["Namespace", (name) => name],
    ["GPUs and quota", (name) => against(held.get(name) ?? 0, limits.get(name)?.gpuQuota), "brief"],
    ["Spend and budget", (name) => against(spend.get(name) ?? 0, limits.get(name)?.monthlyBudget), "brief"],
  ]);
  return panel("Namespaces", firstOf(names.length) || "this month", rows);
}

/** @type {(inventory: Inventory) => HTMLElement} */
function nodes({ nodes }) {
  const offers = nodes.flatMap((node) => node.resources.map((resource) => ({ node, ...resource })));
  offers.sort((a, b) => (b.headroomBytes ?? 0) - (a.headroomBytes ?? 0));
  const rows = table(offers.slice(0, MAX_ROWS), "No node offers a GPU.", [
    ["Node", ({ node }) => node.name],
    ["Product", ({ node }) => node.product ?? NONE],
    ["Resource", ({ name }) => make("code", "", name)],
    ["Used", ({ used, allocatable }) => against(used, allocatable), "brief"],
    ["Headroom", ({ headroomBytes: bytes }) => (bytes == null ? NONE : `${amount(bytes / 2 ** 30)} GiB`), "figure"],
  ]);
  return panel("Nodes", `most headroom first ${firstOf(offers.length)}`, rows);
}

keepShowing("controller", 2000, async () => {
  /** @type {[Inventory, Denial[], Autoscaler[]]} */
  const [inventory, denials, autoscalers] = await Promise.all([
    read("inventory"),
    read("denials"),
    read("autoscalers"),
  ]);
  const { gpus, clusterGpuCap: cap } = inventory;
  const modes = Object.values(inventory.modeByPolicy);
  const held = sum(Object.values(inventory.heldByNamespace));
  const lately = denials.filter(({ time }) => Date.now() - Date.parse(time) < 3600e3).length;
  const troubled = autoscalers.filter((autoscaler) => troubles(autoscaler).length > 0).length;
  const onlyRecords = modes.length > 0 && !modes.includes("Enforce");
  return [
    notices([
      [inventory.stale, "bad", "The API server is out of reach, so these figures may be old."],
      [modes.length === 0, "warn", "There is no `GpuPolicy`, so every pod is admitted."],
      [onlyRecords, "warn", "No policy has `mode: Enforce`. Only rules and namespaces that set it refuse a pod."],
    ]),
    tile("GPUs", amount(gpus), `nodes: ${inventory.nodes.length}`),
    tile(
      "Held by pods",
      amount(held),
      cap == null ? "no cluster cap" : `cap ${amount(cap)}`,
      held >= (cap ?? gpus) ? "warn" : "",
    ),
    tile("Denials", amount(lately), "last hour, this controller", lately > 0 ? "warn" : ""),
    tile("Autoscalers held up", amount(troubled), `of ${autoscalers.length}`, troubled > 0 ? "warn" : ""),
    recentDenials(denials),
    scaling(autoscalers),
    namespaces(inventory),
    nodes(inventory),
    denialsByModel(denials),
  ];
});
