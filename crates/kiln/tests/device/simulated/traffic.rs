//! How the main loops on tensor cores use memory. What a loop does is the difference between a short run and a longer one.

use kiln::{
    DType, Op, Session,
    ops::{Attention, Conv, Linear, Matmul},
};
use kiln_check::{
    say,
    simulator::{Gpu, Setup, Traffic, activity, in_own_process},
};

use super::{is_available, judge, open, waves};

/// Requires each of `variants` that the GPU has to be right at both lengths, and its loop to be clean. It gives their number.
fn check<O: Op>(s: &Session, variants: &[&str], make: impl Fn(usize) -> O) -> usize {
    let present = s.variants(&make(128)).unwrap();
    let check_one = |variant: &&&str| {
        let [short, long] = [128, 256].map(|len| {
            let (op, before) = (make(len), activity().traffic);
            judge(s, &op, variant).unwrap();
            activity().traffic - before
        });
        let own @ Traffic { shared_accesses, bank_conflicts, global_loads, uncoalesced_loads, .. } =
            long - short;
        let is_clean = shared_accesses > 0 && global_loads > 0 && bank_conflicts + uncoalesced_loads == 0;
        assert!(is_clean, "{} {variant}: {own:?}", O::NAME);
    };
    variants.iter().filter(|variant| present.contains(variant)).inspect(check_one).count()
}

#[test]
fn the_main_loops_have_no_bank_conflict_and_no_uncoalesced_load() {
    let all = Gpu::ALL.map(|gpu| gpu.name);
    let names = if crate::fixed_cases().is_some() { &["h100"][..] } else { &all };
    let Some(name) = is_available().then(|| in_own_process(names)).flatten() else { return };
    let s = &open(Setup { gpu: name.parse().unwrap(), counts_traffic: true, ..Setup::default() });
    let of = |shape: &[usize]| waves(s, shape, DType::F16);
    let tiles = ["mma", "mma_deep", "mma_large", "mma_small"];
    let attention = |dim| {
        move |keys| Attention::new(&of(&[1, 1, 128, dim]), &of(&[1, 1, keys, dim]), &of(&[1, 1, keys, dim]))
    };
    let counts = [
        check(s, &tiles, |k| Matmul::new(&of(&[128, k]), &of(&[k, 256]))),
        check(s, &tiles, |k| Linear::new(&of(&[128, k]), &of(&[256, k]))),
        check(s, &["mma"], |k| Matmul::new(&of(&[k, 128]).transpose(0, 1).unwrap(), &of(&[k, 128]))),
        check(s, &["mma_thin"], |k| Linear::new(&of(&[16, k]), &of(&[64, k]))),
        check(s, &tiles, attention(64)),
        check(s, &tiles, attention(128)),
        check(s, &tiles, |channels| {
            let last = |shape: [usize; 4]| of(&shape).permute([0, 3, 1, 2]).unwrap();
            Conv::new(&last([1, 8, 18, channels]), &last([256, 1, 3, channels]))
        }),
    ];
    assert!(!counts.contains(&0) && (name != "h100" || counts == [4, 4, 1, 1, 2, 2, 3]), "{counts:?}");
    say(&format!("\n{} main loops are clean on a simulated {name}", counts.iter().sum::<usize>()));
}
