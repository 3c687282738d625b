//! Rendering a chat template, within limits: it is a program that came with the model.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    sync::mpsc,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use kiln_hub::panics;
use minijinja::{Environment, ErrorKind, context};

use super::{
    budget::{self, Budget},
    jinja,
};

/// The size of the largest template.
const MAX_SOURCE_BYTES: usize = 256 << 10;
/// The engine recurses on a chain of operators, and the longest chain that fits a template needs this stack.
const STACK_BYTES: usize = 256 << 20;

/// The limits for one prompt: the engine's instructions, the text added to the prompt, the memory, and the time.
const MAX_STEPS: u64 = 1_000_000;
const MAX_ADDED_BYTES: usize = 1 << 20;
const MAX_MEMORY: Budget = Budget { heap: 512 << 20, stack: STACK_BYTES / 2 };
const MAX_TIME: Duration = Duration::from_secs(10);

const NAME: &str = "chat_template";

/// For each of `texts`, the chat in which the user says that and the model is about to answer. `tokens` are the special
/// tokens, by names such as `bos_token`.
pub(super) fn render(source: &str, tokens: BTreeMap<String, String>, texts: &[&str]) -> Result<Vec<String>> {
    ensure!(source.len() <= MAX_SOURCE_BYTES, "it is past the limit of {MAX_SOURCE_BYTES} bytes");
    let (source, owned): (_, Vec<_>) = (source.to_string(), texts.iter().map(ToString::to_string).collect());
    let (sender, chats) = mpsc::channel();
    // A thread of its own can be left behind when it passes a limit.
    thread::Builder::new().stack_size(STACK_BYTES).spawn(move || {
        let work = || {
            let mut engine = jinja::environment(tokens);
            engine.set_fuel(Some(MAX_STEPS));
            limited(&sender, || Ok(jinja::add_template(&mut engine, NAME, &source)?))?;
            owned.iter().try_for_each(|text| {
                let chat = limited(&sender, || render_one(&engine, text))?;
                sender.send(Ok(chat)).context("the caller has stopped waiting")
            })
        };
        work().or_else(|error| sender.send(Err(error)))
    })?;
    let next =
        |_| chats.recv_timeout(MAX_TIME).map_err(|_| anyhow!("it is past the limit of {MAX_TIME:?}"))?;
    texts.iter().map(next).collect()
}

/// Runs `call`. If it takes too much memory it never returns, and `errors` is told.
fn limited<T>(errors: &mpsc::Sender<Result<String>>, call: impl FnOnce() -> Result<T>) -> Result<T> {
    let errors = errors.clone();
    let refuse = move || {
        let Budget { heap, stack } = MAX_MEMORY;
        _ = errors.send(Err(anyhow!(
            "it is past the limit of memory: {heap} bytes allocated, or {stack} of stack"
        )));
    };
    budget::within(MAX_MEMORY, refuse, || panics::catch(call))
}

fn render_one(engine: &Environment, text: &str) -> Result<String> {
    let variables = context! {
        messages => [context! { role => "user", content => text }],
        add_generation_prompt => true,
        tools => (),
        documents => (),
    };
    let mut chat = Bounded { bytes: Vec::new(), limit: text.len() + MAX_ADDED_BYTES };
    engine.get_template(NAME)?.render_captured_to(variables, &mut chat).map_err(|error| {
        // An error in a macro is wrapped in another.
        let error = anyhow::Error::from(error);
        let mut kinds = error.chain().filter_map(|cause| cause.downcast_ref().map(minijinja::Error::kind));
        match kinds.find(|kind| [ErrorKind::OutOfFuel, ErrorKind::WriteFailure].contains(kind)) {
            Some(ErrorKind::OutOfFuel) => anyhow!("it is past the limit of {MAX_STEPS} steps"),
            Some(_) => anyhow!("it adds more than the limit of {MAX_ADDED_BYTES} bytes to the prompt"),
            None => error,
        }
    })?;
    Ok(String::from_utf8(chat.bytes)?)
}

/// Output that fails past its limit.
struct Bounded {
    bytes: Vec<u8>,
    limit: usize,
}

impl Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.bytes.len() + bytes.len() > self.limit {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
