//! Counts since the start, and their form for Prometheus.

use std::collections::BTreeMap;

/// Counts since the start, by group and name.
#[derive(Clone, Default)]
pub struct Totals {
    pub(super) by_group: BTreeMap<(String, &'static str), u64>,
    /// The parts of those of them that are a sum over devices.
    by_device: BTreeMap<(String, &'static str), BTreeMap<String, u64>>,
    /// The groups that stand for one device.
    device_groups: Vec<String>,
}

impl Totals {
    /// Adds to a count.
    pub fn add(&mut self, group: &str, name: &'static str, count: u64) {
        *self.by_group.entry((group.into(), name)).or_default() += count;
    }

    /// Adds to a count of one device, and to that of all the devices of its kind.
    pub fn add_for_device(&mut self, kind: &str, id: &str, name: &'static str, count: u64) {
        let group = format!("{kind}_{id}");
        self.add(kind, name, count);
        self.add(&group, name, count);
        self.device_groups.push(group);
        let devices = self.by_device.entry((kind.into(), name)).or_default();
        *devices.entry(id.into()).or_default() += count;
    }

    /// Returns each count as a counter in Prometheus' text format. A device's have its ID as a label.
    pub fn prometheus(&self) -> String {
        let mut lines = Vec::new();
        for (key @ (group, name), total) in &self.by_group {
            if self.device_groups.contains(group) {
                continue;
            }
            let counter = counter_name(group, name);
            lines.push(format!("# TYPE {counter} counter\n"));
            match self.by_device.get(key) {
                Some(devices) => lines.extend(devices.iter().map(|(id, count)| {
                    format!("{counter}{{device=\"{}\"}} {count}\n", escape(id))
                })),
                None => lines.push(format!("{counter} {total}\n")),
            }
        }
        lines.concat()
    }
}

fn counter_name(group: &str, name: &str) -> String {
    // Prometheus keeps that ending for histograms.
    let name = name.strip_suffix("_count").unwrap_or(name);
    if name.starts_with(group) {
        format!("tallyvm_{name}_total")
    } else {
        format!("tallyvm_{group}_{name}_total")
    }
}

fn escape(label: &str) -> String {
    label
        .replace('\\', r"\\")
        .replace('"', r#"\""#)
        .replace('\n', r"\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_counter_is_declared_once_and_a_devices_id_stays_a_label() {
        let mut totals = Totals::default();
        totals.add("meter", "metered_cycles", 7);
        totals.add_for_device("block", "root", "read_count", 1);
        totals.add_for_device("block", "a\"\\\n", "read_count", 2);
        let expected = r#"# TYPE tallyvm_block_read_total counter
tallyvm_block_read_total{device="a\"\\\n"} 2
tallyvm_block_read_total{device="root"} 1
# TYPE tallyvm_metered_cycles_total counter
tallyvm_metered_cycles_total 7
"#;
        assert_eq!(totals.prometheus(), expected);
    }
}
