//! What the registers hold, and what they refuse.

use std::arch::x86_64::__cpuid;
use std::fs;

use tallyvm_guest_tests::on_host;
use tallyvm_guest_tests::pmu::meter::rdpmc;
use tallyvm_guest_tests::pmu::msr::*;

use crate::icelake::PERF_METRICS;
use crate::{
    ALL_COUNTERS, GLOBAL_STATUS_SET, MAX_COUNT, METER, PERF_CAPABILITIES, Pmu, RDPMC_FIXED,
    RDPMC_METRICS, bare_metal, capabilities,
};

const GLOBAL_INUSE: u32 = 0x392;

/// LBR_Frz, CTR_Frz, Ovf_Uncore and OvfBuf.
const STATUS_FLAGS: u64 = 0b110_1100 << 56;

const ARCHITECTURAL_LBR: u64 = 0x3f;
const FULL_WIDTH_WRITES: u64 = 1 << 13;

/// What sets a processor's registers apart.
struct Processor {
    leaf_0xa: [u32; 4],
    general: u32,
    fixed: u32,
    has_metrics: bool,
    lbr_format: u64,
    /// The defined bits of `GLOBAL_CTRL`.
    enables: u64,
}

#[test]
fn skylake_follows_the_sdm() {
    let skylake = Processor {
        leaf_0xa: [0x0730_0404, 0, 0, 0x603],
        general: 4,
        fixed: 3,
        has_metrics: false,
        lbr_format: 5,
        enables: ALL_COUNTERS,
    };
    on_host(bare_metal(), || {
        capabilities::check(&capabilities::SKYLAKE);
        follows_the_sdm(&skylake);
    });
}

const ANY_THREAD_DEPRECATED: u32 = 1 << 15;
const ICELAKE: Processor = Processor {
    leaf_0xa: [0x0830_0805, 0, 0b1111, ANY_THREAD_DEPRECATED | 0x604],
    general: 8,
    fixed: 4,
    has_metrics: true,
    lbr_format: 5,
    enables: 0x1_000f_0000_00ff,
};

#[test]
fn icelake_follows_the_sdm() {
    on_host(bare_metal().icelake(), || {
        capabilities::check(&capabilities::ICELAKE);
        follows_the_sdm(&ICELAKE);
    });
}

#[test]
fn sapphire_rapids_follows_the_sdm() {
    on_host(bare_metal().sapphire_rapids(), || {
        capabilities::check(&capabilities::SAPPHIRE_RAPIDS);
        follows_the_sdm(&Processor {
            lbr_format: ARCHITECTURAL_LBR,
            ..ICELAKE
        });
    });
}

fn follows_the_sdm(cpu: &Processor) {
    let pmu = Pmu::take();
    only_what_is_modelled_is_advertised(&pmu, cpu);
    legacy_writes_are_sign_extended(&pmu);
    rdpmc_reads_every_counter_at_full_width(&pmu, cpu);
    rdpmc_faults(cpu);
    absent_and_read_only_registers_fault(&pmu, cpu);
    status_is_set_and_reset_bit_by_bit(&pmu, cpu);
    in_use_follows_the_selectors(&pmu);
    exactly_the_reserved_bits_fault(&pmu, cpu);
}

#[test]
fn reset_enables_the_general_counters() {
    // Linux's PMU driver would overwrite the value.
    let host = bare_metal().host_args("initcall_blacklist=init_hw_perf_events");
    let value = on_host(host, || Device::open(0).unwrap().read(GLOBAL_CTRL).unwrap());
    assert_eq!(value, 0xf);
}

fn only_what_is_modelled_is_advertised(pmu: &Pmu, cpu: &Processor) {
    let leaf = __cpuid(0xa);
    assert_eq!([leaf.eax, leaf.ebx, leaf.ecx, leaf.edx], cpu.leaf_0xa);
    let metrics = u64::from(cpu.has_metrics) << 15;
    assert_eq!(
        pmu.read(PERF_CAPABILITIES),
        FULL_WIDTH_WRITES | metrics | cpu.lbr_format
    );

    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap();
    let has = |flag| cpuinfo.split_whitespace().any(|word| word == flag);
    for flag in ["arch_perfmon", "pdcm", "tsc_deadline_timer", "erms"] {
        assert!(has(flag), "{flag}");
    }
    assert_eq!(has("arch_lbr"), cpu.lbr_format == ARCHITECTURAL_LBR);
    for flag in ["dts", "dtes64", "ds_cpl", "pebs", "bts", "intel_pt"] {
        assert!(!has(flag), "{flag}");
    }
}

fn legacy_writes_are_sign_extended(pmu: &Pmu) {
    for (written, held) in [
        (0x7fff_ffff, 0x7fff_ffff),
        (0x8000_0000, 0xffff_8000_0000),
        (0xffff_ffff_0000_0001, 1),
    ] {
        pmu.write(PMC0, written);
        assert_eq!((pmu.read(PMC0), pmu.read(A_PMC0)), (held, held));
    }
}

fn rdpmc_reads_every_counter_at_full_width(pmu: &Pmu, cpu: &Processor) {
    let general = (0..cpu.general).map(|n| (A_PMC0 + n, n));
    let fixed = (0..cpu.fixed).map(|n| (FIXED_CTR0 + n, RDPMC_FIXED + n));
    let counters = general.chain(fixed);
    let value = |msr| 0xa5a5_0000_0000 | u64::from(msr);
    for (msr, _) in counters.clone() {
        pmu.write(msr, value(msr));
    }
    for (msr, index) in counters {
        assert_eq!((pmu.read(msr), rdpmc(index)), (value(msr), value(msr)));
    }
}

fn rdpmc_faults(cpu: &Processor) {
    const FAST_READ: u32 = 1 << 31;
    for absent in [
        cpu.general,
        RDPMC_FIXED + cpu.fixed,
        FAST_READ,
        RDPMC_METRICS + 1,
        METER + 6,
    ] {
        assert!(faults(absent), "{absent:#x}");
    }
    assert!(!faults(0));
    assert_eq!(faults(RDPMC_METRICS), !cpu.has_metrics);
    Pmu::allow_user_rdpmc(false);
    assert!(faults(0), "with CR4.PCE clear");
    assert!(!faults(METER), "the meter ignores CR4.PCE");
}

fn faults(rdpmc_index: u32) -> bool {
    let mut status = 0;
    // SAFETY: the child only executes RDPMC and exits, and `status` outlives the wait.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            rdpmc(rdpmc_index);
            libc::_exit(0);
        }
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
    }
    libc::WIFSIGNALED(status)
}

fn absent_and_read_only_registers_fault(pmu: &Pmu, cpu: &Processor) {
    assert_eq!(pmu.0.read(PERF_METRICS).is_ok(), cpu.has_metrics);
    assert_eq!(pmu.0.write(PERF_METRICS, 0).is_ok(), cpu.has_metrics);
    // The architecture has addresses for eight general counters.
    let general = (cpu.general..8).flat_map(|n| [PMC0 + n, A_PMC0 + n, EVTSEL0 + n]);
    for absent in general.chain([FIXED_CTR0 + cpu.fixed]) {
        assert!(pmu.0.read(absent).is_err(), "{absent:#x}");
        assert!(pmu.0.write(absent, 0).is_err(), "{absent:#x}");
    }
    for read_only in [GLOBAL_STATUS, GLOBAL_INUSE, PERF_CAPABILITIES] {
        let value = pmu.read(read_only);
        assert!(pmu.0.write(read_only, value).is_err(), "{read_only:#x}");
    }
}

fn status_is_set_and_reset_bit_by_bit(pmu: &Pmu, cpu: &Processor) {
    let all = cpu.enables | STATUS_FLAGS;
    for (msr, value, status) in [
        (GLOBAL_STATUS_SET, 0b0101, 0b0101),
        (GLOBAL_STATUS_SET, 1 << 33, 1 << 33 | 0b0101),
        (GLOBAL_STATUS_RESET, 0b0011, 1 << 33 | 0b0100),
        (GLOBAL_STATUS_SET, all, all),
        (GLOBAL_STATUS_RESET, all, 0),
    ] {
        pmu.write(msr, value);
        assert_eq!(pmu.read(GLOBAL_STATUS), status);
    }
}

fn in_use_follows_the_selectors(pmu: &Pmu) {
    const PMI: u64 = 1 << 63;
    for (msr, value, in_use) in [
        (EVTSEL0 + 1, EVENT_BRANCHES, 0b10),
        (EVTSEL0 + 1, EVTSEL_INT, PMI),
        (FIXED_CTR_CTRL, 0x020, 1 << 33),
        (FIXED_CTR_CTRL, 0x800, PMI),
    ] {
        pmu.write(msr, value);
        assert_eq!(pmu.read(GLOBAL_INUSE), in_use);
        pmu.write(msr, 0);
    }
}

fn exactly_the_reserved_bits_fault(pmu: &Pmu, cpu: &Processor) {
    const COND_CHANGED: u64 = 1 << 63;
    for (msr, defined) in [
        (A_PMC0 + cpu.general - 1, MAX_COUNT),
        (FIXED_CTR0 + cpu.fixed - 1, MAX_COUNT),
        (EVTSEL0 + cpu.general - 1, u32::MAX.into()),
        (FIXED_CTR_CTRL, (1 << (4 * cpu.fixed)) - 1),
        (GLOBAL_CTRL, cpu.enables),
        (GLOBAL_STATUS_SET, cpu.enables | STATUS_FLAGS),
        (
            GLOBAL_STATUS_RESET,
            cpu.enables | STATUS_FLAGS | COND_CHANGED,
        ),
    ] {
        assert_eq!(pmu.writable_bits(msr), defined, "{msr:#x}");
    }
}
