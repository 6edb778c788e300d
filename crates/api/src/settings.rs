//! A machine's description, as it is put together before boot.

use serde::Serialize;

use crate::OwnSettings;
use crate::model::*;

/// One thing that can be set before boot, by a request or by a key of the config file.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs, reason = "each is named for its route")]
pub enum Setting {
    Balloon(Balloon),
    BootSource(BootSource),
    Drive(Drive),
    Entropy(Entropy),
    Interface(Interface),
    Logger(Logger),
    Machine(Machine),
    Metrics(MetricsOutput),
    PartialMachine(PartialMachine),
    Pmu(Pmu),
    Serial(Serial),
    Vsock(Vsock),
}

/// The settings so far. As JSON they are the reply to `GET /vm/config`, and a valid config file.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[allow(missing_docs, reason = "each is named for its key")]
pub struct Settings {
    pub balloon: Option<Balloon>,
    pub boot_source: BootSource,
    pub drives: Vec<Drive>,
    pub entropy: Option<Entropy>,
    pub machine_config: Machine,
    pub network_interfaces: Vec<Interface>,
    pub pmu: Pmu,
    pub vsock: Option<Vsock>,
    #[serde(flatten)]
    pub own: OwnSettings,
    // Firecracker's reply always has these keys, and the first two are always null.
    logger: (),
    metrics: (),
    cpu_config: (),
    memory_hotplug: (),
    mmds_config: (),
    pmem: [(); 0],
}

impl Settings {
    /// Stores `setting` without validating it. A device replaces any earlier one with the same ID.
    pub fn record(&mut self, setting: Setting) {
        match setting {
            Setting::Balloon(balloon) => self.balloon = Some(balloon),
            Setting::BootSource(source) => self.boot_source = source,
            Setting::Drive(drive) => self.record_drive(drive),
            Setting::Entropy(entropy) => self.entropy = Some(entropy),
            Setting::Interface(interface) => self.record_interface(interface),
            Setting::Machine(machine) => self.machine_config = machine,
            Setting::PartialMachine(change) => {
                let old = &self.machine_config;
                self.machine_config = Machine {
                    vcpu_count: change.vcpu_count.unwrap_or(old.vcpu_count),
                    mem_size_mib: change.mem_size_mib.unwrap_or(old.mem_size_mib),
                    smt: change.smt.unwrap_or(old.smt),
                    cpu_template: change.cpu_template,
                    track_dirty_pages: change.track_dirty_pages.unwrap_or(old.track_dirty_pages),
                    huge_pages: change.huge_pages.unwrap_or(old.huge_pages),
                };
            }
            Setting::Pmu(pmu) => self.pmu = pmu,
            Setting::Vsock(vsock) => self.vsock = Some(vsock),
            // These concern the process, not the machine.
            Setting::Logger(_) | Setting::Metrics(_) | Setting::Serial(_) => {}
        }
        self.machine_config
            .cpu_template
            .take_if(|template| template == "None");
    }

    // The guest names its devices in their order, so these two keep Firecracker's.

    fn record_drive(&mut self, mut drive: Drive) {
        drive.is_read_only.get_or_insert(false);
        drive.io_engine.get_or_insert(IoEngine::Sync);
        let drives = &mut self.drives;
        let is_root = drive.is_root_device;
        match drives.iter().position(|old| old.drive_id == drive.drive_id) {
            Some(index) => {
                drives[index] = drive;
                if is_root {
                    drives.swap(0, index);
                }
            }
            None if is_root => drives.insert(0, drive),
            None => drives.push(drive),
        }
    }

    fn record_interface(&mut self, interface: Interface) {
        let interfaces = &mut self.network_interfaces;
        if let Some(index) = interfaces
            .iter()
            .position(|it| it.iface_id == interface.iface_id)
        {
            interfaces.swap_remove(index);
        }
        interfaces.push(interface);
    }
}
