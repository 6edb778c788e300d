//! The thesis' table 4.3.

use std::arch::asm;
use std::io;

use anyhow::{Context, Result, ensure};
use tallyvm_guest_tests::pmu::event::Event;
use tallyvm_guest_tests::pmu::workload::known_exits;

use super::Benchmark;
use super::published::{Published, THESIS};
use crate::figure::{Figure, Quantity};
use crate::gauge::Gauge;
use crate::mode::Mode;

const IDLE: &str = "One exit, with the PMU idle";
const COUNTING: &str = "One exit, with a counter running";
const EXITS: u64 = 200;
/// The interrupt controller's trigger modes, which KVM emulates itself.
const KVM_PORT: u16 = 0x4d0;
/// No device has it, and so KVM leaves it to tallyvm.
const VMM_PORT: u16 = 0x4e0;

pub const BENCHMARK: Benchmark = Benchmark {
    title: "An ordinary VM exit",
    method: "200 of each instruction, from user mode, where KVM refuses the VMCALL. IN and OUT move \
        a byte at a port that KVM emulates, or at one that it leaves to the VMM. The guest without \
        a PMU does the same in both tables.",
    modes: Mode::GUESTS,
    published: &[Published {
        table: IDLE,
        authors: THESIS,
        source: "table 4.3",
        quantity: Quantity::Cycles,
        modes: &[Mode::Emulated, Mode::NmiPassthrough],
        rows: &[
            ("CPUID", &[2981., 3216.]),
            ("VMCALL", &[2951., 3174.]),
            ("IN", &[3221., 3453.]),
            ("OUT", &[3231., 3464.]),
        ],
    }],
    ..Benchmark::new("exit", measure)
};

fn measure(gauge: &Gauge) -> Result<Vec<Figure>> {
    ensure!(gauge.mode != Mode::BareMetal, "only a guest exits");
    for port in [KVM_PORT, VMM_PORT] {
        // SAFETY: The call touches no memory.
        if unsafe { libc::ioperm(port.into(), 1, 1) } != 0 {
            return Err(io::Error::last_os_error())
                .context("cannot use I/O ports; the guest's kernel needs CONFIG_X86_IOPL_IOPERM");
        }
    }
    let idle = exits(gauge, IDLE)?;
    let counting = match gauge.mode {
        Mode::NoPmu => exits(gauge, COUNTING),
        _ => Event::user_branches(0).during(|| exits(gauge, COUNTING)),
    };
    Ok([idle, counting?].concat())
}

fn exits(gauge: &Gauge, table: &str) -> Result<Vec<Figure>> {
    let unchanged = input(KVM_PORT);
    let kinds: [(_, &dyn Fn()); 6] = [
        ("CPUID", &|| known_exits(EXITS)),
        ("VMCALL", &|| repeat(vmcall)),
        ("IN", &|| repeat(|| _ = input(KVM_PORT))),
        ("OUT", &|| repeat(|| output(KVM_PORT, unchanged))),
        ("IN, to the VMM", &|| repeat(|| _ = input(VMM_PORT))),
        ("OUT, to the VMM", &|| repeat(|| output(VMM_PORT, 0))),
    ];
    let figure = |(row, work): (_, &dyn Fn())| {
        let runs = gauge.each(EXITS, || {
            work();
            Ok(())
        });
        Ok(Figure::new(table, row, runs?))
    };
    kinds.into_iter().map(figure).collect()
}

fn repeat(exit: impl Fn()) {
    (0..EXITS).for_each(|_| exit());
}

fn vmcall() {
    // SAFETY: KVM answers hypercall 0 from user mode with an error in RAX, and changes nothing else.
    unsafe { asm!("vmcall", inout("rax") 0_u64 => _, options(nomem, nostack)) };
}

fn input(port: u16) -> u8 {
    let value;
    // SAFETY: Reading either port has no effect in a guest of tallyvm's.
    unsafe { asm!("in al, dx", in("dx") port, out("al") value, options(nomem, nostack)) };
    value
}

fn output(port: u16, value: u8) {
    // SAFETY: In a guest of tallyvm's, one port gets the value that it has and the other ignores it.
    unsafe { asm!("out dx, al", in("dx") port, in("al") value, options(nomem, nostack)) };
}
