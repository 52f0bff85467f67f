import assert from "node:assert/strict";
import { after } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

import { Sandbox } from "forkdfs";

/** Only there so that a hang fails instead of lasting for ever. */
const PATIENCE_MS = 180_000;

/** A sandbox for all the tests of a file. */
export async function sharedSandbox() {
  const sandbox = await Sandbox.create("py", { leased: true });
  after(() => sandbox.kill());
  return sandbox;
}

export async function eventually(what, holds) {
  const deadline = Date.now() + PATIENCE_MS;
  while (!(await holds())) {
    assert.ok(Date.now() < deadline, `it never happened: ${what}`);
    await sleep(20);
  }
}

export function refused(promise, name, message) {
  return assert.rejects(promise, { name, message });
}
