//! Firecracker's command line.

use std::env;
use std::mem::ManuallyDrop;
use std::path::PathBuf;

use clap::{CommandFactory, FromArgMatches, Parser};
use tallyvm_api::log::Level;
use tallyvm_api::model::{Logger, MetricsOutput};
use tallyvm_api::{At, Fault, Setting, Unsupported};

/// Run in place of Firecracker: serve its API, or boot from its config file
#[derive(Parser)]
#[command(name = "tallyvm")]
#[group(skip)]
pub struct Flags {
    /// Where to create the API's socket
    #[arg(long, value_name = "PATH", default_value = "/run/firecracker.socket")]
    pub api_sock: PathBuf,
    /// Boot the VM that this JSON file describes
    #[arg(long, value_name = "PATH")]
    pub config_file: Option<PathBuf>,
    /// Do not create the API's socket
    #[arg(long, requires = "config_file")]
    pub no_api: bool,
    /// The VM's name in the log, the metrics and the API
    #[arg(long, default_value = "anonymous-instance", value_parser = instance_id)]
    #[arg(allow_hyphen_values = true)]
    pub id: String,
    /// Run without the sandbox's seccomp filters
    #[arg(long)]
    pub no_seccomp: bool,
    /// Log to this file or FIFO, in place of standard output
    #[arg(long, value_name = "PATH")]
    log_path: Option<PathBuf>,
    /// The log level: Off, Error, Warning, Info, Debug or Trace [default: Info]
    #[arg(long)]
    level: Option<Level>,
    /// Log only the modules whose names start with this prefix
    #[arg(long, value_name = "PREFIX")]
    module: Option<String>,
    /// Put the level in each line of the log
    #[arg(long)]
    show_level: bool,
    /// Put the source file and line in each line of the log
    #[arg(long)]
    show_log_origin: bool,
    /// Write metrics to this file or FIFO
    #[arg(long, value_name = "PATH")]
    metrics_path: Option<PathBuf>,
    /// Log the time at which the guest says that it has booted
    #[arg(long)]
    pub boot_timer: bool,
    /// The largest request body that the API accepts
    #[arg(long, value_name = "BYTES", default_value = "51200")]
    pub http_api_max_payload_size: usize,
    /// The monotonic time at which the jailer started. The jailer sets this, for the metrics
    #[arg(long, value_name = "N")]
    pub start_time_us: Option<u64>,
    /// The CPU time that this process has used so far. The jailer sets this, for the metrics
    #[arg(long, value_name = "N")]
    pub start_time_cpu_us: Option<u64>,
    /// The CPU time that the jailer has used. The jailer sets this, for the metrics
    #[arg(long, value_name = "N")]
    pub parent_cpu_time_us: Option<u64>,
    /// Print the version of Firecracker's interface, and tallyvm's
    #[arg(long)]
    pub version: bool,
    /// Print the version of the snapshots that this release writes
    #[arg(long)]
    pub snapshot_version: bool,
    /// Check a snapshot's state file, and print its version
    #[arg(long, value_name = "PATH")]
    pub describe_snapshot: Option<PathBuf>,

    // These exist to be refused by name.
    #[arg(long, hide = true)]
    enable_pci: bool,
    #[arg(long, hide = true)]
    metadata: Option<PathBuf>,
    #[arg(long, hide = true)]
    mmds_size_limit: Option<String>,
    #[arg(long, hide = true)]
    seccomp_filter: Option<PathBuf>,
}

impl Flags {
    /// As `try_parse`, but the parser is never freed, which would hold up the API's socket.
    pub fn of_this_process() -> Result<Self, clap::Error> {
        let mut parser = ManuallyDrop::new(Self::command());
        let matches = parser.try_get_matches_from_mut(env::args_os())?;
        Self::from_arg_matches_mut(&mut ManuallyDrop::new(matches))
    }

    pub fn reject_unsupported(&self) -> Result<(), Fault> {
        let refuse = |is_given, flag, unsupported: Unsupported| {
            if is_given {
                Err(unsupported).at(flag)
            } else {
                Ok(())
            }
        };
        refuse(self.enable_pci, "--enable-pci", Unsupported::Pci)?;
        refuse(self.metadata.is_some(), "--metadata", Unsupported::Mmds)?;
        let limits_mmds = self.mmds_size_limit.is_some();
        refuse(limits_mmds, "--mmds-size-limit", Unsupported::Mmds)?;
        let has_filter = self.seccomp_filter.is_some();
        refuse(has_filter, "--seccomp-filter", Unsupported::SeccompFilter)
    }

    /// The flags that do what requests can.
    pub fn settings(&self) -> impl Iterator<Item = Setting> {
        let logger = Logger {
            log_path: self.log_path.clone(),
            level: self.level,
            show_level: Some(self.show_level),
            show_log_origin: Some(self.show_log_origin),
            module: self.module.clone(),
        };
        let metrics = self.metrics_path.clone().map(|metrics_path| {
            Setting::Metrics(MetricsOutput {
                metrics_path,
                ..MetricsOutput::default()
            })
        });
        [Setting::Logger(logger)].into_iter().chain(metrics)
    }
}

fn instance_id(text: &str) -> Result<String, &'static str> {
    let is_plain = text.chars().all(|c| c == '-' || c.is_alphanumeric());
    (is_plain && (1..=64).contains(&text.len()))
        .then(|| text.into())
        .ok_or("expected 1 to 64 letters, digits and hyphens")
}
