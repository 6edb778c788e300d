//! Reads and changes the devices of a running machine.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::machine::Vm;
use crate::config::{Balloon, Drive, RateLimit};
use crate::devices::virtio::VirtioCore;
use crate::devices::virtio::balloon::{self, BalloonDevice, BalloonStatistics};
use crate::devices::virtio::block::{self, Disk, DriveHandle, DriveStatistics};
use crate::devices::virtio::entropy::{self, EntropyDevice, EntropyStatistics};
use crate::devices::virtio::net::{self, InterfaceStatistics, Net};
use crate::devices::virtio::vsock::{self, VsockDevice, VsockStatistics};
use crate::error::{Context, Error, Result};
use crate::sys::lock;

const DISK_PATIENCE: Duration = Duration::from_secs(10);

/// Disks and network interfaces, by their IDs.
impl Vm {
    /// Has a drive use the file at `path`, and tells the guest its size. Give the same path again
    /// after resizing a file; before changing to another, have the guest unmount the disk.
    ///
    /// The drive keeps the old file if the new one cannot be opened, or if the old one holds up a
    /// request of the guest's for ten seconds. Otherwise a [`Writeback`](crate::Cache::Writeback)
    /// drive's old file is synced. [`stop_and_sync`](Self::stop_and_sync) tells if that has failed.
    pub fn update_drive_path(&self, id: &str, path: impl AsRef<Path>) -> Result<()> {
        let drive = self.drive(id)?;
        let old = lock(&self.machine).drive(id)?.clone();
        let disk = Disk::open(path.as_ref(), old.read_only)?;
        if !block::replace_disk(&drive.core, disk, DISK_PATIENCE) {
            return Err(block::stalled(DISK_PATIENCE)).file_context("replace the disk", &old.path);
        }
        lock(&self.machine).drive(id)?.path = path.as_ref().into();
        log::debug!("the drive {id:?} now uses {:?}", path.as_ref());
        Ok(())
    }

    /// As [`stop`](Self::stop), and waits up to `timeout` until the drives are done.
    ///
    /// However a machine ends, each [`Writeback`](crate::Cache::Writeback) drive syncs what the
    /// guest has not flushed, and dropping the machine waits for that without a limit. This call
    /// names a disk that has failed to sync, or that has stalled. To get away from one that has
    /// stalled, [`forget`](std::mem::forget) the machine instead of dropping it.
    pub fn stop_and_sync(&self, timeout: Duration) -> Result<()> {
        self.stop();
        let start = Instant::now();
        let mut outcome = Ok(());
        for Drive { id, path, .. } in self.machine().drives {
            let closed = self
                .drive(&id)?
                .shared
                .wait_until_closed(timeout.saturating_sub(start.elapsed()));
            let stalled = || Err(block::stalled(timeout)).file_context("sync the disk", &path);
            outcome = outcome.and(closed.unwrap_or_else(stalled));
        }
        outcome
    }

    /// Changes a drive's rate limit. Each bucket in `limit` replaces the drive's, and starts full.
    /// A bucket that is `None` stays as it is, and one with a zero size or time removes that limit.
    pub fn update_drive_limit(&self, id: &str, limit: RateLimit) -> Result<()> {
        let drive = self.drive(id)?;
        drive.shared.update_limit(limit);
        drive.core.wake();
        lock(&self.machine).drive(id)?.limit.update(limit);
        Ok(())
    }

    /// Changes an interface's limits, by the rules of [`update_drive_limit`](Self::update_drive_limit).
    pub fn update_interface_limits(
        &self,
        id: &str,
        receive: RateLimit,
        transmit: RateLimit,
    ) -> Result<()> {
        self.interface(id)?
            .update(|net| net.update_limits(receive, transmit));
        let mut machine = lock(&self.machine);
        let interface = machine.interface(id)?;
        interface.receive_limit.update(receive);
        interface.transmit_limit.update(transmit);
        Ok(())
    }

    /// What a drive has done so far. It stays readable while its disk stalls, and after the machine
    /// has ended.
    pub fn drive_statistics(&self, id: &str) -> Result<DriveStatistics> {
        Ok(*self.drive(id)?.shared.statistics())
    }

    /// What an interface has carried so far. It stays readable after the machine has ended.
    pub fn interface_statistics(&self, id: &str) -> Result<InterfaceStatistics> {
        Ok(self.interface(id)?.inspect(Net::statistics))
    }

    fn drive(&self, id: &str) -> Result<&DriveHandle> {
        self.devices.get(&block::name(id)).ok_or_else(|| {
            let machine = lock(&self.machine);
            let ids = Vec::from_iter(machine.drives.iter().map(|it| &it.id));
            no_device("drive", id, ids)
        })
    }

    fn interface(&self, id: &str) -> Result<&Arc<VirtioCore<Net>>> {
        self.devices.get(&net::name(id)).ok_or_else(|| {
            let machine = lock(&self.machine);
            let ids = Vec::from_iter(machine.interfaces.iter().map(|it| &it.id));
            no_device("network interface", id, ids)
        })
    }
}

fn no_device(kind: &str, id: &str, mut ids: Vec<&String>) -> Error {
    ids.sort();
    Error::no_device(kind, id, &ids)
}

/// Each of these fails if the machine lacks the device.
impl Vm {
    /// The balloon's settings, with the changes made since the start.
    pub fn balloon(&self) -> Result<Balloon> {
        Ok(self.balloon_device()?.inspect(BalloonDevice::settings))
    }

    /// Asks the guest to give up this much of its memory in all, and does not wait for it to.
    pub fn resize_balloon(&self, target_mib: u32) -> Result<()> {
        self.update_balloon(|balloon| balloon.resize(target_mib))
    }

    /// The balloon's size, and the guest's latest memory statistics if the balloon collects them.
    pub fn balloon_statistics(&self) -> Result<BalloonStatistics> {
        self.balloon_device()?.inspect(BalloonDevice::statistics)
    }

    /// Asks the guest for its memory statistics now, and then at this interval. Statistics cannot
    /// be
    /// switched on or off this way.
    pub fn set_balloon_interval(&self, interval: Duration) -> Result<()> {
        self.update_balloon(|balloon| balloon.set_statistics_interval(interval))
    }

    /// What vsock has carried so far.
    pub fn vsock_statistics(&self) -> Result<VsockStatistics> {
        let vsock = self.device::<VsockDevice>(vsock::NAME, "vsock device")?;
        Ok(vsock.inspect(VsockDevice::statistics))
    }

    /// What the entropy device has given so far.
    pub fn entropy_statistics(&self) -> Result<EntropyStatistics> {
        let entropy = self.device::<EntropyDevice>(entropy::NAME, "entropy device")?;
        Ok(entropy.inspect(|entropy| entropy.statistics))
    }

    fn update_balloon(&self, change: impl FnOnce(&mut BalloonDevice) -> Result<()>) -> Result<()> {
        self.balloon_device()?.update(|balloon| {
            change(balloon)?;
            lock(&self.machine).balloon = Some(balloon.settings());
            Ok(())
        })
    }

    fn balloon_device(&self) -> Result<&Arc<VirtioCore<BalloonDevice>>> {
        self.device(balloon::NAME, "balloon")
    }

    fn device<D: 'static>(&self, name: &str, kind: &str) -> Result<&Arc<VirtioCore<D>>> {
        let absent = || Error::Config(format!("this VM has no {kind}; configure one before boot"));
        self.devices.get(name).ok_or_else(absent)
    }
}
