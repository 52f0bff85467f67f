export class OutputMessage {
  constructor(
    readonly line: string,
    /** When it reached the host, in nanoseconds since 1970. */
    readonly timestamp: number,
    readonly error: boolean,
  ) {}

  toString(): string {
    return this.line;
  }
}

export class ExecutionError {
  constructor(
    public name: string,
    public value: string,
    public traceback: string,
  ) {}
}

export interface Logs {
  stdout: string[];
  stderr: string[];
}

/**
 * A value or a figure, in each form that it has. `png`, `jpeg` and `pdf` are in base64.
 * All of it is the guest's text: treat `html`, `svg` and `javascript` as untrusted.
 */
export class Result {
  declare text?: string;
  declare html?: string;
  declare markdown?: string;
  declare svg?: string;
  declare png?: string;
  declare jpeg?: string;
  declare pdf?: string;
  declare latex?: string;
  declare javascript?: string;
  declare json?: unknown;
  declare extra?: Record<string, unknown>;

  /** @param isMainResult Whether this is the value of the code's last expression. */
  constructor(readonly isMainResult: boolean) {}

  formats(): string[] {
    const own = Object.keys(this).filter((name) => name !== "isMainResult" && name !== "extra");
    return [...own, ...Object.keys(this.extra ?? {})];
  }
}

export class Execution {
  results: Result[] = [];
  logs: Logs = { stdout: [], stderr: [] };
  error?: ExecutionError;
  executionCount?: number;

  /** The text of the last expression's value. */
  get text(): string | undefined {
    return this.results.find((result) => result.isMainResult)?.text;
  }
}

export interface RunCodeOpts {
  /** "javascript" is for a snapshot that was baked with `--runtime node`. */
  language?: "python" | "javascript" | "js" | "bash";
  onStdout?: (output: OutputMessage) => unknown;
  onStderr?: (output: OutputMessage) => unknown;
  onResult?: (result: Result) => unknown;
  onError?: (error: ExecutionError) => unknown;
  envs?: Record<string, string>;
  /** By default 60,000; 0 is no limit. */
  timeoutMs?: number;
  /** It has no effect: there are no requests. */
  requestTimeoutMs?: number;
}
