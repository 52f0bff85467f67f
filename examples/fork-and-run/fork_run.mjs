#!/usr/bin/env node
// Runs a shell script in a fresh fork of a snapshot: fork_run.mjs TAG SCRIPT

import { mkdir, readFile, rmdir, writeFile } from "node:fs/promises";
import process from "node:process";

if (process.argv.length !== 4) {
  process.stderr.write("usage: fork_run.mjs TAG SCRIPT\n");
  process.exit(2);
}
const [tag, script] = process.argv.slice(2);
const root = process.env.FORKD_ROOT ?? "/forkd";
const sandbox = `${root}/${tag}/children/node-${process.pid}`;

await mkdir(sandbox);
try {
  await writeFile(`${sandbox}/exec`, script);
  // Waiting for the status first, since readFile reads no more than the size it finds.
  process.exitCode = Number(await readFile(`${sandbox}/exit`, "utf8"));
  process.stdout.write(await readFile(`${sandbox}/stdout`));
  process.stderr.write(await readFile(`${sandbox}/stderr`));
} finally {
  await rmdir(sandbox);
}
