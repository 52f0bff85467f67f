import { constants, type FileHandle, lstat, readdir, rename } from "node:fs/promises";
import { basename, dirname, join } from "node:path";

import { type Data, type EntryInfo, FileType, type WriteEntry, type WriteInfo } from "./entries.js";
import { InvalidArgumentError, SandboxError } from "./errors.js";
import { MOST_TEXT } from "./handle.js";
import { runTool } from "./job.js";
import { refuse } from "./options.js";
import type { Place } from "./place.js";
import { View } from "./view.js";
import { unless, writeAll } from "./waiting.js";

const CHUNK = 256 << 10;
/** A guest can make a sparse file of any size at no cost to itself. */
const MOST_BYTES = 1 << 30;
const MOST_ENTRIES = 500_000;

export interface FilesystemOpts {
  /** Who owns what the call makes, and whose home `~` is. */
  user?: string;
  /** It has no effect: there are no requests. */
  requestTimeoutMs?: number;
}

function asBytes(chunk: unknown): Uint8Array {
  if (typeof chunk === "string") return Buffer.from(chunk);
  if (chunk instanceof ArrayBuffer) return new Uint8Array(chunk);
  if (ArrayBuffer.isView(chunk)) return new Uint8Array(chunk.buffer, chunk.byteOffset, chunk.byteLength);
  throw new InvalidArgumentError(`a file's data is a string, bytes, a Blob or a stream, not ${typeof chunk}`);
}

async function* chunksOf(data: Data): AsyncGenerator<Uint8Array, void> {
  const source = data instanceof Blob ? data.stream() : data;
  const pieces = Symbol.asyncIterator in Object(source) ? (source as AsyncIterable<unknown>) : [source];
  for await (const piece of pieces) yield asBytes(piece);
}

async function nextChunk(view: View, path: string, file: FileHandle): Promise<Buffer | undefined> {
  const { buffer, bytesRead } = await view.doing("read", path, () => file.read(Buffer.alloc(CHUNK)));
  return bytesRead > 0 ? Buffer.from(buffer.subarray(0, bytesRead)) : undefined;
}

function streamOf(view: View, path: string, file: FileHandle): ReadableStream<Uint8Array> {
  return new ReadableStream({
    async pull(controller) {
      let chunk: Buffer | undefined;
      try {
        chunk = await nextChunk(view, path, file);
      } finally {
        if (!chunk) await file.close();
      }
      if (chunk) controller.enqueue(chunk);
      else controller.close();
    },
    cancel: () => file.close(),
  });
}

/** A guest's files. Relative paths start where its commands do, and `~` is the user's home. */
export class Filesystem {
  readonly #place: Place;

  /** @internal */
  constructor(place: Place) {
    this.#place = place;
  }

  async #locate(path: string, { user }: FilesystemOpts = {}): Promise<[View, string]> {
    const view = await View.of(this.#place, user);
    return [view, await view.resolve(path)];
  }

  read(path: string, opts?: FilesystemOpts & { format?: "text" }): Promise<string>;
  read(path: string, opts: FilesystemOpts & { format: "bytes" }): Promise<Uint8Array>;
  read(path: string, opts: FilesystemOpts & { format: "blob" }): Promise<Blob>;
  read(path: string, opts: FilesystemOpts & { format: "stream" }): Promise<ReadableStream<Uint8Array>>;
  async read(given: string, opts: FilesystemOpts & { format?: string } = {}): Promise<unknown> {
    const { format = "text" } = opts;
    if (!["text", "bytes", "blob", "stream"].includes(format)) {
      throw new InvalidArgumentError(`format is text, bytes, blob or stream, not ${JSON.stringify(format)}`);
    }
    const [view, path] = await this.#locate(given, opts);
    const file = await view.doing("read", path, () => view.open(path, constants.O_RDONLY));
    if (format === "stream") return streamOf(view, path, file);
    const most = format === "text" ? MOST_TEXT : MOST_BYTES;
    const chunks: Buffer[] = [];
    try {
      const { size } = await view.doing("read", path, () => file.stat());
      for (let total = 0; Math.max(size, total) <= most; ) {
        const chunk = await nextChunk(view, path, file);
        if (!chunk) {
          const data = Buffer.concat(chunks);
          return format === "text" ? data.toString() : format === "blob" ? new Blob([data]) : new Uint8Array(data);
        }
        chunks.push(chunk);
        total += chunk.length;
      }
    } finally {
      await view.doing("read", path, () => file.close());
    }
    throw new InvalidArgumentError(`${JSON.stringify(path)} is over ${most >> 20} MiB; read it with format: "stream"`);
  }

  /** Makes or overwrites a file, and makes the directories above it. */
  write(path: string, data: Data, opts?: FilesystemOpts): Promise<WriteInfo>;
  write(files: WriteEntry[], opts?: FilesystemOpts): Promise<WriteInfo[]>;
  async write(given: string | WriteEntry[], data?: Data | FilesystemOpts, opts: FilesystemOpts = {}): Promise<unknown> {
    if (Array.isArray(given)) return this.writeFiles(given, data as FilesystemOpts | undefined);
    refuse(opts, "metadata");
    const [view, path] = await this.#locate(given, opts);
    const chunks = chunksOf(data as Data);
    // Bad data must fail before the file is emptied.
    let next = await chunks.next();
    const made = await view.doing("write", path, () => view.makeDirectories(dirname(path)));
    const flags = constants.O_WRONLY | constants.O_CREAT | constants.O_TRUNC;
    const file = await view.doing("write", path, () => view.open(path, flags));
    try {
      for (; !next.done; next = await chunks.next()) {
        const chunk = next.value;
        await view.doing("write", path, () => writeAll(file, chunk));
      }
    } finally {
      await Promise.all([chunks.return(), view.doing("write", path, () => file.close())]);
    }
    await view.handOver([...made, path]);
    return { name: basename(path), type: FileType.FILE, path };
  }

  async writeFiles(files: WriteEntry[], opts?: FilesystemOpts): Promise<WriteInfo[]> {
    const written: WriteInfo[] = [];
    for (const { path, data } of files) written.push(await this.write(path, data, opts));
    return written;
  }

  async exists(given: string, opts?: FilesystemOpts): Promise<boolean> {
    const [view, path] = await this.#locate(given, opts);
    return (await view.doing("look for", path, (host) => unless(["ENOENT", "ENOTDIR"], lstat(host)))) !== undefined;
  }

  async getInfo(given: string, opts?: FilesystemOpts): Promise<EntryInfo> {
    const [view, path] = await this.#locate(given, opts);
    return view.doing("look at", path, () => view.entry(path));
  }

  /** Makes a directory and those above it. False if it was there. */
  async makeDir(given: string, opts?: FilesystemOpts): Promise<boolean> {
    const [view, path] = await this.#locate(given, opts);
    const made = await view.doing("make the directory", path, () => view.makeDirectories(path));
    await view.handOver(made);
    return made.length > 0;
  }

  async rename(oldPath: string, newPath: string, opts?: FilesystemOpts): Promise<EntryInfo> {
    const [view, from] = await this.#locate(oldPath, opts);
    const to = await view.resolve(newPath);
    if (from === "/" || to === "/") throw new InvalidArgumentError("the guest's root cannot be renamed or replaced");
    return view.doing("rename", from, async (host) => {
      await lstat(host);
      await view.handOver(await view.makeDirectories(dirname(to)));
      await rename(host, view.host(to));
      return view.entry(to);
    });
  }

  /** Removes a file, or a directory with all in it. A missing one is no error. */
  async remove(given: string, opts?: FilesystemOpts): Promise<void> {
    const [, path] = await this.#locate(given, opts);
    if (path === "/") throw new InvalidArgumentError("the guest's root cannot be removed");
    // The guest does the walking: it is quicker, and a bottomless tree is then its own problem.
    await runTool(this.#place, `remove ${JSON.stringify(path)}`, "0", "rm", "-rf", path);
  }

  /** The entries down to `depth` levels (by default one), by path. Links among them are not followed. */
  async list(given: string, opts: FilesystemOpts & { depth?: number } = {}): Promise<EntryInfo[]> {
    const { depth = 1 } = opts;
    if (!(depth >= 1)) throw new InvalidArgumentError(`depth must be 1 or more, not ${depth}`);
    const [view, top] = await this.#locate(given, opts);
    const entries: EntryInfo[] = [];
    const descend = async (directory: string, host: Buffer, levels: number): Promise<void> => {
      for (const name of (await readdir(host, "buffer")).sort(Buffer.compare)) {
        const inner = Buffer.concat([host, Buffer.from("/"), name]);
        // The guest may have just removed it.
        const entry = await unless(["ENOENT"], view.entry(join(directory, name.toString()), inner));
        if (entry && entries.push(entry) > MOST_ENTRIES) {
          throw new SandboxError(`${JSON.stringify(top)} has over ${MOST_ENTRIES} entries; lower depth`);
        }
        if (entry?.type === FileType.DIR && levels > 1) await unless(["ENOENT"], descend(entry.path, inner, levels - 1));
      }
    };
    await view.doing("list", top, (host) => descend(top, Buffer.from(host), depth));
    return entries;
  }
}
