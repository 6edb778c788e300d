//! KVM switches a guest's PMU only while the guest uses it, and neither side loses a count by that.

use std::arch::asm;
use std::sync::atomic::Ordering::SeqCst;

use tallyvm_guest_tests::Host;
use tallyvm_guest_tests::pmu::event::{self, BRANCHES, Event, Target};
use tallyvm_guest_tests::pmu::meter::{Reading, rdpmc};
use tallyvm_guest_tests::pmu::msr::*;
use tallyvm_guest_tests::pmu::workload::known_loop;
use tallyvm_vpmu::{Mode, Policy, Request};

use crate::apic::{self, AS_NMI, LVTPC, X2APIC};
use crate::guest::{Mailbox, arm_with, call_kvm, count, rdmsr, wrmsr};
use crate::machine::SCRATCH;
use crate::puppet::Puppet;
use crate::registers::*;
use crate::switches::assert_needs;
use crate::{GUEST_CPU, Outcome, assert_pass, ensure, ensure_eq, on_guest_cpu};

const CYCLES: u64 = 3;

fn new_guest(mode: Mode) -> Puppet {
    Puppet::new(&Request::new(mode))
}

fn ensure_transitions(guest: &Puppet, arms: u64, disarms: u64) -> Outcome {
    let counts = guest.counts();
    ensure_eq(
        (counts.pmu_arms, counts.pmu_disarms),
        (arms, disarms),
        "arms and disarms",
    )
}

/// What Linux does at boot: it looks for counters that firmware uses, and tries one out.
fn a_probe_finds_the_pmu_and_does_not_arm_it() -> Outcome {
    let mut guest = new_guest(Mode::Passthrough);
    guest.run(|mailbox| {
        for index in 0..Layout::here().general {
            mailbox.check(rdmsr(EVTSEL0 + index), 0);
        }
        mailbox.check(rdmsr(FIXED_CTR_CTRL), 0);
        wrmsr(A_PMC0, rdmsr(A_PMC0) ^ 0xffff);
        mailbox.check(rdmsr(A_PMC0), 0xffff);
        mailbox.check(rdpmc(0), 0xffff);
        wrmsr(GLOBAL_CTRL, Layout::here().global_bits());
        wrmsr(EVTSEL0, COUNT_BRANCHES & !EVTSEL_EN);
        call_kvm();
    })?;
    ensure_eq(guest.counts().pmu_loads, 0, "loads")?;
    ensure_transitions(&guest, 0, 0)
}

fn a_guest_that_keeps_reading_is_armed() -> Outcome {
    let mut guest = new_guest(Mode::Passthrough);
    let read_often = |_: &Mailbox| Reading::of(|| (0..1000).for_each(|_| _ = rdpmc(0))).exits;
    let exits = guest.run(read_often)?;
    ensure((32..50).contains(&exits), format!("{exits} exits"))?;
    guest.idle()?;
    ensure_transitions(&guest, 1, 1)
}

fn an_enabled_counter_keeps_it_armed() -> Outcome {
    let enablers: [fn(); _] = [|| arm_with(1), || wrmsr(FIXED_CTR_CTRL, FIXED_RING_0)];
    enablers.into_iter().try_for_each(|enable| {
        let mut guest = new_guest(Mode::Passthrough);
        guest.run(move |_| {
            wrmsr(GLOBAL_CTRL, 0);
            enable();
        })?;
        guest.idle()?;
        ensure_transitions(&guest, 1, 0)
    })
}

/// In the guest: the selector's writes start and stop the counter, and so cross from one state to
/// the other with `GLOBAL_CTRL` set. Returns the counter.
fn count_between_selector_writes(selector: u64, branches: u64) -> u64 {
    wrmsr(EVTSEL0, selector);
    known_loop(branches);
    wrmsr(EVTSEL0, 0);
    rdpmc(0)
}

fn no_count_is_lost_on_the_way_in_or_out() -> Outcome {
    const START: u64 = 0x1234_5678_9abc;
    let measure = |_: &Mailbox| count_between_selector_writes(COUNT_BRANCHES, 1000);
    let mut always_armed = new_guest(Mode::Kvm);
    let step = always_armed.run(measure)?;
    ensure(step >= 1000, "nothing was counted")?;

    let mut guest = new_guest(Mode::Passthrough);
    guest.run(|_| wrmsr(A_PMC0, START))?;
    for cycle in 1..=CYCLES {
        ensure_eq(
            guest.run(measure)?,
            START + cycle * step,
            "the armed counter",
        )?;
        ensure_transitions(&guest, cycle, cycle - 1)?;
        guest.idle()?;
        ensure_transitions(&guest, cycle, cycle)?;

        let loads = guest.counts().pmu_loads;
        ensure_eq(
            guest.run(|_| rdpmc(0))?,
            START + cycle * step,
            "the disarmed counter",
        )?;
        ensure_eq(guest.counts().pmu_loads, loads, "loads")?;
    }
    Ok(())
}

/// The guest prepares each PMI while disarmed, and acknowledges it when disarmed again.
fn no_pmi_or_overflow_is_lost() -> Outcome {
    [Mode::Passthrough, Mode::NmiPassthrough(Policy::Always)]
        .into_iter()
        .try_for_each(|mode| {
            let mut guest = new_guest(mode);
            guest.run(|_| apic::enable(X2APIC))?;
            for cycle in 1..=CYCLES {
                guest.run(move |mailbox| {
                    apic::write(LVTPC, AS_NMI);
                    wrmsr(PMC0, 10_u64.wrapping_neg());
                    count_between_selector_writes(COUNT_BRANCHES | EVTSEL_INT, 1000);
                    mailbox.check(mailbox.nmis.load(SeqCst), cycle);
                })?;
                guest.idle()?;
                guest.run(|mailbox| {
                    mailbox.check(apic::read(LVTPC).into(), (AS_NMI | apic::MASKED).into());
                    mailbox.check(rdmsr(GLOBAL_STATUS), 1);
                    wrmsr(GLOBAL_STATUS_RESET, 1);
                    mailbox.check(rdmsr(GLOBAL_STATUS), 0);
                })?;
            }
            ensure_transitions(&guest, CYCLES, CYCLES)
        })
}

/// In the guest.
fn enter_vmx_operation() {
    const FEATURE_CONTROL: u32 = 0x3a;
    const LOCKED_WITH_VMX_ON: u64 = 0b101;
    const VMX_BASIC: u32 = 0x480;
    const CR4_VMXE: u64 = 1 << 13;
    wrmsr(FEATURE_CONTROL, LOCKED_WITH_VMX_ON);
    // SAFETY: nothing else uses the page, which becomes the VMXON region.
    unsafe {
        (SCRATCH as *mut u64).write_volatile(rdmsr(VMX_BASIC) & 0x7fff_ffff);
        asm!(
            "mov {cr4}, cr4",
            "or {cr4}, {vmxe}",
            "mov cr4, {cr4}",
            "vmxon [{region}]",
            cr4 = out(reg) _,
            vmxe = const CR4_VMXE,
            region = in(reg) &SCRATCH,
        );
    }
}

fn vmxon_arms_it_for_good() -> Outcome {
    let mut guest = new_guest(Mode::Passthrough);
    guest.run(|_| {
        wrmsr(A_PMC0, 1000);
        enter_vmx_operation();
    })?;
    guest.idle()?;
    ensure_transitions(&guest, 1, 0)?;
    guest.run(|mailbox| {
        wrmsr(GLOBAL_CTRL, 0);
        wrmsr(EVTSEL0, COUNT_BRANCHES);
        count(1, 5, 100);
        mailbox.check(rdpmc(0), 1105);
    })
}

/// The host's branches while `guest` makes exits and runs a far longer loop of its own.
fn host_branches(guest: &mut Puppet, event: &Event) -> Result<u64, String> {
    let mut outcome = Ok(());
    let mut once = || {
        event.count(&mut || {
            outcome = guest.run(|_| {
                (0..100).for_each(|_| call_kvm());
                known_loop(200_000);
            });
        })
    };
    // The least leaves out page faults and the timer.
    let least = once().min(once()).min(once());
    outcome.map(|()| least)
}

fn the_host_counts_its_exits_as_for_a_vm_without_a_pmu() -> Outcome {
    let event = Event::open(event::attributes(BRANCHES), Target::Cpu(GUEST_CPU)).unwrap();
    let expected = host_branches(&mut new_guest(Mode::Off), &event)?;
    let ensure_alike = |guest: &mut Puppet, when| {
        let seen = host_branches(guest, &event)?;
        ensure(
            seen.abs_diff(expected) < expected / 10,
            format!("the host counted {seen} branches {when}, and {expected} without a PMU"),
        )
    };
    let mut guest = new_guest(Mode::Passthrough);
    ensure_alike(&mut guest, "before arming")?;

    // It arms and disarms while the event counts.
    let mut outcome = Ok(());
    event.count(&mut || {
        outcome = guest.run(|mailbox| {
            wrmsr(GLOBAL_CTRL, 0);
            wrmsr(EVTSEL0, COUNT_BRANCHES);
            count(1, 5, 100);
            wrmsr(EVTSEL0, 0);
            mailbox.check(rdpmc(0), 105);
        });
        outcome = outcome.clone().and(guest.idle());
    });
    outcome?;
    ensure_transitions(&guest, 1, 1)?;
    ensure_alike(&mut guest, "after disarming")
}

#[test]
fn an_idle_pmu_is_left_to_the_host() {
    on_guest_cpu(Host::switchable(), || {
        assert_pass(&[
            scenario!(a_guest_that_keeps_reading_is_armed),
            scenario!(an_enabled_counter_keeps_it_armed),
            scenario!(no_count_is_lost_on_the_way_in_or_out),
            scenario!(no_pmi_or_overflow_is_lost),
            scenario!(vmxon_arms_it_for_good),
        ]);
        assert_needs(
            "lazy_arming",
            scenario!(a_probe_finds_the_pmu_and_does_not_arm_it),
        );
        assert_needs(
            "disarmed_controls",
            scenario!(the_host_counts_its_exits_as_for_a_vm_without_a_pmu),
        );
    });
}
