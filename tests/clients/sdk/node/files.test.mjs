import assert from "node:assert/strict";
import { Blob, Buffer } from "node:buffer";
import { randomBytes } from "node:crypto";
import { readFile, writeFile } from "node:fs/promises";
import { dirname, resolve } from "node:path";
import { Readable } from "node:stream";
import { buffer } from "node:stream/consumers";
import { test } from "node:test";

import { FileType } from "forkdfs";

import { refused, sharedSandbox } from "./support.mjs";

const sandbox = await sharedSandbox();
const { commands, files } = sandbox;

test("every kind of data comes back", async () => {
  const bytes = randomBytes(600_000);
  const copy = new Uint8Array(bytes);
  for (const data of [bytes, copy.buffer, new Blob([bytes]), new Blob([bytes]).stream(), Readable.from([bytes])]) {
    assert.deepEqual(await files.write("/a/b/c", data), { name: "c", type: FileType.FILE, path: "/a/b/c" });
    assert.ok(bytes.equals(await files.read("/a/b/c", { format: "bytes" })));
  }
  assert.ok(bytes.equals(await buffer(await files.read("/a/b/c", { format: "stream" }))));
  await files.write([
    { path: "here", data: "é" },
    { path: "~/home", data: Buffer.from("xyz").subarray(1) },
  ]);
  assert.equal((await commands.run("cat here ~/home")).stdout, "éyz");
  assert.equal(await (await files.read("here", { format: "blob" })).text(), "é");
});

test("entries", async () => {
  await files.write("/e/d/f", "abc", { user: "daemon" });
  await commands.run(String.raw`cd /e; chmod 640 d/f; touch -d @1000000000 d/f $'\377'; ln -s /e/d link`);
  const paths = (await files.list("/e", { depth: 3 })).map(({ path }) => path);
  assert.deepEqual(paths, ["/e/d", "/e/d/f", "/e/link", "/e/\ufffd"]);
  assert.deepEqual(await files.getInfo("/e/d/f"), {
    ...{ name: "f", type: "file", path: "/e/d/f", size: 3, mode: 0o640, permissions: "-rw-r-----" },
    ...{ owner: "daemon", group: "daemon", modifiedTime: new Date(1e12) },
  });
  const link = await files.getInfo("/e/link");
  assert.deepEqual([link.type, link.symlinkTarget, link.owner], [FileType.SYMLINK, "/e/d", "root"]);
  assert.deepEqual([await files.makeDir("/m/n"), await files.makeDir("/m/n")], [true, false]);
  assert.equal((await files.rename("/e/d", "/m/o/p")).type, FileType.DIR);
  assert.equal(await files.exists("/m/o/p/f"), true);
  await files.remove("/m");
  assert.equal(await files.exists("/m"), false);
});

test("mistakes are named and lose nothing", async () => {
  await files.write("/kept", "x");
  await commands.run("mkfifo /fifo; truncate -s 1T /huge");
  await refused(files.read("/missing"), "FileNotFoundError", /"\/missing": no such file/);
  await refused(files.write("/kept", { a: 1 }), "InvalidArgumentError", /not object/);
  await refused(files.write("/kept", "", { user: "missing" }), "SandboxError", /missing/);
  await refused(files.makeDir("/kept"), "InvalidArgumentError", /exists/);
  await refused(files.remove("/tmp/.."), "InvalidArgumentError", /root/);
  await refused(files.read("/fifo"), "InvalidArgumentError", /not a regular file/);
  await refused(files.write("/fifo", ""), "InvalidArgumentError", /not a regular file/);
  await refused(files.read("/huge"), "InvalidArgumentError", /stream/);
  assert.equal(await files.read("/kept"), "x");
});

test("no path or link reaches the host", async () => {
  const [secret, up] = [resolve("secret"), "../".repeat(30)];
  await writeFile(secret, "host");
  await commands.run(`ln -s ${dirname(secret)} /abs; ln -s ${up}${dirname(secret)} /rel; ln -s / /tmp/top`);
  const paths = ["/abs/secret", "/rel/secret", up + secret, `/${secret}`, `/tmp/top${secret}`];
  for (const path of [...paths, "/../ctl", "/tmp/top/../ctl"]) await refused(files.read(path), "FileNotFoundError", /read/);
  await files.makeDir(dirname(secret));
  for (const path of paths) {
    await files.write(path, path);
    assert.equal(await files.read(secret), path);
  }
  assert.equal(await readFile(secret, "utf8"), "host");
});

test("calls to a guest that does not answer hold one thread between them", async () => {
  const ctl = `${await sandbox.path()}/ctl`;
  await writeFile(ctl, "pause");
  const writes = Promise.all(Array.from({ length: 12 }, (_, n) => files.write(`/many/${n}`, "x")));
  for (let round = 0; round < 20; round++) assert.equal(await sandbox.isRunning(), false);
  await sandbox.connect({ timeoutMs: 0 });
  await writes;
  assert.equal((await files.list("/many")).length, 12);
});
