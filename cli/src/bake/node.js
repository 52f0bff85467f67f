// The warm Node.js behind `eval`. docs/runtimes.md has the protocol. It runs as `node -e`, in a
// function so that none of its names is seen by the code that it evaluates.
/* global require, process, Buffer, setTimeout */
(function serve() {
  const crypto = require("node:crypto");
  const fs = require("node:fs");
  const { createRequire, syncBuiltinESMExports } = require("node:module");
  const net = require("node:net");
  const os = require("node:os");
  const util = require("node:util");
  const vm = require("node:vm");

  const orders = new net.Socket({ fd: 3 });
  const answer = (line) => orders.write(`${line}\n`);
  const leave = process.exit.bind(process);
  let unread = Buffer.alloc(0);
  let missingDirectory = 0;
  let input = null;
  /** Ends the running eval with this error. */
  let abort = null;

  class Exit {
    constructor(status) {
      this.status = status;
    }
  }

  // V8 and OpenSSL cannot be reseeded, so the generators that code reaches are replaced.
  const entropy = fs.openSync("/dev/urandom", "r");
  const pool = new Uint32Array(256);
  let drawn = pool.length;

  function fill(target, offset = 0, size = undefined) {
    const view = ArrayBuffer.isView(target) ? target : new Uint8Array(target);
    const unit = view.BYTES_PER_ELEMENT ?? 1;
    const length = size === undefined ? view.byteLength - offset * unit : size * unit;
    const bytes = new Uint8Array(view.buffer, view.byteOffset + offset * unit, length);
    for (let done = 0; done < length; ) done += fs.readSync(entropy, bytes, done, length - done, null);
    return target;
  }

  function random() {
    if (drawn === pool.length) {
      fill(pool);
      drawn = 0;
    }
    return ((pool[drawn++] >>> 5) * 2 ** 26 + (pool[drawn++] >>> 6)) / 2 ** 53;
  }

  function randomBytes(size, callback) {
    const bytes = fill(Buffer.alloc(size));
    return callback ? process.nextTick(callback, null, bytes) : bytes;
  }

  function randomUUID() {
    const bytes = randomBytes(16);
    bytes[6] = (bytes[6] & 0x0f) | 0x40;
    bytes[8] = (bytes[8] & 0x3f) | 0x80;
    return bytes.toString("hex").replace(/(.{8})(.{4})(.{4})(.{4})/, "$1-$2-$3-$4-");
  }

  Math.random = random;
  Object.assign(crypto, { randomBytes, randomFillSync: fill, randomUUID });
  Object.assign(Object.getPrototypeOf(crypto.webcrypto), { getRandomValues: (array) => fill(array), randomUUID });
  syncBuiltinESMExports();

  let rewriteAwait = () => null;
  /** Whether the rewritten code gives its last value inside an object. */
  let boxed = false;
  try {
    rewriteAwait = require("internal/repl/await").processTopLevelAwait;
    boxed = rewriteAwait("await 0").includes("value:");
  } catch {
    // This Node has no such module, so `await` is for functions alone.
  }

  /** Rewrites code with a top-level `await`, as Node's own REPL does. */
  function allowAwait(code) {
    try {
      const rewritten = code.includes("await") && rewriteAwait(code);
      return rewritten ? `${rewritten}${boxed ? ".then((box) => box?.value)" : ""}` : code;
    } catch {
      return code;
    }
  }

  async function evaluate(code) {
    let status = 0;
    try {
      const aborted = new Promise((_, reject) => (abort = reject));
      const options = {
        filename: "<eval>",
        breakOnSigint: true,
        displayErrors: false,
        importModuleDynamically: vm.constants?.USE_MAIN_CONTEXT_DEFAULT_LOADER,
      };
      aborted.catch(() => {});
      const result = await Promise.race([aborted, vm.runInThisContext(allowAwait(code), options)]);
      if (result !== undefined) process.stdout.write(`${util.inspect(result)}\n`);
    } catch (error) {
      status = error instanceof Exit ? error.status : 1;
      const ours = /\n\s+at (new Script|sigintHandlersWrap|Script\.runInThisContext)[^]*/;
      if (!(error instanceof Exit)) process.stderr.write(`${util.inspect(error).replace(ours, "")}\n`);
    }
    abort = null;
    // Lets the watcher's thread deal with a SIGINT that was meant for this eval.
    if (status !== 0) await new Promise((later) => setTimeout(later, 10));
    if (input !== null) input.destroy();
    input = null;
    const flush = (stream) => new Promise((flushed) => stream.write("", flushed));
    await Promise.all([flush(process.stdout), flush(process.stderr)]);
    answer(`done ${status & 255}`);
  }

  const verbs = {
    setenv(text) {
      const at = text.indexOf("=");
      process.env[text.slice(0, at)] = text.slice(at + 1);
    },
    unsetenv: (name) => delete process.env[name],
    chdir(path) {
      try {
        process.chdir(path);
        globalThis.require = createRequire(`${process.cwd()}/`);
      } catch (error) {
        missingDirectory = os.constants.errno[error.code] ?? os.constants.errno.EIO;
      }
    },
    stdin(path) {
      const fd = fs.openSync(path, fs.constants.O_RDONLY | fs.constants.O_NONBLOCK);
      input = new net.Socket({ fd, readable: true, writable: false });
      answer("opened");
    },
    eval(code) {
      if (missingDirectory) answer(`nodir ${missingDirectory}`);
      else evaluate(code);
      missingDirectory = 0;
    },
    interrupt: () => abort?.(new Error("Interrupted")),
    reseed() {
      drawn = pool.length;
      answer("reseeded");
    },
  };

  orders.on("data", (bytes) => {
    unread = Buffer.concat([unread, bytes]);
    for (let end; (end = unread.indexOf("\n")) >= 0; ) {
      const [verb, length] = unread.toString("latin1", 0, end).split(" ");
      const next = end + 1 + Number(length);
      if (unread.length < next) return;
      const text = unread.toString("utf8", end + 1, next);
      unread = unread.subarray(next);
      if (Object.hasOwn(verbs, verb)) verbs[verb](text);
    }
  });
  orders.on("close", () => leave(0));

  const noInput = process.stdin;
  Object.defineProperty(process, "stdin", { get: () => input ?? noInput });
  process.exit = (status) => {
    throw new Exit(Number(status ?? process.exitCode ?? 0));
  };
  // A failure in a timer or a promise ends the eval that is running, and never the interpreter.
  process.on("uncaughtException", (error) => abort?.(error));
  process.on("unhandledRejection", (error) => abort?.(error));
  try {
    // Left to start and stop with each eval, Node's watcher can carry a SIGINT over to the next.
    require("internal/test/binding").internalBinding("contextify").startSigintWatchdog();
  } catch {
    process.on("SIGINT", () => {});
  }
  // Workers and forks of this process must not start with this program.
  process.execArgv = [];
  globalThis.require = createRequire(`${process.cwd()}/`);
  answer("ready");
})();
