//! The one linker of the process.
//!
//! CubeCL makes a JIT for each kernel, which takes 150 KB and most of the time of a load. Here each object file gets a
//! library of its own in a shared JIT, so that equal names do not meet, and it can be unloaded alone.

use std::{
    ffi::{CStr, CString, c_void},
    ptr::null_mut,
    sync::{LazyLock, mpsc},
};

use crate::Lock;
use llvm_sys::{
    core::LLVMCreateMemoryBufferWithMemoryRangeCopy,
    error::{LLVMDisposeErrorMessage, LLVMErrorRef, LLVMGetErrorMessage},
    orc2::{lljit::*, *},
};

use crate::process::exit::CompilerUse;

static LINKER: LazyLock<Result<Lock<Linker>, String>> = LazyLock::new(|| Linker::new().map(Lock::new));

struct Linker {
    jit: LLVMOrcLLJITRef,
    libraries: usize,
    /// LLVM's C interface can empty a library, but not remove it.
    empty: Vec<LLVMOrcJITDylibRef>,
}

// SAFETY: a JIT belongs to no thread.
unsafe impl Send for Linker {}

/// An object file in executable memory.
pub(super) struct Linked {
    library: LLVMOrcJITDylibRef,
    /// The address of the symbol that was asked for.
    pub entry: *const c_void,
}

// SAFETY: the code never changes, and the library is only used under the linker's lock.
unsafe impl Send for Linked {}
// SAFETY: the same.
unsafe impl Sync for Linked {}

impl Linked {
    /// Links `object` against the symbols of the process, and finds `symbol` in it.
    pub fn new(object: &[u8], symbol: &str, _: &CompilerUse) -> Result<Self, String> {
        let symbol = CString::new(symbol).map_err(|error| error.to_string())?;
        let mut linker = LINKER.as_ref()?.lock();
        let library = linker.empty_library()?;
        let entry = linker.link(library, object, &symbol).inspect_err(|_| linker.clear(library))?;
        Ok(Self { library, entry })
    }
}

impl Drop for Linked {
    fn drop(&mut self) {
        if let (Some(_llvm), Ok(linker)) = (CompilerUse::begin(), &*LINKER) {
            linker.lock().clear(self.library);
        }
    }
}

type Reply = mpsc::Sender<Result<u64, String>>;

impl Linker {
    fn new() -> Result<Self, String> {
        // This registers the target under CubeCL's own lock. A second registration would race with a compile's.
        cubecl_llvm::host_cpu_target();
        let mut jit = null_mut();
        // SAFETY: with no builder, it has the defaults for which CubeCL compiles.
        unsafe { check(LLVMOrcCreateLLJIT(&mut jit, null_mut()))? };
        Ok(Self { jit, libraries: 0, empty: Vec::new() })
    }

    fn session(&self) -> LLVMOrcExecutionSessionRef {
        // SAFETY: the JIT is never disposed of.
        unsafe { LLVMOrcLLJITGetExecutionSession(self.jit) }
    }

    fn empty_library(&mut self) -> Result<LLVMOrcJITDylibRef, String> {
        if let Some(library) = self.empty.pop() {
            return Ok(library);
        }
        self.libraries += 1;
        let name = CString::new(self.libraries.to_string()).expect("a number has no NUL");
        let mut process = null_mut();
        // SAFETY: the name is new in the session, and the library takes the generator.
        unsafe {
            let prefix = LLVMOrcLLJITGetGlobalPrefix(self.jit);
            check(LLVMOrcCreateDynamicLibrarySearchGeneratorForProcess(
                &mut process,
                prefix,
                None,
                null_mut(),
            ))?;
            let library = LLVMOrcExecutionSessionCreateBareJITDylib(self.session(), name.as_ptr());
            LLVMOrcJITDylibAddGenerator(library, process);
            Ok(library)
        }
    }

    fn link(
        &self,
        library: LLVMOrcJITDylibRef,
        object: &[u8],
        symbol: &CStr,
    ) -> Result<*const c_void, String> {
        extern "C" fn found(
            error: LLVMErrorRef,
            pairs: LLVMOrcCSymbolMapPairs,
            _: usize,
            reply: *mut c_void,
        ) {
            // SAFETY: it is called once, with the box below, and with no error it has the one symbol.
            let (reply, address) = unsafe {
                (Box::from_raw(reply.cast::<Reply>()), check(error).map(|()| (*pairs).Sym.Address))
            };
            let _ = reply.send(address);
        }
        let (reply, address): (Reply, _) = mpsc::channel();
        // SAFETY: the JIT takes the buffer and the interned name, and copies the two lists of one element.
        unsafe {
            let buffer = LLVMCreateMemoryBufferWithMemoryRangeCopy(
                object.as_ptr().cast(),
                object.len(),
                symbol.as_ptr(),
            );
            check(LLVMOrcLLJITAddObjectFile(self.jit, library, buffer))?;
            let mut place = LLVMOrcCJITDylibSearchOrderElement {
                JD: library,
                JDLookupFlags: LLVMOrcJITDylibLookupFlags::LLVMOrcJITDylibLookupFlagsMatchAllSymbols,
            };
            let mut wanted = LLVMOrcCLookupSetElement {
                Name: LLVMOrcLLJITMangleAndIntern(self.jit, symbol.as_ptr()),
                LookupFlags: LLVMOrcSymbolLookupFlags::LLVMOrcSymbolLookupFlagsRequiredSymbol,
            };
            let (kind, reply) = (LLVMOrcLookupKind::LLVMOrcLookupKindStatic, Box::into_raw(Box::new(reply)));
            LLVMOrcExecutionSessionLookup(
                self.session(),
                kind,
                &mut place,
                1,
                &mut wanted,
                1,
                found,
                reply.cast(),
            );
        }
        let address = address.recv().map_err(|error| error.to_string())??;
        Ok(std::ptr::with_exposed_provenance(address as usize))
    }

    /// Unloads what `library` holds. One that cannot be emptied is not used again.
    fn clear(&mut self, library: LLVMOrcJITDylibRef) {
        // SAFETY: its one `Linked` is gone, or was never made.
        unsafe {
            self.empty.extend(check(LLVMOrcJITDylibClear(library)).map(|()| library));
            LLVMOrcSymbolStringPoolClearDeadEntries(LLVMOrcExecutionSessionGetSymbolStringPool(
                self.session(),
            ));
        }
    }
}

/// # Safety
///
/// `error` must be null, or an error that nothing else consumes.
unsafe fn check(error: LLVMErrorRef) -> Result<(), String> {
    if error.is_null() {
        return Ok(());
    }
    // SAFETY: the message is a C string, and is copied before it is freed.
    unsafe {
        let message = LLVMGetErrorMessage(error);
        let text = CStr::from_ptr(message).to_string_lossy().into_owned();
        LLVMDisposeErrorMessage(message);
        Err(text)
    }
}

#[cfg(test)]
mod tests {
    use llvm_sys::{core::*, target_machine::*};

    use super::*;

    /// An object file whose function `answer` gives what the function `callee` of the process makes of `argument`.
    /// Its LLVM objects are left to the end of the test.
    fn object(callee: &CStr, argument: i32) -> Vec<u8> {
        cubecl_llvm::host_cpu_target();
        // SAFETY: all values are of one context, and the target is registered.
        unsafe {
            let context = LLVMContextCreate();
            let (module, builder) = (
                LLVMModuleCreateWithNameInContext(c"".as_ptr(), context),
                LLVMCreateBuilderInContext(context),
            );
            let (mut int, none) = (LLVMInt32TypeInContext(context), c"".as_ptr());
            let answer = LLVMAddFunction(module, c"answer".as_ptr(), LLVMFunctionType(int, null_mut(), 0, 0));
            LLVMPositionBuilderAtEnd(builder, LLVMAppendBasicBlockInContext(context, answer, none));
            let (signature, mut argument) =
                (LLVMFunctionType(int, &mut int, 1, 0), LLVMConstInt(int, argument as u64, 1));
            let callee = LLVMAddFunction(module, callee.as_ptr(), signature);
            LLVMBuildRet(builder, LLVMBuildCall2(builder, signature, callee, &mut argument, 1, none));
            let (triple, mut target, mut message, mut buffer) =
                (LLVMGetDefaultTargetTriple(), null_mut(), null_mut(), null_mut());
            assert_eq!(LLVMGetTargetFromTriple(triple, &mut target, &mut message), 0);
            let options = LLVMCreateTargetMachineOptions();
            LLVMTargetMachineOptionsSetRelocMode(options, LLVMRelocMode::LLVMRelocPIC);
            let (machine, kind) = (
                LLVMCreateTargetMachineWithOptions(target, triple, options),
                LLVMCodeGenFileType::LLVMObjectFile,
            );
            assert_eq!(
                LLVMTargetMachineEmitToMemoryBuffer(machine, module, kind, &mut message, &mut buffer),
                0
            );
            std::slice::from_raw_parts(LLVMGetBufferStart(buffer).cast(), LLVMGetBufferSize(buffer)).to_vec()
        }
    }

    fn answer(linked: &Linked) -> i32 {
        // SAFETY: that is the signature in `object`.
        unsafe { std::mem::transmute::<*const c_void, extern "C" fn() -> i32>(linked.entry)() }
    }

    #[test]
    fn objects_with_one_name_stay_apart_through_failures_and_unloading() {
        let llvm = CompilerUse::begin().unwrap();
        let link = |object: &[u8], symbol| Linked::new(object, symbol, &llvm);
        let kept = link(&object(c"abs", -1), "answer").unwrap();
        for number in 2..6 {
            assert!(link(b"not an object file", "answer").is_err());
            assert!(link(&object(c"kiln_has_no_such_function", 0), "answer").is_err());
            assert!(link(&object(c"abs", 0), "question").err().unwrap().contains("question"));
            let other = link(&object(c"abs", -number), "answer").unwrap();
            assert_eq!((answer(&kept), answer(&other)), (1, number));
        }
        assert_eq!(LINKER.as_ref().unwrap().lock().libraries, 2);
    }
}
