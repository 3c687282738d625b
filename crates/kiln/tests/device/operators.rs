//! Every variant of every operator, against its reference.

use kiln_check::{cuda::Arch, offline::Offline, support_table};

use crate::{CORES, SESSIONS, say};

#[test]
fn every_variant_agrees_with_its_reference() {
    let _turn = CORES.lock();
    let backends: Vec<_> = SESSIONS.iter().map(|s| (s.backend(), s.context().clone())).collect();
    kiln_check::assert_conforms(kiln::ops::ALL, &backends);
}

/// With `KILN_UPDATE_DOCS` set, it writes the table instead.
#[test]
fn the_manual_lists_the_types_of_every_operator() {
    let find =
        |backend, name| SESSIONS.iter().find(|s| s.backend() == backend && s.device().name.contains(name));
    let Some((cpu, lavapipe)) = find("cpu", "").zip(find("wgpu", "llvmpipe")) else {
        return say("\nNOT RUN: the table of types needs the CPU and lavapipe");
    };
    let h100 = Offline::new(Arch::Sm90a);
    let table = support_table(
        kiln::ops::ALL,
        &[("cpu", cpu.context()), ("wgpu", lavapipe.context()), ("cuda", h100.context())],
    );
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/types.md");
    let page = std::fs::read_to_string(path).unwrap();
    let (intro, listed) = page.split_at(page.find("| operator").unwrap());
    match std::env::var_os("KILN_UPDATE_DOCS") {
        Some(_) => std::fs::write(path, [intro, &table].concat()).unwrap(),
        None => assert_eq!(listed, table, "run the tests with KILN_UPDATE_DOCS=1"),
    }
}
