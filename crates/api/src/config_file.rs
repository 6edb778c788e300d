//! The file of `--config-file`.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::model::*;
use crate::{
    EmulatorFilter, Fault, Meter, Observer, OwnSettings, Setting, Settings, SpinBoost, Unsupported,
    json,
};

const MAX_SIZE: u64 = 1 << 20;
/// The keys that the default [`Settings`] do not show.
const OPTIONAL_KEYS: [&str; 4] = ["emulator-filter", "meter", "observer", "spin-boost"];

/// A config file, parsed into the requests that would do the same.
#[derive(Debug)]
pub struct ConfigFile {
    text: String,
    /// Each setting with its key, in the order in which to apply them.
    pub settings: Vec<(String, Setting)>,
    /// Whether to observe the guest from its start, and how.
    pub observer: Option<Observer>,
    /// The other settings that are tallyvm's own.
    pub own: OwnSettings,
}

/// Firecracker ignores other top-level keys, so a file with `pmu` suits both.
#[derive(Deserialize)]
#[serde(rename_all = "kebab-case", expecting = "an object")]
struct Keys {
    balloon: Option<Balloon>,
    boot_source: BootSource,
    cpu_config: Option<IgnoredAny>,
    drives: Option<Vec<Drive>>,
    emulator_filter: Option<EmulatorFilter>,
    entropy: Option<Entropy>,
    logger: Option<Logger>,
    machine_config: Option<Machine>,
    memory_hotplug: Option<IgnoredAny>,
    meter: Option<Meter>,
    metrics: Option<MetricsOutput>,
    mmds_config: Option<IgnoredAny>,
    network_interfaces: Option<Vec<Interface>>,
    observer: Option<Observer>,
    pmem: Option<Vec<IgnoredAny>>,
    pmu: Option<Pmu>,
    spin_boost: Option<SpinBoost>,
    vsock: Option<Vsock>,
}

impl ConfigFile {
    /// Reads and parses the file, which may be a pipe. It stops reading at a fixed size limit.
    pub fn read(path: &Path) -> Result<Self, Fault> {
        let mut bytes = Vec::new();
        File::open(path)?
            .take(MAX_SIZE + 1)
            .read_to_end(&mut bytes)?;
        if bytes.len() as u64 > MAX_SIZE {
            return Err(Fault::new(format_args!(
                "a config file has {MAX_SIZE} bytes at most"
            )));
        }
        Self::parse(&bytes)
    }

    pub(crate) fn parse(bytes: &[u8]) -> Result<Self, Fault> {
        let text = json::decode(bytes)?.into_owned();
        let keys: Keys = json::parse(&text)?;
        let mut file = Self {
            text,
            settings: Vec::new(),
            observer: keys.observer,
            own: OwnSettings {
                emulator_filter: keys.emulator_filter.unwrap_or_default(),
                meter: keys.meter.unwrap_or_default(),
                spin_boost: keys.spin_boost.unwrap_or_default(),
            },
        };
        let has_pmem = keys.pmem.is_some_and(|devices| !devices.is_empty());
        for (is_there, key, unsupported) in [
            (
                keys.cpu_config.is_some(),
                "cpu-config",
                Unsupported::CpuTemplates,
            ),
            (
                keys.memory_hotplug.is_some(),
                "memory-hotplug",
                Unsupported::MemoryHotplug,
            ),
            (keys.mmds_config.is_some(), "mmds-config", Unsupported::Mmds),
            (has_pmem, "pmem", Unsupported::Pmem),
        ] {
            if is_there {
                return Err(file.locate(Fault::from(unsupported).at(key)));
            }
        }
        file.add("logger", keys.logger, Setting::Logger);
        file.add("metrics", keys.metrics, Setting::Metrics);
        file.add("machine-config", keys.machine_config, Setting::Machine);
        file.add("boot-source", Some(keys.boot_source), Setting::BootSource);
        file.add_each("drives", keys.drives, Setting::Drive);
        let interfaces = keys.network_interfaces;
        file.add_each("network-interfaces", interfaces, Setting::Interface);
        file.add("vsock", keys.vsock, Setting::Vsock);
        file.add("balloon", keys.balloon, Setting::Balloon);
        file.add("entropy", keys.entropy, Setting::Entropy);
        file.add("pmu", keys.pmu, Setting::Pmu);
        Ok(file)
    }

    fn add<T>(&mut self, key: &str, value: Option<T>, setting: fn(T) -> Setting) {
        self.settings
            .extend(value.map(|value| (key.into(), setting(value))));
    }

    fn add_each<T>(&mut self, key: &str, values: Option<Vec<T>>, setting: fn(T) -> Setting) {
        for (index, value) in values.into_iter().flatten().enumerate() {
            self.add(&format!("{key}[{index}]"), Some(value), setting);
        }
    }

    /// Adds to `fault` the number of the line on which its key's value starts.
    pub fn locate(&self, mut fault: Fault) -> Fault {
        fault.line = json::locate(&self.text, &fault.key);
        fault
    }

    /// Returns a warning for each part of the file that has no effect. Firecracker ignores those
    /// parts too, but they are probably mistakes.
    pub fn warnings(&self) -> Vec<String> {
        let keys = self.unknown_keys();
        let ids = self.repeated_ids();
        let warnings = [
            (!keys.is_empty()).then(|| format!("ignoring the unknown keys {keys:?}")),
            (!ids.is_empty())
                .then(|| format!("ignoring all but the last device with each of the IDs {ids:?}")),
        ];
        warnings.into_iter().flatten().collect()
    }

    fn unknown_keys(&self) -> Vec<String> {
        let known = serde_json::to_value(Settings::default()).unwrap_or_default();
        let members: json::Members = serde_json::from_str(&self.text).unwrap_or_default();
        let is_known = |key: &str| known.get(key).is_some() || OPTIONAL_KEYS.contains(&key);
        Vec::from_iter(members.into_keys().filter(|key| !is_known(key)))
    }

    fn repeated_ids(&self) -> BTreeSet<&str> {
        let mut drives = BTreeSet::new();
        let mut interfaces = BTreeSet::new();
        let repeated = self
            .settings
            .iter()
            .filter_map(|(_, setting)| match setting {
                Setting::Drive(drive) => drives.replace(&*drive.drive_id),
                Setting::Interface(interface) => interfaces.replace(&*interface.iface_id),
                _ => None,
            });
        repeated.collect()
    }
}
