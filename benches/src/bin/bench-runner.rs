//! The command line of `cargo bench`.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use tallyvm_bench::benchmarks::{self, Step};
use tallyvm_bench::mode::Mode;
use tallyvm_bench::progress::{Progress, STEP_PREFIX};
use tallyvm_bench::report::{Report, printable};
use tallyvm_bench::results::{self, Outcome, Results};
use tallyvm_bench::{beside, host, lab, native, test_suite};

/// Measures what a guest's PMU costs in each mode: natively on a fit Intel host, else in the lab.
#[derive(Parser)]
#[command(bin_name = "cargo bench --")]
struct Arguments {
    /// Run only the benchmarks whose names contain one of these
    filters: Vec<String>,
    /// Run only in these modes
    #[arg(long = "mode", value_name = "MODE", value_delimiter = ',')]
    modes: Vec<Mode>,
    /// List the benchmarks and their modes, and run none
    #[arg(long)]
    list: bool,
    /// Measure this machine, or fail if it is not fit
    #[arg(long)]
    native: bool,
    /// Use the lab, even on a fit machine
    #[arg(long, conflicts_with_all = ["native", "cpu"])]
    lab: bool,
    /// The CPU to measure on; implies --native [default: the last]
    #[arg(long, value_name = "N")]
    cpu: Option<usize>,
    /// Run the tests first, and put their outcome in the same file
    #[arg(long, conflicts_with = "list")]
    with_tests: bool,
    /// Measure nothing, and report on these result files of one machine together
    #[arg(long, value_name = "FILE", num_args = 1..)]
    #[arg(conflicts_with_all = ["filters", "modes", "list", "native", "lab", "cpu", "with_tests"])]
    merge: Vec<PathBuf>,
    /// The JSON file to write, with the page beside it [default: target/bench/DATE.json]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Run nothing else, and compare tallyvm with this binary of Firecracker in the lab
    #[arg(long, value_name = "PATH")]
    #[arg(conflicts_with_all = ["filters", "modes", "list", "native", "cpu", "with_tests", "merge", "out"])]
    firecracker: Option<PathBuf>,
    /// Where the default for --out is
    #[arg(long, hide = true, default_value = ".")]
    directory: PathBuf,
    /// Be the runner on one of the lab's hosts: take exact names, and print only JSON
    #[arg(long, alias = "errand", hide = true)]
    inner: bool,
}

impl Arguments {
    fn steps(&self) -> Result<Vec<Step>> {
        let matches = |name: &str, filter: &String| {
            if self.inner {
                name == filter
            } else {
                name.contains(filter)
            }
        };
        for filter in &self.filters {
            ensure!(
                benchmarks::ALL.iter().any(|it| matches(it.name, filter)),
                "no benchmark's name contains {filter:?}; --list shows them"
            );
        }
        let is_wanted = |(benchmark, mode): &Step| {
            (self.filters.is_empty() || self.filters.iter().any(|it| matches(benchmark.name, it)))
                && (self.modes.is_empty() || self.modes.contains(mode))
        };
        let steps = Vec::from_iter(benchmarks::steps().filter(is_wanted));
        ensure!(
            !steps.is_empty(),
            "those benchmarks do not apply to those modes; --list shows which do"
        );
        Ok(steps)
    }

    fn measure(&self, steps: &[Step]) -> Result<Results> {
        let is_native = self.native || self.cpu.is_some() || (!self.lab && is_fit());
        if is_native {
            // A refusal should not wait for the tests.
            host::check_fitness().context("this machine cannot run the benchmarks natively")?;
        }
        let tests = self.with_tests.then(test_suite::run).transpose()?;
        let progress = Progress::new(steps.len());
        let mut results = if is_native {
            native::run(steps, self.cpu, &|step| progress.starting(step))?
        } else {
            lab::run(steps, &progress)?
        };
        results.boots[0].tests = tests;
        Ok(results)
    }

    /// Makes room for the files first, so that a long run is not lost to a bad path.
    fn destination(&self) -> Result<PathBuf> {
        let dated = || {
            self.directory
                .join(results::now().replace(':', "") + ".json")
        };
        let path = self.out.clone().unwrap_or_else(dated);
        ensure!(
            path.extension().is_some_and(|end| end == "json") && !path.is_dir(),
            "--out must name a file that ends in .json"
        );
        let directory = Path::new(".").join(path.parent().unwrap_or(Path::new("")));
        fs::create_dir_all(&directory)
            .and_then(|()| tempfile::tempfile_in(&directory))
            .with_context(|| format!("cannot write {}; choose another --out", path.display()))?;
        Ok(path)
    }
}

fn is_fit() -> bool {
    let fitness = host::check_fitness();
    if let Err(reason) = &fitness {
        eprintln!("bench: using the lab, because this machine is not fit: {reason:#}");
    }
    fitness.is_ok()
}

fn list(steps: &[Step]) -> String {
    let entry = |steps: &[Step]| {
        let modes = Vec::from_iter(steps.iter().map(|(_, mode)| mode.to_string()));
        let name = steps[0].0.name;
        let title = steps[0].0.title;
        format!("{name:12}{title}\n{:12}{}\n", "", modes.join(", "))
    };
    steps
        .chunk_by(|a, b| a.0.name == b.0.name)
        .map(entry)
        .collect()
}

fn merge(first: &Path, others: &[PathBuf]) -> Result<Results> {
    others
        .iter()
        .try_fold(Results::read(first)?, |merged, path| {
            let merged = merged.merge(Results::read(path)?);
            merged.with_context(|| format!("cannot merge {}", path.display()))
        })
}

fn print(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

fn run(arguments: &Arguments) -> Result<()> {
    if let Some(firecracker) = &arguments.firecracker {
        return print(&if arguments.inner {
            beside::run_inner(firecracker)?
        } else {
            beside::run(firecracker)?
        });
    }
    let steps = arguments.steps()?;
    if arguments.list {
        return print(&list(&steps));
    }
    if arguments.inner {
        let results = native::run(&steps, None, &|step| eprintln!("{STEP_PREFIX}{step}"))?;
        return print(&serde_json::to_string(&results)?);
    }
    let json = arguments.destination()?;
    let page = json.with_extension("html");
    let write = |path: &Path, content: String| {
        fs::write(path, content).with_context(|| format!("cannot write {}", path.display()))
    };
    let results = match arguments.merge.split_first() {
        Some((first, others)) => merge(first, others)?,
        None => arguments.measure(&steps)?,
    };
    write(&json, results.to_json())?;
    let report = Report::of(&results);
    write(&page, report.page()?)?;
    print(&report.text())?;
    eprintln!("bench: wrote {} and {}", json.display(), page.display());

    let mut outcomes = results.measurements().map(|(_, it)| &it.outcome);
    let mut tests = results.boots.iter().flat_map(|boot| &boot.tests);
    let has_failure =
        outcomes.any(|it| matches!(it, Outcome::Failed(_))) || tests.any(|it| !it.passed);
    ensure!(
        !has_failure || !arguments.merge.is_empty(),
        "some measurements or tests failed, as the report says"
    );
    Ok(())
}

fn main() -> ExitCode {
    match run(&Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("bench: {}", printable(&format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}
