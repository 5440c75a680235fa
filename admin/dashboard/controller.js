// The controller's page: where the GPUs are, which pods are held or were denied, and what each autoscaler decided.

import { amount, clock, gauge, make, NONE, notices, panel, prose, table, tile } from "./elements.js";
import { keepShowing, read } from "./poll.js";

/**
 * @typedef {{name: string, allocatable: number, used: number, headroomBytes: number | null}} Resource
 * @typedef {{name: string, product: string | null, tenant: string | null, breached: boolean, resources: Resource[]}} GpuNode
 * @typedef {Record<"name" | "mode" | "whenFull", string> & {failClosed: boolean}
 *   & Record<"ruleModes" | "namespaceModes", Record<string, string>>} Policy
 * @typedef {Record<"namespace" | "kind" | "name" | "since", string> & {pods: number, priority: number, reason: string | null}} Held
 * @typedef {{gpus: number, stale: boolean, clusterGpuCap: number | null, nodes: GpuNode[],
 *   policies: Policy[], failing: string[], heldByNamespace: Record<string, number>,
 *   spendByNamespace: Record<string, number>,
 *   limitsByNamespace: Record<string, Record<"gpuQuota" | "monthlyBudget", number | null>>}} Inventory
 * @typedef {{rule: string, message: string}} Violation
 * @typedef {{model: string | null, dryRun: boolean, count: number, violations: Violation[], unjudged: Violation[]}
 *   & Record<"time" | "result" | "user" | "workload", string>} Denial The last of `count` alike.
 * @typedef {Record<"type" | "status" | "reason" | "message", string>} Condition
 * @typedef {Record<"time" | "message", string>} Decision
 * @typedef {{replicas?: number, readyReplicas?: number, recommendedReplicas?: number, conditions?: Condition[],
 *   decisions?: Decision[], gaveWayTo?: {autoscaler: string, from: number}[]}} Status
 * @typedef {{namespace: string, name: string, spec: {maxReplicas: number}, status: Status | null}} Autoscaler
 */

const MAX_ROWS = 100;
const MAX_RECENT = 15;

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

/** @type {(findings: Violation[]) => HTMLElement} */
const listed = (findings) =>
  make("div", "", ...findings.map(({ rule, message }) => make("p", "", message, " ", make("code", "quiet", rule))));

/** @type {(groups: Denial[]) => number} */
const total = (groups) => sum(groups.map(({ count }) => count));

/** @type {(groups: Held[]) => HTMLElement} */
function heldPods(groups) {
  const rows = table(groups.slice(0, MAX_ROWS), "None waits for room.", [
    ["Workload", ({ kind, namespace, name }) => `${kind} ${namespace}/${name}`, "name"],
    ["Pods", ({ pods }) => amount(pods), "figure"],
    ["Priority", ({ priority }) => amount(priority), "figure"],
    ["Since", ({ since }) => clock(since), "brief"],
    ["Why", ({ reason }) => reason ?? "It is about to be judged."],
  ]);
  return panel("Held pods", `in order of release ${firstOf(groups.length)}`, rows);
}

/** @type {(groups: Denial[]) => HTMLElement} */
function notJudged(groups) {
  const rows = table(groups.slice(0, MAX_RECENT), "Every rule that is on could be judged.", [
    ["Last", ({ time }) => clock(time), "brief"],
    ["What", ({ workload }) => workload, "name"],
    ["Times", ({ count }) => amount(count), "figure"],
    ["Why", ({ unjudged }) => listed(unjudged)],
  ]);
  return panel("Not judged", "by this controller", rows);
}

/** @type {(inventory: Inventory) => HTMLElement} */
function policies({ policies }) {
  const exceptions = (/** @type {Policy} */ { ruleModes, namespaceModes }) => [
    ...Object.entries(ruleModes).map(([rule, mode]) => `\`${rule}\`: ${mode}`),
    ...Object.entries(namespaceModes).map(([name, mode]) => `namespace \`${name}\`: ${mode}`),
  ];
  const rows = table(policies.slice(0, MAX_ROWS), "None.", [
    ["Name", ({ name }) => name, "name"],
    ["Mode", ({ mode }) => make("span", mode === "Enforce" ? "good" : "warn", mode), "brief"],
    ["When full", ({ whenFull }) => whenFull, "brief"],
    ["Fails", ({ failClosed }) => (failClosed ? "closed" : "open"), "brief"],
    ["Except", (policy) => prose(exceptions(policy).slice(0, MAX_ROWS).join(", ") || NONE)],
  ]);
  return panel("Policies", firstOf(policies.length), rows);
}

/** @type {(denials: Denial[]) => HTMLElement} */
function recentDenials(denials) {
  const verdict = (/** @type {Denial} */ { result, dryRun }) =>
    result === "denied"
      ? make("span", "bad", "denied", dryRun ? " (dry run)" : "")
      : make("span", "warn", "would be denied");
  const rows = table(denials.slice(0, MAX_RECENT), "None since this controller started.", [
    ["Last", (denial) => clock(denial.time), "brief"],
    ["Who", (denial) => denial.user, "name"],
    ["What", ({ workload }) => workload, "name"],
    ["Times", ({ count }) => amount(count), "figure"],
    ["Verdict", verdict, "brief"],
    ["Why, and the fix", ({ violations, unjudged }) => listed(violations.length > 0 ? violations : unjudged)],
  ]);
  return panel("Recent denials", "", rows);
}

/** @type {(denials: Denial[]) => HTMLElement} */
function denialsByModel(denials) {
  const groups = [...Map.groupBy(denials, (denial) => denial.model)].sort(([, a], [, b]) => total(b) - total(a));
  const rules = (/** @type {Denial[]} */ own) =>
    new Set(own.flatMap(({ violations }) => violations.map(({ rule }) => rule)));
  const rows = table(groups, "None.", [
    ["Model", ([model]) => model ?? "(not in the catalogue)"],
    ["Denials", ([, own]) => gauge(total(own) / total(denials), amount(total(own))), "brief"],
    ["Rules", ([, own]) => make("code", "", [...rules(own)].join(", "))],
  ]);
  return panel("Denials by model", `of ${total(denials)}`, rows);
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

/** @type {(autoscalers: Autoscaler[]) => HTMLElement} */
function givingWay(autoscalers) {
  const moves = autoscalers.flatMap((giver) => (giver.status?.gaveWayTo ?? []).map((move) => ({ giver, ...move })));
  const rows = table(moves.slice(0, MAX_ROWS), "No model is short of replicas that it gave to another.", [
    ["Model", ({ giver }) => `${giver.namespace}/${giver.name}`, "name"],
    ["Gave way to", ({ autoscaler }) => autoscaler, "name"],
    ["Replicas", ({ giver, from }) => `${amount(from)} before, ${amount(giver.status?.replicas)} now`, "brief"],
  ]);
  return panel("Giving way", firstOf(moves.length), rows);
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
  offers.sort(
    (a, b) => Number(b.node.breached) - Number(a.node.breached) || (b.headroomBytes ?? 0) - (a.headroomBytes ?? 0),
  );
  const rows = table(offers.slice(0, MAX_ROWS), "No node offers a GPU.", [
    ["Node", ({ node }) => node.name],
    ["Product", ({ node }) => node.product ?? NONE],
    ["Tenant", ({ node }) => (node.tenant === "*" ? make("span", "bad", "several") : (node.tenant ?? NONE))],
    ["Resource", ({ name }) => make("code", "", name)],
    ["Used", ({ used, allocatable }) => against(used, allocatable), "brief"],
    ["Headroom", ({ headroomBytes: bytes }) => (bytes == null ? NONE : `${amount(bytes / 2 ** 30)} GiB`), "figure"],
  ]);
  return panel("Nodes", `most headroom first ${firstOf(offers.length)}`, rows);
}

keepShowing("controller", 2000, async () => {
  /** @type {[Inventory, Denial[], Autoscaler[], Held[], Denial[]]} */
  const [inventory, denials, autoscalers, waiting, unjudged] = await Promise.all([
    read("inventory"),
    read("denials"),
    read("autoscalers"),
    read("held"),
    read("unjudged"),
  ]);
  const { gpus, clusterGpuCap: cap } = inventory;
  const modes = inventory.policies.map(({ mode }) => mode);
  const held = sum(Object.values(inventory.heldByNamespace));
  const isLately = denials.some(({ time }) => Date.now() - Date.parse(time) < 3600e3);
  const waitingPods = sum(waiting.map(({ pods }) => pods));
  const unread = inventory.failing.join(", ") || "the cluster";
  const troubled = autoscalers.filter((autoscaler) => troubles(autoscaler).length > 0).length;
  const onlyRecords = modes.length > 0 && !modes.includes("Enforce");
  return [
    notices([
      [inventory.stale, "bad", `The controller cannot read ${unread}. The rules that need that are not judged.`],
      [inventory.nodes.some(({ breached }) => breached), "bad", "Several tenants have used a node that runs pods."],
      [modes.length === 0, "warn", "There is no `GpuPolicy`, so every pod is admitted."],
      [onlyRecords, "warn", "No policy has `mode: Enforce`. Only rules and namespaces that set it refuse a pod."],
    ]),
    tile(
      "GPUs in use",
      `${amount(held)} of ${amount(gpus)}`,
      `nodes: ${inventory.nodes.length}, ${cap == null ? "no cap" : `cap ${amount(cap)}`}`,
      held >= (cap ?? gpus) ? "warn" : "",
    ),
    tile("Pods waiting", amount(waitingPods), "held until there is room", waitingPods > 0 ? "warn" : ""),
    tile("Denials", amount(total(denials)), "by this controller", isLately ? "warn" : ""),
    tile("Autoscalers held up", amount(troubled), `of ${autoscalers.length}`, troubled > 0 ? "warn" : ""),
    heldPods(waiting),
    recentDenials(denials),
    notJudged(unjudged),
    scaling(autoscalers),
    givingWay(autoscalers),
    policies(inventory),
    namespaces(inventory),
    nodes(inventory),
    denialsByModel(denials),
  ];
});
