//! `forkd bench`: each figure beside its baseline from the same run. docs/performance.md has the
//! methods.

mod bare;
mod branches;
mod crowd;
mod files;
mod forks;
mod isolation;
mod jobs;
mod packs;
mod report;
mod rest;
mod rig;
mod spares;

use anyhow::{Result, bail};
use clap::ValueEnum;

use crate::client::Tree;
use crate::progress::step;
use report::Report;
use rig::Rig;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Part {
    Forks,
    Spares,
    Memory,
    Crowd,
    Jobs,
    Branches,
    Chains,
    Files,
    Rest,
    Packs,
    Jail,
    /// Left out by default, since it sets up NAT on the host
    Network,
}

#[derive(clap::Args)]
pub struct Args {
    /// The snapshot to fork [default: the only one, or py311]
    tag: Option<String>,
    #[arg(long)]
    json: bool,
    /// Which parts to run
    #[arg(
        long,
        value_name = "PART,PART",
        value_delimiter = ',',
        default_value = "forks,spares,memory,crowd,jobs,branches,chains,files,rest,packs,jail"
    )]
    only: Vec<Part>,
    /// How many children to fork at once
    #[arg(long, value_name = "N,N", value_delimiter = ',', default_value = "1,10,100", value_parser = clap::value_parser!(u16).range(1..))]
    children: Vec<u16>,
    /// How many paused children to fork beside
    #[arg(long, value_name = "N", default_value = "300")]
    paused: u16,
    /// Samples of each slow figure; quick ones get more
    #[arg(long, value_name = "N", default_value = "3", value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
}

pub fn run(args: &Args) -> Result<()> {
    let tree = Tree::open()?;
    let tag = match (&args.tag, &tree.tags()?[..]) {
        (Some(tag), _) | (None, [tag]) => tag.clone(),
        (None, _) if tree.has("py311") => "py311".into(),
        (None, []) => bail!("there is no snapshot to measure; `forkd quickstart` bakes one"),
        (None, tags) => bail!("name the snapshot to measure: one of {}", tags.join(", ")),
    };
    let rig = Rig::new(tree, &tag, args.rounds.into())?;
    let mut report = Report::new(&rig, &tag);
    let most = args.children.iter().copied().max().map_or(1, usize::from);
    for part in Part::value_variants().iter().filter(|part| args.only.contains(part)) {
        let report = &mut report;
        match part {
            Part::Forks => step("Measuring forks", |_| forks::measure(&rig, &args.children, report)),
            Part::Spares => step("Measuring spares", |_| spares::measure(&rig, report)),
            Part::Memory => step("Measuring idle children", |_| crowd::measure_memory(&rig, most, report)),
            Part::Crowd => {
                step("Measuring a crowd", |_| crowd::measure_forks(&rig, args.paused.into(), report))
            }
            Part::Jobs => step("Measuring jobs", |_| jobs::measure(&rig, report)),
            Part::Branches => step("Measuring branch pauses", |_| branches::measure_pauses(&rig, report)),
            Part::Chains => step("Measuring chains", |_| branches::measure_chains(&rig, report)),
            Part::Files => step("Measuring guest files", |_| files::measure(&rig, report)),
            Part::Rest => step("Measuring REST", |_| rest::measure(&rig, report)),
            Part::Packs => step("Measuring packs", |_| packs::measure(&rig, report)),
            Part::Jail => step("Measuring the jail", |_| isolation::measure(&rig, most, false, report)),
            Part::Network => step("Measuring networks", |_| isolation::measure(&rig, most, true, report)),
        }?;
    }
    crate::print(&if args.json { serde_json::to_string_pretty(&report)? } else { report.to_string() });
    Ok(())
}
