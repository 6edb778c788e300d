//! A guest that leaves it to KVM to unmask its LVTPC takes each PMI once, in one exit.

use std::sync::atomic::Ordering::SeqCst;

use tallyvm_guest_tests::Host;
use tallyvm_guest_tests::pmu::meter::Reading;
use tallyvm_guest_tests::pmu::msr::*;
use tallyvm_guest_tests::pmu::workload::known_loop;
use tallyvm_vpmu::uapi::{
    KVM_PMU_PASSTHROUGH_AUTO_UNMASK as AUTO_UNMASK, KVM_PMU_PASSTHROUGH_ENABLE as ENABLE,
    KVM_PMU_PASSTHROUGH_NMI as NMI, MSR_KVM_PMI_AUTO_UNMASK as AGREEMENT,
};
use tallyvm_vpmu::{Mode, Policy, Request};

use crate::apic::{self, AS_NMI, LVTPC, MASKED, X2APIC, XAPIC};
use crate::branches::recorder;
use crate::guest::{Mailbox, call_kvm, rdmsr, try_rdmsr, try_wrmsr, wrmsr};
use crate::nmi::sampling::*;
use crate::nmi::skid::{LONG, sweep_briefly};
use crate::nmi::sweep::{self, Delivery, Exit};
use crate::puppet::Puppet;
use crate::switches::assert_needs;
use crate::uapi::refusal;
use crate::{Outcome, assert_pass, ensure, ensure_eq, on_guest_cpu, on_test_cpu};

/// Long enough for a handler to start before a second PMI comes.
const SKID: u32 = 400;

/// Its handler never writes the LVTPC.
fn sampling_guest(apic_mode: u64, accepts: bool) -> Result<Puppet, String> {
    let mut guest = Puppet::new(&Request::new(Mode::Passthrough));
    guest.run(move |mailbox| {
        apic::enable(apic_mode);
        prepare_counter();
        mailbox.on_nmi(handle_pmi);
        wrmsr(AGREEMENT, accepts.into());
        apic::write(LVTPC, AS_NMI);
    })?;
    Ok(guest)
}

/// In the guest.
fn take_pmis(mailbox: &Mailbox) {
    for _ in 0..10 {
        expect(mailbox, &mailbox.nmis, 1, || overflow_after(1));
        known_loop(SKID.into());
    }
    mailbox.check(mailbox.nmis.load(SeqCst), mailbox.pmis.load(SeqCst));
    mailbox.check(apic::read(LVTPC).into(), AS_NMI.into());
}

fn pmis_keep_coming_without_a_write() -> Outcome {
    sampling_guest(XAPIC, true)?.run(take_pmis)?;
    let mut guest = sampling_guest(X2APIC, true)?;
    guest.run(take_pmis)?;
    ensure_eq(guest.counts().pmu_auto_unmasks, 10, "unmasked PMIs")
}

fn a_pmi_takes_one_exit() -> Outcome {
    let exits = sampling_guest(X2APIC, true)?.run(|mailbox| {
        let one = |_| Reading::of(|| take_a_pmi(mailbox)).exits;
        (0..3).map(one).min()
    })?;
    ensure_eq(exits, Some(1), "exits")
}

/// KVM then switches the PMU around each entry. It does not wait for a PMI that skids.
fn they_keep_coming_beside_the_hosts_events() -> Outcome {
    let mut guest = sampling_guest(X2APIC, true)?;
    // The first fetch from a page of code exits, which during a skid would cost that PMI.
    guest.run(take_pmis)?;
    let mut outcome = Ok(());
    let target = tallyvm_guest_tests::pmu::event::Target::Thread(0);
    recorder(target).count(&mut || outcome = guest.run(take_pmis));
    outcome?;
    ensure(guest.counts().pmu_fallbacks > 0, "the PMU stayed resident")
}

fn the_guests_own_writes_still_count() -> Outcome {
    sampling_guest(X2APIC, true)?.run(|mailbox| {
        apic::write(LVTPC, AS_NMI | MASKED);
        expect(mailbox, &mailbox.nmis, 0, || overflow_after(1));
        mailbox.check(claim(mailbox).into(), 1);
        unmask();
        take_a_pmi(mailbox);
        wrmsr(AGREEMENT, 0);
        take_a_pmi(mailbox);
        mailbox.check(apic::read(LVTPC).into(), (AS_NMI | MASKED).into());
    })
}

fn a_guest_that_has_not_accepted_is_masked() -> Outcome {
    sampling_guest(X2APIC, false)?.run(|mailbox| {
        take_a_pmi(mailbox);
        mailbox.check(apic::read(LVTPC).into(), (AS_NMI | MASKED).into());
        mailbox.check(try_wrmsr(AGREEMENT, 2).into(), 0);
    })
}

fn only_plain_passthrough_offers_it() -> Outcome {
    for mode in [Mode::Kvm, Mode::NmiPassthrough(Policy::OnDemand)] {
        let mut guest = Puppet::new(&Request::new(mode));
        let seen = guest.run(|_| (try_rdmsr(AGREEMENT), try_wrmsr(AGREEMENT, 1)))?;
        ensure_eq(seen, (None, false), "the MSR")?;
    }
    let refusals = [AUTO_UNMASK, ENABLE | NMI | AUTO_UNMASK].map(refusal);
    ensure_eq(refusals, [Some(libc::EINVAL); 2], "the refusals")
}

/// The kernel that starts next may know nothing of it.
fn an_init_ends_the_agreement() -> Outcome {
    const INIT: u32 = 0x4500;
    let mut guest = sampling_guest(X2APIC, true)?;
    ensure_eq(guest.save(AGREEMENT), 1, "the saved MSR")?;
    let end = guest.run(|_| apic::send_to_self(INIT));
    ensure(end.is_err(), "the guest ran on")?;
    ensure_eq(guest.save(AGREEMENT), 0, "the MSR after INIT")
}

/// The second counter overflows anywhere from the first one's skid to past the handler's start. As
/// in Linux, a handler that finds two overflows excuses one NMI that finds none.
fn a_second_overflow_is_neither_lost_nor_unknown() -> Outcome {
    extern "C" fn handler(mailbox: &Mailbox) {
        let running = rdmsr(GLOBAL_CTRL);
        wrmsr(GLOBAL_CTRL, 0);
        let status = rdmsr(GLOBAL_STATUS);
        wrmsr(GLOBAL_STATUS_RESET, status);
        let found = u64::from(status.count_ones());
        let was_excused = mailbox.request.swap((found > 1).into(), SeqCst);
        mailbox.check(found.min(1) | was_excused, 1);
        mailbox.pmis.fetch_add(found, SeqCst);
        wrmsr(GLOBAL_CTRL, running);
    }
    let mut guest = sampling_guest(X2APIC, true)?;
    guest.run(|mailbox| {
        mailbox.on_nmi(handler);
        wrmsr(EVTSEL0 + 1, rdmsr(EVTSEL0));
        for distance in 1..2 * u64::from(SKID) {
            expect(mailbox, &mailbox.pmis, 2, || {
                wrmsr(GLOBAL_CTRL, 0);
                wrmsr(PMC0, u64::MAX);
                wrmsr(PMC0 + 1, distance.wrapping_neg());
                wrmsr(GLOBAL_CTRL, 0b11);
            });
            known_loop(SKID.into());
            call_kvm();
        }
    })
}

fn late_pmis_come_after_each_exit() -> Outcome {
    let sweep = |exit| sweep_briefly(Delivery::AutoUnmask, LONG, exit);
    [Exit::Cleared, Exit::Halt].into_iter().try_for_each(sweep)
}

/// This processor raises a PMI again if the LVTPC is unmasked too soon.
#[test]
fn kvm_needs_to_unmask_and_to_hide_the_overflow_meanwhile() {
    on_guest_cpu(Host::switchable().skid(SKID).retrigger(), || {
        assert_pass(&[
            scenario!(a_pmi_takes_one_exit),
            scenario!(they_keep_coming_beside_the_hosts_events),
            scenario!(the_guests_own_writes_still_count),
            scenario!(a_guest_that_has_not_accepted_is_masked),
            scenario!(only_plain_passthrough_offers_it),
            scenario!(a_second_overflow_is_neither_lost_nor_unknown),
        ]);
        for mechanism in ["auto_unmask", "overflow_hiding"] {
            assert_needs(mechanism, scenario!(pmis_keep_coming_without_a_write));
        }
        assert_needs("auto_unmask_reset", scenario!(an_init_ends_the_agreement));
    });
}

#[test]
fn a_pmi_that_outlasts_the_vcpus_turn_needs_waiting_for() {
    let host = Host::switchable().skid(LONG);
    on_test_cpu(host.expect_warning(crate::kernel_log::UNKNOWN_NMI), || {
        assert_needs("pmi_drain", scenario!(late_pmis_come_after_each_exit));
    });
}

#[test]
#[ignore = "a sweep: `cargo lab check-all slow-tests` runs it"]
fn no_pmi_is_lost_or_doubled_over_a_sweep_of_skid_and_phase() {
    sweep::over_skids(sweep::in_either_apic_mode, &[(Delivery::AutoUnmask, 1800)]);
}
