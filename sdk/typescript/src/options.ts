import { InvalidArgumentError } from "./errors.js";

export interface ConnectionOpts {
  /** Where the tree is mounted; by default FORKD_ROOT, or /forkd. */
  root?: string;
  /** These four say how to reach E2B's service, so they have no effect here. */
  apiKey?: string;
  domain?: string;
  debug?: boolean;
  requestTimeoutMs?: number;
}

export interface TimeoutOpts extends ConnectionOpts {
  /** When to kill the sandbox; 0 is never. */
  timeoutMs?: number;
}

export interface SandboxOpts extends TimeoutOpts {
  template?: string;
  metadata?: Record<string, string>;
  envs?: Record<string, string>;
  /** Without this the network is the snapshot's, which by default is none. */
  allowInternetAccess?: boolean;
  /** Ends it, and its forks, with this process, however that ends. */
  leased?: boolean;
}

export interface SandboxForkOpts extends TimeoutOpts {
  count?: number;
}

/** To ignore these options of E2B's would give the caller something other than what they asked for. */
export function refuse(opts: object, ...names: string[]): void {
  for (const [name, value] of Object.entries(opts)) {
    if (value && names.includes(name)) throw new InvalidArgumentError(`forkd does not support the option ${name}`);
  }
}
