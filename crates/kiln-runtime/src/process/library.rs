//! Makes a library known to `dlopen` under a name that no file has. The loader looks among the sonames of those that are
//! loaded before it searches, so a shared object with no code serves.

use std::io;

/// From now on `dlopen(soname)` succeeds. `dlsym` finds `symbols` there, each at its address, and then all that the
/// library `needed` has. It works on 64-bit Linux.
pub fn provide(soname: &str, needed: Option<&str>, symbols: &[(&str, usize)]) -> io::Result<()> {
    load(&shared_object(soname, needed, symbols))
}

#[cfg(target_os = "linux")]
fn load(object: &[u8]) -> io::Result<()> {
    use std::{
        ffi::{CStr, CString},
        io::Write,
        mem::ManuallyDrop,
        os::fd::FromRawFd,
    };

    // SAFETY: the name is a C string, the descriptor is new, and the object has no initializer of its own.
    unsafe {
        let descriptor = libc::memfd_create(c"kiln".as_ptr(), libc::MFD_CLOEXEC);
        if descriptor < 0 {
            return Err(io::Error::last_os_error());
        }
        // It stays open, since the loader would take a later object of the same path for this one.
        ManuallyDrop::new(std::fs::File::from_raw_fd(descriptor)).write_all(object)?;
        match libc::dlopen(CString::new(format!("/proc/self/fd/{descriptor}"))?.as_ptr(), libc::RTLD_NOW)
            .is_null()
        {
            true => Err(io::Error::other(CStr::from_ptr(libc::dlerror()).to_string_lossy())),
            false => Ok(()),
        }
    }
}

#[cfg(not(target_os = "linux"))]
fn load(_: &[u8]) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

/// An ELF file of one segment: its headers, and its dynamic, symbol, hash and string tables.
fn shared_object(soname: &str, needed: Option<&str>, symbols: &[(&str, usize)]) -> Vec<u8> {
    const DYNAMIC: usize = 64 + 3 * 56;
    const SYMBOLS: usize = DYNAMIC + 8 * 16;
    let count = symbols.len() + 1;
    let (hash, mut strings) = (SYMBOLS + count * 24, vec![0]);
    let mut intern = |text: &str| {
        strings.extend(text.bytes().chain([0]));
        strings.len() - text.len() - 1
    };
    let (soname, needed) = (intern(soname), needed.map(&mut intern));
    let names: Vec<_> = symbols.iter().map(|(name, _)| intern(name)).collect();
    let text = hash + 4 * (3 + count);

    let mut file = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
    let mut put = |sizes: &[usize], values: &[usize]| {
        sizes
            .iter()
            .cycle()
            .zip(values)
            .for_each(|(&size, &value)| file.extend(&(value as u64).to_le_bytes()[..size]));
    };
    let machine = if cfg!(target_arch = "aarch64") { 183 } else { 62 };
    put(&[2, 2, 4, 8, 8, 8, 4, 2, 2, 2, 2, 2, 2], &[3, machine, 1, 0, 64, 0, 0, 64, 56, 3, 0, 0, 0]);
    // PT_LOAD, PT_DYNAMIC and PT_GNU_STACK, none of them executable.
    for (kind, start, len, align) in
        [(1, 0, text + strings.len(), 1 << 16), (2, DYNAMIC, SYMBOLS - DYNAMIC, 8), (0x6474_e551, 0, 0, 16)]
    {
        put(&[4, 4, 8, 8, 8, 8, 8, 8], &[kind, 6, start, start, start, len, len, align]);
    }
    // DT_SONAME, DT_HASH, DT_STRTAB, DT_STRSZ, DT_SYMTAB and DT_SYMENT; then DT_NEEDED or DT_NULL; and DT_NULL.
    put(&[8], &[14, soname, 4, hash, 5, text, 10, strings.len(), 6, SYMBOLS, 11, 24]);
    put(&[8], &[usize::from(needed.is_some()), needed.unwrap_or(0), 0, 0]);
    put(&[8], &[0; 3]);
    // Global functions at absolute addresses.
    names
        .iter()
        .zip(symbols)
        .for_each(|(&name, &(_, address))| put(&[4, 1, 1, 2, 8, 8], &[name, 0x12, 0, 0xfff1, address, 0]));
    // One bucket, whose chain runs from the last symbol down.
    put(&[4], &[1, count, count - 1]);
    (0..count).for_each(|symbol| put(&[4], &[symbol.saturating_sub(1)]));
    [file, strings].concat()
}
