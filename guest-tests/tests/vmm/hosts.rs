//! What each kind of host allows, what it refuses, and what `doctor` says of it.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use serde_json::{Value, json};
use tallyvm::pmu::{Filter, Mode, Request};
use tallyvm_guest_tests::pmu::event::{self, Event, Target};
use tallyvm_guest_tests::{Host, Ran, in_lab, on_host, sh};

use crate::amd;

pub fn doctor_json() -> Value {
    serde_json::from_str(&sh("tallyvm doctor --json").output()).unwrap()
}

/// Checks the backend of `--pmu` and `--pmu-passthrough`, and that the text report has `words`.
#[track_caller]
fn check_doctor(backends: [Option<&str>; 2], words: &str) -> Value {
    let report = doctor_json();
    for (mode, backend) in ["pmu", "pmu-passthrough"].into_iter().zip(backends) {
        let mode = &report["modes"][mode];
        assert_eq!(mode["backend"].as_str(), backend, "{report:#}");
        assert_eq!(mode["available"], backend.is_some());
        assert_eq!(mode["problem"].is_null(), backend.is_some());
    }
    assert_eq!(report["unsupported"], json!(["pebs"]));
    let text = sh("tallyvm doctor").output();
    assert!(text.contains(words), "{text}");
    report
}

/// Checks that `doctor` offers `setting` in just these modes.
#[track_caller]
fn check_offered(report: &Value, setting: &str, modes: &[&str]) {
    let offer = json!({ "available": true, "modes": modes, "problem": null });
    assert_eq!(report["settings"][setting], offer);
}

/// Checks that `doctor` offers `setting` in no mode, for a reason that has `words`.
#[track_caller]
fn check_not_offered(report: &Value, setting: &str, words: &str) {
    let offer = &report["settings"][setting];
    assert_eq!(
        (&offer["available"], &offer["modes"]),
        (&json!(false), &json!([]))
    );
    assert!(
        offer["problem"].as_str().unwrap().contains(words),
        "{offer}"
    );
}

/// With a loud console, no output shows that the guest never ran.
#[track_caller]
pub fn check_refused(flags: &str, words: &[&str]) {
    let ran = sh(&format!(
        "tallyvm run --cmdline 'debug earlyprintk=ttyS0' {flags}"
    ));
    assert_eq!(ran.says(125, words).stdout, "");
}

#[test]
fn without_a_pmu_without_permission_and_without_kvm() {
    on_host(amd(), || {
        check_refused("--pmu", &["no PMU", "bare metal"]);
        check_refused("--pmu-passthrough", &["no PMU"]);
        check_refused("--nmi-passthrough", &["no PMU"]);
        check_refused("--cpus 2 --pin 999,0", &["CPU 999", "choose another"]);
        let report = check_doctor([None, None], "PEBS");
        assert_eq!(report["modes"]["none"]["available"], true);
        assert_eq!(report["counters"], Value::Null);
        assert_eq!(report["nmi"]["findings"][0]["name"], "not-intel");
        check_not_offered(&report, "filter", "modes with a PMU");

        fs::set_permissions("/dev/kvm", Permissions::from_mode(0o600)).unwrap();
        Ran::of(Command::new("tallyvm").arg("run").uid(65534).gid(65534))
            .says(125, &["/dev/kvm", "Permission denied", "usermod"]);

        fs::remove_file("/dev/kvm").unwrap();
        check_refused(
            "",
            &["/dev/kvm", "No such file", "load kvm_intel or kvm_amd"],
        );
        let report = check_doctor([None, None], "cannot run guests");
        assert_eq!(report["modes"]["none"]["available"], false);
        assert_eq!(report["nmi"], Value::Null);
    });
}

#[test]
fn without_the_patch_passthrough_is_refused() {
    on_host(Host::emulated().cpus(1), || {
        let remedy = "kvm_intel.enable_mediated_pmu=1";
        check_refused("--pmu-passthrough", &["tallyvm patches", remedy]);
        let report = check_doctor([Some("emulated"), None], remedy);
        assert!(report["counters"]["general"].as_u64() >= Some(2));
        check_offered(&report, "counters", &["pmu"]);
        check_offered(&report, "filter", &["pmu"]);
        check_not_offered(&report, "msrs", "use --pmu-passthrough");
        if in_lab() {
            check_offered(&report, "lbr", &["pmu"]);
        }
    });
}

#[test]
fn the_mediated_vpmu_stands_in_and_says_so() {
    on_host(Host::mediated().cpus(1), || {
        let ran = sh("tallyvm run --pmu-passthrough -- ls /sys/bus/event_source/devices");
        let devices = ran.says(0, &["mediated vPMU"]).stdout;
        assert!(devices.lines().any(|name| name == "cpu"), "{devices}");
        let report = check_doctor([Some("mediated"); 2], "lacks the tallyvm patches");

        let series = report["series"].as_object().unwrap();
        assert!(series.len() == 16 && series.values().all(|it| it == false));
        check_offered(&report, "filter", &["pmu", "pmu-passthrough"]);
        let remedy = "`msr-groups` of the tallyvm patches, or drop --pmu-msrs";
        check_not_offered(&report, "msrs", remedy);
        check_refused("--pmu-passthrough --pmu-msrs counters", &[remedy]);
        if in_lab() {
            let remedy = "enable_mediated_pmu=0";
            check_not_offered(&report, "lbr", remedy);
            check_refused("--pmu --pmu-lbr", &["mediated vPMU has none", remedy]);
            check_refused("--pmu-passthrough --pmu-lbr", &[remedy]);
        }
    });
}

#[test]
fn the_nmi_watchdog_is_named_and_its_remedy_works() {
    on_host(Host::mediated().cpus(1).host_args("nmi_watchdog=1"), || {
        let remedy = "sysctl kernel.nmi_watchdog=0";
        check_refused(
            "--pmu-passthrough",
            &["NMI watchdog", remedy, "PREFER_BUDDY"],
        );
        check_doctor([None, None], remedy);
        sh(&remedy.replace("sysctl", "sysctl -w")).output();
        check_doctor([Some("mediated"); 2], "yes (mediated)");
    });
}

#[test]
fn the_nmi_watchdog_is_named_where_it_only_takes_a_counter() {
    on_host(Host::emulated().cpus(1).host_args("nmi_watchdog=1"), || {
        check_doctor([Some("emulated"), None], "sysctl kernel.nmi_watchdog=0");
    });
}

/// The sysctl and the configuration are staged, as a kernel with the buddy detector would have them.
#[test]
fn a_watchdog_that_holds_no_counter_is_not_blamed() {
    on_host(Host::patched().lab_only(), || {
        sh("echo 1 > on; mount -o bind on /proc/sys/kernel/nmi_watchdog").output();
        // This kernel's symbols are those of perf's detector, but KVM has the last word.
        assert_eq!(doctor_json()["modes"]["nmi-passthrough"]["available"], true);

        sh("echo CONFIG_HARDLOCKUP_DETECTOR_BUDDY=y > /boot/config-$(uname -r)").output();
        let mut attributes = event::attributes(event::BRANCHES);
        attributes.set_exclude_guest(0);
        let _event = Event::open(attributes, Target::Cpu(0)).unwrap();
        let text = sh("tallyvm doctor").output();
        assert!(
            text.contains("exclude_guest") && !text.contains("watchdog holds"),
            "{text}"
        );
    });
}

#[test]
fn a_series_that_kvm_cannot_use_is_still_listed() {
    let host = Host::patched().host_args("kvm_intel.enable_mediated_pmu=0");
    on_host(host.cpus(1), || {
        let report = check_doctor([Some("emulated"), None], "cannot tell  msr-groups");
        for series in ["core", "lbr", "nmi"] {
            assert_eq!(report["series"][series], true);
        }
    });
}

#[test]
fn a_host_event_that_counts_in_guests_is_named_and_stops_no_vm_without_a_pmu() {
    on_host(Host::patched().cpus(1), || {
        let mut attributes = event::attributes(event::BRANCHES);
        attributes.set_exclude_guest(0);
        let _event = Event::open(attributes, Target::Cpu(0)).unwrap();
        check_refused("--pmu-passthrough", &["perf event", "exclude_guest"]);
        check_doctor([None, None], "exclude_guest");

        let devices = sh("tallyvm run -- ls /sys/bus/event_source/devices").output();
        assert!(devices.contains("software"), "{devices}");
        assert!(!devices.lines().any(|name| name == "cpu"), "{devices}");
    });
}

#[test]
fn a_pmu_that_kvm_has_switched_off_is_named() {
    on_host(
        Host::patched().cpus(1).host_args("kvm.enable_pmu=0"),
        || {
            check_refused("--pmu-passthrough", &["kvm.enable_pmu=1"]);
            check_doctor([None, None], "kvm.enable_pmu=1");
        },
    );
}

#[test]
fn the_patched_kernel_offers_passthrough_without_a_notice() {
    on_host(Host::patched().cpus(1), || {
        sh("tallyvm run --pmu-passthrough -- true").gives(0, "", "");
        let report = check_doctor([Some("mediated"), Some("passthrough")], "yes (passthrough)");
        let series = report["series"].as_object().unwrap();
        assert!(series.values().all(|it| it == true), "{series:?}");
    });
}

#[test]
fn settings_that_the_host_cannot_meet_are_named() {
    on_host(Host::patched().skylake().smt(), || {
        let selectors = "--pmu-passthrough --pmu-msrs selectors";
        check_refused(selectors, &["sibling hyperthread", "nosmt=force"]);
        let report = doctor_json();
        check_not_offered(&report, "selectors", "nosmt=force");
        check_offered(&report, "lbr", &["pmu-passthrough", "nmi-passthrough"]);
        let text = sh("tallyvm doctor").output();
        assert!(text.contains("yes, with --pmu or --pmu-passthrough or --nmi-passthrough"));
        assert!(text.contains("nosmt=force"), "{text}");

        // No two of these codes fit in one entry.
        let codes = (0x50..0xb0).flat_map(|select| [0, 3, 5, 6].map(|mask| mask << 8 | select));
        let codes = Vec::from_iter(codes.map(|code: u32| format!("r{code:x}")));
        let denying = |count| format!("--pmu-deny {}", codes[..count].join(","));
        for (flags, words) in [
            ("--pmu-lbr", "has none; use --pmu-passthrough"),
            ("--pmu-counters gp=5", "no more than gp=4,fixed=3"),
            ("--pmu-counters fixed=4", "no more than gp=4,fixed=3"),
            ("--pmu-deny L1-dcache-lodes", "no hardware event named"),
            ("--pmu-allow r1800c0", "event select and unit mask alone"),
            (
                &denying(301),
                "needs 301 entries, and KVM takes at most 300",
            ),
        ] {
            check_refused(&format!("--pmu {flags}"), &[words]);
        }
        let mut longest = Request::new(Mode::Kvm);
        let events = codes[..300].iter().map(|code| code.parse().unwrap());
        longest.filter = Some(Filter::Deny(events.collect()));
        tallyvm::probe(&longest).unwrap();
    });
}

#[test]
fn selectors_are_offered_where_they_cannot_count_a_sibling() {
    let offered = || {
        let report = doctor_json();
        assert_eq!(
            report["settings"]["selectors"]["available"], true,
            "{report:#}"
        );
    };
    on_host(
        Host::patched().skylake().smt().host_args("nosmt=force"),
        offered,
    );
    on_host(Host::patched().smt().icelake(), offered);
}

#[test]
fn a_fourth_counter_that_the_microcode_may_use_gets_a_notice() {
    on_host(Host::patched().tsx_force_abort(), || {
        let has_notice = |flags| {
            let ran = sh(&format!("tallyvm run {flags} -- true"));
            assert_eq!(ran.code, Some(0), "{ran:?}");
            ran.stderr.contains("TSX workaround")
        };
        assert!(has_notice("--pmu"));
        assert!(!has_notice("--pmu --pmu-counters gp=3"));
        assert!(!has_notice("--pmu-passthrough"));
        sh("echo 0 >/sys/devices/cpu/allow_tsx_force_abort").succeeds();
        assert!(has_notice("--pmu-passthrough"));
    });
}
