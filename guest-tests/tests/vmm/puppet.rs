//! A guest that runs `pmu-puppet`, whose orders are listed in its source.

use std::env;
use std::io::{self, BufRead, BufReader, Lines, PipeReader, PipeWriter, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use tallyvm::pmu::{Counts, Mode, Policy, Request, nmi};
use tallyvm::{Command, Config, Output, Result, Vm};
use tallyvm_guest_tests::pmu::cost::{BRANCHES, PERIOD};
use tallyvm_guest_tests::{NO_THROTTLING, Ran, sh};

/// The PMIs of the order `sample`.
pub const PMIS: u64 = BRANCHES / PERIOD;
/// What Linux logs of an NMI that none of its handlers claims.
pub const UNKNOWN_NMI: &str = "NMI received for unknown reason";

pub struct Puppet {
    pub vm: Arc<Vm>,
    pub boot_log: String,
    orders: PipeWriter,
    answers: Lines<BufReader<PipeReader>>,
    session: JoinHandle<Result<Output>>,
}

pub fn stock_kernel() -> PathBuf {
    env::var_os("TALLYVM_KERNEL").unwrap().into()
}

/// Gives the puppet its orders through the command, whose only message must be that of `--stats`.
pub fn run(flags: &str, orders: &str) -> Ran {
    let run = format!("tallyvm run --cmdline '{NO_THROTTLING}' --stats {flags}");
    sh(&format!("echo '{orders}' | {run} -- pmu-puppet")).says(0, &["vcpu0: exits="])
}

impl Puppet {
    /// Boots a guest with NMI passthrough.
    pub fn start(kernel: PathBuf, policy: Policy, host_cpus: &[usize], cmdline: &str) -> Self {
        let pmu = Request::new(Mode::NmiPassthrough(policy));
        Self::with_pmu(kernel, pmu, host_cpus, cmdline)
    }

    /// Boots a guest with a vCPU on each of `host_cpus`, and empties its log.
    pub fn with_pmu(kernel: PathBuf, pmu: Request, host_cpus: &[usize], cmdline: &str) -> Self {
        let config = Config::builder(kernel)
            .cmdline(format!("{NO_THROTTLING} loglevel=0 {cmdline}"))
            .cpus(host_cpus.len().try_into().unwrap())
            .pin(host_cpus.iter().copied())
            .pmu(pmu)
            .program("pmu-puppet");
        let vm = Arc::new(Vm::builder(&config.build().unwrap()).start().unwrap());
        let (input, orders) = io::pipe().unwrap();
        let (answers, output) = io::pipe().unwrap();
        let shared = Arc::clone(&vm);
        let command = Command::new("pmu-puppet");
        let session = move || shared.stream(&command, Some(input.as_fd()), output, io::stderr());
        let mut puppet = Self {
            vm,
            boot_log: String::new(),
            orders,
            answers: BufReader::new(answers).lines(),
            session: thread::spawn(session),
        };
        let log = puppet.take_log();
        assert!(!log.contains(UNKNOWN_NMI), "{log}");
        puppet.boot_log = log;
        puppet
    }

    /// Gives an order without waiting for its answer.
    pub fn send(&mut self, order: &str) {
        self.orders
            .write_all(format!("{order}\n").as_bytes())
            .unwrap();
    }

    pub fn ask(&mut self, order: &str) -> String {
        self.send(order);
        match self.answers.next() {
            Some(answer) => answer.unwrap(),
            None => panic!("no answer to {order}:\n{}", self.vm.console_tail()),
        }
    }

    #[track_caller]
    pub fn tell(&mut self, order: &str) {
        assert_eq!(self.ask(order), "ok");
    }

    /// What the guest's kernel has logged since the last call.
    pub fn take_log(&mut self) -> String {
        serde_json::from_str(&self.ask("log")).unwrap()
    }

    /// Ends the order `spin`. Returns the PMIs that were due, and those that were handled.
    pub fn rest(&mut self) -> (u64, u64) {
        let answer = self.ask("rest");
        let (due, handled) = answer.split_once(' ').unwrap();
        (due.parse().unwrap(), handled.parse().unwrap())
    }

    pub fn counts(&self, vcpu: usize) -> nmi::Counts {
        self.statistics(vcpu).nmi
    }

    pub fn statistics(&self, vcpu: usize) -> Counts {
        self.vm.vcpus()[vcpu].statistics().read().unwrap()
    }

    /// Ends the guest, which must have nothing left to say about NMIs.
    pub fn finish(mut self) {
        let log = self.take_log();
        assert!(!log.contains("NMI"), "{log}");
        drop(self.orders);
        assert!(self.session.join().unwrap().unwrap().status.success());
    }
}
