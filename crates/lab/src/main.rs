//! `cargo lab`.

use std::io::{self, IsTerminal};
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand, ValueEnum};
use tallyvm_lab::{
    Check, Cpu, DeadlinePassed, HostKind, Lab, Packaging, Pass, Run, Settings, Sweep,
};

const TIMED_OUT: u8 = 124;
const LAB_FAILED: u8 = 125;

/// A simulated Intel host with VMX and a PMU. The manual is docs/lab.md.
#[derive(Parser)]
#[command(bin_name = "cargo lab")]
struct Arguments {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Subcommand)]
enum Action {
    /// Run a command as root on a simulated host, and return its output and exit code
    Run(Box<Run>),
    /// Get and build everything but the debug and distro kernels ahead of time
    Build {
        /// Leave out what only check-all needs
        #[arg(long)]
        ci: bool,
    },
    /// Build the small guest kernel, and install it where tallyvm finds it by itself
    InstallGuestKernel,
    /// Build Debian packages of a host's kernel with the series, and of the small guest kernel
    Package(Packaging),
    /// Run the checks that are too slow for CI
    CheckAll {
        /// The checks to run; by default, all
        #[arg(value_enum)]
        checks: Vec<Check>,
    },
    /// Check that each of kernel-patches/ passes checkpatch.pl --strict, and builds
    CheckSeries {
        /// Only run checkpatch.pl
        #[arg(long)]
        style_only: bool,
        /// Compile only from the patch with this number on, counting through all series
        #[arg(
            long,
            value_name = "N",
            default_value_t = 1,
            conflicts_with = "style_only"
        )]
        from: usize,
    },
    /// Run the guest tests with the debug host in place of each host that has the series
    DebugTests {
        /// Arguments for each test program, such as part of a test's name
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Run the guest tests with the emulator filter enforced in every VM
    FilterTests {
        /// Arguments for each test program, such as part of a test's name
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Run the tests of the series with the distro host in place of the patched one
    DistroTests {
        /// A run through the tests to make
        #[arg(long = "pass", value_enum, value_name = "PASS")]
        #[arg(default_values = ["plain", "observed"])]
        passes: Vec<Pass>,
        /// Arguments that select tests, such as part of a name, or --include-ignored
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Run the whole of Linux's KVM selftests for the PMU
    Selftests {
        /// A host to run them on; switchable has passthrough forced on
        #[arg(long = "host", value_enum, value_name = "HOST")]
        #[arg(default_values = ["emulated", "mediated", "core", "patched", "switchable"])]
        hosts: Vec<HostKind>,
        /// The processor
        #[arg(long, value_enum, default_value_t = Cpu::Skylake)]
        cpu: Cpu,
    },
}

fn main() -> ExitCode {
    let Arguments { action, settings } = Arguments::parse();
    let result = Lab::new(settings).and_then(|lab| act(&lab, action));
    ExitCode::from(result.unwrap_or_else(|error| {
        eprintln!("lab: {error:#}");
        if error.is::<DeadlinePassed>() {
            TIMED_OUT
        } else {
            LAB_FAILED
        }
    }))
}

fn act(lab: &Lab, action: Action) -> Result<u8> {
    match action {
        Action::Run(run) => {
            let outcome = lab.run(&run, &mut io::stdout(), &mut io::stderr())?;
            // A pipe or file gets the command's own bytes and no others.
            if let Some(logs) = outcome.logs.filter(|_| io::stderr().is_terminal()) {
                eprintln!("lab: the logs are in {}", logs.display());
            }
            Ok(outcome.code)
        }
        Action::CheckSeries { style_only, from } => {
            lab.check_series((!style_only).then_some(from)).map(|()| 0)
        }
        Action::DebugTests { arguments } => lab.run_debug_tests(&arguments).map(|()| 0),
        Action::FilterTests { arguments } => lab.run_filter_tests(&arguments).map(|()| 0),
        Action::DistroTests { passes, arguments } => {
            lab.run_distro_tests(&passes, &arguments).map(|()| 0)
        }
        Action::Package(request) => {
            for file in lab.package(&request)? {
                println!("{}", file.display());
            }
            Ok(0)
        }
        Action::Selftests { hosts, cpu } => {
            for host in hosts {
                lab.run_selftests(host, cpu, Sweep::Whole, &mut io::stdout())?;
            }
            Ok(0)
        }
        Action::Build { ci: true } => lab.build_for_ci().map(|()| 0),
        Action::Build { ci: false } => lab.build_all().map(|()| 0),
        Action::InstallGuestKernel => {
            eprintln!("lab: installed {}", lab.install_guest_kernel()?.display());
            Ok(0)
        }
        Action::CheckAll { checks } if checks.is_empty() => {
            lab.check_all(Check::value_variants()).map(|()| 0)
        }
        Action::CheckAll { checks } => lab.check_all(&checks).map(|()| 0),
    }
}
