//! Does in a guest what a test tells it: an order on each line of standard input, and an answer
//! on each line of standard output. It starts on CPU 0.
//!
//! | order | what it does | answer |
//! |---|---|---|
//! | `on CPU` | Moves to that CPU | `ok` |
//! | `sample` | Runs the thesis' program A.1 | The PMIs that the kernel handled |
//! | `vmcall NUMBER` | Makes a hypercall as listing A.1 does | Its result |
//! | `guard` | Takes a guard | `ok`, or why not |
//! | `drop` | Drops the oldest guard | `ok` |
//! | `spin CPU PERIOD` | Samples there in the background | `ok` |
//! | `busy` | Loops in the background, and counts nothing | `ok` |
//! | `rest` | Ends the work in the background | The PMIs that were due, and those that the kernel handled |
//! | `exit TIMES` | Executes CPUID so often | `ok` |
//! | `hold`, `release` | Starts or stops counting all that runs on its CPU | `ok` |
//! | `count ROUTE` | Counts known work by a `Route`, given as JSON | The count |
//! | `backtrace` | Has the kernel send its other CPUs an NMI | `ok` |
//! | `wrmsr CPU MSR VALUE` | Writes an MSR there | `ok` |
//! | `log` | Empties the kernel's log | The log, as a JSON string |

use std::arch::asm;
use std::collections::VecDeque;
use std::sync::mpsc::{self, Sender, TryRecvError};
use std::thread::{self, JoinHandle};
use std::{fs, io};

use tallyvm_guest_tests::pmu::cost::{BRANCHES, PERIOD};
use tallyvm_guest_tests::pmu::event::{self, Event, Target};
use tallyvm_guest_tests::pmu::route::Route;
use tallyvm_guest_tests::pmu::workload::{known_exits, known_loop};
use tallyvm_guest_tests::pmu::{msr, pin_thread, run_in_background};
use tallyvm_nmi::Guard;

/// A thread that loops until its channel closes.
struct Spinner(Sender<()>, JoinHandle<String>);

impl Spinner {
    /// With a `period` it samples itself. Without, it takes only the time that nobody wants.
    fn start(cpu: usize, period: Option<u64>) -> Self {
        let (keep_going, orders) = mpsc::channel();
        let (report, started) = mpsc::channel();
        let thread = thread::spawn(move || {
            pin_thread(0, cpu);
            if period.is_none() {
                run_in_background();
            }
            let mut work = || {
                report.send(()).unwrap();
                while orders.try_recv() == Err(TryRecvError::Empty) {
                    known_loop(1000);
                }
            };
            let (due, handled) = match period {
                Some(period) => sample(cpu, period, &mut work),
                None => (0, pmis_during(cpu, work)),
            };
            format!("{due} {handled}")
        });
        started.recv().unwrap();
        Self(keep_going, thread)
    }

    fn rest(self) -> String {
        drop(self.0);
        self.1.join().unwrap()
    }
}

/// Returns the PMIs that were due on `cpu`, which is the caller's, and those that were handled.
fn sample(cpu: usize, period: u64, work: &mut dyn FnMut()) -> (u64, u64) {
    let mut branches = 0;
    let handled = pmis_during(cpu, || branches = Event::user_branches(period).count(work));
    (branches / period, handled)
}

fn pmis_during(cpu: usize, work: impl FnOnce()) -> u64 {
    let before = pmis_handled(cpu);
    work();
    pmis_handled(cpu) - before
}

fn pmis_handled(cpu: usize) -> u64 {
    let table = fs::read_to_string("/proc/interrupts").unwrap();
    let row = table.split_whitespace().skip_while(|&word| word != "PMI:");
    row.skip(1).nth(cpu).unwrap().parse().unwrap()
}

fn vmcall(number: u32) -> i32 {
    let result;
    // SAFETY: the tests ask only under KVM on Intel, and for calls that change only RAX.
    unsafe { asm!("vmcall", inout("eax") number => result) };
    result
}

fn take_log() -> String {
    const READ_AND_CLEAR: i32 = 4;
    let mut log = vec![0_u8; 1 << 17];
    let room = log.len().try_into().unwrap();
    // SAFETY: the kernel writes no more than the buffer's length.
    let length = unsafe { libc::klogctl(READ_AND_CLEAR, log.as_mut_ptr().cast(), room) };
    String::from_utf8_lossy(&log[..length.try_into().unwrap()]).into()
}

#[derive(Default)]
struct Puppet {
    cpu: usize,
    guards: VecDeque<Guard>,
    spinner: Option<Spinner>,
    held: Option<Event>,
}

impl Puppet {
    fn execute(&mut self, order: &str) -> anyhow::Result<String> {
        match Vec::from_iter(order.split(' '))[..] {
            ["on", cpu] => {
                self.cpu = cpu.parse()?;
                pin_thread(0, self.cpu);
            }
            ["sample"] => {
                let (_, handled) = sample(self.cpu, PERIOD, &mut || known_loop(BRANCHES));
                return Ok(handled.to_string());
            }
            ["vmcall", number] => return Ok(vmcall(number.parse()?).to_string()),
            ["guard"] => self.guards.push_back(Guard::start()?),
            ["drop"] => drop(self.guards.pop_front()),
            ["spin", cpu, period] => {
                self.spinner = Some(Spinner::start(cpu.parse()?, Some(period.parse()?)));
            }
            ["busy"] => self.spinner = Some(Spinner::start(self.cpu, None)),
            ["exit", times] => known_exits(times.parse()?),
            ["hold"] => {
                let mut attributes = event::attributes(event::BRANCHES);
                attributes.set_disabled(0);
                self.held = Some(Event::open(attributes, Target::Cpu(self.cpu))?);
            }
            ["release"] => self.held = None,
            ["count", route] => {
                let route: Route = serde_json::from_str(route)?;
                return Ok(route.count(self.cpu)?.to_string());
            }
            ["rest"] if let Some(spinner) = self.spinner.take() => return Ok(spinner.rest()),
            ["backtrace"] => fs::write("/proc/sysrq-trigger", "l")?,
            ["wrmsr", cpu, index, value] => {
                msr::Device::open(cpu.parse()?)?.write(index.parse()?, value.parse()?)?;
            }
            ["log"] => return Ok(serde_json::to_string(&take_log())?),
            _ => anyhow::bail!("cannot {order}"),
        }
        Ok("ok".into())
    }
}

fn main() {
    pin_thread(0, 0);
    let mut puppet = Puppet::default();
    for order in io::stdin().lines() {
        let answer = puppet.execute(&order.unwrap());
        println!("{}", answer.unwrap_or_else(|error| error.to_string()));
    }
}
