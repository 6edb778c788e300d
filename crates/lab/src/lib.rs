//! A simulated Intel host with VMX and a PMU: Bochs with our patches, booting Linux with or
//! without ours. `docs/lab.md` is the manual.
//!
//! ```no_run
//! use tallyvm_lab::{HostKind, Lab, Run};
//!
//! let mut run = Run::new(["perf", "stat", "true"]);
//! run.host = HostKind::Mediated;
//! let outcome = Lab::from_env()?.run(&run, &mut std::io::stdout(), &mut std::io::stderr())?;
//! assert_eq!(outcome.code, 0);
//! # anyhow::Ok(())
//! ```

mod bochs;
mod cache;
mod check_series;
mod console;
mod debian;
mod debug_tests;
mod host;
mod initramfs;
mod kernel;
mod packages;
mod profile;
mod programs;
mod pvh;
mod run;
mod selftests;
mod series;
mod session;
mod simulator;
mod sources;
mod tool;
mod web;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::ValueEnum;

pub use crate::cache::{Cache, Key};
pub use crate::host::{Cpu, HostKind, NO_THROTTLING};
pub use crate::kernel::{Kernel, Variant};
pub use crate::programs::Programs;
pub use crate::run::Run;
pub use crate::selftests::Sweep;
pub use crate::session::{DeadlinePassed, Outcome};

/// Where the lab keeps its builds and finds its sources.
#[derive(Debug, Clone, Default, clap::Args)]
#[command(next_help_heading = "Cache and sources")]
#[non_exhaustive]
pub struct Settings {
    /// Where to keep downloads, builds and logs [default: tallyvm-lab in the user's cache directory]
    #[arg(long, global = true, env = "TALLYVM_LAB_CACHE", value_name = "DIR")]
    pub cache: Option<PathBuf>,
    /// A tar archive of Linux 7.3 to use in place of Debian's
    #[arg(
        long,
        global = true,
        env = "TALLYVM_LAB_LINUX_ARCHIVE",
        value_name = "FILE"
    )]
    pub linux_archive: Option<PathBuf>,
    /// A tar archive of Bochs 3.0 to use in place of Debian's
    #[arg(
        long,
        global = true,
        env = "TALLYVM_LAB_BOCHS_ARCHIVE",
        value_name = "FILE"
    )]
    pub bochs_archive: Option<PathBuf>,
    /// Boot the debug host in place of the patched, switchable and modules hosts
    #[arg(long, global = true, env = "TALLYVM_LAB_DEBUG", hide = true)]
    #[arg(value_parser = clap::builder::FalseyValueParser::new())]
    pub debug: bool,
}

impl Settings {
    /// The variables that give another process, in any directory, the same cache and sources.
    fn environment(&self) -> Result<Vec<(&'static str, PathBuf)>> {
        let paths = [
            ("TALLYVM_LAB_CACHE", &self.cache),
            ("TALLYVM_LAB_LINUX_ARCHIVE", &self.linux_archive),
            ("TALLYVM_LAB_BOCHS_ARCHIVE", &self.bochs_archive),
        ];
        paths
            .into_iter()
            .filter_map(|(name, path)| Some((name, path.as_ref()?)))
            .map(|(name, path)| Ok((name, std::path::absolute(path)?)))
            .collect()
    }
}

/// The lab. Each method gets and builds what it needs, with progress on standard error.
#[derive(Debug)]
pub struct Lab {
    cache: Cache,
    settings: Settings,
}

impl Lab {
    /// Opens the lab with the given settings.
    pub fn new(settings: Settings) -> Result<Self> {
        let default = || Some(dirs::cache_dir()?.join("tallyvm-lab"));
        let root = settings.cache.clone().or_else(default);
        let root =
            root.context("there is no home directory for the cache; set TALLYVM_LAB_CACHE")?;
        let cache = Cache::open(&root)?;
        Ok(Self { cache, settings })
    }

    /// Opens the lab with the settings in the environment.
    pub fn from_env() -> Result<Self> {
        use clap::{Args, Command, FromArgMatches};
        let matches = Settings::augment_args(Command::new("lab")).try_get_matches_from(["lab"])?;
        Self::new(Settings::from_arg_matches(&matches)?)
    }

    /// Whether the debug host stands in for `host`.
    pub fn debugs(&self, host: HostKind) -> bool {
        self.settings.debug && host.kernel() != Variant::Stock
    }

    /// The cache, for building other things once.
    pub fn cache(&self) -> &Cache {
        &self.cache
    }

    /// Builds everything that a run on any host but the debug host needs.
    pub fn build_all(&self) -> Result<()> {
        packages::require(
            &self.cache,
            &[packages::BUILD, packages::RUN, packages::QEMU].concat(),
        )?;
        self.bochs()?;
        self.programs()?;
        self.selftests()?;
        let hosts = HostKind::value_variants().iter();
        for host in hosts.filter(|host| **host != HostKind::Debug) {
            self.kernel(host.kernel())?;
        }
        Ok(())
    }
}

/// The checkout that this crate was built from.
fn checkout() -> &'static Path {
    let mut ancestors = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors();
    ancestors.nth(2).expect("this crate is crates/lab")
}
