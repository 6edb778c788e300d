//! A host whose kernel has only the series `core`.

use std::fs;

use serde_json::json;
use tallyvm::{Snapshot, Vm};
use tallyvm_guest_tests::{Host, on_host, sh};

use crate::hosts::{check_refused, doctor_json};
use crate::verify;

/// Of a VM with NMI passthrough.
const SNAPSHOT: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../crates/vmm/tests/formats/snapshot-2.tar.gz"
);

fn lacks(series: &str) -> [String; 2] {
    [format!("series `{series}`"), "install a kernel".into()]
}

#[test]
#[ignore = "needs a kernel that CI does not build: `cargo lab check-all slow-tests` runs it"]
fn each_setting_is_refused_with_the_name_of_its_series() {
    on_host(Host::core().skylake().file(SNAPSHOT), || {
        for (flags, series) in [
            ("--nmi-passthrough", "nmi"),
            ("--nmi-passthrough=on-demand", "nmi"),
            ("--pmu-passthrough --pmu-msrs none", "msr-groups"),
            ("--pmu-passthrough --pmu-msrs counters", "msr-groups"),
            (
                "--pmu-passthrough --pmu-msrs counters,globals,selectors",
                "msr-groups",
            ),
            ("--pmu-passthrough --pmu-lbr", "lbr"),
            ("--pmu --pmu-lbr", "lbr"),
        ] {
            check_refused(flags, &lacks(series).each_ref().map(String::as_str));
        }
        sh("tallyvm record --call-graph lbr -- true").says(125, &[&lacks("lbr")[0]]);

        for (pmu, series) in [
            (json!({ "mode": "nmi-passthrough" }), "nmi"),
            (
                json!({ "mode": "pmu-passthrough", "msrs": [] }),
                "msr-groups",
            ),
            (json!({ "mode": "pmu-passthrough", "lbr": true }), "lbr"),
        ] {
            let kernel = std::env::var("TALLYVM_KERNEL").unwrap();
            let source = json!({ "kernel_image_path": kernel });
            let config = json!({ "boot-source": source, "drives": [], "pmu": pmu });
            fs::write("vm.json", config.to_string()).unwrap();
            let ran = sh("tallyvm --no-api --config-file vm.json 2>&1");
            let is_named = lacks(series).iter().all(|it| ran.stdout.contains(it));
            assert!(is_named && ran.code != Some(0), "{ran:#?}");
        }

        sh(&format!("tar -xzf {SNAPSHOT}")).output();
        let snapshot = Snapshot::open("state", "memory").unwrap();
        let refusal = Vm::restore(&snapshot).start().unwrap_err().to_string();
        assert!(
            lacks("nmi").iter().all(|it| refusal.contains(it)),
            "{refusal}"
        );

        let expected = json!({
            "core": true, "msr-groups": false, "lazy-arming": false, "lbr": false,
            "shortcut": false, "nmi": false, "nmi-shortcut": false, "auto-unmask": false,
            "fast-selectors": false, "lvtpc": false, "topdown": false, "arch-lbr": false,
            "meter": false, "watch": false, "spin-boost": false, "emulator-filter": false,
        });
        assert_eq!(doctor_json()["series"], expected);
    });
}

#[test]
#[ignore = "needs a kernel that CI does not build: `cargo lab check-all slow-tests` runs it"]
fn the_core_alone_gives_passthrough_with_subsets() {
    on_host(Host::core().skylake(), || {
        let flags = "--pmu-passthrough --pmu-counters gp=2,fixed=1 --pmu-msrs counters,globals";
        sh(&format!("tallyvm run {flags} -- true")).gives(0, "", "");
        verify::check_passes(&[2.0; 2]);
    });
}
