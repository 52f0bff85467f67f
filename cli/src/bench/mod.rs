//! `forkd bench`: each figure beside its baseline from the same run. docs/performance.md has the
//! methods.

mod bare;
mod branches;
mod crowd;
mod disk;
mod disk_or_ram;
mod estimate;
mod family;
mod files;
mod fixture;
mod flat;
mod forks;
mod interference;
mod isolation;
mod jobs;
mod packs;
mod projects;
mod reclaim;
mod report;
mod rest;
mod scale;
mod serial;
mod spares;
mod spinners;

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;
use forkd_bake::step;

use crate::mounted::Mounted;
use crate::progress::show;
use fixture::Fixture;
use report::Report;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Part {
    Forks,
    Spares,
    Memory,
    Family,
    Reclaim,
    Serial,
    Crowd,
    Jobs,
    Branches,
    Chains,
    Disk,
    Files,
    Projects,
    Rest,
    Packs,
    Jail,
    Interference,
    Scale,
    /// Left out by default, since it sets up NAT on the host
    Network,
}

impl Part {
    /// As `--only` spells it.
    fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }

    fn title(self) -> &'static str {
        match self {
            Self::Forks => "Measuring forks",
            Self::Spares => "Measuring spares",
            Self::Memory => "Measuring idle children",
            Self::Family => "Measuring a tree of branches",
            Self::Reclaim => "Measuring freed memory",
            Self::Serial => "Measuring serial work",
            Self::Crowd => "Measuring a crowd",
            Self::Jobs => "Measuring jobs",
            Self::Branches => "Measuring branch pauses",
            Self::Chains => "Measuring chains",
            Self::Disk => "Measuring the disk",
            Self::Files => "Measuring guest files",
            Self::Projects => "Measuring Dockerfiles and run --here",
            Self::Rest => "Measuring REST",
            Self::Packs => "Measuring packs",
            Self::Jail => "Measuring the jail",
            Self::Interference => "Measuring interference",
            Self::Scale => "Measuring scaling",
            Self::Network => "Measuring networks",
        }
    }

    fn measure(self, fixture: &Fixture, args: &Args, report: &mut Report) -> Result<()> {
        let most = args.children.iter().copied().max().map_or(1, usize::from);
        match self {
            Self::Forks => forks::measure(fixture, &args.children, report),
            Self::Spares => spares::measure(fixture, report),
            Self::Memory => crowd::measure_memory(fixture, most, report),
            Self::Family => family::measure(fixture, most, report),
            Self::Reclaim => reclaim::measure(fixture, args.free_bytes, most, report),
            Self::Serial => serial::measure(fixture, most, report),
            Self::Crowd => crowd::measure_forks(fixture, args.paused.into(), report),
            Self::Jobs => jobs::measure(fixture, report),
            Self::Branches => branches::measure_pauses(fixture, report),
            Self::Chains => branches::measure_chains(fixture, report),
            Self::Disk => disk::measure(fixture, args.disk_bytes, report),
            Self::Files => files::measure(fixture, report),
            Self::Projects => projects::measure(fixture, 10 * usize::from(args.scale), report),
            Self::Rest => rest::measure(fixture, report),
            Self::Packs => packs::measure(fixture, report),
            Self::Jail => isolation::measure(fixture, most, false, report),
            Self::Interference => interference::measure(fixture, args.scale.into(), report),
            Self::Scale => scale::measure(fixture, args.scale.into(), report),
            Self::Network => isolation::measure(fixture, most, true, report),
        }
    }
}

#[derive(clap::Args)]
pub struct Args {
    /// The snapshot to fork [default: the only one, or py311]
    tag: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Which parts to run [default: all but network]
    #[arg(
        long,
        value_name = "PART,PART",
        value_delimiter = ',',
        default_value = "forks,spares,memory,family,reclaim,serial,crowd,jobs,branches,chains,disk,files,projects,rest,packs,jail,interference,scale",
        hide_default_value = true
    )]
    only: Vec<Part>,
    /// How many children to fork at once
    #[arg(long, value_name = "N,N", value_delimiter = ',', default_value = "1,10,100", value_parser = clap::value_parser!(u16).range(1..))]
    children: Vec<u16>,
    /// How many paused children to fork beside
    #[arg(long, value_name = "N", default_value = "300")]
    paused: u16,
    /// How many tags to remove; there are twice as many jobs, five times as many files to list, and ten times as many to share
    #[arg(long, value_name = "N", default_value = "1000", value_parser = clap::value_parser!(u16).range(10..=4000))]
    scale: u16,
    /// How much a guest writes to its disk for the pause and for freeing; other transfers are an eighth of it
    #[arg(long = "disk", value_name = "SIZE", default_value = "2G", value_parser = forkd_fs::units::parse_size)]
    disk_bytes: u64,
    /// How much memory a guest frees; it fills half as much
    #[arg(long = "free", value_name = "SIZE", default_value = "1G", value_parser = forkd_fs::units::parse_size)]
    free_bytes: u64,
    /// Samples of each slow figure; quick ones get more
    #[arg(long, value_name = "N", default_value = "3", value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
}

pub fn run(args: &Args) -> Result<()> {
    let tree = Mounted::open()?;
    let tags: Vec<String> = tree.tags()?.iter().map(ToString::to_string).collect();
    let tag = match (&args.tag, &tags[..]) {
        (Some(tag), _) | (None, [tag]) => tag.clone(),
        (None, _) if tags.iter().any(|tag| tag == "py311") => "py311".into(),
        (None, []) => bail!("there is no snapshot to measure; `forkd quickstart` bakes one"),
        (None, tags) => bail!("name the snapshot to measure: one of {}", tags.join(", ")),
    };
    let fixture = Fixture::new(tree, &tag, args.rounds.into())?;
    let mut report = Report::new(&fixture, &tag);
    let mut failures = Vec::new();
    for part in Part::value_variants().iter().filter(|part| args.only.contains(part)) {
        if let Err(error) = step(&show, part.title(), |_| part.measure(&fixture, args, &mut report)) {
            report.cannot(&part.name(), &format!("{error:#}"));
            failures.push(format!("{}: {error:#}", part.name()));
        }
        if fixture::interrupted() {
            break;
        }
    }
    crate::print(&if args.json { serde_json::to_string_pretty(&report)? } else { report.to_string() });
    ensure!(!fixture::interrupted(), "interrupted");
    ensure!(failures.is_empty(), "could not measure {}", failures.join("; "));
    Ok(())
}
