//! Prompts that run together get the answers that each gets alone.

use std::fs;

use kiln_llama::{Arithmetic, Batch, Config, Generation, Model, Sampling, Source};
use serde_json::{Value, json};

use crate::{SESSIONS, refused, tiny::Tiny};

/// More prompts than run at once. Some cross pages, and one is read through gathered keys.
pub fn prompts() -> Vec<Vec<u32>> {
    let lengths = [3, 30, 1, 100, 31, 3, 3, 1, 30, 3, 1, 3, 3, 31, 1, 3, 3, 30, 1];
    assert!(lengths.len() > Generation::WIDTH);
    (0..).zip(lengths).map(|(seed, len)| (0..len).map(|at| (seed * 11 + at * at) % 50).collect()).collect()
}

pub fn answers(model: &Model, prompts: &[Vec<u32>], sampling: Sampling, seed: u64) -> Vec<Vec<u32>> {
    let mut generation = Generation::new(model, prompts, 6, Arithmetic::default(), sampling, seed).unwrap();
    let mut answers = vec![Vec::new(); prompts.len()];
    while let tokens @ [_, ..] = &generation.advance().unwrap()[..] {
        tokens.iter().for_each(|token| answers[token.prompt].push(token.id));
    }
    answers
}

#[test]
fn greedy_answers_are_those_of_the_reference_though_they_end_at_different_times() {
    let (tiny, prompts) = (Tiny::new(json!({})), prompts());
    let mut expected: Vec<_> = prompts.iter().map(|prompt| tiny.greedy(prompt, 6)).collect();
    let stops = [expected[0][2], expected[4][0]];
    tiny.write("generation_config.json", &json!({ "eos_token_id": stops }));
    for answer in &mut expected {
        answer.truncate(answer.iter().position(|token| stops.contains(token)).map_or(6, |at| at + 1));
    }
    assert!(expected.iter().any(|answer| answer.len() == 6));
    let source = Source::open(tiny.name()).unwrap();
    for session in SESSIONS.iter() {
        let model = Model::load(session, &source, Config::read(&source).unwrap(), None).unwrap();
        assert_eq!(answers(&model, &prompts, Sampling::default(), 0), expected, "{session:?}");
    }
}

#[test]
fn a_sampled_answer_depends_on_its_seed_and_not_on_its_neighbours() {
    let (tiny, prompts) = (Tiny::new(json!({})), prompts());
    let (source, sampling) =
        (Source::open(tiny.name()).unwrap(), Sampling { temperature: 1.5, top_k: 20, top_p: 0.9 });
    let model = Model::load(SESSIONS.last().unwrap(), &source, Config::read(&source).unwrap(), None).unwrap();
    let together = answers(&model, &prompts, sampling, 100);
    for at in [0, 5, 18] {
        assert_eq!(answers(&model, &prompts[at..=at], sampling, 100 + at as u64)[0], together[at]);
    }
    assert_ne!(answers(&model, &prompts, sampling, 200), together);
}

#[test]
fn steps_reuse_their_buffers_and_a_full_pool_is_an_error() {
    let tiny = Tiny::new(json!({}));
    let source = Source::open(tiny.name()).unwrap();
    let model = Model::load(SESSIONS.last().unwrap(), &source, Config::read(&source).unwrap(), None).unwrap();
    let mut batch = Batch::new(&model, &[64, 1], Arithmetic::default()).unwrap();
    let first = batch.step(&[(0, 1), (1, 1)]).unwrap();
    (1..32).for_each(|_| assert!(batch.step(&[(1, 2), (0, 3)]).unwrap().is(&first)));
    assert!(batch.step(&[(0, 1), (0, 1)]).unwrap_err().to_string().contains("twice"));
    assert!(batch.step(&[(0, 1), (1, 1)]).unwrap_err().to_string().contains("do not fit"));
    batch.clear(0);
    assert!(batch.feed(1, &[1; 32]).is_ok() && batch.feed(2, &[1]).is_err());
}

#[test]
fn the_program_answers_each_line_of_a_file_in_order() {
    let tiny = Tiny::new(json!({ "max_position_embeddings": 9 }));
    let run = |text: &[u8]| {
        fs::write(tiny.path("prompts"), text).unwrap();
        let mut program = tiny.program(&["--raw", "--tokens", "4", "--batch"]);
        program.arg(tiny.path("prompts"));
        program
    };
    let (file, expected) =
        ("\u{feff}t3 t1 t4\r\n\r\n  \nt9".as_bytes(), [tiny.greedy(&[3, 1, 4], 4), tiny.greedy(&[9], 4)]);
    let lines = String::from_utf8(run(file).arg("--json").output().unwrap().stdout).unwrap();
    let tokens: Vec<_> =
        lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["tokens"].take()).collect();
    assert_eq!(json!(tokens), json!(expected));
    let [first, second] =
        expected.map(|answer| answer.iter().map(|token| format!(" t{token}")).collect::<String>());
    let printed = String::from_utf8(run(file).output().unwrap().stdout).unwrap();
    assert_eq!(printed, format!("> t3 t1 t4\n{first}\n\n> t9\n{second}\n\n"));
    assert_eq!(String::from_utf8(run(b"t3 t1 t4\r\rt9\r").output().unwrap().stdout).unwrap(), printed);
    refused(&mut run(b"\n \n"), &["no prompt"]);
    refused(&mut run(b"t1\xff"), &["prompts", "not UTF-8"]);
    refused(&mut run(["t1\n", &"t1 ".repeat(10)].concat().as_bytes()), &["prompt number 2 has 10 tokens"]);
}
