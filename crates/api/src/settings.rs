//! A machine's description, as it is put together before boot.

use serde::Serialize;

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
    // Firecracker's reply always has these keys, and the first two are always null.
    logger: (),
    metrics: (),
    cpu_config: (),
    memory_hotplug: (),
    mmds_config: (),
    pmem: [(); 0],
}

impl Settings {
    /// Records `setting`, unchecked. A device takes the place of the one with its ID.
    pub fn record(&mut self, setting: Setting) {
        match setting {
            Setting::Balloon(balloon) => self.balloon = Some(balloon),
            Setting::BootSource(source) => self.boot_source = source,
            Setting::Drive(mut drive) => {
                drive.is_read_only.get_or_insert(false);
                drive.io_engine.get_or_insert(IoEngine::Sync);
                let index = place(&mut self.drives, drive, |drive| &drive.drive_id);
                // The guest names its disks in this order.
                if self.drives[index].is_root_device {
                    self.drives[..=index].rotate_right(1);
                }
            }
            Setting::Entropy(entropy) => self.entropy = Some(entropy),
            Setting::Interface(interface) => {
                place(&mut self.network_interfaces, interface, |it| &it.iface_id);
            }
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
        (self.machine_config.cpu_template).take_if(|template| template == "None");
    }
}

/// Returns the index at which `device` ends up.
fn place<T>(devices: &mut Vec<T>, device: T, id: fn(&T) -> &String) -> usize {
    match devices.iter().position(|other| id(other) == id(&device)) {
        Some(index) => {
            devices[index] = device;
            index
        }
        None => {
            devices.push(device);
            devices.len() - 1
        }
    }
}
