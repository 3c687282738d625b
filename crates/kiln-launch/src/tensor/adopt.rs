//! Tensors in memory that kiln did not allocate. On the CPU there is no copy.

use std::{collections::VecDeque, marker::PhantomData, sync::Arc};

use kiln_runtime::{Access, Block, Buffer, Lock, try_copy};

use super::{Layout, Tensor};
use crate::{Check, Context, DType, DeviceKind, Element, Result};

impl Context {
    /// Whether kernels can use `bytes` of the host's where they lie. An empty tensor needs an address that can be read.
    fn can_adopt(&self, bytes: usize) -> bool {
        matches!(self.device().kind, DeviceKind::Cpu(_)) && bytes > 0
    }

    /// A tensor of `values`, in row-major order. On the CPU it takes over their memory; a GPU uploads them.
    pub fn tensor_from_vec<T: Element>(
        &self,
        mut values: Vec<T>,
        shape: impl AsRef<[usize]>,
    ) -> Result<Tensor> {
        let (bytes, shape) = (size_of_val(&values[..]), shape.as_ref());
        if !self.can_adopt(bytes) {
            return self.tensor(&values, shape);
        }
        let layout = self.layout_of(bytes, shape, T::DTYPE)?;
        self.queue("tensor")?.admit(bytes)?;
        // SAFETY: a vector's elements do not move with it.
        let block = unsafe { Block::from_raw_parts(values.as_mut_ptr().cast(), bytes, values) };
        Ok(self.view_of(Buffer::owning(block), layout, T::DTYPE))
    }

    /// A read-only tensor of the native-endian, row-major elements that start at byte `offset` of `file`, such as
    /// a `memmap2::Mmap`. On the CPU it keeps `file` alive and reads it in place.
    ///
    /// It is a copy on a GPU, for bools, and if the elements are not aligned in memory.
    pub fn tensor_from_mapped<F: AsRef<[u8]> + Send + Sync + ?Sized + 'static>(
        &self,
        file: &Arc<F>,
        offset: usize,
        shape: impl AsRef<[usize]>,
        dtype: DType,
    ) -> Result<Tensor> {
        let (all, shape): (&[u8], _) = ((**file).as_ref(), shape.as_ref());
        let len = Layout::contiguous(shape)?.numel() * dtype.size();
        Check("tensor").shape(offset.checked_add(len).is_some_and(|end| end <= all.len()), || {
            format!(
                "shape {shape:?} of {dtype} at byte {offset} is out of range for a file of {} bytes",
                all.len()
            )
        })?;
        let bytes = &all[offset..offset + len];
        let tensor = if dtype == DType::Bool {
            self.tensor_from_bytes(try_copy("tensor", bytes)?, shape, dtype)?
        } else if self.can_adopt(len) && bytes.as_ptr().addr().is_multiple_of(dtype.size()) {
            // SAFETY: the slice stays valid for as long as `file` is shared, and the tensor is never written.
            let block = unsafe { Block::from_raw_parts(bytes.as_ptr().cast_mut(), len, file.clone()) };
            self.view_of(Buffer::owning(block), self.layout_of(len, shape, dtype)?, dtype)
        } else {
            self.upload(bytes.into(), shape, dtype)?
        };
        Ok(tensor.into_read_only())
    }

    /// The tensor that `layout` describes from `start` on, in the host's memory. It is only for the CPU. `owner` is
    /// dropped, on any thread, once the tensor, its views and all queued calls on them are gone.
    ///
    /// # Safety
    ///
    /// - All bytes from `start` to the layout's last element must be initialized, and stay valid until `owner` is
    ///   dropped. They must be writable, unless the tensor is made [read-only](Tensor::into_read_only) before any use.
    ///   Bools must be 0 or 1.
    /// - From when a call on the tensor is queued until [`sync`](Self::sync) or [`Tensor::wait`] has returned, nothing
    ///   else may write those elements, nor read them if the call writes them. That goes for other tensors too: kiln
    ///   sees an overlap only among views of one.
    pub unsafe fn tensor_from_raw_parts(
        &self,
        start: *mut u8,
        dtype: DType,
        layout: &Layout,
        owner: impl Send + 'static,
    ) -> Result<Tensor> {
        let (check, bytes) = (Check("tensor_from_raw_parts"), layout.span().end * dtype.size());
        if bytes == 0 {
            return self.empty(layout.shape(), dtype);
        }
        check.argument(self.can_adopt(bytes), || {
            format!("{} cannot reach the host's memory", self.device().name)
        })?;
        check.argument(!start.is_null() && start.addr().is_multiple_of(dtype.size()), || {
            format!("the address {start:p} is null or not aligned for {dtype}")
        })?;
        self.queue(check.0)?.admit(bytes)?;
        // SAFETY: the caller vouches for it.
        let block = unsafe { Block::from_raw_parts(start, bytes, owner) };
        Ok(self.view_of(Buffer::borrowing(block), *layout, dtype))
    }

    /// Calls `work`, which can make tensors of slices that outlive this call. On the CPU they are used in place; a GPU
    /// uploads them, and writes the mutable ones back.
    ///
    /// Before it returns, even by a panic, all queued calls on those tensors have run, and any later use of one is an
    /// error. If a call that should have written a slice has failed, that is the error, and the slice's contents are
    /// unspecified unless it was updated in place.
    ///
    /// ```compile_fail,E0597
    /// # fn run(context: &kiln_launch::Context) -> kiln_launch::Result<()> {
    /// context.scope(|scope| {
    ///     let gone = vec![1.0f32];
    ///     scope.borrow(&gone, [1]).map(drop)
    /// })
    /// # }
    /// ```
    pub fn scope<'env, T>(&self, work: impl FnOnce(&Scope<'env>) -> Result<T>) -> Result<T> {
        let scope = Scope { context: self.clone(), borrows: Lock::default(), env: PhantomData };
        let outcome = work(&scope);
        let ended = scope.end();
        outcome.and_then(|result| ended.map(|()| result))
    }
}

/// What makes tensors of borrowed slices. See [`Context::scope`].
pub struct Scope<'env> {
    context: Context,
    borrows: Lock<VecDeque<Borrow>>,
    /// It is invariant, so that no shorter borrow fits.
    env: PhantomData<&'env mut &'env ()>,
}

struct Borrow {
    tensor: Tensor,
    /// The slice, if it is mutable, and whether the tensor is a copy of it.
    slice: Option<Block>,
    is_copy: bool,
}

impl<'env> Scope<'env> {
    /// A read-only tensor of `values`, in row-major order.
    pub fn borrow<T: Element>(&self, values: &'env [T], shape: impl AsRef<[usize]>) -> Result<Tensor> {
        // SAFETY: the tensor is never written.
        unsafe { self.add(std::ptr::from_ref(values).cast_mut(), shape.as_ref(), false) }
    }

    /// A tensor of `values`, in row-major order, that calls may write.
    pub fn borrow_mut<T: Element>(
        &self,
        values: &'env mut [T],
        shape: impl AsRef<[usize]>,
    ) -> Result<Tensor> {
        // SAFETY: the borrow is exclusive.
        unsafe { self.add(values, shape.as_ref(), true) }
    }

    /// # Safety
    ///
    /// `values` must be borrowed for `'env`, and mutably if `is_mutable`.
    unsafe fn add<T: Element>(&self, values: *mut [T], shape: &[usize], is_mutable: bool) -> Result<Tensor> {
        let (context, bytes) = (&self.context, values.len() * size_of::<T>());
        // SAFETY: `end` takes the block from the tensor within `'env`.
        let (block, is_copy) =
            (|| unsafe { Block::from_raw_parts(values.cast(), bytes, ()) }, !context.can_adopt(bytes));
        let tensor = match is_copy {
            // SAFETY: nothing writes the slice yet.
            true => context.tensor(unsafe { &*values }, shape)?,
            false => context.view_of(
                Buffer::borrowing(block()),
                context.layout_of(bytes, shape, T::DTYPE)?,
                T::DTYPE,
            ),
        };
        let tensor = if is_mutable { tensor } else { tensor.into_read_only() };
        self.borrows.lock().push_back(Borrow {
            tensor: tensor.clone(),
            slice: is_mutable.then(block),
            is_copy,
        });
        Ok(tensor)
    }

    /// Ends every borrow, and gives the first error.
    fn end(&self) -> Result<()> {
        let (mut borrows, mut outcome) = (self.borrows.lock(), Ok(()));
        // Queued calls drop their tensors' owners, which may panic. So a borrow stays in the list until it has ended.
        while let Some(borrow) = borrows.front() {
            outcome = outcome.and(borrow.end());
            borrows.pop_front();
        }
        outcome
    }
}

impl Drop for Scope<'_> {
    fn drop(&mut self) {
        let _ = self.end();
    }
}

impl Borrow {
    fn end(&self) -> Result<()> {
        let Self { tensor, slice, is_copy } = self;
        // SAFETY: the slice is borrowed mutably, and no job can run while either use below has it.
        let view = |slice: &Block| unsafe { std::slice::from_raw_parts_mut(slice.start(), slice.bytes()) };
        let bytes = || slice.as_ref().map(view);
        let mut write_back =
            |contents: &[u8]| bytes().into_iter().for_each(|bytes| bytes.copy_from_slice(contents));
        let last_read = (*is_copy && slice.is_some()).then_some(&mut write_back as _);
        let ended = tensor.context.queue("scope")?.revoke(&Access::whole(tensor.buffer.clone()), last_read);
        if tensor.dtype == DType::Bool {
            // A kernel sees a bool as any byte.
            bytes().into_iter().flatten().for_each(|byte| *byte = (*byte).min(1));
        }
        ended
    }
}
