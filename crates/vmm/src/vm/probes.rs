//! The checks of a device's settings that try its side on the host.

use std::fs;

use crate::config::{Drive, Interface, Vsock};
use crate::devices::virtio::block::Disk;
use crate::devices::virtio::net::Tap;
use crate::devices::virtio::vsock::VsockDevice;
use crate::error::{Context, Result};

impl Drive {
    /// Checks the settings, and that the file can be opened, as building a configuration will.
    pub fn check(&self) -> Result<()> {
        self.check_values()?;
        Disk::open(&self.path, self.read_only).map(drop)
    }
}

impl Interface {
    /// Checks the settings, and that this process can attach to the tap. It detaches again.
    pub fn probe(&self) -> Result<()> {
        self.check()?;
        Tap::open(&self.tap).map(drop)
    }
}

impl Vsock {
    /// Checks the values, and that this process can listen at the path. It does not keep listening.
    pub fn probe(&self) -> Result<()> {
        self.check()?;
        VsockDevice::new(Some(self), false)?;
        fs::remove_file(&self.uds_path).file_context("remove the socket", &self.uds_path)
    }
}
