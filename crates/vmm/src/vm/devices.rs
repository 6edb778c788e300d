//! A running machine's disks and network interfaces.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvm_ioctls::VmFd;

use crate::devices::Bus;
use crate::devices::virtio::{Block, Disk, Net, Tap, Transport, block};
use crate::error::{Context, Error, Result};
use crate::lifecycle::{Threads, lock};
use crate::sandbox::Role;
use crate::{DriveStatistics, InterfaceStatistics, Machine, RateLimit, Vm};

const DISK_PATIENCE: Duration = Duration::from_secs(10);

/// By their IDs.
pub struct Devices {
    drives: BTreeMap<String, AttachedDrive>,
    interfaces: BTreeMap<String, Arc<Transport<Net>>>,
}

struct AttachedDrive {
    transport: Arc<Transport<Block>>,
    shared: Arc<block::Shared>,
}

impl Devices {
    /// Linux names disks and interfaces in the order of their slots.
    pub fn attach(
        machine: &Machine,
        vm: &VmFd,
        bus: &mut Bus,
        threads: &mut Threads,
    ) -> Result<Self> {
        let (mut drives, mut interfaces) = (BTreeMap::new(), BTreeMap::new());
        for (index, drive) in machine.drives.iter().enumerate() {
            let block = Block::new(drive, Disk::open(&drive.path, drive.read_only)?);
            let shared = block.shared();
            let transport =
                bus.add_virtio(vm, &format!("block{index}"), Role::Block, block, threads)?;
            drives.insert(drive.id.clone(), AttachedDrive { transport, shared });
        }
        for (index, interface) in machine.interfaces.iter().enumerate() {
            let net = Net::new(interface, Tap::open(&interface.tap)?);
            let net = bus.add_virtio(vm, &format!("net{index}"), Role::Net, net, threads)?;
            interfaces.insert(interface.id.clone(), net);
        }
        Ok(Self { drives, interfaces })
    }

    pub fn flush_drives(&self) -> Result<()> {
        for drive in self.drives.values() {
            drive
                .transport
                .update(Block::flush)
                .context("flush a drive")?;
        }
        Ok(())
    }

    fn drive(&self, id: &str) -> Result<&AttachedDrive> {
        find(&self.drives, "drive", id)
    }

    fn interface(&self, id: &str) -> Result<&Transport<Net>> {
        find(&self.interfaces, "network interface", id).map(Arc::as_ref)
    }
}

fn find<'a, T>(devices: &'a BTreeMap<String, T>, kind: &str, id: &str) -> Result<&'a T> {
    let absent = || Error::no_device(kind, id, &Vec::from_iter(devices.keys()));
    devices.get(id).ok_or_else(absent)
}

impl Vm {
    /// Has a drive use the file at `path`, and tells the guest its size. Give the same path again
    /// after resizing a file; before changing to another, have the guest unmount the disk.
    ///
    /// The drive keeps the old file if the new one cannot be opened, or if the old one holds up a
    /// request of the guest's for ten seconds. Otherwise a [`Writeback`](crate::Cache::Writeback)
    /// drive's old file is synced. [`stop_and_sync`](Self::stop_and_sync) tells if that has failed.
    pub fn update_drive_path(&self, id: &str, path: impl AsRef<Path>) -> Result<()> {
        let drive = self.devices.drive(id)?;
        let old = lock(&self.machine).drive(id)?.clone();
        let disk = Disk::open(path.as_ref(), old.read_only)?;
        if !block::replace_disk(&drive.transport, disk, DISK_PATIENCE) {
            return Err(block::stalled(DISK_PATIENCE)).file_context("replace the disk", &old.path);
        }
        lock(&self.machine).drive(id)?.path = path.as_ref().into();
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
        for (id, drive) in &self.devices.drives {
            let path = lock(&self.machine).drive(id)?.path.clone();
            let closed = drive
                .shared
                .wait_until_closed(timeout.saturating_sub(start.elapsed()));
            let stalled = || Err(block::stalled(timeout)).file_context("sync the disk", &path);
            outcome = outcome.and(closed.unwrap_or_else(stalled));
        }
        outcome
    }

    /// Gives a drive each bucket that `limit` has, full. A bucket that is `None` stays as it is,
    /// and one with a zero size or time is lifted.
    pub fn update_drive_limit(&self, id: &str, limit: RateLimit) -> Result<()> {
        let drive = self.devices.drive(id)?;
        drive.shared.update_limit(limit);
        drive.transport.wake();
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
        (self.devices.interface(id)?).update(|net| net.update_limits(receive, transmit));
        let mut machine = lock(&self.machine);
        let interface = machine.interface(id)?;
        interface.receive_limit.update(receive);
        interface.transmit_limit.update(transmit);
        Ok(())
    }

    /// What a drive has done so far. It stays readable while its disk stalls, and after the machine
    /// has ended.
    pub fn drive_statistics(&self, id: &str) -> Result<DriveStatistics> {
        Ok(*self.devices.drive(id)?.shared.statistics())
    }

    /// What an interface has carried so far. It stays readable after the machine has ended.
    pub fn interface_statistics(&self, id: &str) -> Result<InterfaceStatistics> {
        Ok(self.devices.interface(id)?.inspect(Net::statistics))
    }
}
