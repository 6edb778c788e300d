//! NMIs that are not PMIs reach their owners, guest or host.

use std::time::Duration;
use std::{fs, thread};

use tallyvm::Exit;
use tallyvm::pmu::Policy;
use tallyvm_guest_tests::pmu::{msr, pin_thread};
use tallyvm_guest_tests::{Host, Image, on_host, sh};

use crate::puppet::{Puppet, UNKNOWN_NMI, stock_kernel};

const APIC_BASE: u32 = 0x1b;
const ROUNDS: usize = 3;
const CPU_1_ANSWERED: &str = "NMI backtrace for cpu 1\n";
/// A period that is never reached, so that any NMI in the guest is one without a PMI.
const NO_PMIS: u64 = 1 << 40;

/// Has the host's CPU 0 ask the others for a backtrace, and waits for as long as it does.
fn ask_host_for_backtraces() {
    let ask = || {
        pin_thread(0, 0);
        fs::write("/proc/sysrq-trigger", "l").unwrap();
    };
    thread::spawn(ask).join().unwrap();
}

fn take_host_log() -> String {
    sh("dmesg -c").output()
}

/// Runs `work` while the guest samples on vCPU 1. Returns how many PMIs it handled beyond its due.
fn while_sampling(guest: &mut Puppet, work: impl FnOnce(&mut Puppet)) -> u64 {
    guest.tell("spin 1 1000");
    let before = guest.counts(1).direct_pmis;
    work(guest);
    let direct = guest.counts(1).direct_pmis - before;
    let (due, handled) = guest.rest();
    println!("{due} PMIs were due, {handled} handled, and {direct} direct during the work");
    assert!(direct > due / 2);
    assert!(!guest.take_log().contains(UNKNOWN_NMI));
    handled.checked_sub(due).expect("no PMI is lost")
}

fn guests_backtraces(guest: &mut Puppet) {
    for _ in 0..ROUNDS {
        guest.tell("backtrace");
        let log = guest.take_log();
        assert_eq!(log.matches(CPU_1_ANSWERED).count(), 1, "{log}");
        assert!(!log.contains(UNKNOWN_NMI), "{log}");
    }
}

/// Linux has no handler for these, and says so.
fn injected_nmis(guest: &mut Puppet) {
    for vcpu in [1, 0, 1] {
        guest.vm.inject_nmi(vcpu).unwrap();
        thread::sleep(Duration::from_micros(500));
        let log = guest.take_log();
        assert_eq!(log.matches(UNKNOWN_NMI).count(), 1, "{log}");
        assert!(log.contains(&format!("on CPU {vcpu}.")), "{log}");
    }
    let error = guest.vm.inject_nmi(2).unwrap_err().to_string();
    assert_eq!(error, "this VM has no vCPU 2; choose one below 2");
}

/// Linux heeds one in ten of the watchdog's NMIs that come early, and reports a lockup when it has
/// heeded two with no tick of the watchdog's timer between.
const WATCHDOG_NMIS: u64 = 30;

/// The watchdog's period is too long to simulate, so its counter of cycles is moved on.
fn watchdog_barks(guest: &mut Puppet) {
    let cycles = msr::FIXED_CTR0 + 1;
    let nearly_full = (1_u64 << 48) - 100;
    for _ in 0..WATCHDOG_NMIS {
        guest.tell(&format!("wrmsr 1 {cycles} {nearly_full}"));
    }
    let log = guest.take_log();
    assert!(log.contains("hard LOCKUP on cpu 1"), "{log}");
    assert!(!log.contains(UNKNOWN_NMI), "{log}");
}

fn hosts_backtraces(guest: &mut Puppet) {
    let before = guest.counts(1).replays;
    for _ in 0..ROUNDS {
        ask_host_for_backtraces();
    }
    let log = take_host_log();
    assert_eq!(log.matches(CPU_1_ANSWERED).count(), ROUNDS, "{log}");
    assert_eq!(log.matches("Comm: vcpu1").count(), ROUNDS, "{log}");
    // One that comes while the vCPU is out of the guest needs no replay.
    let replays = guest.counts(1).replays - before;
    println!("{replays} of {ROUNDS} host NMIs were replayed");
    assert!(replays > 0);
    assert_eq!(guest.take_log(), "");
}

#[test]
fn an_unmodified_guest_that_samples_gets_its_own_nmis_and_not_the_hosts() {
    on_host(Host::patched().cpus(3).lab_only(), || {
        pin_thread(0, 0);
        let mut guest = Puppet::start(stock_kernel(), Policy::Always, &[2, 1], "nmi_watchdog=1");
        for work in [guests_backtraces, injected_nmis, hosts_backtraces] {
            assert_eq!(while_sampling(&mut guest, work), 0);
        }
        // Two overflows can share a PMI.
        let extra = while_sampling(&mut guest, watchdog_barks);
        assert!((WATCHDOG_NMIS / 2..=WATCHDOG_NMIS).contains(&extra));

        // Linux does not survive the loss of an APIC.
        guest.send(&format!("wrmsr 1 {APIC_BASE} 0"));
        assert_eq!(guest.vm.wait().unwrap(), Exit::Panic);
        let error = guest.vm.inject_nmi(1).unwrap_err().to_string();
        assert!(error.contains("leave its local APIC enabled"), "{error}");
    });
}

fn take_out(mechanism: &str, is_out: bool) {
    let path = format!("/sys/module/lab_switches/parameters/without_{mechanism}");
    fs::write(path, u8::from(is_out).to_string()).unwrap();
}

#[test]
fn without_tracking_only_the_hypercall_returns_a_hosts_nmi() {
    on_host(Host::switchable().cpus(3).image(Image::Patched), || {
        // CPU 0 will spin for up to ten seconds, until its NMI is answered.
        pin_thread(0, 2);
        let mut guest = Puppet::start(Image::Patched.path(), Policy::Always, &[1], "");
        guest.tell(&format!("spin 0 {NO_PMIS}"));
        take_out("nmi_tracking", true);

        ask_host_for_backtraces();
        assert!(take_host_log().contains(CPU_1_ANSWERED));
        assert_eq!(guest.counts(0).replays, 1);
        assert_eq!(guest.take_log(), "");

        take_out("nmi_hypercall", true);
        thread::sleep(Duration::from_millis(1));
        let asking = thread::spawn(ask_host_for_backtraces);
        thread::sleep(Duration::from_millis(5));
        let guests_log = guest.take_log();
        let hosts_log = take_host_log();
        assert!(guests_log.contains(UNKNOWN_NMI), "{guests_log}");
        assert!(hosts_log.contains("Sending NMI from CPU 0"), "{hosts_log}");
        assert!(!hosts_log.contains(CPU_1_ANSWERED), "{hosts_log}");
        assert!(!asking.is_finished());

        // To end the wait, give the guest another NMI that it cannot explain.
        take_out("nmi_hypercall", false);
        guest.vm.inject_nmi(0).unwrap();
        asking.join().unwrap();
        assert!(take_host_log().contains(CPU_1_ANSWERED));
        guest.rest();
        guest.finish();
    });
}
