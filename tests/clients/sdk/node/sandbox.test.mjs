import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { readFile } from "node:fs/promises";
import { connect } from "node:net";
import process from "node:process";
import { test } from "node:test";

import { Sandbox } from "forkdfs";

import { eventually, refused } from "./support.mjs";

const msLeft = async (sandbox) => (await sandbox.getInfo()).endAt - Date.now();

test("a sandbox is found by its id and metadata, pauses, and times out", async () => {
  const metadata = { who: 'a "b"\n%41 é#' };
  const made = await Sandbox.create({ template: "py", envs: { A: "b" }, metadata });
  const id = made.sandboxId;
  assert.ok((await msLeft(made)) <= 300_000);
  await Sandbox.setTimeout(id, 5_000_000);
  const sandbox = await Sandbox.connect(id, { timeoutMs: 1000 });
  assert.ok((await msLeft(sandbox)) > 300_000);
  assert.match(await readFile(`${await sandbox.path()}/ctl`, "utf8"), /^net none$/m);

  assert.deepEqual([await sandbox.pause(), await sandbox.pause(), await sandbox.isRunning()], [true, false, false]);
  const [info, ...others] = await Sandbox.list({ query: { metadata, state: ["paused"] } }).nextItems();
  assert.deepEqual([info.sandboxId, info.metadata, info.endAt, others], [id, metadata, undefined, []]);
  await sandbox.connect();
  assert.equal((await sandbox.commands.run("echo $A$FORKDFS_METADATA")).stdout, "b\n");

  await sandbox.setTimeout(10);
  await eventually("it times out", async () => !(await sandbox.isRunning()));
  assert.deepEqual([await sandbox.kill(), await Sandbox.kill(id)], [false, false]);
  await refused(sandbox.files.read("/etc/passwd"), "SandboxNotFoundError", /timed out/);
});

test("a refused call says why", async () => {
  await refused(Sandbox.create("typo"), "TemplateError", /no snapshot typo.*py/);
  await refused(Sandbox.create("../py"), "InvalidArgumentError", /not a snapshot's name/);
  await refused(Sandbox.create("py", { root: "/nonexistent" }), "SandboxError", /no forkd tree/);
  await refused(Sandbox.create("py", { timeoutMs: NaN }), "InvalidArgumentError", /timeout/);
  await refused(Sandbox.create("py", { envs: { A: 1 } }), "InvalidArgumentError", /value of A/);
  await refused(Sandbox.create("py", { envs: { "A\nttl 1": "" } }), "InvalidArgumentError", /printable ASCII/);
  await refused(Sandbox.create("py", { mcp: {} }), "InvalidArgumentError", /mcp/);
  for (const id of ["", "py", "py/children/..", "/etc", undefined]) {
    await refused(Sandbox.connect(id), "SandboxNotFoundError", /has no sandbox/);
  }
});

test("a leased sandbox dies with its process", async () => {
  const code = `import { Sandbox } from "forkdfs";
    console.log((await Sandbox.create("py", { leased: true })).sandboxId); process.stdin.resume();`;
  const maker = spawn(process.execPath, ["--input-type=module", "-e", code]);
  const sandbox = await Sandbox.connect(String(await once(maker.stdout, "data")).trim());
  maker.kill("SIGKILL");
  await eventually("it goes", async () => !(await sandbox.isRunning()));
});

test("fork, branch, restore and a port", async (t) => {
  const source = await Sandbox.create("py", { timeoutMs: 0 });
  t.after(() => source.kill());
  await source.files.write("/x", "1");
  const tag = await source.branch();
  await refused(source.branch(tag), "InvalidArgumentError", new RegExp(tag));
  await source.files.write("/x", "2");
  const forks = await source.fork({ count: 2, timeoutMs: 5_000_000 });
  t.after(() => Promise.all(forks.map((fork) => fork.kill())));

  const sleeper = await source.commands.run("sleep 9999", { background: true, timeoutMs: 0 });
  await source.restore(tag);
  await refused(sleeper.wait(), "SandboxError", /restored/);
  assert.equal(await source.files.read("/x"), "1");
  assert.deepEqual([await Sandbox.deleteSnapshot(tag), await Sandbox.deleteSnapshot(tag)], [true, false]);

  await source.runCode("import socket; server = socket.create_server(('127.0.0.1', 8000))");
  const [host, port] = source.getHost(8000).split(":");
  const client = connect(port, host);
  await source.runCode("peer = server.accept()[0]; peer.send(b'!')");
  assert.equal(String(await once(client, "data")), "!");
  client.destroy();

  const running = await source.commands.run("sleep 9999", { background: true, stdin: true, timeoutMs: 0 });
  await source[Symbol.asyncDispose]();
  await refused(running.wait(), "SandboxNotFoundError", /killed/);
  await forks[0].files.write("/x", "3");
  assert.equal(await forks[1].files.read("/x"), "2");
  assert.ok((await msLeft(forks[1])) > 300_000);
});
