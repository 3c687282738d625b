//! The default model, from the hub. The expected text is that of transformers in `f32`.

use kiln_llama::{Config, DEFAULT_MODEL, Source};

use crate::{SESSIONS, not_run, program, report};

#[test]
fn every_backend_continues_a_prompt_as_transformers_does() {
    if let Err(error) = Source::open(DEFAULT_MODEL).and_then(|source| Config::read(&source)) {
        return not_run(&format!("the test of {DEFAULT_MODEL}: {error:#}"));
    }
    for backend in SESSIONS.iter().map(|session| session.backend()) {
        let options =
            ["--backend", backend, "--raw", "--prompt", "The capital of France is", "--tokens", "16"];
        let report = report(&mut program(&options));
        assert_eq!(report["backend"], backend);
        assert_eq!(
            report["text"],
            " Paris. Paris is the largest city in France and the capital of the French department"
        );
    }
}
