// Where a sandbox is in the tree. The id of one made by an SDK is its name, which is random, so it
// can be found again after it has moved up in place of a parent. Any other is known by its path.

import { randomBytes } from "node:crypto";
import { type FileHandle, mkdir, readdir, rename, rmdir } from "node:fs/promises";
import { basename, dirname, join, relative } from "node:path";

import { SandboxNotFoundError } from "./errors.js";
import * as tree from "./tree.js";
import { codeOf, Gate, unless, until } from "./waiting.js";

const OWN_ID = /^sb-[0-9a-f]{16}(-[0-9]+)?$/;
const PATH_ID = new RegExp(`^${tree.NAME}(/children/${tree.NAME})+$`);

/** The files that keep this process's leased sandboxes alive, by id. */
const leases = new Map<string, FileHandle>();
/** For the verbs that copy or start a guest, so that they leave threads for everything else. */
const slowVerbs = new Gate(2);

/** A sandbox's `info`. */
export interface Facts {
  state: string;
  snapshot: string | null;
  pid: number | null;
  cpus: number | null;
  memory_bytes: number | null;
  created_unix_ms: number;
  expires_unix_ms: number | null;
  failure: string | null;
}

export function newId(): string {
  return `sb-${randomBytes(8).toString("hex")}`;
}

/** None, of a directory that has just gone or that is another user's. */
async function childrenOf(directory: string): Promise<string[]> {
  const names = await unless([...tree.GONE, "EACCES"], readdir(join(directory, "children")));
  return (names ?? []).map((name) => join(directory, "children", name));
}

/** These and their descendants, the shallowest first. */
async function* families(heads: string[]): AsyncGenerator<string> {
  for (const directory of heads) {
    yield directory;
    heads.push(...(await childrenOf(directory)));
  }
}

export async function* walk(root: string): AsyncGenerator<string> {
  yield* families((await tree.tagsIn(root)).map((tag) => join(root, tag)));
}

async function search(root: string, id: string): Promise<string | undefined> {
  if (PATH_ID.test(id)) return (await tree.exists(join(root, id))) ? join(root, id) : undefined;
  if (!OWN_ID.test(id)) return undefined;
  for await (const parent of walk(root)) {
    if (await tree.exists(join(parent, "children", id))) return join(parent, "children", id);
  }
  return undefined;
}

export class Place {
  readonly id: string;
  /** For calls that wait for the guest: one that has hung then holds a single thread. */
  readonly guestCalls = new Gate(1);

  constructor(
    readonly root: string,
    public lastSeen: string,
  ) {
    this.id = OWN_ID.test(basename(lastSeen)) ? basename(lastSeen) : relative(root, lastSeen);
  }

  static async find(root: string, id: string): Promise<Place> {
    const path = await tree.explained(root, root, () => search(root, id));
    if (path) return new Place(root, path);
    const fix = "give a sandboxId, or TAG/children/NAME";
    throw new SandboxNotFoundError(`${root} has no sandbox ${JSON.stringify(id)}; ${fix}`);
  }

  static async fork(root: string, parent: string, leased: boolean): Promise<Place> {
    const place = new Place(root, join(parent, "children", newId()));
    await tree.explained(parent, root, async () => {
      if (!leased) return mkdir(place.lastSeen);
      const [file, name] = await tree.lease(join(parent, "children"));
      try {
        // The tree's own names come round again after a remount.
        await rename(join(parent, "children", name), place.lastSeen);
      } catch (error) {
        await file.close();
        throw error;
      }
      leases.set(place.id, file);
    });
    return place;
  }

  path(): Promise<string> {
    return tree.explained(this.root, this.root, async () => {
      const path = (await tree.exists(this.lastSeen)) ? this.lastSeen : await search(this.root, this.id);
      if (!path) throw new SandboxNotFoundError(`sandbox ${this.id} was killed, or has timed out`);
      return (this.lastSeen = path);
    });
  }

  /** Calls back with the directory, and explains whatever the tree refuses. */
  async visit<T>(call: (path: string) => Promise<T>): Promise<T> {
    const path = await this.path();
    try {
      return await call(path);
    } catch (error) {
      throw codeOf(error) ? await tree.refusal(error, await this.path(), this.root) : error;
    }
  }

  control(...lines: string[]): Promise<void> {
    return this.visit((path) => tree.control(path, ...lines));
  }

  controlSlowly(...lines: string[]): Promise<void> {
    return slowVerbs.pass(() => this.control(...lines));
  }

  info(): Promise<Facts> {
    return this.visit(async (path) => JSON.parse(await tree.readText(join(path, "info"))) as Facts);
  }

  /** Waits until it runs, and throws if it has failed instead. */
  async started(): Promise<void> {
    await until(async () => (await this.info()).state !== "starting" || undefined);
    await this.control("wait");
  }

  /** Forks move up and run on, but those of a leased sandbox go with it. */
  async remove(): Promise<boolean> {
    const held = leases.get(this.id);
    leases.delete(this.id);
    try {
      await this.visit(async (path) => {
        const children = await childrenOf(path);
        if (held) await removeFamilies(children);
        else for (const child of children) await moveUp(child, dirname(path));
        await rmdir(path);
      });
      return true;
    } catch (error) {
      if (error instanceof SandboxNotFoundError) return false;
      throw error;
    } finally {
      await held?.close();
    }
  }
}

async function moveUp(child: string, directory: string): Promise<void> {
  let name = basename(child);
  if (await tree.exists(join(directory, name))) name = `${name.slice(0, 55)}.${randomBytes(4).toString("hex")}`;
  await unless(tree.GONE, rename(child, join(directory, name)));
}

async function removeFamilies(heads: string[]): Promise<void> {
  const members: string[] = [];
  for await (const member of families(heads)) members.push(member);
  for (const member of members.reverse()) await unless(tree.GONE, rmdir(member));
}
