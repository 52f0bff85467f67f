// A guest's files as the host reaches them, through `root/`. The tree keeps every link inside
// `root/`. A `..` could still climb out, so none gets that far.

import { constants, type FileHandle, lstat, mkdir, open, readlink, realpath, stat } from "node:fs/promises";
import { basename, dirname, join, relative, resolve } from "node:path";
import { getSystemErrorMap } from "node:util";

import { type EntryInfo, FileType } from "./entries.js";
import { FileNotFoundError, InvalidArgumentError, NotEnoughSpaceError, SandboxError } from "./errors.js";
import { runTool } from "./job.js";
import type { Place } from "./place.js";
import * as tree from "./tree.js";
import { codeOf, unless } from "./waiting.js";

const ERRORS: Record<string, typeof SandboxError> = {
  EEXIST: InvalidArgumentError,
  EINVAL: InvalidArgumentError,
  EISDIR: InvalidArgumentError,
  ENAMETOOLONG: InvalidArgumentError,
  ENOENT: FileNotFoundError,
  ENOSPC: NotEnoughSpaceError,
  ENOTDIR: InvalidArgumentError,
};
const TYPES: Record<string, FileType> = { "-": FileType.FILE, d: FileType.DIR, l: FileType.SYMLINK };
const WHO_AND_WHERE = 'printf "%s\\0" "$(id -u)" "$(id -g)" "$PWD" "$HOME"';
const LAST_DATE_MS = 8.64e15;

type Account = Record<"uid" | "gid" | "cwd" | "home", string>;
type Names = Map<string, string>;

/** The guest's last answer, with all that it depends on. */
const answers = new WeakMap<Place, { question: string; account: Account }>();

async function accountOf(place: Place, user?: string): Promise<Account> {
  const { envs, others } = await place.visit(tree.settingsOf);
  const question = JSON.stringify([user, (await place.info()).pid, others.get("user"), others.get("cd"), envs.get("HOME")]);
  const last = answers.get(place);
  if (last?.question === question) return last.account;
  const answer = await runTool(place, "look up the user", user, "/bin/sh", "-c", WHO_AND_WHERE);
  const [uid = "", gid = "", cwd = "", home = ""] = answer.split("\0");
  if (!/^\d+:\d+$/.test(`${uid}:${gid}`)) {
    throw new SandboxError(`the guest's sh and id answered ${JSON.stringify(answer.slice(0, 200))}`);
  }
  answers.set(place, { question, account: { uid, gid, cwd, home } });
  return { uid, gid, cwd, home };
}

function permissionsOf(mode: number): string {
  const bits = [..."rwxrwxrwx"].map((letter, index) => (mode & (0o400 >> index) ? letter : "-"));
  if (mode & 0o1000) bits[8] = mode & 1 ? "t" : "T";
  return "?pc?d?b?-?l?s???".charAt((mode >> 12) & 15) + bits.join("");
}

/** Lasts for one call of `sandbox.files`, and asks the guest only what that call needs. */
export class View {
  #owners?: [Names, Names];

  private constructor(
    readonly place: Place,
    /** Where the link `root` leads. */
    readonly root: string,
    /** Of the user that the call named, if it named one. */
    readonly named?: Account,
  ) {}

  static async of(place: Place, user?: string): Promise<View> {
    return new View(place, join(await place.path(), ".root"), user ? await accountOf(place, user) : undefined);
  }

  /** The absolute path in the guest, with no `..` left. */
  async resolve(path: string): Promise<string> {
    if (!tree.checkedText("the path", path)) throw new InvalidArgumentError("the path is empty");
    if (path.startsWith("/")) return resolve(path);
    const { cwd, home } = this.named ?? (await accountOf(this.place));
    return /^~(\/|$)/.test(path) ? resolve("/", home, `.${path.slice(1)}`) : resolve("/", cwd, path);
  }

  host(path: string): string {
    return this.root + resolve("/", path);
  }

  /** Calls back with the host's path, in turn with this sandbox's other calls, and explains a failure. */
  async doing<T>(verb: string, path: string, call: (host: string) => Promise<T>): Promise<T> {
    try {
      return await this.place.guestCalls.pass(() => call(this.host(path)));
    } catch (cause) {
      const code = codeOf(cause);
      if (code === undefined) throw cause;
      const words = getSystemErrorMap().get((cause as { errno: number }).errno)?.[1];
      const why = (await this.place.info()).failure ?? words ?? code;
      throw new (ERRORS[code] ?? SandboxError)(`cannot ${verb} ${JSON.stringify(path)}: ${why}`, { cause });
    }
  }

  /** Opens a regular file. A FIFO would otherwise make the host wait for ever. */
  async open(path: string, flags: number): Promise<FileHandle> {
    const file = await unless(["ENXIO"], open(this.host(path), flags | constants.O_NONBLOCK, 0o644));
    let isRegular = false;
    try {
      isRegular = (await file?.stat())?.isFile() ?? false;
    } finally {
      if (!isRegular) await file?.close();
    }
    if (file && isRegular) return file;
    throw new InvalidArgumentError(`${JSON.stringify(path)} is not a regular file`);
  }

  /** Gives those that were missing. */
  async makeDirectories(path: string): Promise<string[]> {
    if (path === "/" || (await unless(["ENOENT"], stat(this.host(path))))?.isDirectory()) return [];
    const above = await this.makeDirectories(dirname(path));
    await mkdir(this.host(path), { mode: 0o755, recursive: true });
    return [...above, path];
  }

  /** Gives new files to the user that the call named. */
  async handOver(paths: string[]): Promise<void> {
    if (!this.named || paths.length === 0) return;
    await runTool(this.place, "change the owner", "0", "chown", `${this.named.uid}:${this.named.gid}`, ...paths);
  }

  async #names(table: string, shownAs: number, own: string): Promise<Names> {
    const names: Names = new Map();
    const file = await this.open(table, constants.O_RDONLY).catch(() => undefined);
    const read = await file?.read(Buffer.alloc(1 << 20)).finally(() => file.close());
    for (const line of read?.buffer.toString("utf8", 0, read.bytesRead).split("\n").reverse() ?? []) {
      const [name = "", , number] = line.split(":");
      if (number) names.set(number, name);
    }
    // The files of the sandbox's user show with the ids of the sandbox's owner on the host.
    return names.set(String(shownAs), names.get(own) ?? own);
  }

  /** `host` is given apart from `path` for a name that is not UTF-8. */
  async entry(path: string, host: string | Buffer = this.host(path)): Promise<EntryInfo> {
    const facts = await lstat(host);
    if (!this.#owners) {
      const [shown, own] = [await stat(dirname(this.root)), await accountOf(this.place)];
      this.#owners = [
        await this.#names("/etc/passwd", shown.uid, own.uid),
        await this.#names("/etc/group", shown.gid, own.gid),
      ];
    }
    const [users, groups] = this.#owners;
    const permissions = permissionsOf(facts.mode);
    const entry: EntryInfo = {
      name: basename(path) || "/",
      type: TYPES[permissions.charAt(0)],
      path,
      size: facts.size,
      mode: facts.mode & 0o7777,
      permissions,
      owner: users.get(String(facts.uid)) ?? String(facts.uid),
      group: groups.get(String(facts.gid)) ?? String(facts.gid),
      modifiedTime: new Date(Math.min(Math.max(facts.mtimeMs, 0), LAST_DATE_MS)),
    };
    if (entry.type === FileType.SYMLINK) {
      const parent = (await unless(["ENOENT"], realpath(this.host(dirname(path))))) ?? this.host(dirname(path));
      entry.symlinkTarget = resolve("/", relative(await realpath(this.root), parent), await readlink(host));
    }
    return entry;
  }
}
