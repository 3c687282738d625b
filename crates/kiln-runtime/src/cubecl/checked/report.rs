//! The codes that a checked kernel writes to its flag, and the errors that they stand for.
//!
//! The upper half of the word tells the job's kernels apart, and the lower half is a [`Violation`].

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use cubecl::prelude::KernelId;

use crate::Error;

/// An argument of a checked launch, by its place among those that were named.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Argument(pub(crate) u16);

/// What a checked kernel tried.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Violation {
    /// An access outside an argument.
    Outside(Argument),
    /// One outside a tile of an argument's boxes.
    OutsideTile(Argument),
    /// One outside a local array.
    OutsideArray,
    /// One outside shared memory.
    OutsideShared,
    /// One outside a tile that belongs to no argument.
    OutsideBlankTile,
    /// One outside a buffer that has no name.
    OutsideBuffer,
    /// A lane that a vector lacks.
    OutsideVector,
    /// An integer division by zero, or of the least integer by -1.
    Division,
}

impl Violation {
    const UNNAMED: [Self; 6] = [
        Self::OutsideArray,
        Self::OutsideShared,
        Self::OutsideBlankTile,
        Self::OutsideBuffer,
        Self::OutsideVector,
        Self::Division,
    ];

    /// It is not zero.
    pub(super) fn code(self) -> u32 {
        let first_named = 1 + Self::UNNAMED.len() as u32;
        match self {
            Self::Outside(Argument(at)) => first_named + 2 * u32::from(at),
            Self::OutsideTile(Argument(at)) => first_named + 2 * u32::from(at) + 1,
            _ => 1 + Self::UNNAMED.iter().take_while(|&&other| other != self).count() as u32,
        }
    }
}

/// What an error needs to know of a checked launch.
#[derive(Clone, Debug, PartialEq)]
pub struct CheckedLaunch {
    tag: u32,
    kernel: String,
    arguments: Vec<String>,
}

/// The upper half of the words that a kernel writes. It does not depend on the launch, so that all share the code.
pub(super) fn tag(kernel: &KernelId) -> u32 {
    (BuildHasherDefault::<DefaultHasher>::default().hash_one(kernel.type_name()) as u32) << 16
}

impl CheckedLaunch {
    pub(crate) fn new(kernel: &KernelId, arguments: Vec<String>) -> Self {
        Self { tag: tag(kernel), kernel: Self::name_of(kernel), arguments }
    }

    /// The name of a kernel's function. CubeCL declares its type in a module of that name.
    pub(crate) fn name_of(kernel: &KernelId) -> String {
        let path = kernel.type_name().split('<').next().unwrap_or_default();
        path.rsplit("::").nth(1).unwrap_or(path).into()
    }

    /// The place of the access that `code` reports.
    fn place(&self, code: u32) -> Option<String> {
        let named = self.arguments.iter().zip(0..).flat_map(|(name, at)| {
            [(Violation::Outside(Argument(at)), format!("`{name}`"))]
                .into_iter()
                .chain([(Violation::OutsideTile(Argument(at)), format!("a tile of `{name}`"))])
        });
        let unnamed = ["a local array", "shared memory", "a blank tile", "a buffer", "a vector's lanes"];
        let mut all = Violation::UNNAMED.into_iter().zip(unnamed.map(String::from)).chain(named);
        all.find(|(violation, _)| violation.code() == code).map(|(_, place)| place)
    }
}

/// The error of a job of `op` with these `launches`, whose flag holds `word`.
pub(crate) fn describe(op: &'static str, launches: &[CheckedLaunch], word: u32) -> Error {
    let suspects = || launches.iter().filter(|launch| launch.tag == word & !0xffff);
    // A kernel that is launched twice may have had other arguments each time.
    let either = |mut names: Vec<String>| {
        names.sort_unstable();
        names.dedup();
        names.join(" or ")
    };
    let kernel = either(suspects().map(|launch| launch.kernel.clone()).collect());
    if word & 0xffff == Violation::Division.code() {
        return Error::Division { op, kernel };
    }
    let place = either(suspects().filter_map(|launch| launch.place(word & 0xffff)).collect());
    Error::OutOfBounds { op, kernel, place }
}
