//! Checked launches: what keeps a kernel with no `unsafe` from corrupting memory or ending the process.
//!
//! CubeCL's own checks cover only whole buffers, only on a GPU, and report nothing. So a checked kernel gets one more
//! buffer, its job's fault flag, and the passes `memory` and `arithmetic` test each access and each division. One
//! that fails does nothing, and writes a code to the flag. kiln's own argument types make finer tests with [`verify()`].

// CubeCL's macros generate public items without docs.
#![allow(missing_docs)]

mod arithmetic;
mod memory;
mod report;

use std::{cell::RefCell, collections::HashMap};

use cubecl::{
    CubeKernel,
    frontend::slice::from_raw_parts,
    intrinsic,
    ir::{Scope, prelude::Value},
    prelude::*,
};

pub use self::report::{Argument, Violation};
pub(crate) use self::report::{CheckedLaunch, describe};
use super::passes::{before, operations};

thread_local! {
    /// While this thread expands a checked kernel.
    static EXPANSION: RefCell<Option<Expansion>> = const { RefCell::new(None) };
}

struct Expansion {
    /// See [`report::tag`].
    tag: u32,
    flag: Option<Value>,
    /// The slices that are arguments.
    labels: HashMap<Value, Argument>,
}

/// Whether the kernel that this thread is expanding is checked.
pub fn is_checked() -> bool {
    EXPANSION.with_borrow(Option::is_some)
}

/// Says that `slice` is `argument`, so that an access outside it is reported under that name.
pub fn label(slice: Value, argument: Argument) {
    EXPANSION.with_borrow_mut(|expansion| expansion.as_mut().map(|own| own.labels.insert(slice, argument)));
}

/// Gives `holds`, and reports `violation` where that is false. In an unchecked kernel it is always true, and leaves no
/// code.
#[cube]
#[allow(unused_variables, reason = "only the expansion uses them")]
pub fn verify(holds: bool, #[comptime] violation: Violation) -> bool {
    intrinsic!(|scope| {
        if !is_checked() {
            return true.into();
        }
        if_expand(scope, holds.__expand_not_method(scope), |scope| raise(scope, violation));
        holds
    })
}

fn raise(scope: &Scope, violation: Violation) {
    let (buffer, tag) = flag(scope);
    let mut flag = from_raw_parts::<u32>(scope, buffer, 0usize.into_expand(scope), 1usize.into_expand(scope));
    set_flag::expand(scope, &mut flag, (tag | violation.code()).into());
}

#[cube]
fn set_flag(flag: &mut [u32], word: u32) {
    // SAFETY: a flag has one word.
    unsafe { *flag.get_unchecked_mut(0usize) = word };
}

/// The flag's buffer, which comes after the kernel's own, and the kernel's tag.
fn flag(scope: &Scope) -> (Value, u32) {
    EXPANSION.with_borrow_mut(|expansion| {
        let expansion = expansion.as_mut().expect("only a checked kernel has a flag");
        (*expansion.flag.get_or_insert_with(|| append_buffer(scope)), expansion.tag)
    })
}

/// Declares one more buffer of words. It has no length among the kernel's scalars, so those keep their places.
pub(super) fn append_buffer(scope: &Scope) -> Value {
    let entry = scope.state().entry_func.get_entry_block(scope.ctx());
    let position = entry.deref(scope.ctx()).get_num_arguments();
    scope.global(position, None, u32::__expand_as_type(scope))
}

/// A kernel with its checks, and with the flag as its last buffer.
pub(super) struct Checked(pub Box<dyn CubeKernel>);

impl KernelMetadata for Checked {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn id(&self) -> KernelId {
        let id = self.0.id();
        id.clone().info(("checked", id))
    }

    fn address_type(&self) -> ElemType {
        self.0.address_type()
    }
}

impl CubeKernel for Checked {
    fn define(&self) -> KernelDefinition {
        /// An expansion may panic, and the thread then goes on to other kernels.
        struct Reset;
        impl Drop for Reset {
            fn drop(&mut self) {
                EXPANSION.set(None);
            }
        }
        let (tag, _reset) = (report::tag(&self.0.id()), Reset);
        EXPANSION.set(Some(Expansion { tag, flag: None, labels: HashMap::new() }));
        let definition = self.0.define();
        let (body, all) = (&definition.body, operations(&definition.body));
        flag(body);
        let labels = EXPANSION.with_borrow(|own| own.iter().flat_map(|own| own.labels.clone()).collect());
        arithmetic::check(body, &all);
        if let Err(reason) = memory::check(body, &all, labels) {
            body.push_error(reason);
        }
        definition
    }
}
