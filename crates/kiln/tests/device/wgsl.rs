//! Without Vulkan's memory model, CubeCL falls back to WGSL. Here a driver that forwards to lavapipe hides that feature.

use std::{
    env,
    ffi::{CStr, c_char, c_void},
    fs,
    sync::OnceLock,
};

use kiln::{Backend, Session};
use kiln_launch::runtime::process::library::provide;
use serde_json::{Value, json};

use crate::{
    CORES,
    rerun::{is_required, rerun_on},
    say,
};

const DRIVER: &str = "libkiln_wgsl.so";
/// Names lavapipe's library to the child.
const LAVAPIPE: &str = "KILN_TEST_LAVAPIPE";
/// `VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_MEMORY_MODEL_FEATURES`
const MEMORY_MODEL: u32 = 1_000_211_000;

#[repr(C)]
struct Features {
    kind: u32,
    next: *mut Features,
    first: u32,
}

type Query = unsafe extern "C" fn(*mut c_void, *mut Features);
type Find = unsafe extern "C" fn(*mut c_void, *const c_char) -> Option<Query>;

static FIND: OnceLock<Find> = OnceLock::new();
static QUERY: OnceLock<Query> = OnceLock::new();

unsafe extern "C" fn find(instance: *mut c_void, name: *const c_char) -> Option<Query> {
    // SAFETY: the arguments are the loader's.
    let (found, name) = unsafe { (FIND.wait()(instance, name)?, CStr::from_ptr(name)) };
    if !name.to_bytes().starts_with(b"vkGetPhysicalDeviceFeatures2") {
        return Some(found);
    }
    QUERY.get_or_init(|| found);
    Some(query)
}

unsafe extern "C" fn query(device: *mut c_void, mut chain: *mut Features) {
    // SAFETY: Vulkan's structures are chained, and each of these has at least one feature.
    unsafe {
        QUERY.wait()(device, chain);
        while let Some(features) = chain.as_mut() {
            features.first = if features.kind == MEMORY_MODEL { 0 } else { features.first };
            chain = features.next;
        }
    }
}

/// Opens lavapipe through that driver, in the child.
pub fn open() -> Session {
    let lavapipe = env::var(LAVAPIPE).unwrap();
    provide(DRIVER, Some(&lavapipe), &[("vk_icdGetInstanceProcAddr", find as *const () as usize)]).unwrap();
    // SAFETY: it is loaded already, and this is the function's signature.
    FIND.get_or_init(|| unsafe {
        let library = libc::dlopen(std::ffi::CString::new(lavapipe).unwrap().as_ptr(), libc::RTLD_NOW);
        std::mem::transmute::<*mut c_void, Find>(libc::dlsym(library, c"vk_icdGetInstanceProcAddr".as_ptr()))
    });
    let session = Session::open(Backend::Wgpu).unwrap();
    assert!(session.client().name().contains("wgsl"), "{}", session.client().name());
    session
}

#[test]
fn every_variant_agrees_with_its_reference_as_wgsl() {
    let _turn = CORES.lock();
    let manifest = ["VK_DRIVER_FILES", "VK_ADD_DRIVER_FILES"]
        .into_iter()
        .find_map(env::var_os)
        .and_then(|path| serde_json::from_slice::<Value>(&fs::read(path).ok()?).ok());
    if !Backend::Wgpu.is_linked() || !is_required(manifest.is_some()) {
        return say("\nNOT RUN, the WGSL fallback: it needs wgpu, and lavapipe in VK_DRIVER_FILES");
    }
    let (mut manifest, folder) = (manifest.unwrap(), tempfile::tempdir().unwrap());
    let (lavapipe, path) = (
        std::mem::replace(&mut manifest["ICD"]["library_path"], json!(DRIVER)),
        folder.path().join("icd.json"),
    );
    fs::write(&path, manifest.to_string()).unwrap();
    let mut variables =
        vec![("VK_DRIVER_FILES", path.to_str().unwrap()), (LAVAPIPE, lavapipe.as_str().unwrap())];
    match crate::fixed_cases() {
        Some(_) => variables.extend([("KILN_TEST_FIXED", "1"), ("KILN_TEST_CASES", "0")]),
        None => variables.push(("KILN_TEST_CASES", "6")),
    }
    rerun_on("wgsl", &["operators::every_variant", "quantized::", "signs::"], &variables);
}
