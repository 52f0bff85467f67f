import { dirname } from "node:path";

import { InvalidArgumentError, SandboxError, SandboxNotFoundError } from "./errors.js";
import { type ConnectionOpts, refuse } from "./options.js";
import { Place, walk } from "./place.js";
import * as tree from "./tree.js";
import { codeOf } from "./waiting.js";

export type SandboxState = "running" | "paused" | "failed";

const STATES: Record<string, SandboxState> = { paused: "paused", hibernated: "paused", failed: "failed" };

export interface SandboxInfo {
  sandboxId: string;
  templateId?: string;
  metadata: Record<string, string>;
  startedAt: Date;
  /** Absent if it has no timeout. */
  endAt?: Date;
  state: SandboxState;
  /** These two are absent while no guest runs. */
  cpuCount?: number;
  memoryMB?: number;
}

export interface SandboxListOpts extends ConnectionOpts {
  query?: { metadata?: Record<string, string>; state?: SandboxState[] };
  limit?: number;
}

/** @internal */
export function metadataLine(metadata: Record<string, string> = {}): string {
  if (Object.values(metadata).some((value) => typeof value !== "string")) {
    throw new InvalidArgumentError("the values of metadata must be strings");
  }
  if (Object.keys(metadata).length === 0) return `unenv ${tree.METADATA}`;
  return tree.setting("env", "metadata", `${tree.METADATA}=${JSON.stringify(metadata)}`);
}

/** @internal */
export async function describe(place: Place): Promise<SandboxInfo> {
  const [info, { envs }] = [await place.info(), await place.visit(tree.settingsOf)];
  let metadata: Record<string, string>;
  try {
    metadata = { ...JSON.parse(envs.get(tree.METADATA) ?? "{}") };
  } catch {
    metadata = {}; // Someone else has used the name.
  }
  return {
    sandboxId: place.id,
    templateId: info.snapshot ?? undefined,
    metadata,
    startedAt: new Date(info.created_unix_ms),
    endAt: info.expires_unix_ms ? new Date(info.expires_unix_ms) : undefined,
    state: STATES[info.state] ?? "running",
    cpuCount: info.cpus ?? undefined,
    memoryMB: info.memory_bytes ? info.memory_bytes / 2 ** 20 : undefined,
  };
}

async function matching({ root: given, query }: SandboxListOpts): Promise<SandboxInfo[]> {
  const root = await tree.findRoot(given);
  const found: SandboxInfo[] = [];
  for await (const path of walk(root)) {
    try {
      if (dirname(path) !== root) found.push(await describe(new Place(root, path)));
    } catch (error) {
      const isPrivate = error instanceof SandboxError && codeOf(error.cause) === "EACCES";
      if (!isPrivate && !(error instanceof SandboxNotFoundError)) throw error;
    }
  }
  return found
    .filter(({ state }) => (query?.state ?? ["running", "paused"]).includes(state))
    .filter(({ metadata }) => Object.entries(query?.metadata ?? {}).every(([key, value]) => metadata[key] === value))
    .sort((a, b) => b.startedAt.getTime() - a.startedAt.getTime());
}

/** The sandboxes that matched when the first page was asked for, the newest first. */
export class SandboxPaginator {
  hasNext = true;
  readonly #opts: SandboxListOpts;
  #left?: SandboxInfo[];

  constructor(opts: SandboxListOpts) {
    refuse(opts, "nextToken", "order");
    refuse(opts.query ?? {}, "startedAfter", "template");
    if (!((opts.limit ?? 1) >= 1)) throw new InvalidArgumentError(`limit must be 1 or more, not ${opts.limit}`);
    this.#opts = opts;
  }

  async nextItems(): Promise<SandboxInfo[]> {
    if (!this.hasNext) throw new SandboxError("there are no more pages");
    this.#left ??= await matching(this.#opts);
    const page = this.#left.splice(0, this.#opts.limit ?? Infinity);
    this.hasNext = this.#left.length > 0;
    return page;
  }
}
