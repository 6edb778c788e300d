//! Which PMIs skip the exit, and that none is lost.

use tallyvm::pmu::Policy;
use tallyvm_guest_tests::{Host, on_host, sh};

use crate::amd;
use crate::puppet::{PMIS, Puppet, run, stock_kernel};

const NOT_A_GUEST: &str = "this is not a KVM guest";
const NOT_ENABLED: &str = "this VM was not given NMI passthrough";
const REMEDY: &str = "run the program with `tallyvm run --nmi-passthrough=on-demand`";

#[test]
fn always_means_every_pmi_whatever_the_guest_asks() {
    on_host(Host::patched().lab_only(), || {
        let ran = run("--nmi-passthrough", "sample\nguard\ndrop\nsample");
        assert_eq!(ran.stdout, format!("{PMIS}\nok\nok\n{PMIS}\n"));
        assert_eq!(ran.statistic("nmi_direct_pmis"), 2 * PMIS);
        for name in ["nmi_skids", "nmi_replays", "nmi_demotions", "pmu_fallbacks"] {
            assert_eq!(ran.statistic(name), 0, "{name}");
        }
    });
}

#[test]
fn a_guard_says_why_it_cannot_be_had() {
    let ask = |flags| {
        sh("echo guard | pmu-puppet").gives(0, &format!("{NOT_A_GUEST}; {REMEDY}\n"), "");
        let answer = run(flags, "guard").stdout;
        assert_eq!(answer, format!("{NOT_ENABLED}; {REMEDY}\n"));
    };
    on_host(Host::patched().lab_only(), || ask("--pmu-passthrough"));
    // This host has a hypervisor that is not KVM, and in its guests VMCALL would fault.
    on_host(amd(), || ask(""));
}

/// Samples on each vCPU, and checks that every PMI arrives and whether all or none are direct.
#[track_caller]
fn check_direct(guest: &mut Puppet, is_direct: bool) {
    for vcpu in [1, 0] {
        guest.tell(&format!("on {vcpu}"));
        let before = guest.counts(vcpu).direct_pmis;
        assert_eq!(guest.ask("sample"), PMIS.to_string());
        let direct = guest.counts(vcpu).direct_pmis - before;
        assert_eq!(direct, if is_direct { PMIS } else { 0 }, "vCPU {vcpu}");
    }
}

#[test]
fn on_demand_means_every_vcpu_between_the_hypercalls() {
    on_host(Host::patched().cpus(3).lab_only(), || {
        let mut guest = Puppet::start(stock_kernel(), Policy::OnDemand, &[1, 2], "");
        check_direct(&mut guest, false);
        assert_eq!(guest.ask("vmcall 13"), "0");
        check_direct(&mut guest, true);
        guest.tell("on 1");
        assert_eq!(guest.ask("vmcall 14"), "0");
        check_direct(&mut guest, false);

        for order in ["guard", "guard", "drop"] {
            guest.tell(order);
        }
        check_direct(&mut guest, true);
        guest.tell("drop");
        check_direct(&mut guest, false);

        // The switch also reaches a vCPU that is in the midst of sampling.
        let before = guest.counts(1).direct_pmis;
        guest.tell("spin 1 1000");
        for order in ["guard", "drop"].repeat(10) {
            guest.tell(order);
        }
        let (due, handled) = guest.rest();
        let direct = guest.counts(1).direct_pmis - before;
        println!("{direct} of {due} PMIs were direct");
        assert_eq!(handled, due);
        assert!(0 < direct && direct < due);
        guest.finish();
    });
}
