//! A one-vCPU VM that runs a function of this executable in ring 0, with no OS around it.
//!
//! The executable is mapped into the guest, read-only and at the addresses that it has here. The
//! function therefore must not use the heap, statics that change, or the C library. It shares one
//! [`Mailbox`] with the test, which costs no exit and so leaves the PMU state where it is.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use kvm_bindings::{
    CpuId, KVM_MAX_CPUID_ENTRIES, KVM_MEM_READONLY, kvm_dtable, kvm_regs, kvm_segment,
    kvm_userspace_memory_region,
};
use kvm_ioctls::{Kvm, VcpuExit, VcpuFd, VmFd};
use tallyvm_guest_tests::in_lab;
use tallyvm_guest_tests::pmu::pin_thread;
use tallyvm_vpmu::{Counts, Host, Mode, Request, Statistics};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap};

use crate::guest::{self, Mailbox, Routine};

const PAGE: u64 = 4096;
const LARGE_PAGE: u64 = 2 << 20;

const GDT: u64 = 0x1000;
const IDT: u64 = 0x2000;
pub const MAILBOX: u64 = 0x3000;
const PAGE_TABLES: u64 = 0x10000;
const RAM_SIZE: u64 = LARGE_PAGE;
const IMAGE: u64 = RAM_SIZE;

const CODE_SELECTOR: u16 = 8;
const DATA_SELECTOR: u16 = 16;

unsafe extern "C" {
    // The linker's marks for the ends of this executable's image.
    static __executable_start: u8;
    static _end: u8;
}

/// How to build a [`BareVm`].
#[derive(Clone, Copy)]
pub struct Options {
    pub mode: Mode,
    /// The host CPU that the vCPU runs on.
    pub cpu: usize,
    /// For the routine, in [`Mailbox::argument`].
    pub argument: u64,
    /// Hides a counter, which makes KVM intercept RDPMC and the global registers.
    pub hide_a_counter: bool,
}

impl Options {
    pub fn passthrough(argument: u64) -> Self {
        Self {
            mode: Mode::Passthrough,
            cpu: crate::GUEST_CPU,
            argument,
            hide_a_counter: false,
        }
    }
}

pub struct BareVm {
    vcpu_thread: Option<JoinHandle<()>>,
    thread_id: libc::pid_t,
    statistics: Statistics,
    vm: VmFd,
    memory: Arc<GuestMemoryMmap>,
}

impl BareVm {
    pub fn start(options: Options, routine: Routine) -> Self {
        let kvm = Kvm::new().unwrap();
        let plan = Host::probe(&kvm).plan(&Request::new(options.mode)).unwrap();
        let vm = kvm.create_vm().unwrap();
        vm.create_irq_chip().unwrap();
        plan.configure_vm(&vm).unwrap();
        let memory = Arc::new(create_memory(&vm));

        let mut vcpu = plan.create_vcpu(&vm, 0).unwrap();
        let mut cpuid = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).unwrap();
        plan.configure_cpuid(&mut cpuid);
        if options.hide_a_counter {
            hide_a_counter(&mut cpuid);
        }
        vcpu.set_cpuid2(&cpuid).unwrap();
        plan.configure_vcpu(&vcpu).unwrap();
        enter_long_mode(&vcpu, routine);
        mailbox(&memory).argument.store(options.argument, SeqCst);
        mailbox(&memory).counts_are_exact.store(in_lab(), SeqCst);

        let statistics = Statistics::open(&vcpu).unwrap();
        let (send_id, id) = mpsc::channel();
        let memory_in_use = Arc::clone(&memory);
        let vcpu_thread = thread::spawn(move || {
            pin_thread(0, options.cpu);
            // SAFETY: gettid has no preconditions.
            send_id.send(unsafe { libc::gettid() }).unwrap();
            let exit = vcpu.run();
            assert!(
                matches!(exit, Ok(VcpuExit::IoOut(guest::DONE_PORT, _))),
                "the guest crashed: {exit:?}"
            );
            drop(memory_in_use);
        });
        Self {
            vcpu_thread: Some(vcpu_thread),
            thread_id: id.recv().unwrap(),
            statistics,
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

    pub fn thread_id(&self) -> libc::pid_t {
        self.thread_id
    }

    pub fn counts(&self) -> Counts {
        self.statistics.read().unwrap()
    }

    /// Waits until the guest has begun and ended a round of its work.
    pub fn wait_for_a_round(&self) {
        let target = self.mailbox().rounds.load(SeqCst) + 2;
        while self.mailbox().rounds.load(SeqCst) < target {
            let vcpu_thread = self.vcpu_thread.as_ref().unwrap();
            assert!(!vcpu_thread.is_finished(), "the guest ended early");
            thread::sleep(Duration::from_micros(50));
        }
    }

    /// Asks the routine to return, and gives the first of its checks that failed.
    pub fn finish(&mut self) -> Result<(), String> {
        self.mailbox().stop.store(true, SeqCst);
        self.vcpu_thread.take().unwrap().join().unwrap();
        self.mailbox().verdict()
    }
}

impl Drop for BareVm {
    fn drop(&mut self) {
        self.mailbox().stop.store(true, SeqCst);
    }
}

fn mailbox(memory: &GuestMemoryMmap) -> &Mailbox {
    let address = memory.get_host_address(GuestAddress(MAILBOX)).unwrap();
    // SAFETY: the page is aligned and lives as long as `memory`, and a mailbox is only atomics,
    // which start as zeroes and which the guest accesses as such.
    unsafe { &*address.cast() }
}

fn hide_a_counter(cpuid: &mut CpuId) {
    let mut entries = cpuid.as_mut_slice().iter_mut();
    entries.find(|entry| entry.function == 0xa).unwrap().eax -= 1 << 8;
}

fn create_memory(vm: &VmFd) -> GuestMemoryMmap {
    let ram = (GuestAddress(0), RAM_SIZE.try_into().unwrap());
    let memory = GuestMemoryMmap::from_ranges(&[ram]).unwrap();
    let image_start = (&raw const __executable_start) as u64;
    let image_end = ((&raw const _end) as u64).next_multiple_of(PAGE);

    let ram = kvm_userspace_memory_region {
        memory_size: RAM_SIZE,
        userspace_addr: memory.get_host_address(GuestAddress(0)).unwrap() as u64,
        ..Default::default()
    };
    let image = kvm_userspace_memory_region {
        slot: 1,
        flags: KVM_MEM_READONLY,
        guest_phys_addr: IMAGE + image_start % LARGE_PAGE,
        memory_size: image_end - image_start,
        userspace_addr: image_start,
    };
    for region in [ram, image] {
        // SAFETY: the vCPU's thread keeps the RAM mapped, and the guest cannot write the image.
        unsafe { vm.set_user_memory_region(region) }.unwrap();
    }

    let mut tables = PageTables {
        memory: &memory,
        last_table: PAGE_TABLES,
    };
    tables.map(0, 0);
    tables.map(guest::XAPIC_BASE, guest::XAPIC_BASE);
    let first = image_start / LARGE_PAGE;
    for page in first..image_end.div_ceil(LARGE_PAGE) {
        tables.map(page * LARGE_PAGE, IMAGE + (page - first) * LARGE_PAGE);
    }
    write_descriptor_tables(&memory);
    memory
}

struct PageTables<'a> {
    memory: &'a GuestMemoryMmap,
    last_table: u64,
}

impl PageTables<'_> {
    const PRESENT_WRITABLE: u64 = 0b11;
    const LARGE: u64 = 1 << 7;

    fn map(&mut self, address: u64, physical: u64) {
        let slot = |table: u64, shift: u32| GuestAddress(table + (address >> shift) % 512 * 8);
        let mut table = PAGE_TABLES;
        for shift in [39, 30] {
            let mut entry: u64 = self.memory.read_obj(slot(table, shift)).unwrap();
            if entry == 0 {
                self.last_table += PAGE;
                entry = self.last_table | Self::PRESENT_WRITABLE;
                self.memory.write_obj(entry, slot(table, shift)).unwrap();
            }
            table = entry & !(PAGE - 1);
        }
        let entry = physical | Self::PRESENT_WRITABLE | Self::LARGE;
        self.memory.write_obj(entry, slot(table, 21)).unwrap();
    }
}

/// Only the NMI has a handler, so any fault ends the VM.
fn write_descriptor_tables(memory: &GuestMemoryMmap) {
    const FLAT_SEGMENTS: [u64; 3] = [0, 0x00af_9b00_0000_ffff, 0x00cf_9300_0000_ffff];
    const INTERRUPT_GATE: u64 = 0x8e << 40;
    const NMI_GATE: u64 = IDT + 2 * 16;

    let handler = guest::nmi_entry as *const () as u64;
    let offset = handler & 0xffff | (handler >> 16) << 48;
    let gate = [
        offset | u64::from(CODE_SELECTOR) << 16 | INTERRUPT_GATE,
        handler >> 32,
    ];
    memory.write_obj(FLAT_SEGMENTS, GuestAddress(GDT)).unwrap();
    memory.write_obj(gate, GuestAddress(NMI_GATE)).unwrap();
}

fn enter_long_mode(vcpu: &VcpuFd, routine: Routine) {
    const CR0_PROTECTED_PAGING: u64 = 0x8000_0031;
    const CR4_PAE_SSE: u64 = 0x620;
    const EFER_LONG_MODE: u64 = 0x500;

    let data = kvm_segment {
        limit: u32::MAX,
        selector: DATA_SELECTOR,
        type_: 3,
        present: 1,
        s: 1,
        g: 1,
        ..Default::default()
    };
    let table = |base| kvm_dtable {
        base,
        limit: 0xfff,
        ..Default::default()
    };
    let mut sregs = vcpu.get_sregs().unwrap();
    sregs.cs = kvm_segment {
        selector: CODE_SELECTOR,
        type_: 11,
        l: 1,
        ..data
    };
    (sregs.ds, sregs.es, sregs.ss) = (data, data, data);
    (sregs.gdt, sregs.idt) = (table(GDT), table(IDT));
    (sregs.cr0, sregs.cr3) = (CR0_PROTECTED_PAGING, PAGE_TABLES);
    (sregs.cr4, sregs.efer) = (CR4_PAE_SSE, EFER_LONG_MODE);
    vcpu.set_sregs(&sregs).unwrap();

    let regs = kvm_regs {
        rip: guest::entry as *const () as u64,
        rdi: MAILBOX,
        rsi: routine as usize as u64,
        // As if `entry` had been called.
        rsp: RAM_SIZE - 8,
        rflags: 2,
        ..Default::default()
    };
    vcpu.set_regs(&regs).unwrap();
}
