import { randomBytes } from "node:crypto";
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { rmdir } from "node:fs/promises";
import { join } from "node:path";

import { runCode } from "./code.js";
import { Commands } from "./commands.js";
import { InvalidArgumentError, SandboxError, SandboxNotFoundError } from "./errors.js";
import type { Execution, RunCodeOpts } from "./execution.js";
import { Filesystem } from "./files.js";
import { closeInputs } from "./input.js";
import { describe, metadataLine, type SandboxInfo, type SandboxListOpts, SandboxPaginator } from "./listing.js";
import { type ConnectionOpts, refuse, type SandboxForkOpts, type SandboxOpts, type TimeoutOpts } from "./options.js";
import { newId, Place } from "./place.js";
import * as tree from "./tree.js";
import { unless } from "./waiting.js";

const DEFAULT_TEMPLATE = "py311";
const DEFAULT_TIMEOUT_MS = 300_000;

function ttl(ms: number): string {
  return `ttl ${tree.duration(ms)}`;
}

function falseIfGone(error: unknown): false {
  if (error instanceof SandboxNotFoundError) return false;
  throw error;
}

/** Prepares each and waits until it runs. If one fails, all are removed. */
async function allOrNone(places: Place[], prepare: (place: Place) => Promise<void>): Promise<void> {
  try {
    for (const place of places) await prepare(place);
    for (const place of places) await place.started();
  } catch (error) {
    await Promise.allSettled(places.map((place) => place.remove()));
    throw error;
  }
}

/** A microVM in a mounted tree. Get one from `create`, `connect` or `fork`. */
export class Sandbox {
  /** All that `connect` needs, from any process. */
  readonly sandboxId: string;
  readonly commands: Commands;
  readonly files: Filesystem;
  readonly #place: Place;

  /** @internal */
  constructor(place: Place) {
    if (!(place instanceof Place)) throw new TypeError("use Sandbox.create(template) or Sandbox.connect(sandboxId)");
    this.#place = place;
    this.sandboxId = place.id;
    this.commands = new Commands(place);
    this.files = new Filesystem(place);
  }

  /**
   * Forks the snapshot `template`, by default FORKD_TEMPLATE. It is killed after `timeoutMs`: by default the
   * snapshot's `ttl`, or else five minutes. A `leased` one has no such default.
   */
  static create(opts?: SandboxOpts): Promise<Sandbox>;
  static create(template: string, opts?: SandboxOpts): Promise<Sandbox>;
  static async create(first?: string | SandboxOpts, second?: SandboxOpts): Promise<Sandbox> {
    const opts = typeof first === "string" ? { ...second, template: first } : (first ?? second ?? {});
    refuse(opts, "mcp", "network", "iam", "lifecycle", "volumeMounts", "signal");
    const { timeoutMs, allowInternetAccess, leased = false } = opts;
    const lines = [...(timeoutMs === undefined ? [] : [ttl(timeoutMs)]), ...tree.envLines(opts.envs)];
    lines.push(metadataLine(opts.metadata));
    if (allowInternetAccess !== undefined) lines.push(allowInternetAccess === true ? "net public" : "net none");
    const root = await tree.findRoot(opts.root);
    const snapshot = await tree.findSnapshot(root, opts.template ?? (process.env.FORKD_TEMPLATE || DEFAULT_TEMPLATE));
    const place = await Place.fork(root, snapshot, leased);
    await allOrNone([place], async () => {
      const isEndless = timeoutMs === undefined && !leased && (await place.info()).expires_unix_ms === null;
      await place.control(...(isEndless ? [ttl(DEFAULT_TIMEOUT_MS)] : []), ...lines);
    });
    return new this(place);
  }

  private static async find(sandboxId: string, opts: ConnectionOpts = {}): Promise<Sandbox> {
    return new this(await Place.find(await tree.findRoot(opts.root), sandboxId));
  }

  static async connect(sandboxId: string, opts?: TimeoutOpts): Promise<Sandbox> {
    return (await this.find(sandboxId, opts)).connect(opts);
  }

  static kill(sandboxId: string, opts?: ConnectionOpts): Promise<boolean> {
    return this.find(sandboxId, opts).then((sandbox) => sandbox.kill(), falseIfGone);
  }

  static async setTimeout(sandboxId: string, timeoutMs: number, opts?: ConnectionOpts): Promise<void> {
    await (await this.find(sandboxId, opts)).setTimeout(timeoutMs);
  }

  static async getInfo(sandboxId: string, opts?: ConnectionOpts): Promise<SandboxInfo> {
    return (await this.find(sandboxId, opts)).getInfo();
  }

  static async pause(sandboxId: string, opts?: ConnectionOpts): Promise<boolean> {
    return (await this.find(sandboxId, opts)).pause();
  }

  static async fork(sandboxId: string, opts?: SandboxForkOpts): Promise<Sandbox[]> {
    return (await this.find(sandboxId, opts)).fork(opts);
  }

  /** The sandboxes that you may read. */
  static list(opts: SandboxListOpts = {}): SandboxPaginator {
    return new SandboxPaginator(opts);
  }

  /** Drops a tag that has no children. False if there was none. */
  static async deleteSnapshot(tag: string, opts: ConnectionOpts = {}): Promise<boolean> {
    const root = await tree.findRoot(opts.root);
    const snapshot = join(root, tree.checkedTag(tag));
    const remove = () => rmdir(snapshot).then(() => true);
    return (await tree.explained(snapshot, root, () => unless(tree.GONE, remove()))) ?? false;
  }

  /** Its directory in the tree. */
  path(): Promise<string> {
    return this.#place.path();
  }

  /** Resumes it if it is paused. `timeoutMs` can only lengthen a running sandbox's life. */
  async connect({ timeoutMs }: TimeoutOpts = {}): Promise<this> {
    const line = ttl(timeoutMs ?? DEFAULT_TIMEOUT_MS);
    const { state, expires_unix_ms: ends } = await this.#place.info();
    if (state === "paused" || state === "hibernated") {
      await this.#place.controlSlowly("resume", line);
    } else if (timeoutMs !== undefined && ends && (timeoutMs === 0 || Date.now() + timeoutMs > ends)) {
      await this.#place.control(line);
    }
    return this;
  }

  /** False if it was gone already. Its forks run on, unless it is leased. */
  async kill(): Promise<boolean> {
    const killed = await this.#place.remove();
    await closeInputs(this.sandboxId);
    return killed;
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.kill();
  }

  /** Has it killed `timeoutMs` from now, or with 0 never. */
  async setTimeout(timeoutMs: number): Promise<void> {
    await this.#place.control(ttl(timeoutMs));
  }

  getInfo(): Promise<SandboxInfo> {
    return describe(this.#place);
  }

  isRunning(): Promise<boolean> {
    return this.#place.info().then(({ state }) => state === "starting" || state === "running", falseIfGone);
  }

  /** Keeps it on disk, with no timeout, until `connect`. False if it was paused already. */
  async pause(): Promise<boolean> {
    if ((await this.#place.info()).state === "hibernated") return false;
    await this.#place.controlSlowly("hibernate", ttl(0));
    return true;
  }

  /** A `127.0.0.1:N` on the host that leads to this TCP port of the guest. */
  getHost(port: number): string {
    if (!Number.isInteger(port) || port < 1 || port > 65535) {
      throw new InvalidArgumentError(`a port is from 1 to 65535, not ${JSON.stringify(port)}`);
    }
    const path = this.#place.lastSeen;
    const address = join(path, "ports", String(port));
    try {
      if (!existsSync(address)) writeFileSync(join(path, "ctl"), `expose ${port}`);
      return readFileSync(address, "utf8").trim();
    } catch (cause) {
      throw new SandboxError(`cannot expose port ${port} of ${this.sandboxId}: ${String(cause)}`, { cause });
    }
  }

  /**
   * Runs code in the warm interpreter, as a notebook would. Its exception is in `error`.
   * At `timeoutMs` it is interrupted, and keeps its variables.
   */
  runCode(code: string, opts: RunCodeOpts = {}): Promise<Execution> {
    return runCode(this.#place, code, opts);
  }

  /** Makes `count` running copies (by default one) of this moment: all of them, or none. */
  async fork({ count = 1, timeoutMs }: SandboxForkOpts = {}): Promise<Sandbox[]> {
    if (!Number.isInteger(count) || count < 1) throw new InvalidArgumentError(`count must be 1 or more, not ${count}`);
    const lines = timeoutMs === undefined ? [] : [ttl(timeoutMs)];
    const prefix = `${newId()}-`;
    await this.#place.controlSlowly(`fork ${count} ${prefix}`);
    const { root, lastSeen } = this.#place;
    const places = Array.from({ length: count }, (_, n) => new Place(root, join(lastSeen, "children", prefix + (n + 1))));
    await allOrNone(places, (place) => place.control(...lines));
    return places.map((place) => new Sandbox(place));
  }

  /** Snapshots it as it runs, and gives the tag, for `create` and `restore`. */
  async branch(
    tag = `branch-${randomBytes(8).toString("hex")}`,
    { mode }: { mode?: "live" | "diff" | "full" } = {},
  ): Promise<string> {
    if (![undefined, "live", "diff", "full"].includes(mode)) {
      throw new InvalidArgumentError(`mode is live, diff or full, not ${JSON.stringify(mode)}`);
    }
    await this.#place.controlSlowly(`branch ${tree.checkedTag(tag)} ${mode ?? ""}`);
    // A branch takes its source's settings, but these two were meant for this sandbox alone.
    const snapshot = join(this.#place.root, tag);
    await tree.explained(snapshot, this.#place.root, () => tree.control(snapshot, ttl(0), metadataLine()));
    return tag;
  }

  /** Rolls it back to any snapshot, in place. Its id, settings and ports stay. */
  async restore(tag: string): Promise<void> {
    await tree.findSnapshot(this.#place.root, tag);
    await this.#place.controlSlowly(`restore ${tag}`);
  }
}
