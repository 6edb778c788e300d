//! Metrics, in Firecracker's format: a line of JSON with the counts since the last line.

mod schema;
mod totals;

use std::collections::BTreeMap;
use std::time::SystemTime;

use serde_json::{Map, Value};

use crate::model::MetricsOutput;
use crate::sink::{Sink, open_output};
use crate::{At, Fault, Method, Request};
pub use totals::Totals;

/// Counts the API's requests, and writes those counts and the VM's to the metrics file.
#[derive(Default)]
pub struct Metrics {
    sink: Option<Sink>,
    /// The keys that the user wants on every line.
    labels: Map<String, Value>,
    own: Totals,
    /// Values that are reported as they are, every time.
    gauges: BTreeMap<(&'static str, &'static str), u64>,
    reported: Totals,
}

impl Metrics {
    /// Opens the output, which can be done only once.
    pub fn configure(&mut self, output: &MetricsOutput, instance_id: &str) -> Result<(), Fault> {
        if self.is_configured() {
            return Err(Fault::new("the metrics have a path already, for good"));
        }
        self.sink = Some(Sink::new(
            open_output(&output.metrics_path).at("metrics_path")?,
        ));
        if output.emit_id {
            self.labels.insert("id".into(), instance_id.into());
        }
        if let Some(properties) = output.properties.clone() {
            self.labels
                .insert("properties".into(), Value::from_iter(properties));
        }
        Ok(())
    }

    /// Whether an output has been configured.
    pub fn is_configured(&self) -> bool {
        self.sink.is_some()
    }

    /// Sets a gauge: a value that every line reports as it is, rather than as a difference.
    pub fn set(&mut self, group: &'static str, name: &'static str, value: u64) {
        self.gauges.insert((group, name), value);
    }

    /// Counts a request. As in Firecracker, it counts as failed only if it could not be parsed.
    pub fn count_request(&mut self, request: &Request, is_parsed: bool) {
        let group = match request.method {
            Method::Get => "get_api_requests",
            Method::Patch => "patch_api_requests",
            Method::Put => "put_api_requests",
            Method::Delete => return,
        };
        let resource = match request.steps().next() {
            None => "instance_info",
            Some("boot-source") => "boot_source",
            Some("cpu-config") => "cpu_cfg",
            Some("drives") => "drive",
            Some("hotplug") => "hotplug_memory",
            Some("machine-config") => "machine_cfg",
            Some("network-interfaces") => "network",
            Some("version") => "vmm_version",
            Some(other) => other,
        };
        for name in schema::names(group) {
            match name.strip_prefix(resource) {
                Some("_count") => self.own.add(group, name, 1),
                Some("_fails") if !is_parsed => self.own.add(group, name, 1),
                _ => {}
            }
        }
    }

    /// Writes one line of metrics, which includes the VM's `totals`. If the output is full, the
    /// line is dropped and the next one includes its counts.
    pub fn flush(&mut self, mut totals: Totals) -> Result<(), Fault> {
        for ((group, name), &count) in &self.own.by_group {
            totals.add(group, name, count);
        }
        let line = self.line(&totals);
        if self
            .sink
            .as_mut()
            .is_some_and(|sink| !sink.write_line(line))
        {
            self.own.add("logger", "missed_metrics_count", 1);
            return Err(Fault::new(
                "there is no room for the metrics; read their FIFO, or free some disk space",
            ));
        }
        self.reported = totals;
        Ok(())
    }

    fn line(&self, totals: &Totals) -> String {
        let mut line = Value::from(self.labels.clone());
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        line["utc_timestamp_ms"] = u64::try_from(now.as_millis()).unwrap_or(0).into();
        for (group, _) in schema::GROUPS {
            line[group] = zeros(group);
        }
        for (key @ (group, name), total) in &totals.by_group {
            if line[group].is_null() {
                line[group] = zeros(group);
            }
            let reported = self.reported.by_group.get(key).unwrap_or(&0);
            line[group][name] = total.saturating_sub(*reported).into();
        }
        for (&(group, name), &value) in &self.gauges {
            line[group][name] = value.into();
        }
        line.to_string()
    }
}

fn zeros(group: &str) -> Value {
    Value::from_iter(schema::names(group).map(|name| {
        if name.ends_with("_agg") {
            (
                name,
                Value::from_iter(schema::AGGREGATE.map(|key| (key, 0))),
            )
        } else {
            (name, 0.into())
        }
    }))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_line_has_the_counts_since_the_last() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let output =
            json!({"metrics_path": file.path(), "emit_id": true, "properties": {"a": "b"}});
        let output = serde_json::from_value(output).unwrap();
        let mut metrics = Metrics::default();
        metrics.configure(&output, "vm-1").unwrap();
        metrics.configure(&output, "vm-1").unwrap_err();

        let request = crate::fuzzing::request(Method::Put, "/drives/a", b"");
        metrics.count_request(&request, true);
        metrics.count_request(&request, false);
        metrics.set("latencies_us", "pause_vm", 7);
        for read in [100, 130] {
            let mut totals = Totals::default();
            totals.add_for_device("block", "a", "read_bytes", read);
            totals.add_for_device("block", "b", "read_bytes", 2 * read);
            metrics.flush(totals).unwrap();
        }

        let text = std::fs::read_to_string(file.path()).unwrap();
        let lines = text.lines().map(|line| {
            let line: Value = line.parse().unwrap();
            assert_eq!([&line["id"], &line["properties"]["a"]], ["vm-1", "b"]);
            assert_eq!(line["block_a"]["read_agg"]["sum_us"], 0);
            [
                "/put_api_requests/drive_count",
                "/put_api_requests/drive_fails",
                "/block_a/read_bytes",
                "/block/read_bytes",
                "/latencies_us/pause_vm",
            ]
            .map(|name| line.pointer(name).unwrap().as_u64().unwrap())
        });
        assert_eq!(
            Vec::from_iter(lines),
            [[2, 1, 100, 300, 7], [0, 0, 30, 90, 7]]
        );
    }
}
