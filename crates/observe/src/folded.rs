//! A report's samples as folded stacks.

use std::collections::BTreeMap;

use crate::report::Report;

impl Report {
    /// Returns the samples in the folded format that flame graph tools read, a stack on each line.
    /// A stack has a process, `[user]` or `[kernel]`, and in the kernel a function if that is known.
    /// Idle samples are left out.
    pub fn folded_stacks(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for process in &self.processes {
            let name = frame(process.name.as_deref().unwrap_or("unnamed"));
            let owner = format!("{name} ({})", process.id);
            add(&mut lines, &format!("{owner};[user]"), process.user_samples);
            let functions = &process.kernel_functions;
            add_kernel(&mut lines, &owner, process.kernel_samples, functions);
        }
        let functions = &self.other_functions;
        add_kernel(&mut lines, "[no process]", self.other_samples, functions);
        lines
    }
}

fn add_kernel(lines: &mut Vec<String>, owner: &str, all: u64, functions: &BTreeMap<String, u64>) {
    let mut unnamed = all;
    for (function, &count) in functions {
        add(
            lines,
            &format!("{owner};[kernel];{}", frame(function)),
            count,
        );
        unnamed = unnamed.saturating_sub(count);
    }
    add(lines, &format!("{owner};[kernel]"), unnamed);
}

fn add(lines: &mut Vec<String>, stack: &str, count: u64) {
    if count > 0 {
        lines.push(format!("{stack} {count}"));
    }
}

/// These would start another frame, a count or a comment.
fn frame(name: &str) -> String {
    name.replace(|it: char| it == ';' || it == '#' || it.is_whitespace(), "_")
}
