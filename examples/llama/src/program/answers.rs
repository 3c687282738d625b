//! Printing answers in the order of their prompts, as they come.

use std::{
    io::{self, Write},
    time::{Duration, Instant},
};

use anyhow::Result;
use kiln::Session;
use kiln_llama::{End, Generation, Stream, Text};
use serde::Serialize;

/// What a prompt gave. A figure for a phase that never ran is null.
#[derive(Default, Serialize)]
struct Report {
    backend: &'static str,
    /// The new tokens, with the one that ended the answer.
    tokens: Vec<u32>,
    text: String,
    /// From the start of the program.
    first_token_s: Option<f64>,
    prefill_tok_s: Option<f64>,
    /// Of all answers together.
    decode_tok_s: Option<f64>,
}

struct Answer<'a> {
    report: Report,
    stream: Stream<'a>,
    end: Option<End>,
    /// How much of its text has been printed.
    printed: Option<usize>,
}

/// The prompts, and what is printed above their answers.
pub struct Prompts<'a> {
    pub tokens: &'a [Vec<u32>],
    pub headings: Option<&'a [&'a str]>,
}

/// Runs `generation`, and prints its text, or else its reports as JSON.
pub fn give(
    session: &Session,
    text: &Text,
    prompts: Prompts,
    mut generation: Generation,
    json: bool,
    start: Instant,
) -> Result<()> {
    let answer = |prompt: &Vec<u32>| {
        let report = Report { backend: session.backend(), ..Report::default() };
        Answer { report, stream: text.stream(prompt), end: None, printed: None }
    };
    let mut answers: Vec<_> = prompts.tokens.iter().map(answer).collect();
    let (mut steps, mut shown) = (Vec::new(), 0);
    loop {
        let began = Instant::now();
        let (tokens, time) = (generation.advance()?, began.elapsed());
        let Some(first) = tokens.first().map(|token| token.prompt) else { break };
        match &mut answers[first].report {
            report if report.tokens.is_empty() => {
                report.first_token_s = Some(start.elapsed().as_secs_f64());
                report.prefill_tok_s = Some(prompts.tokens[first].len() as f64 / time.as_secs_f64());
            }
            _ => steps.push((tokens.len(), time)),
        }
        for token in tokens {
            let Answer { report, stream, end, .. } = &mut answers[token.prompt];
            report.tokens.push(token.id);
            if token.end != Some(End::Stop) {
                report.text += &stream.push(token.id)?;
            }
            *end = token.end;
            if end.is_some() {
                report.text += &stream.rest()?;
            }
        }
        while let Some(answer) = answers.get_mut(shown).filter(|_| !json) {
            if !print(&answer.news(prompts.headings.map(|headings| headings[shown])))? {
                return Ok(());
            }
            if answer.end.is_none() {
                break;
            }
            shown += 1;
        }
    }

    // The first step of decoding compiles its kernels, and counts only if it is the last.
    let counted = steps[usize::from(steps.len() > 1)..].iter().copied();
    let (count, time): (usize, Duration) =
        counted.fold(Default::default(), |all, step| (all.0 + step.0, all.1 + step.1));
    let rate = (count > 0).then(|| count as f64 / time.as_secs_f64());
    for answer in answers.iter_mut().filter(|_| json) {
        answer.report.decode_tok_s = rate;
        print(&(serde_json::to_string(&answer.report)? + "\n"))?;
    }
    if answers.iter().any(|answer| answer.end == Some(End::Context)) {
        eprintln!("warning: an answer was cut off, because the model's context is full");
    }
    if let (false, Some(first), Some(rate)) = (json, answers[0].report.first_token_s, rate) {
        let count: usize = answers.iter().map(|answer| answer.report.tokens.len()).sum();
        let (backend, device) = (session.backend(), &session.device().name);
        eprintln!(
            "\n{count} tokens on {backend} ({device}): the first after {first:.1} s, then {rate:.1} a second"
        );
    }
    Ok(())
}

impl Answer<'_> {
    /// What has not been printed yet.
    fn news(&mut self, heading: Option<&str>) -> String {
        let (text, printed) = (&self.report.text, self.printed.replace(self.report.text.len()));
        let above =
            heading.filter(|_| printed.is_none()).map_or(String::new(), |heading| format!("> {heading}\n"));
        let below = match (self.end, heading) {
            (None, _) => "",
            (_, None) => "\n",
            _ => "\n\n",
        };
        above + &text[printed.unwrap_or(0)..] + below
    }
}

/// Prints `text` at once, and says whether anyone still reads: `head` stops early.
pub fn print(text: &str) -> Result<bool> {
    match write!(io::stdout(), "{text}").and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        other => Ok(other.map(|()| true)?),
    }
}
