//! Random operations, on the store and on a model that keeps every snapshot as a flat image.

use std::collections::{BTreeMap, BTreeSet};
use std::iter;

use forkd_store::{Blob, BlobRef, Chain, Digest, Name, PAGE_SIZE, Result, Store, Tag};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};
use serde_json::json;

use crate::support::*;

#[derive(Clone, Debug)]
enum Op {
    /// Each run is a gap in pages, then the seeds of its pages.
    Write {
        parent: Option<Index>,
        runs: Vec<(usize, Vec<u64>)>,
        devices: u8,
        blob: Option<Index>,
        commit: bool,
    },
    Compact(Index),
    Open(Index),
    Release(Index),
    Read(Index, usize, usize),
    Import(u8),
    ReleaseBlobs,
    Create(Name, Index),
    Replace(Name, Index),
    Update(Name),
    Rename(Name, Name),
    Remove(Name),
    Gc,
    /// Chains that are held stay with the old `Store`, as if in another process.
    Reopen,
}

fn op() -> impl Strategy<Value = Op> {
    let index = any::<Index>;
    let tag = || select(&["a", "b", "c"][..]).prop_map(name);
    let runs = prop::collection::vec((0..8usize, prop::collection::vec(0..4u64, 0..12)), 0..5);
    let write = (
        prop::option::weighted(0.8, index()),
        runs,
        0..2u8,
        any::<Option<Index>>(),
        prop::bool::weighted(0.9),
    );
    prop_oneof![
        8 => write.prop_map(|(parent, runs, devices, blob, commit)| Op::Write { parent, runs, devices, blob, commit }),
        1 => index().prop_map(Op::Compact),
        2 => index().prop_map(Op::Open),
        6 => index().prop_map(Op::Release),
        4 => (index(), 0..40 * PAGE, 0..12 * PAGE).prop_map(|(chain, offset, len)| Op::Read(chain, offset, len)),
        2 => (0..3u8).prop_map(Op::Import),
        1 => Just(Op::ReleaseBlobs),
        2 => (tag(), index()).prop_map(|(tag, chain)| Op::Create(tag, chain)),
        1 => (tag(), index()).prop_map(|(tag, chain)| Op::Replace(tag, chain)),
        1 => tag().prop_map(Op::Update),
        2 => (tag(), tag()).prop_map(|(from, to)| Op::Rename(from, to)),
        2 => tag().prop_map(Op::Remove),
        3 => Just(Op::Gc),
        1 => Just(Op::Reopen),
    ]
}

#[derive(Clone, Debug, PartialEq)]
struct Snapshot {
    parent: Option<Digest>,
    /// One for each page of memory.
    seeds: Vec<u64>,
    devices: u8,
    blobs: Vec<BlobRef>,
}

impl Snapshot {
    fn image(&self) -> Vec<u8> {
        self.seeds.iter().map(|&seed| page(seed)).collect::<Vec<_>>().concat()
    }
}

struct World {
    store: Scratch,
    chains: Vec<Chain>,
    held_blobs: Vec<Blob>,
    layers: BTreeMap<Digest, Snapshot>,
    blobs: BTreeSet<Digest>,
    tags: BTreeMap<Name, Tag>,
}

fn pick<T: Clone>(items: &[T], index: Index) -> Option<T> {
    (!items.is_empty()).then(|| index.get(items).clone())
}

fn errno<T>(outcome: Result<T>) -> Option<i32> {
    outcome.err().map(|error| error.errno())
}

impl World {
    /// Returns `None` if there was nothing to apply the operation to.
    fn apply(&mut self, op: Op) -> Option<()> {
        let store: Store = self.store.clone();
        match op {
            Op::Write { parent, runs, devices, blob, commit } => {
                let parent = parent.and_then(|index| pick(&self.chains, index));
                let mut seeds =
                    parent.as_ref().map_or(vec![0; 64], |chain| self.layers[&chain.id()].seeds.clone());
                let before = seeds.clone();
                let mut writer = store.begin_layer(parent.as_ref(), MEMORY).unwrap();
                let mut next = 0;
                for (gap, run) in runs {
                    next += gap;
                    let Some(target) = seeds.get_mut(next..next + run.len()) else { break };
                    target.copy_from_slice(&run);
                    writer
                        .put((next * PAGE) as u64, &Vec::from_iter(run.into_iter().flat_map(page)))
                        .unwrap();
                    next += target.len();
                }
                if commit {
                    let blob = blob.and_then(|index| pick(&self.held_blobs, index));
                    let blobs = Vec::from_iter(blob.map(|blob| blob.reference("root")));
                    let chain = writer.commit(&[devices], blobs.clone(), json!(devices)).unwrap();
                    let changed = iter::zip(&before, &seeds).filter(|&(old, new)| old != new && *new != 0);
                    assert_eq!(store.layer_info(&chain.id()).unwrap().pages, changed.count() as u64);
                    self.add(
                        chain,
                        Snapshot { parent: parent.as_ref().map(Chain::id), seeds, devices, blobs },
                    );
                }
            }
            Op::Compact(index) => {
                let chain = pick(&self.chains, index)?;
                let flat = Snapshot { parent: None, ..self.layers[&chain.id()].clone() };
                self.add(store.compact(&chain).unwrap(), flat);
            }
            Op::Open(index) => {
                let id = pick(&Vec::from_iter(self.layers.keys()), index)?;
                self.chains.push(store.chain(id).unwrap());
            }
            Op::Release(index) => {
                let id = pick(&self.chains, index)?.id();
                self.chains.retain(|chain| chain.id() != id);
            }
            Op::Read(index, offset, len) => {
                let chain = pick(&self.chains, index)?;
                let snapshot = &self.layers[&chain.id()];
                assert!(read(&chain, offset as u64, len).unwrap() == snapshot.image()[offset..offset + len]);
                let is_hole = (offset..offset + len).all(|byte| snapshot.seeds[byte / PAGE] == 0);
                assert_eq!(chain.is_hole(offset as u64, len as u64), is_hole);
            }
            Op::Import(contents) => {
                self.held_blobs.push(self.store.blob(&[contents]));
                self.blobs.insert(Digest::of(&[contents]));
            }
            Op::ReleaseBlobs => self.held_blobs.clear(),
            Op::Create(name, index) => {
                let tag = tag_of(&pick(&self.chains, index)?);
                let expected = self.tags.contains_key(&name).then_some(libc::EEXIST);
                assert_eq!(errno(store.create_tag(&name, &tag)), expected);
                self.tags.entry(name).or_insert(tag);
            }
            Op::Replace(name, index) => {
                let tag = tag_of(&pick(&self.chains, index)?);
                store.replace_tag(&name, &tag).unwrap();
                self.tags.insert(name, tag);
            }
            Op::Update(name) => {
                let change = |tag: &mut Tag| tag.meta = json!([tag.meta]);
                let expected = self.tags.get_mut(&name).map(change).is_none().then_some(libc::ENOENT);
                assert_eq!(errno(edit_tag(&store, &name, change)), expected);
            }
            Op::Rename(from, to) => {
                let outcome = errno(store.rename_tag(&from, &to));
                if !self.tags.contains_key(&from) {
                    assert_eq!(outcome, Some(libc::ENOENT));
                } else if self.tags.contains_key(&to) {
                    assert_eq!(outcome, Some(libc::EEXIST));
                } else {
                    assert_eq!(outcome, None);
                    let tag = self.tags.remove(&from)?;
                    self.tags.insert(to, tag);
                }
            }
            Op::Remove(name) => {
                assert_eq!(
                    errno(store.remove_tag(&name)),
                    self.tags.remove(&name).is_none().then_some(libc::ENOENT)
                );
            }
            Op::Gc => self.collect(),
            Op::Reopen => self.store.store = self.store.reopen(),
        }
        Some(())
    }

    fn add(&mut self, chain: Chain, snapshot: Snapshot) {
        assert_eq!(*self.layers.entry(chain.id()).or_insert(snapshot.clone()), snapshot);
        self.assert_matches(&chain);
        self.chains.push(chain);
    }

    fn lineage(&self, top: Digest) -> impl Iterator<Item = Digest> {
        iter::successors(Some(top), |id| self.layers[id].parent)
    }

    fn collect(&mut self) {
        let roots = self.tags.values().map(|tag| tag.layer).chain(self.chains.iter().map(Chain::id));
        let layers: BTreeSet<_> = roots.flat_map(|top| self.lineage(top)).collect();
        let mut blobs: BTreeSet<_> = self.held_blobs.iter().map(Blob::digest).collect();
        blobs.extend(layers.iter().flat_map(|id| &self.layers[id].blobs).map(|blob| blob.digest));
        let report = self.store.gc().unwrap();
        assert_eq!(report.layers, (self.layers.len() - layers.len()) as u64);
        assert_eq!(report.blobs, (self.blobs.len() - blobs.len()) as u64);
        self.layers.retain(|id, _| layers.contains(id));
        self.blobs = blobs;
    }

    fn assert_matches(&self, chain: &Chain) {
        let snapshot = &self.layers[&chain.id()];
        chain.check().unwrap();
        assert!(read_all(chain).unwrap() == snapshot.image());
        assert_eq!(chain.device_state().unwrap(), [snapshot.devices]);
        assert_eq!((chain.blobs(), chain.machine()), (&snapshot.blobs[..], &json!(snapshot.devices)));
        assert_eq!(chain.ancestors(), Vec::from_iter(self.lineage(chain.id()).skip(1)));
        let ranges = chain.data_ranges();
        assert!(ranges.windows(2).all(|pair| pair[0].end < pair[1].start));
        let is_data = |number| ranges.iter().any(|range| range.contains(&(number * PAGE_SIZE)));
        assert!((0..PAGES).map(is_data).eq(snapshot.seeds.iter().map(|&seed| seed != 0)));
    }

    fn assert_tags_match(&self) {
        let read = |name: Name| (name.clone(), self.store.tag(&name).unwrap().unwrap());
        assert_eq!(
            Vec::from_iter(self.store.tags().unwrap().into_iter().map(read)),
            Vec::from_iter(self.tags.clone())
        );
    }
}

proptest! {
    // PROPTEST_CASES and PROPTEST_RNG_SEED override these, for longer runs.
    #![proptest_config(Config { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn the_store_agrees_with_the_model(ops in prop::collection::vec(op(), 1..80)) {
        let mut world = World {
            store: Scratch::new(),
            chains: Vec::new(),
            held_blobs: Vec::new(),
            layers: BTreeMap::new(),
            blobs: BTreeSet::new(),
            tags: BTreeMap::new(),
        };
        for op in ops {
            world.apply(op);
            world.assert_tags_match();
        }
        let cold = world.store.reopen();
        world.chains.iter().for_each(|chain| world.assert_matches(chain));
        world.layers.keys().for_each(|id| world.assert_matches(&cold.chain(id).unwrap()));
        let report = cold.fsck().unwrap();
        assert_eq!(report.problems, [""; 0]);
        let counts = [world.layers.len(), world.blobs.len(), world.tags.len()].map(|count| count as u64);
        assert_eq!([report.layers, report.blobs, report.tags], counts);
    }
}
