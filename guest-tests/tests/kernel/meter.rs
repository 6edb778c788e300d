//! A guest cannot change its bill, and its own counts stay exact.

use tallyvm_guest_tests::Host;
use tallyvm_guest_tests::pmu::event::{self, Event, Target};
use tallyvm_guest_tests::pmu::meter::{self, Reading};
use tallyvm_guest_tests::pmu::msr::*;
use tallyvm_guest_tests::pmu::workload::{known_exits, known_loop};
use tallyvm_vpmu::{Meter, Mode, Policy, Request};

use crate::guest::{Mailbox, count, rdmsr, try_rdpmc, try_wrmsr, wrmsr};
use crate::puppet::Puppet;
use crate::registers::*;
use crate::switches::assert_needs;
use crate::{GUEST_CPU, Outcome, assert_pass, ensure, ensure_eq, on_guest_cpu};

const BRANCHES: u64 = 20_000;
const GLOBAL_STATUS_SET: u32 = 0x391;
const COUNTERS_FROZEN: u64 = 1 << 59;
const DEBUGCTL: u32 = 0x1d9;
const FREEZE_COUNTERS_ON_PMI: u64 = 1 << 12;
const MAX_GENERAL: u32 = 8;

struct Metered {
    guest: Puppet,
    meter: Meter,
}

impl Metered {
    fn new(mode: Mode) -> Self {
        Self::with(Request::new(mode))
    }

    fn with(mut request: Request) -> Self {
        request.meter = true;
        let guest = Puppet::new(&request);
        let meter = guest.plan().open_meter(guest.vcpu()).unwrap().unwrap();
        Self { guest, meter }
    }

    /// Runs `work`, whose bill must be within 1% of the simulator's own count.
    fn bill(&mut self, work: impl Fn(&Mailbox) + Copy + 'static) -> Outcome {
        let before = (self.meter.read().unwrap(), meter::guest_instructions());
        self.guest.run(work)?;
        let truth = meter::guest_instructions() - before.1;
        let billed = self.meter.read().unwrap() - before.0;
        // The simulator's core takes a cycle for each instruction.
        let is_right = |count: u64| count.abs_diff(truth) * 100 <= truth;
        ensure(
            truth > BRANCHES && is_right(billed.instructions) && is_right(billed.cycles),
            format!("billed {billed:?} for {truth} instructions"),
        )
    }
}

/// It tries every register that it knows of, whether or not it has been told of it.
fn cheat(_: &Mailbox) {
    for value in [0, COUNT_BRANCHES | EVTSEL_INT, COUNTER_MASK, u64::MAX] {
        known_loop(BRANCHES);
        try_wrmsr(DEBUGCTL, FREEZE_COUNTERS_ON_PMI);
        try_wrmsr(GLOBAL_STATUS_SET, COUNTERS_FROZEN);
        for index in 0..MAX_GENERAL {
            for first in [EVTSEL0, PMC0, A_PMC0, FIXED_CTR0] {
                try_wrmsr(first + index, value);
            }
        }
        for register in [FIXED_CTR_CTRL, GLOBAL_STATUS_RESET, GLOBAL_CTRL] {
            try_wrmsr(register, value);
        }
        known_loop(BRANCHES);
    }
}

fn a_cheat_is_billed_in_full() -> Outcome {
    Metered::new(Mode::Passthrough).bill(cheat)
}

fn so_is_it_in_every_other_mode() -> Outcome {
    let mut with_selectors = Request::new(Mode::Passthrough);
    with_selectors.msrs = Some("counters,globals,selectors".parse().unwrap());
    with_selectors.lbr = true;
    Metered::with(with_selectors).bill(cheat)?;
    [Mode::Off, Mode::Kvm, Mode::NmiPassthrough(Policy::Always)]
        .into_iter()
        .try_for_each(|mode| Metered::new(mode).bill(cheat))
}

fn count_exactly(mailbox: &Mailbox) {
    wrmsr(GLOBAL_CTRL, 0);
    wrmsr(EVTSEL0 + 1, COUNT_BRANCHES);
    wrmsr(PMC0 + 1, 0);
    count(0b10, 10, BRANCHES);
    mailbox.check(rdmsr(PMC0 + 1), 10 + BRANCHES);
    mailbox.check(rdmsr(GLOBAL_CTRL) | rdmsr(GLOBAL_STATUS), 0);
}

fn count_with_every_counter(mailbox: &Mailbox) {
    let general = Layout::here().general;
    wrmsr(GLOBAL_CTRL, 0);
    for index in 0..general {
        wrmsr(EVTSEL0 + index, COUNT_BRANCHES);
        wrmsr(PMC0 + index, 0);
    }
    count((1 << general) - 1, 1, BRANCHES);
    (0..general).for_each(|index| mailbox.check(rdmsr(PMC0 + index), 1 + BRANCHES));
}

fn vms_of_all_kinds_take_turns() -> Outcome {
    let mut without_pmu = Metered::new(Mode::Off);
    let mut with_pmu = Metered::new(Mode::Passthrough);
    let mut unmetered = Puppet::new(&Request::new(Mode::Passthrough));
    for _ in 0..3 {
        without_pmu.bill(|mailbox| {
            mailbox.check(try_rdpmc(3).is_some().into(), 0);
            known_loop(BRANCHES);
        })?;
        unmetered.run(count_with_every_counter)?;
        with_pmu.bill(count_exactly)?;
        with_pmu.bill(count_with_every_counter)?;
    }
    Ok(())
}

fn the_host_counts_the_same_cpu_meanwhile() -> Outcome {
    let host = Event::open(event::attributes(event::BRANCHES), Target::Cpu(GUEST_CPU)).unwrap();
    let mut metered = Metered::new(Mode::Passthrough);
    host.during(|| {
        metered
            .bill(count_exactly)
            .and_then(|()| metered.bill(cheat))
    })?;
    ensure(metered.guest.counts().pmu_fallbacks > 0, "KVM kept the PMU")
}

/// The meter keeps the counters armed, and must neither do that for the LBR nor prevent it.
fn the_lbr_is_armed_only_when_it_is_used() -> Outcome {
    const LBR_CTL: u32 = 0x14ce;
    let mut request = Request::new(Mode::Passthrough);
    request.lbr = true;
    let mut metered = Metered::with(request);
    metered.bill(count_exactly)?;
    ensure_eq(metered.guest.counts().lbr_loads, 0, "loads")?;
    metered.bill(|_| {
        _ = try_wrmsr(LBR_CTL, 0b111) || try_wrmsr(DEBUGCTL, 1);
        known_loop(BRANCHES);
    })?;
    ensure(metered.guest.counts().lbr_loads > 0, "it was never loaded")
}

/// The least of several leaves out the host's ticks.
fn exits_of(guest: &mut Puppet) -> u64 {
    let work = |_: &Mailbox| {
        known_loop(BRANCHES);
        known_exits(100);
    };
    let once = |_| Reading::of(|| guest.run(work).unwrap()).exits;
    (0..5).map(once).min().unwrap()
}

fn a_guest_without_a_pmu_takes_no_extra_exit() -> Outcome {
    let plain = exits_of(&mut Puppet::new(&Request::default()));
    ensure_eq(exits_of(&mut Metered::new(Mode::Off).guest), plain, "exits")
}

#[test]
fn the_bill_needs_the_intercept_of_the_global_control() {
    on_guest_cpu(Host::switchable().lab_only(), || {
        assert_needs("meter_intercept", scenario!(a_cheat_is_billed_in_full));
        assert_pass(&[
            scenario!(so_is_it_in_every_other_mode),
            scenario!(vms_of_all_kinds_take_turns),
            scenario!(the_lbr_is_armed_only_when_it_is_used),
            scenario!(the_host_counts_the_same_cpu_meanwhile),
            scenario!(a_guest_without_a_pmu_takes_no_extra_exit),
        ]);
    });
}

#[test]
fn the_microcode_leaves_the_meters_counter_alone() {
    on_guest_cpu(Host::patched().tsx_force_abort(), || {
        assert_pass(&[scenario!(vms_of_all_kinds_take_turns)]);
    });
}

fn perf_bills_a_cheat_in_full() -> Outcome {
    Metered::new(Mode::Off).bill(cheat)?;
    let mut with_pmu = Metered::new(Mode::Kvm);
    with_pmu.bill(count_with_every_counter)?;
    with_pmu.bill(cheat)
}

#[test]
fn on_a_stock_host_perf_is_the_meter() {
    on_guest_cpu(Host::emulated().lab_only(), || {
        assert_pass(&[
            scenario!(perf_bills_a_cheat_in_full),
            scenario!(a_guest_without_a_pmu_takes_no_extra_exit),
        ]);
    });
}
