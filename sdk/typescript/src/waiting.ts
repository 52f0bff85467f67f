// Node makes every file call on one of four threads, which the whole program shares, and has no
// poll(2) for files. So nothing here may sit in a call for as long as a guest pleases.

import type { FileHandle } from "node:fs/promises";
import { constants } from "node:os";
import { setTimeout as sleep } from "node:timers/promises";

const LONGEST_PAUSE_MS = 100;

export function codeOf(error: unknown): string | undefined {
  if (!(error instanceof Error && "errno" in error)) return undefined;
  // libuv has no name for some numbers, such as ESTALE and EDQUOT.
  return Object.entries(constants.errno).find(([, number]) => -number === error.errno)?.[0];
}

/** Gives `undefined` where `call` fails with one of these codes. */
export async function unless<T>(codes: string[], call: Promise<T>): Promise<T | undefined> {
  try {
    return await call;
  } catch (error) {
    if (codes.includes(codeOf(error) ?? "")) return undefined;
    throw error;
  }
}

/** Tries until there is a result. The pauses add at most an eighth to the time waited. */
export async function until<T>(attempt: () => Promise<T | undefined>, signal?: AbortSignal): Promise<T> {
  const start = performance.now();
  for (;;) {
    signal?.throwIfAborted();
    const result = await attempt();
    if (result !== undefined) return result;
    await sleep(Math.min((performance.now() - start) / 8, LONGEST_PAUSE_MS));
  }
}

/** The file may have been opened with O_NONBLOCK. */
export async function writeAll(file: FileHandle, data: Uint8Array): Promise<void> {
  for (let done = 0; done < data.length; ) {
    done += (await until(() => unless(["EAGAIN"], file.write(data, done)))).bytesWritten;
  }
}

/** Lets a few calls through at a time, in the order that they came. */
export class Gate {
  #free: number;
  readonly #waiting: (() => void)[] = [];

  constructor(width: number) {
    this.#free = width;
  }

  async pass<T>(call: () => Promise<T>): Promise<T> {
    if (this.#free > 0) this.#free -= 1;
    else await new Promise<void>((admit) => this.#waiting.push(admit));
    try {
      return await call();
    } finally {
      const next = this.#waiting.shift();
      if (next) next();
      else this.#free += 1;
    }
  }
}
