//! The ring in which the kernel series `watch` records a vCPU's system calls and switches.

use std::mem::offset_of;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use kvm_bindings::kvm_enable_cap;
use kvm_ioctls::{VcpuFd, VmFd};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use tallyvm_observe::{Registers, root_of, urgent_syscalls};
use tallyvm_vpmu::uapi::KVM_CAP_X86_WATCH;

use crate::error::{Context, Result};

const SYSCALLS: u32 = 1 << 0;
const SWITCHES: u32 = 1 << 1;
const OFFSET: u64 = 1024 * 4096;
const RECORDS: usize = 1024;
const ROOTS: usize = 251;
/// With page-table isolation, Linux's two values of CR3 differ by a page and a bit of the PCID.
const CR3_ALIAS: u64 = 0x1800;

/// `struct kvm_watch_record`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Record {
    kind: u32,
    has_five_levels: u32,
    /// The host's, which orders the records of different vCPUs.
    pub tsc: u64,
    pub cr3: u64,
    fs_base: u64,
    stack_pointer: u64,
    pub number: u64,
    pub arguments: [u64; 6],
}

/// `struct kvm_watch_ring`, up to its records.
#[repr(C)]
struct Header {
    head: AtomicU32,
    dropped: AtomicU64,
    _pad1: [AtomicU64; 6],
    tail: AtomicU32,
    _pad2: [AtomicU32; 15],
    exit_calls: [AtomicU64; 8],
    roots: [AtomicU64; ROOTS],
    _pad3: [AtomicU64; 237],
}

#[repr(C)]
struct Shared {
    header: Header,
    records: [Record; RECORDS],
}

const _: () = assert!(offset_of!(Shared, records) == 4096 && size_of::<Record>() == 96);

impl Record {
    /// Gives `None` for a switch.
    pub fn caller(&self) -> Option<Registers> {
        (self.kind == SYSCALLS).then_some(Registers {
            cr3: self.cr3,
            has_five_levels: self.has_five_levels != 0,
            fs_base: self.fs_base,
            stack_pointer: self.stack_pointer,
        })
    }
}

/// What this host's KVM can record.
#[derive(Clone, Copy)]
pub struct Support(u32);

impl Support {
    pub fn of(vm: &VmFd) -> Option<Self> {
        let flags = u32::try_from(vm.check_extension_raw(KVM_CAP_X86_WATCH.into())).ok()?;
        (flags & SYSCALLS != 0).then_some(Self(flags & (SYSCALLS | SWITCHES)))
    }

    pub fn has_switches(self) -> bool {
        self.0 & SWITCHES != 0
    }
}

fn set_flags(vcpu: &VcpuFd, flags: u32) -> Result<()> {
    let alias = if flags & SWITCHES != 0 { CR3_ALIAS } else { 0 };
    let capability = kvm_enable_cap {
        cap: KVM_CAP_X86_WATCH,
        args: [flags.into(), alias, 0, 0],
        ..Default::default()
    };
    vcpu.enable_cap(&capability)
        .context("have KVM record a guest's system calls")
}

pub fn stop_recording(vcpu: &VcpuFd) -> Result<()> {
    set_flags(vcpu, 0)
}

/// One vCPU's ring. It can be read while the vCPU runs.
pub struct Ring {
    shared: NonNull<Shared>,
    dropped_before: u64,
    /// The entries of `roots` that are set.
    root_slots: Vec<usize>,
}

// SAFETY: The mapping belongs to no thread, and only methods with `&mut self` write to it.
unsafe impl Send for Ring {}

impl Ring {
    /// KVM records no call before [`defer`](Self::defer).
    pub fn start_recording(vcpu: &VcpuFd, support: Support) -> Result<Self> {
        const ACTION: &str = "map a vCPU's ring";
        set_flags(vcpu, support.0)?;
        // SAFETY: `vcpu` keeps its descriptor open, and a new mapping overlaps nothing.
        let mapped = unsafe {
            let file = BorrowedFd::borrow_raw(vcpu.as_raw_fd());
            let access = ProtFlags::READ | ProtFlags::WRITE;
            let size = size_of::<Shared>();
            mmap(
                ptr::null_mut(),
                size,
                access,
                MapFlags::SHARED,
                file,
                OFFSET,
            )
        };
        let shared = NonNull::new(mapped.context(ACTION)?.cast());
        let mut ring = Self {
            shared: shared.ok_or(rustix::io::Errno::FAULT).context(ACTION)?,
            dropped_before: 0,
            root_slots: (0..ROOTS).collect(),
        };

        // An earlier observer may have used it.
        ring.defer_nothing();
        ring.take_dropped();
        let header = ring.header();
        header.tail.store(header.head.load(Acquire), Release);
        for number in urgent_syscalls() {
            if let Some(word) = header.exit_calls.get(number as usize / 64) {
                word.fetch_or(1 << (number % 64), Relaxed);
            }
        }
        Ok(ring)
    }

    fn header(&self) -> &Header {
        // SAFETY: It is mapped until `self` is dropped, and all of it is atomic.
        unsafe { &(*self.shared.as_ptr()).header }
    }

    /// Lets KVM record the calls of this address space, but for the urgent ones.
    pub fn defer(&mut self, cr3: u64) {
        let root = root_of(cr3);
        let slot = usize::try_from(root >> 12).unwrap_or(0) % ROOTS;
        if self.header().roots[slot].swap(root, Relaxed) == 0 {
            self.root_slots.push(slot);
        }
    }

    pub fn defer_nothing(&mut self) {
        while let Some(slot) = self.root_slots.pop() {
            self.header().roots[slot].store(0, Relaxed);
        }
    }

    /// Hands over the records that are new, oldest first.
    pub fn take_records(&mut self, mut take: impl FnMut(Record)) {
        let header = self.header();
        let head = header.head.load(Acquire);
        let mut tail = header.tail.load(Relaxed);
        while tail != head {
            // SAFETY: It is mapped, and KVM leaves the records between the tail and the head alone.
            take(unsafe { (*self.shared.as_ptr()).records[tail as usize % RECORDS] });
            tail = tail.wrapping_add(1);
        }
        header.tail.store(tail, Release);
    }

    /// How many switches have found it full since the last call.
    pub fn take_dropped(&mut self) -> u64 {
        let dropped = self.header().dropped.load(Relaxed);
        dropped.wrapping_sub(std::mem::replace(&mut self.dropped_before, dropped))
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: It is this mapping's last use.
        _ = unsafe { munmap(self.shared.as_ptr().cast(), size_of::<Shared>()) };
    }
}
