//! The benchmark's figures and targets, as a table or as JSON.

use std::fmt;

use forkd_vmm::process::Isolation;
use forkd_vmm::{Accelerator, Machine, host};
use serde::Serialize;

use super::estimate::{Estimate, median};
use super::fixture::Fixture;

#[derive(Serialize)]
struct Figure {
    name: String,
    #[serde(flatten)]
    estimate: Estimate,
    unit: &'static str,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Bound {
    AtMost(f64),
    AtLeast(f64),
}

#[derive(Serialize)]
struct Target {
    #[serde(flatten)]
    figure: Figure,
    #[serde(flatten)]
    bound: Bound,
    met: bool,
}

#[derive(Serialize)]
pub struct Report {
    snapshot: String,
    question: &'static str,
    machine: Machine,
    host_cores: usize,
    isolation: Isolation,
    /// The policy of the children, as `ctl` shows it.
    network: String,
    rounds: usize,
    figures: Vec<Figure>,
    targets: Vec<Target>,
    /// What could not be measured, and why.
    not_measured: Vec<String>,
}

impl Report {
    pub fn new(fixture: &Fixture, tag: &str) -> Self {
        let settings = fixture.snapshot.read("ctl").unwrap_or_default();
        Self {
            snapshot: tag.to_owned(),
            question: fixture.workload.text,
            machine: Machine::here(&fixture.tree.status.engine(), fixture.shape),
            host_cores: host::cores(),
            isolation: fixture.tree.status.abilities.isolation,
            network: settings.lines().find(|line| line.starts_with("net ")).unwrap_or_default().to_owned(),
            rounds: fixture.rounds,
            figures: Vec::new(),
            targets: Vec::new(),
            not_measured: Vec::new(),
        }
    }

    /// Records a figure, and gives it back.
    pub fn figure(
        &mut self,
        name: impl Into<String>,
        value: impl Into<Estimate>,
        unit: &'static str,
    ) -> Estimate {
        let estimate = value.into();
        self.figures.push(Figure { name: name.into(), estimate, unit });
        estimate
    }

    /// Records the median of times in milliseconds, and gives it.
    pub fn time(&mut self, name: impl Into<String>, samples: Vec<f64>) -> Estimate {
        self.figure(name, median(samples), "ms")
    }

    pub fn target(
        &mut self,
        name: impl Into<String>,
        value: impl Into<Estimate>,
        unit: &'static str,
        bound: Bound,
    ) {
        let estimate = value.into();
        let met = match bound {
            Bound::AtMost(most) => estimate.value <= most,
            Bound::AtLeast(least) => estimate.value >= least,
        };
        self.targets.push(Target { figure: Figure { name: name.into(), estimate, unit }, bound, met });
    }

    pub fn cannot(&mut self, what: &str, why: &str) {
        self.not_measured.push(format!("{what}: {why}"));
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Estimate { value, low, high, samples } = self.estimate;
        let decimals = [100.0, 10.0, 0.1].iter().take_while(|size| value.abs() < **size).count();
        let spread =
            if samples > 1 { format!("{low:.decimals$} to {high:.decimals$}") } else { "one sample".into() };
        write!(f, "{:62} {value:>9.decimals$} {:5} ({spread})", self.name, self.unit)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Machine { vmm, vmm_version, accelerator, shape, cpu, host_kernel, .. } = &self.machine;
        let mode = if *accelerator == Accelerator::Tcg { "emulated" } else { "KVM" };
        writeln!(f, "{vmm} {vmm_version}, {mode}; {} x {}; Linux {host_kernel}", self.host_cores, cpu.name)?;
        let memory = forkd_fs::units::format_size(shape.memory_bytes);
        writeln!(
            f,
            "{}: {memory}, {} vCPU, {}; each child answers `{}`\n",
            self.snapshot, shape.cpus, self.network, self.question
        )?;
        self.figures.iter().try_for_each(|figure| writeln!(f, "{figure}"))?;
        writeln!(f)?;
        for Target { figure, bound, met } in &self.targets {
            let bound = match bound {
                Bound::AtMost(most) => format!("at most {most}"),
                Bound::AtLeast(least) => format!("at least {least}"),
            };
            writeln!(f, "{:98}  {bound:13} {}", figure.to_string(), if *met { "met" } else { "MISSED" })?;
        }
        self.not_measured.iter().try_for_each(|line| writeln!(f, "not measured: {line}"))
    }
}
