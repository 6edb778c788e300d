//! nginx and wrk, for a workload of real programs.

use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::{Lab, debian, packages};

const WRK: packages::Requirement = ("wrk", "wrk");

impl Lab {
    /// This machine's nginx, or else Debian's. That is only unpacked, since installing it would
    /// start a server.
    pub fn nginx(&self) -> Result<PathBuf> {
        which::which("nginx").or_else(|_| {
            let suite = debian::own_suite()?;
            self.download(&format!("nginx for {suite}"), |to| {
                debian::packaged_file(&self.cache, &suite, "^nginx$", "nginx", to)
            })
            .context("there is no nginx; put one on PATH")
        })
    }

    /// The HTTP load generator wrk.
    pub fn wrk(&self) -> Result<PathBuf> {
        packages::require(&self.cache, &[WRK])?;
        Ok(which::which(WRK.0)?)
    }
}
