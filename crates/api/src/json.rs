//! Reads JSON, and says where it is wrong.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use crate::Fault;

/// Firecracker's own keys go five deep.
pub const MAX_DEPTH: usize = 32;

pub type Members<'a> = BTreeMap<String, &'a RawValue>;

/// Takes UTF-8, and what Windows saves as "UTF-8 with BOM" or "Unicode".
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, Fault> {
    const MESSAGE: &str = "not valid Unicode; save it as UTF-8";
    if let Some((units, [])) = bytes.strip_prefix(b"\xff\xfe").map(<[u8]>::as_chunks) {
        let units = Vec::from_iter(units.iter().copied().map(u16::from_le_bytes));
        return (String::from_utf16(&units).map(Cow::from)).map_err(|_| Fault::new(MESSAGE));
    }
    match str::from_utf8(bytes) {
        Ok(text) => Ok(text.trim_start_matches('\u{feff}').into()),
        Err(error) => Err(Fault::new(MESSAGE).on_line(line_at(bytes, error.valid_up_to()))),
    }
}

pub fn parse<T: DeserializeOwned>(text: &str) -> Result<T, Fault> {
    check_depth(text)?;
    let mut deserializer = serde_json::Deserializer::from_str(text);
    let value = serde_path_to_error::deserialize(&mut deserializer).map_err(|error| {
        let key = error.path().to_string();
        // A syntax error leaves a last step unknown, and the root is a dot.
        explain(error.inner()).at(key.trim_end_matches(['?', '.']))
    })?;
    deserializer.end().map_err(|error| explain(&error))?;
    Ok(value)
}

fn explain(error: &serde_json::Error) -> Fault {
    let text = error.to_string();
    let message = (text.rsplit_once(" at line ")).map_or(&*text, |(message, _)| message);
    let fault = match error.is_data() {
        true => Fault::new(message),
        false => Fault::new(format_args!(
            "not valid JSON at column {}: {message}",
            error.column()
        )),
    };
    fault.on_line(error.line())
}

/// serde_json has a limit too, but not for the values that it skips.
fn check_depth(text: &str) -> Result<(), Fault> {
    let (mut depth, mut is_in_string) = (0_usize, false);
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
