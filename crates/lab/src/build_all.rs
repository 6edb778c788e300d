//! `cargo lab build`.

use anyhow::Result;
use clap::ValueEnum;

use crate::{HostKind, Lab, packages};

impl Lab {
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
