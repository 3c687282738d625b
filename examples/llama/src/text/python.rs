//! A template's values as Python prints them.

use minijinja::{
    Error, ErrorKind, Value,
    value::{Kwargs, ValueKind},
};

/// The deepest nesting of lists and dicts.
const MAX_DEPTH: usize = 100;

pub(super) fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}

/// Python's `str`, which puts the strings within a list or a dict in single quotes.
pub(super) fn str(value: &Value) -> Result<String, Error> {
    if value.as_object().is_none() {
        return Ok(value.to_string());
    }
    Style { is_json: false, indent: None, comma: ", ".into(), colon: ": ".into(), sort_keys: false }
        .dump(value, 0)
}

/// Python's `json.dumps`, which has spaces after separators and does not escape HTML.
pub(super) fn dumps(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<usize> = options.get("indent")?;
    let [comma, colon] = match options.get::<Option<Vec<String>>>("separators")? {
        Some(pair) => pair.try_into().map_err(|_| invalid("`separators` must be two strings".into()))?,
        None => [if indent.is_some() { "," } else { ", " }.into(), ": ".into()],
    };
    let flag = |name| options.get::<Option<bool>>(name).map(Option::unwrap_or_default);
    let (sort_keys, is_ascii) = (flag("sort_keys")?, flag("ensure_ascii")?);
    options.assert_all_used()?;
    let json = Style { is_json: true, indent, comma, colon, sort_keys }.dump(value, 0)?;
    if !is_ascii {
        return Ok(json);
    }
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ ..0x7f) => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    Ok(json.encode_utf16().map(escape).collect())
}

/// Python's `repr` of a string.
fn quoted(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let escape = |letter: char| match letter {
        '\\' | '\n' | '\r' | '\t' => letter.escape_default().to_string(),
        _ if letter == quote => format!("\\{quote}"),
        _ if letter == ' ' || !letter.is_control() && !letter.is_whitespace() => letter.to_string(),
        ..='\u{ff}' => format!("\\x{:02x}", u32::from(letter)),
        _ => format!("\\u{:04x}", u32::from(letter)),
    };
    format!("{quote}{}{quote}", text.chars().map(escape).collect::<String>())
}

struct Style {
    is_json: bool,
    indent: Option<usize>,
    comma: String,
    colon: String,
    sort_keys: bool,
}

impl Style {
    fn dump(&self, value: &Value, depth: usize) -> Result<String, Error> {
        if depth > MAX_DEPTH {
            return Err(invalid(format!("a value is nested deeper than the limit of {MAX_DEPTH}")));
        }
        let (items, [open, close]): (Result<Vec<_>, _>, _) = match value.kind() {
            ValueKind::Seq | ValueKind::Iterable => {
                (value.try_iter()?.map(|item| self.dump(&item, depth + 1)).collect(), ['[', ']'])
            }
            ValueKind::Map => {
                let mut keys: Vec<_> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                let entry = |key: &Value| {
                    let item = self.dump(&value.get_item(key)?, depth + 1)?;
                    let key = if self.is_json { key.to_string().into() } else { key.clone() };
                    Ok(self.dump(&key, depth + 1)? + &self.colon + &item)
                };
                (keys.iter().map(entry).collect(), ['{', '}'])
            }
            _ if self.is_json => {
                return serde_json::to_string(value).map_err(|error| invalid(error.to_string()));
            }
            _ => return Ok(value.as_str().map_or_else(|| value.to_string(), quoted)),
        };
        let items = items?;
        let line = |depth: usize| match self.indent.filter(|_| !items.is_empty()) {
            Some(indent) => format!("\n{}", " ".repeat(indent.saturating_mul(depth))),
            None => String::new(),
        };
        let (inner, outer) = (line(depth + 1), line(depth));
        Ok(format!("{open}{inner}{}{outer}{close}", items.join(&format!("{}{inner}", self.comma))))
    }
}
