//! The memory, registers and PMU that a guest with no OS starts with.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

use kvm_bindings::{
    KVM_CAP_HALT_POLL, KVM_MAX_CPUID_ENTRIES, KVM_MEM_READONLY, kvm_dtable, kvm_enable_cap,
    kvm_regs, kvm_segment, kvm_userspace_memory_region,
};
use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use tallyvm_guest_tests::in_lab;
use tallyvm_vpmu::{Host, Plan, Request};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap};

use crate::guest::{self, Mailbox, Routine};
use crate::{apic, gates};

const PAGE: u64 = 4096;
const LARGE_PAGE: u64 = 2 << 20;

const GDT: u64 = 0x1000;
const IDT: u64 = 0x2000;
pub const MAILBOX: u64 = 0x3000;
const TSS: u64 = 0x4000;
/// A page for what a [`Puppet`](crate::puppet::Puppet) is to do.
pub const CALL: u64 = 0x5000;
/// Ten pages of zeroes, for a routine's own use.
pub const SCRATCH: u64 = 0x6000;
const PAGE_TABLES: u64 = 0x10000;
const SMI_ENTRY: u64 = 0x38000;
const NMI_STACK: u64 = 0x80000;
const INTERRUPT_STACK: u64 = 0x90000;
const RAM_SIZE: u64 = LARGE_PAGE;
const IMAGE: u64 = RAM_SIZE;
/// The first page of RAM is also the last below 4 GiB.
const RESET_VECTOR: u64 = 0xffff_fff0;

const CODE_SELECTOR: u16 = 8;
const DATA_SELECTOR: u16 = 16;
pub const USER_CODE_SELECTOR: u16 = 24 | 3;
pub const USER_DATA_SELECTOR: u16 = 32 | 3;

unsafe extern "C" {
    // The linker's marks for the ends of this executable's image.
    static __executable_start: u8;
    static _end: u8;
}

/// A VM with one vCPU, which has yet to run.
pub struct Machine {
    pub vcpu: VcpuFd,
    pub vm: VmFd,
    pub memory: GuestMemoryMmap,
    pub plan: Plan,
}

impl Machine {
    /// `adjust` gets the VM before it has its vCPU, to set what no request can.
    pub fn new(request: &Request, routine: Routine, adjust: impl FnOnce(&VmFd)) -> Self {
        let kvm = Kvm::new().unwrap();
        let plan = Host::probe(&kvm).plan(request).unwrap();
        let vm = kvm.create_vm().unwrap();
        vm.create_irq_chip().unwrap();
        plan.configure_vm(&vm).unwrap();
        adjust(&vm);
        // So that a vCPU that halts leaves its CPU at once.
        let no_halt_polling = kvm_enable_cap {
            cap: KVM_CAP_HALT_POLL,
            ..Default::default()
        };
        vm.enable_cap(&no_halt_polling).unwrap();
        let memory = create_memory(&vm);

        let vcpu = plan.create_vcpu(&vm, 0).unwrap();
        let mut cpuid = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).unwrap();
        plan.configure_cpuid(&mut cpuid);
        vcpu.set_cpuid2(&cpuid).unwrap();
        plan.configure_vcpu(&vcpu).unwrap();
        enter_long_mode(&vcpu, routine);
        mailbox(&memory).counts_are_exact.store(in_lab(), SeqCst);
        Self {
            vcpu,
            vm,
            memory,
            plan,
        }
    }
}

pub fn mailbox(memory: &GuestMemoryMmap) -> &Mailbox {
    let address = memory.get_host_address(GuestAddress(MAILBOX)).unwrap();
    // SAFETY: the page is aligned and lives as long as `memory`, and a mailbox is only atomics,
    // which start as zeroes and which the guest accesses as such.
    unsafe { &*address.cast() }
}

/// The addresses of this executable, which are all that a guest runs from.
pub fn image() -> Range<u64> {
    (&raw const __executable_start) as u64..(&raw const _end) as u64
}

fn create_memory(vm: &VmFd) -> GuestMemoryMmap {
    let ram = (GuestAddress(0), RAM_SIZE.try_into().unwrap());
    let memory = GuestMemoryMmap::from_ranges(&[ram]).unwrap();
    let image_start = image().start;
    let image_end = image().end.next_multiple_of(PAGE);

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
    let reset_page = kvm_userspace_memory_region {
        slot: 2,
        guest_phys_addr: RESET_VECTOR / PAGE * PAGE,
        memory_size: PAGE,
        ..ram
    };
    let ram_in_smm = kvm_userspace_memory_region {
        slot: 1 << 16,
        ..ram
    };
    for region in [ram, image, reset_page, ram_in_smm] {
        // SAFETY: the vCPU's thread keeps the RAM mapped, and the guest cannot write the image.
        unsafe { vm.set_user_memory_region(region) }.unwrap();
    }

    let mut tables = PageTables {
        memory: &memory,
        last_table: PAGE_TABLES,
    };
    tables.map(0, 0);
    tables.map(apic::XAPIC_BASE, apic::XAPIC_BASE);
    let first = image_start / LARGE_PAGE;
    for page in first..image_end.div_ceil(LARGE_PAGE) {
        tables.map(page * LARGE_PAGE, IMAGE + (page - first) * LARGE_PAGE);
    }
    write_descriptor_tables(&memory);
    write_firmware(&memory);
    memory
}

struct PageTables<'a> {
    memory: &'a GuestMemoryMmap,
    last_table: u64,
}

impl PageTables<'_> {
    const OPEN_TO_ALL: u64 = 0b111;
    const LARGE: u64 = 1 << 7;

    fn map(&mut self, address: u64, physical: u64) {
        let slot = |table: u64, shift: u32| GuestAddress(table + (address >> shift) % 512 * 8);
        let mut table = PAGE_TABLES;
        for shift in [39, 30] {
            let mut entry: u64 = self.memory.read_obj(slot(table, shift)).unwrap();
            if entry == 0 {
                self.last_table += PAGE;
                entry = self.last_table | Self::OPEN_TO_ALL;
                self.memory.write_obj(entry, slot(table, shift)).unwrap();
            }
            table = entry & !(PAGE - 1);
        }
        let entry = physical | Self::OPEN_TO_ALL | Self::LARGE;
        self.memory.write_obj(entry, slot(table, 21)).unwrap();
    }
}

/// A fault that the guest does not expect ends the VM. Handlers have stacks of their own, because
/// compiled code keeps data below its stack pointer.
fn write_descriptor_tables(memory: &GuestMemoryMmap) {
    const FLAT_SEGMENTS: [u64; 5] = [
        0,
        0x00af_9b00_0000_ffff,
        0x00cf_9300_0000_ffff,
        0x00af_fb00_0000_ffff,
        0x00cf_f300_0000_ffff,
    ];
    const GATE_FOR_ANY_RING: u64 = 0xee << 40;
    const TSS_STACKS: u64 = TSS + 36;

    let write_gate = |vector: u8, handler: extern "C" fn(), stack: u64| {
        let handler = handler as usize as u64;
        let offset = handler & 0xffff | (handler >> 16) << 48;
        let low = offset | u64::from(CODE_SELECTOR) << 16 | stack << 32 | GATE_FOR_ANY_RING;
        let gate = GuestAddress(IDT + u64::from(vector) * 16);
        memory.write_obj([low, handler >> 32], gate).unwrap();
    };
    memory.write_obj(FLAT_SEGMENTS, GuestAddress(GDT)).unwrap();
    let stacks = [NMI_STACK, INTERRUPT_STACK];
    memory.write_obj(stacks, GuestAddress(TSS_STACKS)).unwrap();
    write_gate(1, gates::debug_trap_entry, 2);
    write_gate(2, gates::nmi_entry, 1);
    write_gate(13, gates::protection_fault_entry, 2);
    write_gate(gates::LEAVE_RING_3, gates::back_in_ring_0, 2);
    for vector in apic::FIRST_VECTOR..=u8::MAX {
        write_gate(vector, gates::interrupt_entry, 2);
    }
}

/// An SMI returns at once, and an INIT ends the VM as if the routine had returned.
fn write_firmware(memory: &GuestMemoryMmap) {
    const RSM: [u8; 2] = [0x0f, 0xaa];
    const OUT_TO_DONE_PORT: [u8; 2] = [0xe6, guest::DONE_PORT.to_le_bytes()[0]];
    for (address, code) in [(SMI_ENTRY, RSM), (RESET_VECTOR % PAGE, OUT_TO_DONE_PORT)] {
        memory.write_obj(code, GuestAddress(address)).unwrap();
    }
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
    sregs.tr.base = TSS;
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
