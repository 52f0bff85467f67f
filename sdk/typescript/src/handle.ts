import { SandboxError, TimeoutError } from "./errors.js";
import { closeInput, sendInput } from "./input.js";
import type { Job } from "./job.js";

/** Half of the longest string that V8 can make. */
export const MOST_TEXT = 256 << 20;
const LONGEST_TIMER_MS = 2 ** 31 - 1;
const REASONS: Record<string, string> = {
  oom: ": the guest ran out of memory",
  output_limit: ": the sandbox has no room for more output",
  signal: ": killed by a signal",
};

export interface CommandResult {
  exitCode: number;
  error?: string;
  stdout: string;
  stderr: string;
}

export interface OutputCallbacks {
  onStdout?: (data: string) => unknown;
  onStderr?: (data: string) => unknown;
}

/** A command ended with a status other than 0. This is also its result. */
export class CommandExitError extends SandboxError implements CommandResult {
  readonly exitCode: number;
  readonly error?: string;
  readonly stdout: string;
  readonly stderr: string;

  constructor(result: CommandResult) {
    super(`the command failed (${result.error}):\n${result.stderr.slice(-4000)}`.trimEnd());
    this.exitCode = result.exitCode;
    this.error = result.error;
    this.stdout = result.stdout;
    this.stderr = result.stderr;
  }
}

/** A running command. It reads the output, and so keeps Node alive, until the end or `disconnect`. */
export class CommandHandle {
  /** The command's number for `sandbox.commands`. No process in the guest has it. */
  readonly pid: number;
  /** What has come so far. */
  stdout = "";
  stderr = "";
  /** These two are set when it ends. */
  exitCode?: number;
  error?: string;
  readonly #job: Job;
  readonly #stop = new AbortController();
  readonly #outcome: Promise<CommandResult>;

  /** @internal */
  constructor(pid: number, job: Job, callbacks: OutputCallbacks, patienceMs = 0, feeding?: Promise<unknown>) {
    this.pid = pid;
    this.#job = job;
    const giveUp = () => this.#stop.abort(new TimeoutError("the time to wait is over; the command runs on"));
    const timer = patienceMs > 0 && patienceMs <= LONGEST_TIMER_MS ? setTimeout(giveUp, patienceMs) : undefined;
    feeding?.catch((error: unknown) => this.#stop.abort(error));
    this.#outcome = this.#follow(callbacks).finally(() => clearTimeout(timer));
    // Nobody has to wait for a background command.
    this.#outcome.catch(() => undefined);
  }

  async #follow({ onStdout, onStderr }: OutputCallbacks): Promise<CommandResult> {
    const take = (isStderr: boolean, text: string) => {
      if (this.stdout.length + this.stderr.length > MOST_TEXT) {
        throw new SandboxError("the output is over 256 MiB; send it to a file instead");
      }
      this[isStderr ? "stderr" : "stdout"] += text;
      return (isStderr ? onStderr : onStdout)?.(text);
    };
    const { status, reason } = await this.#job.follow(take, this.#stop.signal).catch(async (error: unknown) => {
      if ((await this.#job.info().catch(() => undefined))?.state === "done") await this.#release();
      throw error;
    });
    await this.#release();
    this.exitCode = status;
    const result = { exitCode: status, stdout: this.stdout, stderr: this.stderr };
    if (status === 0) return result;
    this.error = `exit status ${status}${REASONS[reason] ?? ""}`;
    throw new CommandExitError({ ...result, error: this.error });
  }

  async #release(): Promise<void> {
    await closeInput(this.#job);
    // After a disconnect the result is still for someone to collect.
    if (!this.#stop.signal.aborted) await this.#job.forget();
  }

  /** Waits for the end. Throws `CommandExitError` unless the status is 0. */
  wait(): Promise<CommandResult> {
    return this.#outcome;
  }

  /** Kills it and all that it started. False if it had ended. */
  kill(): Promise<boolean> {
    return this.#job.kill();
  }

  /** Stops reading, and leaves it running. `commands.connect` gives a new handle. */
  async disconnect(): Promise<void> {
    this.#stop.abort(new SandboxError("this handle is disconnected; use commands.connect"));
  }

  sendStdin(data: string | Uint8Array): Promise<void> {
    return sendInput(this.#job, data);
  }

  closeStdin(): Promise<void> {
    return closeInput(this.#job);
  }
}
