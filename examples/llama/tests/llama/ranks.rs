//! The model in shares gives the tokens of the whole.

use kiln_llama::{Arithmetic, Config, Generation, Model, Quantize, Sampling, Source};
use kiln_multi::DeviceGroup;
use serde_json::json;

use crate::{SESSIONS, refused, tiny::Tiny};

/// Three key heads, so that two ranks get unequal shares.
fn tiny(family: &str) -> Tiny {
    Tiny::new(json!({
        "model_type": family, "num_attention_heads": 24, "num_key_value_heads": 3,
        "attention_bias": true, "mlp_bias": family == "llama",
    }))
}

/// Each rank's tokens and the bytes of its weights, among devices of every backend.
fn on_devices(
    tiny: &Tiny,
    ranks: usize,
    quantize: Option<Quantize>,
) -> Vec<anyhow::Result<(Vec<u32>, usize)>> {
    let group = DeviceGroup::new(SESSIONS.iter().rev().cycle().take(ranks).cloned()).unwrap();
    let (source, prompts) = (&Source::open(tiny.name()).unwrap(), &[vec![3, 1, 4]]);
    let answer = |rank| {
        let model = Model::load_on(rank, source, Config::read(source)?, quantize)?;
        let mut generation =
            Generation::new(&model, prompts, 6, Arithmetic::default(), Sampling::default(), 0)?;
        let tokens = (0..6).map(|_| Ok(generation.advance()?[0].id)).collect::<anyhow::Result<_>>()?;
        Ok((tokens, model.size().bytes))
    };
    group.on_ranks(answer).unwrap()
}

#[test]
fn ranks_hold_a_share_each_and_give_the_tokens_of_the_reference() {
    for (tiny, quantize) in
        [(tiny("qwen3"), None), (tiny("qwen3_moe"), None), (tiny("llama").on_grid(8), Some(Quantize::Q8_0))]
    {
        let (whole, expected) =
            (on_devices(&tiny, 1, quantize).remove(0).unwrap().1, tiny.greedy(&[3, 1, 4], 6));
        for (ranks, most) in [(2, 0.75), (3, 0.5)] {
            for (tokens, bytes) in on_devices(&tiny, ranks, quantize).into_iter().map(Result::unwrap) {
                assert_eq!(tokens, expected);
                assert!((bytes as f64) < most * whole as f64, "{bytes} of {whole}");
            }
        }
    }
}

#[test]
fn a_share_that_would_cut_a_block_is_refused() {
    let tiny = Tiny::new(json!({}));
    for outcome in on_devices(&tiny, 2, Some(Quantize::Q8_0)) {
        assert!(outcome.unwrap_err().to_string().contains("no whole"));
    }
}

#[cfg(feature = "mpi")]
#[test]
fn two_and_three_processes_give_the_tokens_of_one() {
    let tiny = tiny("llama");
    let program = |ranks| tiny.program(&["--raw", "--prompt", "t3 t1 t4", "--tokens", "8", "--ranks", ranks]);
    for ranks in ["2", "3"] {
        assert_eq!(crate::report(&mut program(ranks))["tokens"], json!(tiny.greedy(&[3, 1, 4], 8)));
    }
    refused(&mut program("4"), &["3 key heads", "not 4"]);
    refused(&mut tiny.program(&["--ranks", "2", "--batch", "/dev/null"]), &["no plain file"]);
    let colon =
        crate::report(&mut tiny.program(&["--raw", "--prompt", ":", "--tokens", "2", "--ranks", "2"]));
    assert_eq!(colon["tokens"], json!(tiny.greedy(&[0], 2)));
    // Each rank has a seed of its own, and follows the first.
    assert_eq!(
        crate::report(program("2").args(["--temperature", "5"]))["tokens"].as_array().unwrap().len(),
        8
    );
}

#[cfg(all(feature = "mpi", target_os = "linux"))]
#[test]
fn ranks_stay_inside_the_callers_affinity_mask() {
    use std::process::Command;

    const SHOW_MASK: &str = "grep Cpus_allowed_list /proc/self/status";
    let masks = |command: &mut Command| -> Vec<Vec<usize>> {
        let output = command.args(["-c", SHOW_MASK]).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let cpus = |range: &str| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            first.parse::<usize>().unwrap()..=last.parse().unwrap()
        };
        let mask = |line: &str| line.split_once('\t').unwrap().1.split(',').flat_map(cpus).collect();
        String::from_utf8(output.stdout).unwrap().lines().map(mask).collect()
    };
    let own = masks(&mut Command::new("sh")).remove(0);
    let [first, second] = masks(&mut kiln_multi::mpirun(2, "sh")).try_into().unwrap();
    assert!(first.iter().chain(&second).all(|cpu| own.contains(cpu)), "{first:?} {second:?}");
    assert!(own.len() == 1 || first.iter().all(|cpu| !second.contains(cpu)), "{first:?} {second:?}");

    // Open MPI's own binding would start at the machine's first CPU. A thread has a mask of its own.
    let last = first.into_iter().chain(second).max().unwrap();
    let confined = move || {
        let thread = std::fs::read_link("/proc/thread-self").unwrap();
        let mut taskset = Command::new("taskset");
        taskset.args(["-cp", &last.to_string()]).arg(thread.file_name().unwrap());
        assert!(taskset.output().unwrap().status.success());
        for ranks in [1, 3] {
            assert_eq!(masks(&mut kiln_multi::mpirun(ranks, "sh")), vec![[last]; ranks]);
        }
    };
    std::thread::spawn(confined).join().unwrap();
}

#[cfg(not(feature = "mpi"))]
#[test]
fn processes_need_the_feature() {
    refused(&mut tiny("llama").program(&["--ranks", "2"]), &["feature `mpi`"]);
    crate::not_run("the model as several processes, which needs the feature `mpi`");
}
