//! What a snapshot records about the machine it ran on, and whether this host can continue it.

use serde::{Deserialize, Serialize};

use crate::engine::series;
use crate::host::{self, Cpu};
use crate::{Accelerator, Engine, Error, Result, Vmm};

/// The virtual hardware, fixed at bake for all descendants.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    pub memory_bytes: u64,
    pub cpus: u8,
    /// Absent if the mount that baked it could make no tap.
    pub network_card: bool,
}

/// VMMs trust the state they load, so forkd keeps this beside it and does the checking.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Machine {
    pub vmm: Vmm,
    pub vmm_version: String,
    pub accelerator: Accelerator,
    #[serde(flatten)]
    pub shape: Shape,
    pub cpu: Cpu,
    pub tsc_khz: u64,
    pub host_kernel: String,
    /// The protocol version of the agent frozen inside.
    pub protocol: u32,
}

impl Machine {
    /// A machine of this shape on this host.
    pub fn here(engine: &Engine, shape: Shape) -> Self {
        Self {
            vmm: engine.vmm,
            vmm_version: engine.version.clone(),
            accelerator: engine.accelerator,
            shape,
            cpu: host::cpu(),
            tsc_khz: host::tsc_khz(),
            host_kernel: host::kernel_release(),
            protocol: forkd_wire::VERSION,
        }
    }

    /// Fails, with the reason, unless `engine` on this host can continue the machine.
    pub fn check(&self, engine: &Engine) -> Result<()> {
        self.obstacle(&Self::here(engine, self.shape))
            .map_or(Ok(()), |reason| Err(Error::Incompatible(reason)))
    }

    fn obstacle(&self, host: &Self) -> Option<String> {
        let engine = |m: &Self| format!("{} {} ({})", m.vmm, m.vmm_version, m.accelerator);
        let lineage = |m: &Self| (m.vmm, m.accelerator, series(&m.vmm_version));
        if lineage(self) != lineage(host) {
            return Some(format!("it was made by {}, and this mount uses {}", engine(self), engine(host)));
        }
        if self.protocol > host.protocol {
            return Some(format!("its agent speaks protocol {}, which needs a newer forkd", self.protocol));
        }
        if self.accelerator == Accelerator::Tcg {
            // The emulated CPU is the same everywhere, but its clock is the host's own counter.
            return (self.tsc_khz.abs_diff(host.tsc_khz) > host.tsc_khz / 200).then(|| {
                format!(
                    "its clock needs a CPU counter of {} kHz, and this one has {}",
                    self.tsc_khz, host.tsc_khz
                )
            });
        }
        if self.cpu.model != host.cpu.model {
            return Some(format!("it was made on CPU {}, and this is {}", self.cpu.model, host.cpu.model));
        }
        let missing: Vec<&str> =
            self.cpu.features.difference(&host.cpu.features).map(String::as_str).collect();
        (!missing.is_empty()).then(|| format!("this CPU lacks {}", missing.join(", ")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn obstacle(accelerator: Accelerator, change: impl FnOnce(&mut Machine)) -> String {
        let engine = Engine { vmm: Vmm::Qemu, accelerator, program: "qemu".into(), version: "7.2.1".into() };
        let host = Machine::here(&engine, Shape { memory_bytes: 1 << 30, cpus: 1, network_card: true });
        let mut snapshot = host.clone();
        change(&mut snapshot);
        snapshot.obstacle(&host).unwrap_or_default()
    }

    #[test]
    fn patch_releases_and_host_kernels_may_differ() {
        assert_eq!(obstacle(Accelerator::Kvm, |m| m.vmm_version = "7.2.22".into()), "");
        assert_eq!(obstacle(Accelerator::Kvm, |m| m.host_kernel = "5.10".into()), "");
        assert_eq!(obstacle(Accelerator::Tcg, |m| m.cpu.model = "another".into()), "");
    }

    #[test]
    fn each_mismatch_is_named() {
        assert!(obstacle(Accelerator::Kvm, |m| m.vmm = Vmm::Firecracker).contains("made by firecracker"));
        assert!(obstacle(Accelerator::Kvm, |m| m.vmm_version = "10.0.2".into()).contains("qemu 10.0.2"));
        assert!(obstacle(Accelerator::Kvm, |m| m.accelerator = Accelerator::Tcg).contains("(tcg)"));
        assert!(obstacle(Accelerator::Kvm, |m| m.cpu.model = "another".into()).contains("CPU another"));
        assert!(
            obstacle(Accelerator::Kvm, |m| m.cpu.features.extend(["avx9".into()])).contains("lacks avx9")
        );
        assert!(obstacle(Accelerator::Tcg, |m| m.tsc_khz *= 2).contains("kHz"));
        assert!(obstacle(Accelerator::Tcg, |m| m.protocol += 1).contains("newer forkd"));
    }
}
