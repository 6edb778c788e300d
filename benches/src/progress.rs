//! Progress on standard error: a bar on a terminal, and otherwise a line for each step.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// How a runner on a simulated host announces a step to the one that started it.
pub const STEP_PREFIX: &str = "step: ";

/// The progress of a run. The bar goes when this is dropped.
#[derive(Debug)]
pub struct Progress(ProgressBar);

impl Progress {
    /// For a run of that many steps.
    pub fn new(steps: usize) -> Self {
        let style = ProgressStyle::with_template("{elapsed_precise} {bar:30} {pos}/{len} {msg}");
        let bar = ProgressBar::new(steps as u64).with_style(style.expect("the template is valid"));
        Self(bar.with_finish(ProgressFinish::AndClear))
    }

    /// The next step starts.
    pub fn starting(&self, step: &str) {
        self.0.set_message(step.to_owned());
        self.0.inc(1);
        self.0.enable_steady_tick(Duration::from_secs(1));
        if self.0.is_hidden() {
            let steps = self.0.length().unwrap_or_default();
            eprintln!("bench: [{}/{steps}] {step}", self.0.position());
        }
    }

    /// Writes a line above the bar.
    pub fn say(&self, line: &str) {
        self.0.suspend(|| eprintln!("{line}"));
    }
}
