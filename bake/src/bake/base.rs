//! Baking a base snapshot, from a cold boot.

use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use forkd_fs::keeper::KeptDisk;
use forkd_fs::{Stored, TagMeta, blob_role};
use forkd_image::Cache;
use forkd_oci::Defaults;
use forkd_store::{LayerWriter, Store};
use forkd_vmm::net::Policy;
use forkd_vmm::process::{Isolation, Restraints};
use forkd_vmm::wire::{ByteBuf, ImageConfig};
use forkd_vmm::{BootFiles, Engine, Hardware, Machine, Shape, StateFormat, VmContext, VmOptions, Vmm};
use nix::unistd::{Whence, lseek};
use tempfile::TempPath;
use tokio::runtime::Runtime;

use super::Bake;
use super::booted::BootedGuest;
use super::guest_files::AgentFiles;
use crate::error::{Context, Error, Result};
use crate::progress::{Event, step};
use crate::recipe::{Base, Modules, Recipe, Root, check_memory};
use crate::standalone::{self, ScratchFile};
use crate::vmms;

struct BaseBake<'a> {
    bake: &'a Bake<'a>,
    base: &'a Base,
    executor: Runtime,
    engine: Engine,
    format: StateFormat,
    shape: Shape,
    kernel: PathBuf,
    initramfs: PathBuf,
    modules: Option<PathBuf>,
    roots: Vec<PathBuf>,
    /// The settings of the container image, if the root is one.
    image: Defaults,
}

pub(super) fn bake(bake: &Bake<'_>, base: &Base) -> Result<()> {
    let (Bake { status, recipe, progress, .. }, cache) = (bake, Cache::open_default()?);
    let shape = Shape {
        memory_bytes: check_memory(base.memory_bytes)?,
        cpus: base.cpus,
        network_card: status.abilities.card_obstacle.is_none(),
    };
    if let Root::Files(source) = &base.root {
        source.metadata().context(format_args!("--rootfs {source:?}"))?;
    }
    let disk_bytes = bake.choose_disk(base.disk)?;
    let (kernel, modules) = step(progress, "Preparing the kernel", |detail| {
        let kernel = base
            .kernel
            .as_ref()
            .map_or_else(|| cache.debian_kernel(detail), |file| cache.kernel_from(file))?;
        let modules = match base.modules {
            Modules::All => {
                cache.modules_image(&kernel, base.kernel.as_ref().unwrap_or(&kernel.image), detail)
            }
            Modules::None => Ok(None),
        };
        Ok::<_, Error>((kernel, modules))
    })?;
    let modules = modules.unwrap_or_else(|why| {
        progress(Event::Warning(&format!("guests will have only the modules that they boot with: {why}")));
        None
    });
    let (roots, image) = step(progress, "Preparing the root image", |detail| match &base.root {
        Root::Image(name) => cache.container_root(name, detail).map(|(root, image)| (vec![root], image)),
        Root::Files(source) => cache.root_from(source, detail).map(|root| (vec![root], Defaults::default())),
        Root::Debian(packages) => {
            cache.debian_root(packages, detail).map(|root| (vec![root], Defaults::default()))
        }
        Root::Layers(roots) => Ok((roots.clone(), Defaults::default())),
    })?;
    let initramfs = cache.initramfs(&kernel, forkd_vmm::AGENT_PROGRAM)?;
    let catalog = vmms::catalog(status);
    let (engine, format) = catalog.current();
    let executor = Runtime::new().context("cannot start threads")?;
    let mut this = BaseBake {
        bake,
        base,
        executor,
        engine,
        format,
        shape,
        kernel: kernel.image,
        initramfs,
        modules,
        roots,
        image,
    };

    let changes_root = !recipe.run.is_empty() || !recipe.copy.is_empty();
    let changes = changes_root.then(|| this.build_root_layer(&cache)).transpose()?;
    this.roots.extend(changes.as_deref().map(Path::to_owned));
    let disk = disk_bytes.map(|bytes| bake.new_disk(&this.executor, bytes)).transpose()?;
    let guest = this.boot(None, disk.clone(), recipe.net.clone().unwrap_or_default())?;
    guest.configure(this.config_for_jobs())?;
    guest.warm_up(status.limits.start_timeout())?;
    bake.start_and_warm(&guest)?;
    step(progress, "Writing the snapshot", |_| this.store(&guest, disk.as_deref().zip(disk_bytes)))?;
    vmms::keep_copy(&catalog, &this.engine, progress);
    Ok(())
}

fn encode_variable((name, value): &(OsString, OsString)) -> (ByteBuf, ByteBuf) {
    (ByteBuf::from(name.as_bytes()), ByteBuf::from(value.as_bytes()))
}

impl BaseBake<'_> {
    /// The image's settings, under those of `--env`.
    fn config(&self) -> ImageConfig {
        let inherited = self.image.env.iter().flatten().filter_map(|line| line.split_once('='));
        let inherited = inherited.map(|(name, value)| (ByteBuf::from(name), ByteBuf::from(value)));
        ImageConfig {
            env: inherited.chain(self.bake.recipe.env.iter().map(encode_variable)).collect(),
            cwd: self.image.working_dir.as_deref().filter(|dir| !dir.is_empty()).map(ByteBuf::from),
            ..ImageConfig::default()
        }
    }

    /// A `--run` may be what makes the user or the `--workdir`, so it has neither.
    fn config_for_run(&self) -> ImageConfig {
        let mut config = self.config();
        config.env.extend(self.base.secrets.iter().map(encode_variable));
        config
    }

    fn config_for_jobs(&self) -> ImageConfig {
        let (config, Recipe { workdir, user, .. }) = (self.config(), self.bake.recipe);
        ImageConfig {
            cwd: workdir.as_ref().map(|dir| ByteBuf::from(dir.as_os_str().as_bytes())).or(config.cwd),
            user: user.clone().or_else(|| self.image.user.clone().filter(|user| !user.is_empty())),
            runtime: self.base.interpreter.command().into_iter().map(ByteBuf::from).collect(),
            ..config
        }
    }

    fn boot(
        &self,
        scratch: Option<&ScratchFile>,
        disk: Option<Arc<KeptDisk>>,
        network: Policy,
    ) -> Result<BootedGuest<'_>> {
        let Self { bake: Bake { status, recipe, progress, .. }, kernel, initramfs, roots, executor, .. } =
            self;
        let memory = ScratchFile::new(&status.store)?;
        let files = BootFiles {
            kernel,
            initramfs,
            roots,
            scratch: scratch.map(|disk| &*disk.path),
            memory: &memory.path,
        };
        let hardware = Hardware::from(self.shape)
            .with_modules(self.modules.clone())
            .with_disk(disk.map(|disk| disk as _));
        let restraints = Restraints { network, ..Restraints::default() };
        let options = VmOptions { name: recipe.tag.to_string(), restraints, ..VmOptions::default() };
        let context = VmContext { engine: self.engine.clone(), ..standalone::context(status) };
        let booting = standalone::boot(&context, hardware, files, options, status.limits.start_timeout());
        let vm = step(progress, "Booting", |_| executor.block_on(booting))?;
        scratch.into_iter().for_each(ScratchFile::unlink);
        // Firecracker opens this file only to save. With no jail it finds it by this name.
        if self.engine.vmm == Vmm::Qemu || status.abilities.isolation != Isolation::None {
            memory.unlink();
        }
        Ok(BootedGuest { executor, vm, memory, progress })
    }

    /// Runs the `--run` commands in a guest of their own, and packs what they changed as a further
    /// read-only layer of the root. So it takes no guest RAM, and they leave no process behind.
    fn build_root_layer(&self, cache: &Cache) -> Result<TempPath> {
        let bake = self.bake;
        let disk = bake.new_scratch_disk()?;
        let network = if bake.recipe.run.is_empty() { Policy::default() } else { bake.network_for_run() };
        let guest = self.boot(Some(&disk), None, network)?;
        guest.configure(self.config_for_run())?;
        bake.copy_files(&AgentFiles { executor: &self.executor, agent: guest.vm.agent() })?;
        bake.run_commands(&guest)?;
        step(bake.progress, "Adding the changes to the root image", |_| {
            let mut archive = guest.changes();
            let layer = cache.layer_from(&mut archive)?;
            io::copy(&mut archive, &mut io::sink())
                .and_then(|_| fs::set_permissions(&layer, Permissions::from_mode(0o444)))
                .context("cannot finish the root image")?;
            Ok(layer)
        })
    }

    /// `disk` comes with its size.
    fn store(&self, guest: &BootedGuest<'_>, disk: Option<(&KeptDisk, u64)>) -> Result<()> {
        let device_state = self.executor.block_on(guest.vm.save_booted())?;
        let store = Store::open(&self.bake.status.store)?;
        let roots = self.roots.iter().map(|root| (blob_role::ROOT, root));
        let files = [(blob_role::KERNEL, &self.kernel), (blob_role::INITRAMFS, &self.initramfs)]
            .into_iter()
            .chain(self.modules.iter().map(|modules| (blob_role::MODULES, modules)))
            .chain(roots);
        let blobs =
            files.map(|(role, file)| Ok((role, store.import_blob(file)?))).collect::<Result<Vec<_>>>()?;

        let mut layer = match disk {
            Some((disk, bytes)) => {
                let mut layer = store.begin_base_with_disk(self.shape.memory_bytes, bytes)?;
                let changes = self.executor.block_on(disk.export()).map_err(forkd_vmm::Error::Host)?;
                changes.put_into(&mut layer, None).map(|()| layer)?
            }
            None => store.begin_layer(None, self.shape.memory_bytes)?,
        };
        copy_sparse(&guest.memory.file, &mut layer)?;
        let machine = Machine::here(&self.engine, self.shape);
        let stored = Stored { machine, running_jobs: false, limited: false };
        let references = blobs.iter().map(|(role, blob)| blob.reference(role)).collect();
        let chain = layer.commit(&device_state, references, stored.to_record(&self.format))?;
        self.bake.publish(&store, chain.id(), TagMeta::default())
    }
}

fn copy_sparse(memory: &File, layer: &mut LayerWriter) -> Result<()> {
    const FAILURE: &str = "cannot read the guest's memory";
    let mut buffer = vec![0; 1 << 20];
    let mut offset = 0;
    loop {
        let start = match lseek(memory, offset, Whence::SeekData) {
            Err(nix::Error::ENXIO) => return Ok(()),
            found => {
                found.context(FAILURE)?.cast_unsigned() / forkd_store::PAGE_SIZE * forkd_store::PAGE_SIZE
            }
        };
        let count = memory.read_at(&mut buffer, start).context(FAILURE)?;
        layer.put(start, &buffer[..count])?;
        offset = (start + count as u64).cast_signed();
    }
}
