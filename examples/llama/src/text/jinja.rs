//! `minijinja`, set up to give the text that Jinja2 gives in transformers.

use std::{collections::BTreeMap, fmt::Write};

use chrono::{Local, NaiveDateTime};
use minijinja::{
    Environment, Error, State, Value,
    value::{ValueKind, from_args},
};

use super::python::{self, invalid};

/// An engine that knows the special `tokens` by their names.
pub(super) fn environment(tokens: BTreeMap<String, String>) -> Environment<'static> {
    let mut engine = Environment::new();
    engine.set_trim_blocks(true);
    engine.set_lstrip_blocks(true);
    // An error must say where it is, for `add_template`.
    engine.set_debug(true);
    engine.set_unknown_method_callback(method);
    engine.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
    let now = Local::now().naive_local();
    engine.add_function("strftime_now", move |format: &str| strftime(now, format));
    engine.set_formatter(|out, _, value| Ok(out.write_str(&python::str(value)?)?));
    engine.add_filter("string", python::str);
    engine.add_filter("tojson", python::dumps);
    engine.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    engine.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Seq | ValueKind::String | ValueKind::Map | ValueKind::Undefined)
            || value.kind() == ValueKind::Iterable && value.len().is_some()
    });
    for (name, token) in tokens {
        engine.add_global(name, token);
    }
    engine
}

/// Compiles a template. Jinja2 reads CRLF and CR as LF, within string literals too.
pub(super) fn add_template(engine: &mut Environment, name: &str, source: &str) -> Result<(), Error> {
    let mut source = source.replace("\r\n", "\n").replace('\r', "\n");
    loop {
        let Err(error) = engine.add_template_owned(name.to_string(), source.clone()) else { return Ok(()) };
        // `{% generation %}` marks text for training, and is otherwise a scope like `{% with %}`. The parser finds
        // each such tag, so the same words in a string or a comment stay.
        let is_unknown = error.detail().is_some_and(|detail| detail.starts_with("unknown statement"));
        match error.range().filter(|_| is_unknown).and_then(|range| Some((source.get(range.clone())?, range)))
        {
            Some(("generation", range)) => source.replace_range(range, "with"),
            Some(("endgeneration", range)) => source.replace_range(range, "endwith"),
            _ => return Err(error),
        }
    }
}

fn strftime(time: NaiveDateTime, format: &str) -> Result<String, Error> {
    // Python's time has microseconds and no zone.
    let spell = |part: &str| part.replace("%f", "%6f").replace("%z", "").replace("%Z", "");
    let (parts, mut text): (Vec<_>, _) = (format.split("%%").map(spell).collect(), String::new());
    write!(text, "{}", time.format(&parts.join("%%")))
        .map_err(|_| invalid(format!("`strftime_now` does not support the format `{format}`")))?;
    Ok(text)
}

/// Python's methods. Those of `pycompat` give a place in a string in bytes, where slices count characters, and take an
/// empty string for white space, letters and digits.
fn method(state: &State, value: &Value, name: &str, args: &[Value]) -> Result<Value, Error> {
    if let (Some(""), "isspace" | "isalpha" | "isalnum" | "isdigit" | "isnumeric") = (value.as_str(), name) {
        return Ok(false.into());
    }
    let (Some(text), "find" | "rfind" | "count") = (value.as_str(), name) else {
        return minijinja_contrib::pycompat::unknown_method_callback(state, value, name, args);
    };
    let (part,): (&str,) = from_args(args)?;
    let place = |at: Option<usize>| at.map_or(Value::from(-1), |at| text[..at].chars().count().into());
    Ok(match name {
        "find" => place(text.find(part)),
        "rfind" => place(text.rfind(part)),
        _ => text.matches(part).count().into(),
    })
}
