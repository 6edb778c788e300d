//! A running machine's disks and network interfaces.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use kvm_ioctls::VmFd;

use crate::devices::Bus;
use crate::devices::virtio::{Block, Disk, Net, Tap, Transport};
use crate::error::{Context, Error, Result};
use crate::lifecycle::{Threads, lock};
use crate::sandbox::Role;
use crate::{DriveStatistics, InterfaceStatistics, Machine, RateLimit, Vm};

/// By their IDs.
pub struct Devices {
    drives: BTreeMap<String, Arc<Transport<Block>>>,
    interfaces: BTreeMap<String, Arc<Transport<Net>>>,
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
            let block =
                bus.add_virtio(vm, &format!("block{index}"), Role::Block, block, threads)?;
            drives.insert(drive.id.clone(), block);
        }
        for (index, interface) in machine.interfaces.iter().enumerate() {
            let net = Net::new(interface, Tap::open(&interface.tap)?);
            let net = bus.add_virtio(vm, &format!("net{index}"), Role::Net, net, threads)?;
            interfaces.insert(interface.id.clone(), net);
        }
        Ok(Self { drives, interfaces })
    }

    pub fn flush_drives(&self) -> Result<()> {
        (self
            .drives
            .values()
            .try_for_each(|drive| drive.update(Block::flush)))
        .context("flush a drive")
    }

    fn drive(&self, id: &str) -> Result<&Transport<Block>> {
        find(&self.drives, "drive", id)
    }

    fn interface(&self, id: &str) -> Result<&Transport<Net>> {
        find(&self.interfaces, "network interface", id)
    }
}

fn find<'a, T>(devices: &'a BTreeMap<String, Arc<T>>, kind: &str, id: &str) -> Result<&'a T> {
    let absent = || Error::no_device(kind, id, &Vec::from_iter(devices.keys()));
    devices.get(id).map(Arc::as_ref).ok_or_else(absent)
}

/// Each of these waits for what its device is doing, which for a drive may be the host's disk.
impl Vm {
    /// Has a drive use the file at `path`, and tells the guest its size. Give the same path again
    /// after resizing a file; before changing to another, have the guest unmount the disk.
    /// If the file cannot be opened, the drive keeps the old one.
    pub fn update_drive_path(&self, id: &str, path: impl AsRef<Path>) -> Result<()> {
        let drive = self.devices.drive(id)?;
        let disk = Disk::open(path.as_ref(), drive.inspect(Block::is_read_only))?;
        drive.update(|block| block.replace_disk(disk));
        lock(&self.machine).drive(id)?.path = path.as_ref().into();
        Ok(())
    }

    /// Gives a drive each bucket that `limit` has, full. A bucket that is `None` stays as it is,
    /// and one with a zero size or time is lifted.
    pub fn update_drive_limit(&self, id: &str, limit: RateLimit) -> Result<()> {
        (self.devices.drive(id)?).update(|block| block.update_limit(limit));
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

    /// What a drive has done so far. It stays readable after the machine has ended.
    pub fn drive_statistics(&self, id: &str) -> Result<DriveStatistics> {
        Ok(self.devices.drive(id)?.inspect(Block::statistics))
    }

    /// What an interface has carried so far. It stays readable after the machine has ended.
    pub fn interface_statistics(&self, id: &str) -> Result<InterfaceStatistics> {
        Ok(self.devices.interface(id)?.inspect(Net::statistics))
    }
}
