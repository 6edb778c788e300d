//! A saved report.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;
use tallyvm::{Error, Result};

use super::report::VERSION;

const MAX_SIZE: usize = 16 << 20;

/// Only `version` and `events` are needed. The rest is null if it is absent.
#[derive(Deserialize)]
pub struct Baseline {
    #[serde(rename = "version")]
    _version: u32,
    pub events: Vec<Row>,
    #[serde(default)]
    pub command: Value,
    #[serde(default)]
    pub processor: Value,
    #[serde(default)]
    pub kernel: Value,
}

#[derive(Deserialize)]
pub struct Row {
    pub event: String,
    pub mean: Option<f64>,
    #[serde(default)]
    pub estimated: Value,
}

impl Baseline {
    pub fn row(&self, event: &str) -> Option<&Row> {
        self.events.iter().find(|row| row.event == event)
    }
}

pub fn read(path: &Path) -> Result<Baseline> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_SIZE as u64 + 1).read_to_end(&mut bytes))
        .map_err(|cause| cause.to_string())
        .and_then(|_| parse(&bytes))
        .map_err(|problem| {
            Error::Config(format!(
                "cannot read the baseline {}: {problem}; make one with --save",
                path.display()
            ))
        })
}

pub fn parse(bytes: &[u8]) -> Result<Baseline, String> {
    if bytes.len() > MAX_SIZE {
        return Err(format!("it is larger than {} MiB", MAX_SIZE >> 20));
    }
    let text = tallyvm_api::decode(bytes).map_err(|fault| fault.to_string())?;
    let value: Value = serde_json::from_str(&text).map_err(|it| it.to_string())?;
    if let Some(version) = value["version"].as_u64().filter(|&it| it > VERSION.into()) {
        return Err(format!(
            "its format has version {version}, which needs a newer tallyvm"
        ));
    }
    // `--json` prints a failed run's counts too.
    if let Some(code @ 1..) = value["exit_code"].as_u64() {
        return Err(format!("it is of a run that ended with exit code {code}"));
    }
    serde_json::from_str(&text).map_err(|it| it.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORMAT_1: &str = include_str!("../../../../tests/formats/baseline-1.json");

    #[test]
    fn a_baseline_saved_on_windows_is_read_and_others_are_explained() {
        let windows = format!("\u{feff}{}", FORMAT_1.replace('\n', "\r\n"));
        assert_eq!(parse(windows.as_bytes()).unwrap().events.len(), 2);
        for (text, words) in [
            (r#"{"version": 2, "rows": 1}"#, "newer tallyvm"),
            (r#"{"version": 1}"#, "missing field `events`"),
            (r#"{"version": 1, "exit_code": 130}"#, "exit code 130"),
            (&FORMAT_1[..40], "EOF"),
            (&"[".repeat(1000), "recursion limit"),
        ] {
            let problem = parse(text.as_bytes()).err().unwrap();
            assert!(problem.contains(words), "{problem}");
        }
    }
}
