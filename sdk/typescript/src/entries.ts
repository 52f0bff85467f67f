export enum FileType {
  FILE = "file",
  DIR = "dir",
  SYMLINK = "symlink",
}

export type Data = string | ArrayBuffer | ArrayBufferView | Blob | AsyncIterable<Uint8Array | string>;

export interface WriteEntry {
  path: string;
  data: Data;
}

export interface WriteInfo {
  name: string;
  /** Absent for a device, a FIFO or a socket. */
  type?: FileType;
  path: string;
}

export interface EntryInfo extends WriteInfo {
  size: number;
  mode: number;
  permissions: string;
  owner: string;
  group: string;
  modifiedTime: Date;
  /** An absolute path in the guest. */
  symlinkTarget?: string;
}
