//! The one error type.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::DType;

/// The result of any fallible call in kiln.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call was refused, or why a tensor holds no result. `op` names the operator or method.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message explains its fields")]
pub enum Error {
    /// Shapes, strides or dimensions do not fit together.
    #[error("{op}: {reason}")]
    Shape { op: &'static str, reason: String },
    /// A tensor has an element type that the operator does not take.
    #[error("{op}: `{argument}` is {found}, but must be {expected}")]
    DType { op: &'static str, argument: &'static str, found: DType, expected: String },
    /// An argument is missing, unknown or has a value that makes no sense.
    #[error("{op}: {reason}")]
    Argument { op: &'static str, reason: String },
    /// Two elements of the output, or the output and an input, share memory.
    #[error("{op}: `{output}` overlaps {other}")]
    Aliasing { op: &'static str, output: &'static str, other: String },
    /// A tensor belongs to another session.
    #[error("{op}: `{argument}` belongs to another session")]
    ForeignTensor { op: &'static str, argument: &'static str },
    /// A kernel met an index outside the dimension it selects from.
    #[error("{op}: element {position} of `{argument}` is out of the range 0..{bound}")]
    IndexOutOfRange { op: &'static str, argument: &'static str, position: usize, bound: usize },
    /// A checked kernel tried an access that is out of bounds. The access was not made.
    #[error("{op}: the kernel `{kernel}` reached outside {place}")]
    OutOfBounds { op: &'static str, kernel: String, place: String },
    /// A checked kernel tried an integer division that has no result.
    #[error("{op}: the kernel `{kernel}` divided an integer by zero, or the least one by -1")]
    Division { op: &'static str, kernel: String },
    /// An expression divided an integer by zero.
    #[error("{op}: an integer is divided by zero")]
    DivisionByZero { op: &'static str },
    /// A kernel was launched with an argument that it cannot take.
    #[error("{op}: the kernel `{kernel}` {reason}")]
    Kernel { op: &'static str, kernel: String, reason: String },
    /// A row of a triangular solve, or of a factorization, would divide by zero.
    #[error("{op}: zero pivot: the diagonal is zero in row {row}, counted from 0")]
    ZeroPivot { op: &'static str, row: usize },
    /// A size is past one of kiln's or the device's limits.
    #[error("{op}: {what} is past the limit of {limit}")]
    TooLarge { op: &'static str, what: String, limit: usize },
    /// The host has no memory for an allocation. The session goes on.
    #[error("{op}: out of memory: cannot allocate {bytes} bytes")]
    OutOfMemory { op: &'static str, bytes: usize },
    /// A session, or something of its, was used in a forked child of the process that opened it.
    #[error("{op}: this session was opened before the process forked; open a new one in the child")]
    Forked { op: &'static str },
    /// A tensor map that must use TMA cannot.
    #[error("{op}: a tensor map cannot use TMA: {rule}")]
    Tma { op: &'static str, rule: String },
    /// The device cannot hold this element type.
    #[error("{device} has no {dtype}")]
    UnsupportedDType { device: String, dtype: DType },
    /// Another library's tensor has an element type that kiln lacks.
    #[error("kiln has no type {name}")]
    UnknownDType { name: String },
    /// The variant that was asked for cannot run this problem on this device.
    #[error("{op}: the variant `{variant}` cannot run this problem here; these can: {available}")]
    UnsupportedVariant { op: &'static str, variant: String, available: String },
    /// A backend is unknown, not linked, or has no usable device.
    #[error("cannot open the backend `{backend}`: {reason}")]
    Backend { backend: String, reason: String },
    /// The device failed to allocate, compile, run or copy.
    #[error("{op}: the device failed: {reason}")]
    Device { op: &'static str, reason: String },
    /// A task of a graph failed: the one that was asked for, or one that it depends on.
    #[error("task {task} failed: {cause}")]
    Task { task: usize, cause: Box<Error> },
    /// The caller's own code panicked.
    #[error("it panicked: {message}")]
    Panic { message: String },
    /// The ranks of a collective disagree, or one has failed or left.
    #[error("{op}: {reason}")]
    Ranks { op: &'static str, reason: String },
}

impl Error {
    pub(crate) fn revoked(op: &'static str) -> Self {
        Self::Argument { op, reason: "a tensor is used after the scope that borrowed its memory".into() }
    }

    #[doc(hidden)]
    pub fn device(op: &'static str, reason: impl ToString) -> Self {
        Self::Device { op, reason: reason.to_string() }
    }
}

/// Calls `call`, with a panic as a device's error. A panic that escaped would drop the rest of a batch unrun.
pub(crate) fn guarded<T>(op: &'static str, call: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_panic(call).unwrap_or_else(|reason| Err(Error::device(op, reason)))
}

/// Runs a call into CubeCL, and gives the message of a panic inside it as an error.
#[doc(hidden)]
pub fn catch_panic<T>(call: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(call)).map_err(|payload| match payload.downcast::<String>() {
        Ok(message) => *message,
        Err(other) => other.downcast_ref::<&str>().unwrap_or(&"a panic").to_string(),
    })
}
