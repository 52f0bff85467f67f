//! What the host and the agent agree on before any message is sent.

/// The agent listens on this vsock port.
pub const VSOCK_PORT: u32 = 1024;

/// Kernel parameter: `vsock`, or `serial` for the guest's only virtio-serial port.
pub const CHANNEL_PARAM: &str = "forkd.channel";

/// Kernel parameter: how many squashfs disks form the root. `/dev/vda` is the lowest layer.
pub const ROOTS_PARAM: &str = "forkd.roots";

/// Kernel parameter: `1` when the disk after the roots is an ext4 filesystem that takes the
/// guest's writes. Otherwise they go to RAM.
pub const SCRATCH_PARAM: &str = "forkd.scratch";

/// The initramfs directory of uncompressed kernel modules, to be loaded in name order.
pub const MODULES_DIR: &str = "/modules";
