//! Work that makes a guest's vCPUs wait for one another, and a way to measure it from the host.

use std::arch::x86_64::_rdtsc;
use std::ffi::c_void;
use std::path::Path;
use std::sync::OnceLock;
use std::{io, ptr, thread};

use anyhow::{Result, bail, ensure};
use tallyvm::{Command, Config, SpinBoost, Vm};

use crate::pmu::event::{self, Event, Target};
use crate::pmu::pin_thread;
use crate::pmu::workload::known_loop;

const PAGE: usize = 4096;
/// The vCPUs of the guest that spins.
pub const VCPUS: u32 = 4;
/// The argument with which a program is to call [`work`].
pub const FLAG: &str = "--spin-job";

/// What each of a guest's threads does, one on each vCPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Job {
    /// Computes, and now and then drops a page, which takes a TLB shootdown.
    Shootdowns,
    /// Computes a little, and then asks which pages are resident, under a page table's spinlock.
    Locks,
    /// Only computes, for ever.
    Arithmetic,
}

impl Job {
    /// Its name on a command line, and in a report.
    pub fn name(self) -> &'static str {
        match self {
            Self::Shootdowns => "shootdowns",
            Self::Locks => "locks",
            Self::Arithmetic => "arithmetic",
        }
    }

    fn run(self, rounds: u64) {
        match self {
            Self::Shootdowns => shoot_down(rounds),
            Self::Locks => take_locks(rounds),
            Self::Arithmetic => known_loop(u64::MAX),
        }
    }
}

/// Does a job in a guest. `arguments` are those after [`FLAG`].
pub fn work(arguments: &[String]) -> Result<()> {
    let [name, rounds] = arguments else {
        bail!("{FLAG} takes a job and a number of rounds");
    };
    let jobs = [Job::Shootdowns, Job::Locks, Job::Arithmetic];
    let Some(job) = jobs.into_iter().find(|it| it.name() == name) else {
        bail!("there is no job {name}");
    };
    let rounds = rounds.parse()?;
    let cpus = thread::available_parallelism()?.get();
    thread::scope(|scope| {
        for cpu in 0..cpus {
            scope.spawn(move || {
                pin_thread(0, cpu);
                job.run(rounds);
            });
        }
    });
    Ok(())
}

fn shoot_down(rounds: u64) {
    let page = map(PAGE);
    for _ in 0..rounds {
        known_loop(250_000);
        // SAFETY: the page is this function's own, and stays mapped.
        unsafe {
            page.cast::<u8>().write_volatile(1);
            libc::madvise(page, PAGE, libc::MADV_DONTNEED);
        }
    }
}

fn take_locks(rounds: u64) {
    const PAGES: usize = 128;
    static SHARED: OnceLock<usize> = OnceLock::new();
    let shared = *SHARED.get_or_init(|| map(PAGES * PAGE).addr());
    let mut residency = [0; PAGES];
    for _ in 0..150 * rounds {
        known_loop(500);
        let start = ptr::without_provenance_mut(shared);
        // SAFETY: the call writes a byte for each page, and touches none of them.
        unsafe { libc::mincore(start, PAGES * PAGE, residency.as_mut_ptr()) };
    }
}

fn map(size: usize) -> *mut c_void {
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let kind = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_POPULATE;
    // SAFETY: a new mapping overlaps nothing.
    let start = unsafe { libc::mmap(ptr::null_mut(), size, access, kind, -1, 0) };
    assert_ne!(start, libc::MAP_FAILED);
    start
}

/// What one run of a job took.
#[derive(Clone, Copy, Debug)]
pub struct Cost {
    /// Of all the guest's vCPUs.
    pub ple_exits: u64,
    /// Those of the vCPUs' threads, in the guest and in the host.
    pub instructions: u64,
    /// The neighbour's percentage of the two VMs' CPU time.
    pub neighbours_share: f64,
    /// Of the time-stamp counter, from the start of the job to its end.
    pub cycles: u64,
}

/// A guest whose vCPUs share the caller's CPUs with those of a neighbour that computes.
pub struct Crowd<'a> {
    kernel: &'a Path,
    /// It must call [`work`] when it is given [`FLAG`].
    program: &'a Path,
    neighbour: Vm,
}

impl<'a> Crowd<'a> {
    /// Boots the neighbour, which has two vCPUs.
    pub fn new(kernel: &'a Path, program: &'a Path) -> Result<Self> {
        let config = Config::builder(kernel).cpus(2).memory_mib(128);
        let neighbour = Vm::builder(&config.program(program).build()?).start()?;
        neighbour.launch(&command(program, Job::Arithmetic, 0))?;
        neighbour.pause()?;
        Ok(Self {
            kernel,
            program,
            neighbour,
        })
    }

    /// Boots a guest with these kernel arguments.
    pub fn boot(&self, cmdline: &str, boost: SpinBoost) -> Result<Vm> {
        let config = Config::builder(self.kernel).cmdline(cmdline).cpus(VCPUS);
        let config = config
            .memory_mib(128)
            .spin_boost(boost)
            .program(self.program);
        let vm = Vm::builder(&config.build()?).start()?;
        // This brings the program's pages in.
        vm.run(&command(self.program, Job::Shootdowns, 1))?;
        Ok(vm)
    }

    /// Runs `job` in `vm`, and meanwhile the neighbour.
    pub fn measure(&self, vm: &Vm, job: Job, rounds: u64) -> Result<Cost> {
        let mut attributes = event::attributes(event::INSTRUCTIONS);
        attributes.set_exclude_guest(0);
        attributes.set_disabled(0);
        let threads = vm.vcpus().iter().map(|it| Target::Thread(it.thread_id()));
        let counters = threads.map(|it| Event::open(attributes, it));
        let counters = counters.collect::<io::Result<Vec<_>>>()?;

        self.neighbour.resume()?;
        let exits_before = total(vm, "ple_exits")?;
        let times_before = [cpu_time(vm)?, cpu_time(&self.neighbour)?];
        let start = time_stamp();
        let output = vm.run(&command(self.program, job, rounds))?;
        let cycles = time_stamp() - start;
        let own = cpu_time(vm)? - times_before[0];
        let others = cpu_time(&self.neighbour)? - times_before[1];
        let cost = Cost {
            ple_exits: total(vm, "ple_exits")? - exits_before,
            instructions: counters.iter().map(Event::read).sum(),
            neighbours_share: 100.0 * others / (own + others),
            cycles,
        };
        self.neighbour.pause()?;
        ensure!(output.status.success(), "the job failed: {output:?}");
        Ok(cost)
    }
}

fn time_stamp() -> u64 {
    // SAFETY: every x86-64 processor has the instruction.
    unsafe { _rdtsc() }
}

fn command(program: &Path, job: Job, rounds: u64) -> Command {
    Command::new(program).args([FLAG, job.name(), &rounds.to_string()])
}

/// The sum over the vCPUs of one of the optional series' statistics.
pub fn total(vm: &Vm, name: &str) -> Result<u64> {
    let mut sum = 0;
    for vcpu in vm.vcpus() {
        let all = vcpu.statistics().read_optional()?;
        let Some((_, count)) = all.into_iter().find(|&(it, _)| it == name) else {
            bail!("this kernel has no statistic {name}; boot one with all the tallyvm patches");
        };
        sum += count;
    }
    Ok(sum)
}

/// Of the vCPUs' threads, in seconds.
fn cpu_time(vm: &Vm) -> Result<f64> {
    let mut seconds = 0.0;
    for vcpu in vm.vcpus() {
        // This is how Linux names a thread's clock.
        let clock = !vcpu.thread_id() << 3 | 6;
        let mut time = libc::timespec {
            tv_sec: 0,
            tv_nsec: 0,
        };
        // SAFETY: the call writes only `time`.
        ensure!(unsafe { libc::clock_gettime(clock, &raw mut time) } == 0);
        seconds += time.tv_sec as f64 + time.tv_nsec as f64 / 1e9;
    }
    Ok(seconds)
}
