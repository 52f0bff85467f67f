/** Any failure. Where the tree refused a call, `cause` is the system's error. */
export class SandboxError extends Error {
  constructor(message?: string, options?: ErrorOptions) {
    super(message, options);
    this.name = new.target.name;
  }
}

/** The call cannot work as it was made. */
export class InvalidArgumentError extends SandboxError {}

/** A command or code ran out of time. */
export class TimeoutError extends SandboxError {}

/** There is no such sandbox, file or command. */
export class NotFoundError extends SandboxError {}

export class FileNotFoundError extends NotFoundError {}

export class SandboxNotFoundError extends NotFoundError {}

/** The guest's disk or the host's store is full. */
export class NotEnoughSpaceError extends SandboxError {}

/** The host, or your share of it, has no room for another sandbox or job. */
export class RateLimitError extends SandboxError {}

/** A snapshot is missing, or cannot be used. */
export class TemplateError extends SandboxError {}
