//! The simulator can fail: each of these edits puts one mistake into the PTX of a real kernel.

use kiln::{
    DType, Session,
    ops::{Matmul, Softmax},
};
use kiln_check::simulator::{FaultKind, Setup, activity, in_own_process};

use super::{is_available, judge, open, waves};

/// `ptx` with each instruction that starts with `opcode` replaced by what `new` makes of its text.
fn replaced(ptx: &str, opcode: &str, new: fn(&str) -> String) -> String {
    let mut pieces = ptx.split(opcode);
    let first = pieces.next().unwrap().to_string();
    pieces
        .map(|piece| piece.split_once(';').unwrap())
        .fold(first, |ptx, (rest, after)| ptx + &new(&format!("{opcode}{rest}")) + after)
}

fn without(ptx: &str, opcode: &str) -> String {
    replaced(ptx, opcode, |_| String::new())
}

fn matmul(s: &Session, variant: &str) -> Result<(), String> {
    judge(s, &Matmul::new(&waves(s, &[504, 328], DType::F16), &waves(s, &[328, 504], DType::F16)), variant)
}

/// A name, the edit, the variant that runs, and words of the report, with the class of its fault if there is one.
type Mistake = (&'static str, fn(&str) -> String, &'static str, Option<FaultKind>, &'static str);

const RACE: Option<FaultKind> = Some(FaultKind::Race);

const MISTAKES: &[Mistake] = &[
    ("no block barrier", |ptx| without(ptx, "bar.sync"), "tiles", RACE, "no barrier orders"),
    ("no wait for copies", |ptx| without(ptx, "cp.async.wait_group"), "mma", RACE, "conflicts with"),
    ("no cluster barrier", |ptx| without(ptx, "barrier.cluster"), "hopper", RACE, "mbarrier.init"),
    (
        "no proxy fence",
        |ptx| without(ptx, "fence.proxy.async"),
        "hopper",
        RACE,
        "no `fence.proxy.async` follows",
    ),
    ("no wgmma fence", |ptx| without(ptx, "wgmma.fence"), "hopper", RACE, "no `wgmma.fence` follows"),
    (
        "no mbarrier wait",
        |ptx| replaced(ptx, "mbarrier.try_wait", |_| "setp.eq.u32 p, 0, 0;".into()),
        "hopper",
        RACE,
        "conflicts with",
    ),
    (
        "no last wgmma wait",
        |ptx| ptx.replace("wgmma.wait_group.sync.aligned 0", "wgmma.wait_group.sync.aligned 1"),
        "hopper",
        RACE,
        "before `wgmma.wait_group`",
    ),
    (
        "no store wait",
        |ptx| without(ptx, "cp.async.bulk.wait_group.read"),
        "hopper",
        RACE,
        "an asynchronous read",
    ),
    (
        "no release",
        |ptx| without(ptx, "mbarrier.arrive.shared::cluster"),
        "hopper",
        Some(FaultKind::Deadlock),
        "try_wait",
    ),
    (
        "too many registers",
        |ptx| ptx.replace("u32 232", "u32 240"),
        "hopper",
        Some(FaultKind::Deadlock),
        "setmaxnreg",
    ),
    ("no register count", |ptx| ptx.replace(".minnctapersm 1", ""), "hopper", None, "states its registers"),
    // The upper half of a descriptor: first half its stride, and then no swizzle, which leads into the next stage.
    ("a descriptor's stride", |ptx| ptx.replace("1073741888", "1073741856"), "hopper", None, " wrong; "),
    ("a descriptor's swizzle", |ptx| ptx.replace("1073741888", "64"), "hopper", RACE, "conflicts with"),
    (
        "an unknown instruction",
        |ptx| ptx.replace("bar.sync", "rendezvous"),
        "tiles",
        None,
        "the instruction `rendezvous`",
    ),
    (
        "a shuffle among the active lanes",
        |ptx| {
            let among_active = |text: &str| {
                format!("{{ .reg .b32 m; activemask.b32 m; {}, m; }}", text.rsplit_once(',').unwrap().0)
            };
            replaced(ptx, "shfl.sync", among_active)
        },
        "planes",
        None,
        " wrong; ",
    ),
    ("none", str::to_string, "", None, ""),
];

#[test]
fn a_missing_barrier_fence_or_wait_and_a_spoilt_descriptor_are_each_caught() {
    let names: Vec<_> = MISTAKES.iter().map(|mistake| mistake.0).collect();
    let Some(name) = is_available().then(|| in_own_process(&names)).flatten() else { return };
    let &(_, edit, variant, kind, words) = MISTAKES.iter().find(|mistake| mistake.0 == name).unwrap();
    let s = open(Setup { edit_ptx: Some(edit), ..Setup::default() });
    let run = |variant| match variant {
        "planes" => judge(&s, &Softmax::new(&waves(&s, &[9, 77], DType::F32), 1), variant),
        _ => matmul(&s, variant),
    };
    if variant.is_empty() {
        return ["tiles", "mma", "hopper", "planes"].into_iter().for_each(|variant| run(variant).unwrap());
    }
    let (error, fault) = (run(variant).expect_err("it was not caught"), activity().fault);
    assert_eq!(fault.as_ref().map(|fault| fault.kind), kind, "{error}");
    let report = fault.map_or(error, |fault| fault.to_string());
    assert!(report.contains(words), "{report}");
}
