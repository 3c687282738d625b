//! One operator call, as the queue holds it.

use std::{mem::take, sync::Arc};

use cubecl::client::Client;

use crate::{
    Tensor,
    cores::Program,
    faults::Watch,
    meter::Note,
    packed::{Launches, pack, with_stand_ins},
    storage::Storage,
};

pub(crate) type Kernel = Box<dyn FnOnce(&Client) + Send>;

/// What an operator call reads and writes.
pub(crate) struct Effect {
    pub op: &'static str,
    pub note: Note,
    pub inputs: Vec<Arc<Storage>>,
    pub outputs: Vec<Arc<Storage>>,
    /// Whether it writes every element of `outputs`, so that an earlier failure there is void.
    pub overwrites: bool,
    pub scratch: Vec<Arc<Storage>>,
}

impl Effect {
    /// That of a call with no scratch memory so far.
    pub fn new(
        op: &'static str,
        inputs: &[(&'static str, &Tensor)],
        outs: &[(&'static str, Tensor)],
    ) -> Self {
        Self {
            op,
            note: Note::default(),
            inputs: inputs.iter().map(|(_, input)| input.storage.clone()).collect(),
            outputs: outs.iter().map(|(_, out)| out.storage.clone()).collect(),
            overwrites: !outs.is_empty()
                && outs.iter().all(|(_, out)| {
                    out.layout.span().end * out.dtype.size() == out.bytes()
                        && out.bytes() >= out.storage.used_bytes()
                }),
            scratch: Vec::new(),
        }
    }

    /// The same again, with scratch memory of its own that is not yet allocated.
    pub fn again(&self) -> Self {
        let scratch = self.scratch.iter().map(|scratch| Storage::new(scratch.bytes)).collect();
        Self { inputs: self.inputs.clone(), outputs: self.outputs.clone(), scratch, ..*self }
    }

    pub fn buffers(&self) -> impl Iterator<Item = &Arc<Storage>> {
        self.inputs.iter().chain(&self.outputs).chain(&self.scratch)
    }
}

/// One operator call.
pub(crate) struct Job {
    pub effect: Effect,
    pub watches: Vec<Watch>,
    pub kernels: Kernels,
}

pub(crate) enum Kernels {
    Fresh(Vec<Kernel>),
    Packed(Arc<Launches>),
    /// Packed for the CPU, with their code loaded or on its way.
    #[cfg_attr(not(feature = "cpu"), expect(dead_code))]
    Loading(Loading),
    /// They cannot be packed, for this reason.
    Broken(String),
}

pub(crate) struct Loading {
    pub launches: Arc<Launches>,
    /// That of each launch.
    pub programs: Vec<Arc<Program>>,
}

impl Kernels {
    /// The first of their programs that is still on its way.
    pub fn unloaded(&self) -> Option<&Arc<Program>> {
        let Self::Loading(loading) = self else { return None };
        loading.programs.iter().find(|program| !program.is_ready())
    }
}

/// Buffers, each with the one that replaces it.
pub(crate) type Swaps = Arc<[(Arc<Storage>, Arc<Storage>)]>;

impl Job {
    /// The same job on other buffers.
    pub fn on(mut self, swaps: &Swaps) -> Self {
        for storage in self.effect.inputs.iter_mut().chain(&mut self.effect.outputs) {
            if let Some((_, other)) = swaps.iter().find(|(real, _)| Arc::ptr_eq(real, storage)) {
                *storage = other.clone();
            }
        }
        // Packed launches take their buffers from the effect.
        if let Kernels::Fresh(kernels) = &mut self.kernels {
            let redirect = |kernel: Kernel| -> Kernel {
                let swaps = swaps.clone();
                Box::new(move |client| {
                    let stand_ins =
                        swaps.iter().map(|(real, other)| (Arc::as_ptr(real), other.allocate(client).clone()));
                    with_stand_ins(stand_ins.collect(), || kernel(client));
                })
            };
            *kernels = kernels.drain(..).map(redirect).collect();
        }
        self
    }

    /// The job that runs `launches` on the buffers of `effect`.
    pub fn packed(effect: Effect, launches: &Arc<Launches>) -> Self {
        Self { effect, watches: launches.watches(), kernels: Kernels::Packed(launches.clone()) }
    }

    /// Packs its kernels with `pack`, if they are fresh.
    pub fn pack_in_place(
        &mut self,
        pack: impl FnOnce(&Effect, Vec<Watch>, Vec<Kernel>) -> Result<Arc<Launches>, String>,
    ) {
        if let Kernels::Fresh(kernels) = &mut self.kernels {
            let packed = pack(&self.effect, take(&mut self.watches), take(kernels));
            let packed = packed.inspect(|launches| self.watches = launches.watches());
            self.kernels = packed.map_or_else(Kernels::Broken, Kernels::Packed);
        }
    }

    /// Its launches, packed.
    pub fn pack(mut self, client: &Client) -> Option<(Effect, Arc<Launches>)> {
        self.pack_in_place(|effect, watches, kernels| pack(client, effect, watches, kernels));
        match self.kernels {
            Kernels::Packed(launches) | Kernels::Loading(Loading { launches, .. }) => {
                Some((self.effect, launches))
            }
            Kernels::Fresh(_) | Kernels::Broken(_) => None,
        }
    }
}
