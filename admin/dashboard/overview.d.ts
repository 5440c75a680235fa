// What the gateway's admin port sends its page. Times are RFC 3339, and lengths of time are seconds.

type Name = string | null;
type Figure = number | null;

export type Traffic = Record<"offered" | "served" | "refused" | "failed" | "would_refuse", number>;
export type Tally = Record<"requests" | "served" | "unserved" | "shortfalls" | "would_refuse" | "tokens", number>;
export type Limit = { of: "key" | "tenant"; field: string; value: number };
export type BackendEvent = { time: string; backend: string; health: Name; why: string };

export type Cause = Record<"tenant" | "key" | "pool" | "class" | "bottleneck" | "backend" | "model" | "id", Name> & {
  time: string;
  code: string;
  dry_run: boolean;
  requests: number;
  limit: Limit | null;
  status: Figure;
  retry_after: Figure;
};

export type PoolSummary = Record<"backends" | "up" | "waiting" | "preemptions", number> & {
  name: string;
  bottleneck: Name;
  loss: BackendEvent | null;
  tally: Tally;
  attainment: Figure;
  best_effort: string[];
  is_capped: boolean;
  is_timed: boolean;
};

export type History = Record<"queue_depth" | "ttft" | "inter_token", Figure[]>;
export type Backend = { name: string; health: string; in_flight: number; step_time: Figure; bottleneck: Name };
export type Pool = Record<"ttft_objective" | "inter_token_objective" | "cap", Figure> & {
  name: string;
  backends: Backend[];
  draining?: Backend[];
  events: BackendEvent[];
  classes: { name: string; best_effort: boolean; history: History }[];
};

export type Bucket = { left: number; of: number; refilled_in: Figure };
export type Limits = { name: string; running: number; cap: Figure; requests: Bucket | null; tokens: Bucket | null };
export type Tenant = Record<"weight" | "running" | "waiting", number> & {
  name: string;
  tally: Tally;
  last_seen: Name;
  limits: Limits;
  keys: Limits[];
};

export type Spent = Record<"requests" | "input_tokens" | "output_tokens" | "cost", number>;
export type Budget = Record<"tenant" | "period" | "unit" | "resets_at", string> &
  Record<"limit" | "used", number> & { key: Name };
export type Usage = { store_is_up: boolean; tenants: { name: string; day: Spent; month: Spent }[]; budgets: Budget[] };
export type Batch = Record<"id" | "tenant" | "status" | "expires_at", string> &
  Record<"total" | "completed" | "failed", number> & { ended_at: Name; rows_per_second: Figure; is_late: boolean };

export type Overview = Record<"dry_run" | "draining" | "config_is_current" | "redis_fallback", boolean> &
  Record<"recent" | "causes" | "predictions", Cause[]> & {
    version: string;
    warnings: string[];
    replicas: number;
    tokens: number;
    traffic: Traffic[];
    pools: PoolSummary[];
    pool: Pool | null;
    tenants: Tenant[];
    usage?: Usage | null;
    batches?: Batch[] | null;
  };

export type Step = { backend: Name; reason: Name; after: number; seconds: number; result: string };
export type EndedRequest = Record<"tenant" | "key" | "class" | "pool" | "model" | "dry_run" | "bottleneck", Name> &
  Record<"seconds" | "prompt_tokens" | "output_tokens", number> & {
    time: string;
    outcome: string;
    status: Figure;
    limit: Limit | null;
    steps: Step[];
  };
