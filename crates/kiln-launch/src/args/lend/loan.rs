//! The host's side of a loan.

use std::{fmt, marker::PhantomData, ops::Deref, sync::Arc};

use super::{Lend, LentArg, Packer, Unpacker, wire::Packed};
use crate::{Check, Context, Error, Launch, Result};

/// The device's copy of a `T`, for [`Launch::lent`] and [`Launch::lent_mut`]. Clones share it, so an
/// [`Op`](crate::Op) can hold one.
pub struct Lent<T> {
    packed: Arc<Packed>,
    writable: bool,
    host: PhantomData<fn(T)>,
}

/// A [`Lent`] value that is borrowed from the host. When the loan ends, later launches of it fail,
/// and a mutable loan writes its slices back.
///
/// The host cannot touch the value meanwhile:
///
/// ```compile_fail,E0499
/// # fn lend(context: &kiln_launch::Context, mut values: Vec<f32>) -> kiln_launch::Result<()> {
/// let loan = context.lend_mut(&mut values)?;
/// values.push(1.0);
/// loan.end()
/// # }
/// ```
///
/// ```compile_fail,E0502
/// # fn lend(context: &kiln_launch::Context, mut values: Vec<f32>) -> kiln_launch::Result<()> {
/// let loan = context.lend_ref(&values)?;
/// values.push(1.0);
/// loan.end()
/// # }
/// ```
///
/// ```
/// # fn lend(context: &kiln_launch::Context, mut values: Vec<f32>) -> kiln_launch::Result<()> {
/// let loan = context.lend_mut(&mut values)?;
/// loan.end()?;
/// values.push(1.0);
/// # Ok(())
/// # }
/// ```
#[must_use = "a loan ends when it is dropped"]
pub struct Loan<'host, T: Lend> {
    lent: Lent<T>,
    /// Where to write back, until that has been tried.
    host: Option<&'host mut T>,
}

impl Context {
    /// Moves `value` to the device. Kernels may change it there.
    pub fn lend<T: Lend>(&self, value: T) -> Result<Lent<T>> {
        Lent::new(self, &value, true)
    }

    /// Lends `value` for kernels to read.
    pub fn lend_ref<'host, T: Lend>(&self, value: &'host T) -> Result<Loan<'host, T>> {
        Ok(Loan { lent: Lent::new(self, value, false)?, host: None })
    }

    /// Lends `value` for kernels to change.
    pub fn lend_mut<'host, T: Lend>(&self, value: &'host mut T) -> Result<Loan<'host, T>> {
        Ok(Loan { lent: Lent::new(self, value, true)?, host: Some(value) })
    }
}

impl Launch<'_> {
    /// `lent`, for a kernel's `&NameRef`. Nothing can be written through that, and it is no `NameLent`:
    ///
    /// ```compile_fail,E0596
    /// # use {cubecl::prelude::*, kiln_launch::Lend};
    /// #[derive(Lend)]
    /// struct Table { values: Vec<f32> }
    ///
    /// #[cube]
    /// fn clear(table: &mut TableRef) {
    ///     table.values[0usize] = 0.0f32;
    /// }
    /// # fn main() {}
    /// ```
    ///
    /// ```compile_fail,E0308
    /// # use {cubecl::prelude::*, kiln_launch::{Launch, Lend, Lent, Result, launch}};
    /// # #[derive(Lend)]
    /// # struct Table { values: Vec<f32> }
    /// #[cube(launch, address_type = "dynamic")]
    /// fn clear(table: &mut TableLent) {
    ///     table.values[0usize] = 0.0f32;
    /// }
    ///
    /// fn queue(launch: &mut Launch, table: &Lent<Table>) -> Result<()> {
    ///     launch!(launch, clear::launch, launch.lent(table)?);
    ///     Ok(())
    /// }
    /// # fn main() {}
    /// ```
    pub fn lent<T>(&mut self, lent: &Lent<T>) -> Result<LentArg<T>> {
        for tensor in lent.packed.tensors.iter().chain([&lent.packed.slices]) {
            self.also_reads(tensor)?;
        }
        Ok(lent.packed.arg())
    }

    /// `lent`, for a kernel's `&mut NameLent`. Its tensors may share a buffer with nothing else in
    /// the launch. For a second kernel, clone the argument.
    pub fn lent_mut<T>(&mut self, lent: &Lent<T>) -> Result<LentArg<T, true>> {
        Check(self.op())
            .argument(lent.writable, || "a value that is lent by `&` cannot be written".into())?;
        for tensor in lent.packed.tensors.iter().chain([&lent.packed.slices]) {
            self.also_writes(tensor)?;
        }
        Ok(lent.packed.arg())
    }
}

impl<T: Lend> Lent<T> {
    fn new(context: &Context, value: &T, writable: bool) -> Result<Self> {
        Ok(Self { packed: Arc::new(Packer::upload(context, value)?), writable, host: PhantomData })
    }
}

impl<T: Lend> Loan<'_, T> {
    /// Ends the loan. A mutable one waits for its kernels and writes back; if one of them failed,
    /// that is the error, and the host's value is unchanged. Dropping a loan does the same, but
    /// cannot report.
    pub fn end(mut self) -> Result<()> {
        self.write_back()
    }

    fn write_back(&mut self) -> Result<()> {
        if let Some(host) = self.host.take() {
            let words = self.lent.packed.slices.to_vec::<i32>()?;
            host.unpack(&mut Unpacker(bytemuck::cast_slice(&words)));
        }
        Ok(())
    }
}

impl<T: Lend> Drop for Loan<'_, T> {
    fn drop(&mut self) {
        // A panic may have cut the work short, and half a result is none.
        if !std::thread::panicking() {
            let _ = self.write_back();
        }
        let slices = &self.lent.packed.slices;
        let error = Error::Argument { op: "lend", reason: "the loan has ended".into() };
        // A forked child can launch nothing here anyway.
        let _ = slices.context.queue("lend").map(|mut queue| queue.fail(slices.buffer.clone(), error));
    }
}

impl<T: Lend> Deref for Loan<'_, T> {
    type Target = Lent<T>;

    fn deref(&self) -> &Lent<T> {
        &self.lent
    }
}

impl<T> Clone for Lent<T> {
    fn clone(&self) -> Self {
        Self { packed: self.packed.clone(), ..*self }
    }
}

impl<T> fmt::Debug for Lent<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Lent<{}>", std::any::type_name::<T>())
    }
}
