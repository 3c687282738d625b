//! Every variant of every operator, against its reference.

use crate::{CORES, SESSIONS};

#[test]
fn every_variant_agrees_with_its_reference() {
    let _turn = CORES.lock();
    let backends: Vec<_> = SESSIONS.iter().map(|s| (s.backend(), s.context().clone())).collect();
    kiln_check::assert_conforms(kiln::ops::ALL, &backends);
}
