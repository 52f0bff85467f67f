// A command's input. The tree lets it be opened once, and takes its closing for the end.

import { constants, type FileHandle, open } from "node:fs/promises";
import { join } from "node:path";

import { InvalidArgumentError, SandboxError } from "./errors.js";
import type { Job } from "./job.js";
import { codeOf, Gate, writeAll } from "./waiting.js";

/** Those that this process holds open, by sandbox and job. */
const inputs = new Map<string, { file: FileHandle; turns: Gate }>();

function keyOf(job: Job): string {
  return `${job.place.id} ${job.name}`;
}

export async function openInput(job: Job): Promise<void> {
  const file = await job.visit((path) => open(join(path, "stdin"), constants.O_WRONLY | constants.O_NONBLOCK));
  inputs.set(keyOf(job), { file, turns: new Gate(1) });
}

/** False if the command takes no more. */
export async function offerInput(job: Job, data: string | Uint8Array): Promise<boolean> {
  const input = inputs.get(keyOf(job));
  if (!input) {
    throw new InvalidArgumentError(
      "the command's input is not open here: only the process that ran it with stdin: true can send any, " +
        "until it calls closeStdin",
    );
  }
  const bytes = Buffer.from(data);
  try {
    await input.turns.pass(() => writeAll(input.file, bytes));
    return true;
  } catch (cause) {
    if (codeOf(cause) === "EPIPE") return false;
    // The command must not take part of its input for the whole.
    await job.kill().catch(() => false);
    throw new SandboxError(`cannot pass on the input, so the command was killed: ${String(cause)}`, { cause });
  }
}

export async function sendInput(job: Job, data: string | Uint8Array): Promise<void> {
  if (!(await offerInput(job, data))) throw new SandboxError("the command takes no more input");
}

async function close(key: string): Promise<void> {
  const input = inputs.get(key);
  inputs.delete(key);
  await input?.turns.pass(() => input.file.close());
}

/** It waits its turn behind what has been sent. */
export function closeInput(job: Job): Promise<void> {
  return close(keyOf(job));
}

export async function closeInputs(sandboxId: string): Promise<void> {
  await Promise.all([...inputs.keys()].filter((key) => key.startsWith(`${sandboxId} `)).map(close));
}
