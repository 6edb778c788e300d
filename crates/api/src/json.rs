//! Reads JSON, and says where it is wrong.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::value::RawValue;

use crate::Fault;

/// Firecracker's own keys go five deep.
pub const MAX_DEPTH: usize = 32;

pub type Members<'a> = BTreeMap<String, &'a RawValue>;

/// Decodes a file as text. It accepts UTF-8, and UTF-16 with a byte-order mark, which some Windows
/// programs write.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, Fault> {
    let refusal = || Fault::new("not text in a known encoding; save it as UTF-8");
    for unit in [u16::from_le_bytes, u16::from_be_bytes] {
        if let ([mark, pairs @ ..], []) = bytes.as_chunks()
            && unit(*mark) == 0xfeff
        {
            let units = Vec::from_iter(pairs.iter().copied().map(unit));
            let text = String::from_utf16(&units)
                .ok()
                .filter(|text| !text.contains('\0'));
            return text.map(Cow::from).ok_or_else(refusal);
        }
    }
    // JSON has no NULs, but other encodings are full of them.
    let offset = match str::from_utf8(bytes).map(|text| (text, text.find('\0'))) {
        Ok((text, None)) => return Ok(text.trim_start_matches('\u{feff}').into()),
        Ok((_, Some(offset))) => offset,
        Err(error) => error.valid_up_to(),
    };
    Err(refusal().on_line(line_at(bytes, offset)))
}

pub fn parse<T: DeserializeOwned>(text: &str) -> Result<T, Fault> {
    check_depth(text)?;
    let mut deserializer = serde_json::Deserializer::from_str(text);
    let value = serde_path_to_error::deserialize(&mut deserializer).map_err(|error| {
        let key = error.path().to_string();
        // A syntax error leaves a last step unknown, and the root is a dot.
        explain(error.inner(), text).at(key.trim_end_matches(['?', '.']))
    })?;
    deserializer.end().map_err(|error| explain(&error, text))?;
    Ok(value)
}

fn explain(error: &serde_json::Error, text: &str) -> Fault {
    let whole = error.to_string();
    let message = whole
        .rsplit_once(" at line ")
        .map_or(&*whole, |(message, _)| message);
    let is_json = || serde_json::from_str::<IgnoredAny>(text).is_ok();
    let fault = match message {
        _ if error.is_data() => Fault::new(message),
        // serde_json takes a choice of the wrong type for bad syntax.
        "expected value" if is_json() => Fault::new("invalid type: expected a string"),
        _ => Fault::new(format_args!(
            "not valid JSON at column {}: {message}",
            error.column()
        )),
    };
    fault.on_line(error.line())
}

/// serde_json has a limit too, but not for the values that it skips.
fn check_depth(text: &str) -> Result<(), Fault> {
    let mut depth = 0_usize;
    let mut is_in_string = false;
    let mut bytes = text.bytes().enumerate();
    while let Some((offset, byte)) = bytes.next() {
        match (byte, is_in_string) {
            (b'"', _) => is_in_string = !is_in_string,
            (b'\\', true) => _ = bytes.next(),
            (b'[' | b'{', false) => depth += 1,
            (b']' | b'}', false) => depth = depth.saturating_sub(1),
            _ => {}
        }
        if depth > MAX_DEPTH {
            let fault = Fault::new(format_args!("JSON may nest {MAX_DEPTH} deep at most"));
            return Err(fault.on_line(line_at(text, offset)));
        }
    }
    Ok(())
}

/// The line on which the value of `key` starts or, if it is absent, the nearest value around it.
pub fn locate(text: &str, key: &str) -> Option<usize> {
    let mut found = None;
    for step in key.split(['.', '[']) {
        match child(found.unwrap_or(text), step) {
            Some(value) => found = Some(value.get()),
            None => break,
        }
    }
    found.map(|value| line_at(text, value.as_ptr().addr() - text.as_ptr().addr()))
}

fn child<'a>(parent: &'a str, step: &str) -> Option<&'a RawValue> {
    match step.strip_suffix(']') {
        Some(index) => {
            let items: Vec<&RawValue> = serde_json::from_str(parent).ok()?;
            items.get(index.parse::<usize>().ok()?).copied()
        }
        None => serde_json::from_str::<Members>(parent).ok()?.remove(step),
    }
}

fn line_at(text: impl AsRef<[u8]>, offset: usize) -> usize {
    text.as_ref()[..offset].split(|&byte| byte == b'\n').count()
}

/// Parses the body of a request that needs one.
pub fn parse_body<T: DeserializeOwned>(body: &[u8]) -> Result<T, Fault> {
    if body.is_empty() {
        return Err(Fault::new("this request needs a JSON body"));
    }
    parse(&decode(body)?)
}
