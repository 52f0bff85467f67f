import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { test } from "node:test";

import { refused, sharedSandbox } from "./support.mjs";

const sandbox = await sharedSandbox();

test("a value, logs and a picture", async () => {
  const seen = [];
  const code = String.raw`
class Picture:
    def _repr_png_(self): return b"\x89PNG" * 50_000
    def _repr_json_(self): return [float("inf")]
print("é"); print("open", end=""); display(Picture()); numpy.arange(3).tolist()`;
  const execution = await sandbox.runCode(code, { onStdout: (m) => seen.push(`${m}`), onResult: (r) => seen.push(r) });
  const [picture, main] = execution.results;
  assert.deepEqual(seen, ["é\n", "open", picture, main]);
  assert.deepEqual([execution.text, execution.error, execution.logs.stdout], ["[0, 1, 2]", undefined, ["é\n", "open"]]);
  assert.ok(Buffer.from(picture.png, "base64").equals(Buffer.from("\x89PNG".repeat(50_000), "latin1")));
  assert.deepEqual([picture.formats(), picture.json], [["text", "png", "json"], [null]]);
});

test("errors and timeouts keep the variables", async () => {
  const seen = [];
  const opts = { envs: { A: "b" }, onError: (error) => seen.push(error) };
  const { error } = await sandbox.runCode("import os; kept = os.environ['A']; 1 / 0", opts);
  assert.deepEqual([error.name, error.value, seen], ["ZeroDivisionError", "division by zero", [error]]);
  await refused(sandbox.runCode("while True: pass", { timeoutMs: 300 }), "TimeoutError", /timeout/);
  assert.equal((await sandbox.runCode("kept")).text, "'b'");
  assert.equal((await sandbox.runCode("exit 3", { language: "bash" })).error.value, "exit status 3");
  await refused(sandbox.runCode("1", { language: "r" }), "InvalidArgumentError", /language/);
});

test("forged reports are checked", async () => {
  const forge = (text) => sandbox.runCode(`import os; os.write(1, (display.__self__.mark + '.${text}\\n').encode());`);
  const { results } = await forge('{"result": {"png": 5, "text": "t", "extra": [], "__proto__": {"html": "x"}}, "main": 1}');
  assert.deepEqual([results[0].formats(), results[0].html, results[0].isMainResult], [["text"], undefined, false]);
  await refused(forge("{"), "SandboxError", /not JSON/);
  assert.equal((await sandbox.runCode("import os; os._exit(0)")).error.name, "InterpreterError");
});
