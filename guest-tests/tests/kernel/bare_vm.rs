//! A one-vCPU VM that runs a function of this executable in ring 0, with no OS around it.
//!
//! The executable is mapped into the guest, read-only and at the addresses that it has here. The
//! function therefore must not use the heap, statics that change, or the C library. It shares one
//! [`Mailbox`] with the test, which costs no exit and so leaves the PMU state where it is.

use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use kvm_bindings::kvm_msi;
use kvm_ioctls::{VcpuExit, VcpuFd, VmFd};
use tallyvm_guest_tests::pmu::pin_thread;
use tallyvm_vpmu::{Counts, Mode, MsrGroups, Request, Statistics};
use vm_memory::GuestMemoryMmap;

use crate::guest::{self, Mailbox, Routine};
use crate::kernel_log::{KernelLog, UNKNOWN_NMI};
use crate::machine::{Machine, mailbox};
use crate::{Outcome, apic, ensure};

/// What the host logs for an interrupt that it never asked for.
const STRAY_INTERRUPTS: [&str; 3] = [UNKNOWN_NMI, "No irq handler", "Spurious "];
/// A guest that takes longer than this has halted for good.
const PATIENCE: Duration = Duration::from_secs(2);

thread_local! {
    /// The mode of [`Options::passthrough`], so that a test can repeat scenarios in another.
    pub static MODE: Cell<Mode> = const { Cell::new(Mode::Passthrough) };
    /// Whether every VM with NMI passthrough also has the group `lvtpc`, to the same end.
    pub static WITH_LVTPC: Cell<bool> = const { Cell::new(false) };
}

/// How to build a [`BareVm`].
#[derive(Clone, Copy)]
pub struct Options {
    pub mode: Mode,
    /// The host CPU that the vCPU runs on.
    pub cpu: usize,
    /// For the routine, in [`Mailbox::argument`].
    pub argument: u64,
    pub msrs: Option<MsrGroups>,
    pub lbr: bool,
    /// For the routine, in [`Mailbox::auto_unmasks`].
    pub auto_unmasks: bool,
}

impl Options {
    pub fn passthrough(argument: u64) -> Self {
        Self {
            mode: MODE.get(),
            cpu: crate::GUEST_CPU,
            argument,
            msrs: None,
            lbr: false,
            auto_unmasks: false,
        }
    }
}

pub struct BareVm {
    mode: Mode,
    pub has_lvtpc: bool,
    /// How the vCPU's thread ended, as it reports and once that is received.
    report: Mutex<mpsc::Receiver<Outcome>>,
    end: OnceLock<Outcome>,
    thread_id: libc::pid_t,
    statistics: Statistics,
    log: KernelLog,
    vm: VmFd,
    memory: Arc<GuestMemoryMmap>,
}

impl BareVm {
    pub fn start(options: Options, routine: Routine) -> Self {
        Self::start_with_vmm(options, routine, |_| ())
    }

    /// Runs `vmm` on the vCPU's thread whenever the routine [calls](guest::call_vmm) it.
    pub fn start_with_vmm(
        options: Options,
        routine: Routine,
        vmm: impl FnMut(&VcpuFd) + Send + 'static,
    ) -> Self {
        let log = KernelLog::from_now();
        let mut request = Request::new(options.mode);
        (request.msrs, request.lbr) = (options.msrs, options.lbr);
        if WITH_LVTPC.get() && matches!(options.mode, Mode::NmiPassthrough(_)) {
            request.msrs.get_or_insert_default().lvtpc = true;
        }
        let Machine {
            vcpu, vm, memory, ..
        } = Machine::new(&request, routine, |_| ());
        let memory = Arc::new(memory);
        mailbox(&memory).argument.store(options.argument, SeqCst);
        mailbox(&memory)
            .auto_unmasks
            .store(options.auto_unmasks, SeqCst);

        let statistics = Statistics::open(&vcpu).unwrap();
        let (send_id, id) = mpsc::channel();
        let (send_report, report) = mpsc::channel();
        let memory_in_use = Arc::clone(&memory);
        thread::spawn(move || {
            pin_thread(0, options.cpu);
            // SAFETY: gettid has no preconditions.
            send_id.send(unsafe { libc::gettid() }).unwrap();
            let outcome = run(vcpu, vmm);
            drop(memory_in_use);
            send_report.send(outcome)
        });
        Self {
            mode: options.mode,
            has_lvtpc: request.msrs.is_some_and(|msrs| msrs.lvtpc),
            report: Mutex::new(report),
            end: OnceLock::new(),
            thread_id: id.recv().unwrap(),
            statistics,
            log,
            vm,
            memory,
        }
    }

    pub fn mailbox(&self) -> &Mailbox {
        mailbox(&self.memory)
    }

    /// A second vCPU, which never runs.
    pub fn add_idle_vcpu(&self) -> VcpuFd {
        self.vm.create_vcpu(1).unwrap()
    }

    /// Sends the guest an NMI as a device would.
    pub fn send_nmi(&self) {
        let message = kvm_msi {
            address_lo: apic::XAPIC_BASE.try_into().unwrap(),
            data: apic::AS_NMI,
            ..Default::default()
        };
        assert_eq!(self.vm.signal_msi(message).unwrap(), 1);
    }

    pub fn thread_id(&self) -> libc::pid_t {
        self.thread_id
    }

    pub fn counts(&self) -> Counts {
        self.statistics.read().unwrap()
    }

    /// The PMIs that the hardware raised as NMIs, which it does only for an armed guest.
    pub fn armed_pmis(&self) -> u64 {
        let taken = self.mailbox().nmis.load(SeqCst);
        let counts = self.counts();
        let mut direct = counts.nmi.direct_pmis;
        if self.has_lvtpc {
            // KVM sees few of them, and injects those whose delivery meets a page fault.
            direct = direct.max(taken.saturating_sub(counts.nmi_injections));
        }
        direct + counts.nmi.skids
    }

    /// Waits until the guest has begun and ended a round of its work.
    pub fn wait_for_a_round(&self) {
        self.wait_for_rounds(1).unwrap();
    }

    /// Waits for that many whole rounds, unless the guest ends or stalls first.
    pub fn wait_for_rounds(&self, count: u64) -> Outcome {
        let rounds = || self.mailbox().rounds.load(SeqCst);
        let target = rounds() + count + 1;
        let start = Instant::now();
        while rounds() < target {
            ensure(start.elapsed() < PATIENCE, "the guest stalled")?;
            let pause = Duration::from_micros(50).max(start.elapsed() / 100);
            if self.wait_for_end(pause).is_some() {
                self.verdict()?;
                return ensure(rounds() >= target, "the guest ended early");
            }
        }
        Ok(())
    }

    /// Asks the routine to return, and gives the first thing that went wrong. With NMI passthrough,
    /// that includes a guest that never had the use of it.
    pub fn finish(&mut self) -> Outcome {
        self.stop();
        self.verdict()?;
        let wants_arming = matches!(self.mode, Mode::NmiPassthrough(_));
        ensure(
            !wants_arming || self.armed_pmis() > 0,
            "the guest was never armed",
        )
    }

    fn stop(&self) {
        self.mailbox().stop.store(true, SeqCst);
        self.wait_for_end(PATIENCE);
    }

    fn wait_for_end(&self, time: Duration) -> Option<&Outcome> {
        if let Ok(outcome) = self.report.lock().unwrap().recv_timeout(time) {
            self.end.set(outcome).unwrap();
        }
        self.end.get()
    }

    fn verdict(&self) -> Outcome {
        let stray = self.log.find(&STRAY_INTERRUPTS);
        let host = stray.map(|record| format!("the host logged {record:?}"));
        let end = self.end.get().cloned();
        let end = end.unwrap_or(Err("the guest did not end".into()));
        let faults = [self.mailbox().verdict().err(), end.err(), host];
        let faults: Vec<_> = faults.into_iter().flatten().collect();
        ensure(faults.is_empty(), faults.join("; "))
    }
}

impl Drop for BareVm {
    fn drop(&mut self) {
        self.stop();
    }
}

fn run(mut vcpu: VcpuFd, mut vmm: impl FnMut(&VcpuFd)) -> Outcome {
    loop {
        match vcpu.run() {
            Ok(VcpuExit::IoOut(guest::DONE_PORT, _)) => return Ok(()),
            Ok(VcpuExit::IoOut(guest::VMM_PORT, _)) => vmm(&vcpu),
            exit => return Err(format!("the guest crashed: {exit:?}")),
        }
    }
}
