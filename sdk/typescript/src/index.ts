export type { CommandConnectOpts, Commands, CommandStartOpts, ProcessInfo } from "./commands.js";
export { type EntryInfo, FileType, type WriteEntry, type WriteInfo } from "./entries.js";
export * from "./errors.js";
export * from "./execution.js";
export type { Filesystem, FilesystemOpts } from "./files.js";
export { CommandExitError, CommandHandle, type CommandResult } from "./handle.js";
export type { SandboxInfo, SandboxListOpts, SandboxPaginator, SandboxState } from "./listing.js";
export type { ConnectionOpts, SandboxForkOpts, SandboxOpts, TimeoutOpts } from "./options.js";
export { Sandbox, Sandbox as default } from "./sandbox.js";
