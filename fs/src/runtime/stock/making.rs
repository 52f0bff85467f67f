//! The life of one waiting VMM, until a fork takes it.

use std::pin::pin;
use std::sync::Arc;

use forkd_vmm::wire::{ByteBuf, JobSpec, Program, SPARE_NAME, SPARES_SINCE};
use forkd_vmm::{Console, Vm};
use tokio::sync::oneshot;

use super::{Item, Order};
use crate::error::{Error, Result};
use crate::runtime::starting::{HeadStart, Machine};
use crate::runtime::{Id, Runtime, new_id};

/// It changes nothing, and is both Python and JavaScript. To another runtime it is a harmless error.
const REHEARSAL: &str = r#"[0.5, "a b".split(" ")]"#;

impl Runtime {
    /// Adds an item to the stock, and makes its machine in the background.
    pub(super) fn make(self: &Arc<Self>, order: Order) {
        let (id, (wanted, unwanted)) = (new_id(), oneshot::channel());
        self.stock.items.send_modify(|items| {
            let task = tokio::spawn(self.clone().tend(id, order.clone(), unwanted));
            items.push(Item { id, order, machine: None, wanted, task });
        });
    }

    async fn tend(self: Arc<Self>, id: Id, order: Order, unwanted: oneshot::Receiver<()>) {
        let mut unwanted = pin!(async { drop(unwanted.await) });
        let failure = match self.prepare(&order, &mut unwanted).await {
            Ok(machine) => {
                let (agent, mut machine) = (machine.vm().agent().clone(), Some(machine));
                self.stock.items.send_modify(|items| {
                    items
                        .iter_mut()
                        .filter(|item| item.id == id)
                        .for_each(|item| item.machine = machine.take());
                });
                if let Some(machine) = machine {
                    return machine.vm().stop("it is not needed").await;
                }
                tokio::select! {
                    biased;
                    () = unwanted => return,
                    death = agent.ended() => death.into(),
                }
            }
            Err(error) => error,
        };
        let removed = self.stock.remove(|item| {
            let is_this = item.id == id;
            if is_this {
                order.snapshot.demand.lock().failure = Some(failure.clone());
            }
            is_this
        });
        if order.spare && !removed.is_empty() {
            order.snapshot.errors.record("a spare", failure);
        }
    }

    async fn prepare(
        &self,
        order: &Order,
        unwanted: &mut (impl Future<Output = ()> + Unpin),
    ) -> Result<HeadStart> {
        let Order { image, restraints, .. } = order;
        let turn =
            async { Ok::<_, Error>((self.stock.hands.acquire().await, self.turn_to_start(image).await?)) };
        let (_hand, slot) = tokio::select! {
            biased;
            () = &mut *unwanted => return Err(Error::gone()),
            turn = turn => turn?,
        };
        self.check_room(1)?;
        let mut made = self.launch(image, restraints, Console::default(), None, unwanted).await?;
        // Jobs that a fork would inherit must not run before it exists, and an older agent would run its hooks.
        if !order.spare || image.stored.running_jobs || image.stored.machine.protocol < SPARES_SINCE {
            if let Machine::Launched(standby) = &mut made.machine {
                let get_ready = async {
                    // The guest's clock may run from the load, which must not eat into a job's time.
                    if order.spare || image.stored.running_jobs {
                        return Ok(standby.warm_up().await?);
                    }
                    Ok(standby
                        .preload(&image.files(self).await?.device_state, image.first_writes.pages())
                        .await?)
                };
                let outcome = self.in_time(Some(slot), unwanted, get_ready).await;
                made.vm().stop_on(outcome).await?;
            }
            return Ok(made);
        }
        let vm = self.restore(image, made.machine, SPARE_NAME, unwanted).await?;
        vm.stop_on(self.in_time(Some(slot), unwanted, rehearse(&vm)).await).await?;
        Ok(HeadStart { machine: Machine::Rehearsed(vm), ..made })
    }
}

/// Takes the page faults of a first job of each kind, and on an emulator its translation too.
async fn rehearse(vm: &Vm) -> Result<()> {
    vm.agent().ready().await?;
    for program in [Program::Script(ByteBuf::from(":")), Program::Eval(ByteBuf::from(REHEARSAL))] {
        vm.agent().start(JobSpec::new("rehearsal", program)).output(4096).await?;
    }
    Ok(())
}
