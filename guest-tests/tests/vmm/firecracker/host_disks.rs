//! A drive whose host disk is watched, and made to stall. The guests take commands on their
//! consoles, through standard streams that are neither pipes nor terminals.

#[path = "../../../../crates/vmm/src/sys/intercept.rs"]
#[allow(dead_code, reason = "every call here goes on in the end")]
mod intercept;

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::process::{Pid, Signal};
use tallyvm_guest_tests::on_host;

use super::client::play;
use super::wait_until;
use crate::intel;
use crate::shell::make_initrd_with;
use intercept::{Answer, intercept};

const INIT: &str = "busybox mount -t devtmpfs dev /dev; echo ready
    while read command; do eval \"$command\"; echo done; done";
/// The guest sends no flush for it.
const WRITE: &str = "busybox dd if=/init of=/dev/vda conv=sync 2> /dev/null";
const NEW_PATH: &str = r#"PATCH /drives/a {"drive_id": "a", "path_on_host": "second"}"#;

#[derive(Default)]
struct Disk {
    syncs: AtomicU32,
    must_stall: AtomicBool,
    has_stalled: AtomicBool,
}

/// Runs `work`, and stands between the processes that it starts and their disk.
fn with_disk(work: impl FnOnce(&Disk) + Send) {
    make_initrd_with(INIT);
    for name in ["first", "second"] {
        fs::write(name, [0; 4096]).unwrap();
    }
    let disk = Disk::default();
    let calls = [libc::SYS_pwritev, libc::SYS_fdatasync];
    intercept(
        &calls,
        || work(&disk),
        |call| {
            let is_sync = i64::from(call.nr) == libc::SYS_fdatasync;
            disk.syncs.fetch_add(is_sync.into(), SeqCst);
            while disk.must_stall.load(SeqCst) {
                disk.has_stalled.store(true, SeqCst);
                thread::sleep(Duration::from_millis(200));
            }
            Answer::Continue
        },
    );
}

struct Vmm<'a>(Child, &'a Disk);

impl<'a> Vmm<'a> {
    fn start(
        disk: &'a Disk,
        boot_args: &str,
        input: impl Into<Stdio>,
        output: impl Into<Stdio>,
    ) -> Self {
        let config = serde_json::json!({
            "boot-source": {
                "kernel_image_path": env::var("TALLYVM_KERNEL").unwrap(),
                "initrd_path": "initrd",
                "boot_args": format!("console=ttyS0 quiet reboot=k panic=1 {boot_args}"),
            },
            "drives": [{
                "drive_id": "a",
                "path_on_host": "first",
                "is_root_device": false,
                "cache_type": "Writeback",
            }],
            "logger": {"log_path": "log"},
            "metrics": {"metrics_path": "metrics"},
        });
        fs::write("vm.json", config.to_string()).unwrap();
        _ = fs::remove_file("api");
        let mut command = Command::new("tallyvm");
        command.args(["--api-sock", "api", "--config-file", "vm.json"]);
        Self(command.stdin(input).stdout(output).spawn().unwrap(), disk)
    }

    /// Returns once the guest takes commands.
    fn on_socket(disk: &'a Disk, boot_args: &str) -> (Self, Console) {
        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_read_timeout(Some(Duration::from_secs(20)))
            .unwrap();
        let theirs = OwnedFd::from(theirs);
        let vmm = Self::start(disk, boot_args, theirs.try_clone().unwrap(), theirs);
        let mut console = Console(BufReader::new(ours));
        console.read_until("ready");
        (vmm, console)
    }

    fn terminate(&mut self) -> ExitStatus {
        rustix::process::kill_process(Pid::from_child(&self.0), Signal::TERM).unwrap();
        self.0.wait().unwrap()
    }
}

impl Drop for Vmm<'_> {
    fn drop(&mut self) {
        self.1.must_stall.store(false, SeqCst);
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

struct Console(BufReader<UnixStream>);

impl Console {
    fn send(&mut self, command: &str) {
        writeln!(self.0.get_mut(), "{command}").unwrap();
    }

    fn read_until(&mut self, last_line: &str) -> String {
        let mut text = String::new();
        while text.lines().last() != Some(last_line) {
            assert_ne!(self.0.read_line(&mut text).unwrap(), 0, "{text}");
        }
        text
    }

    fn run(&mut self, command: &str) {
        self.send(command);
        self.read_until("done");
    }
}

#[test]
fn a_writeback_drive_is_synced_when_replaced_and_at_every_end() {
    on_host(intel(), || {
        with_disk(|disk| {
            // As firecracker-containerd boots its guests.
            let (mut vmm, mut console) = Vmm::on_socket(disk, "noapic");
            console.send("printf '%02000d\\\\n' 7");
            thread::sleep(Duration::from_secs(2));
            assert!(console.read_until("done").contains(&format!("{:02000}", 7)));

            console.run(WRITE);
            assert_eq!(disk.syncs.load(SeqCst), 0);
            play(Path::new("api"), &format!("{NEW_PATH} => 204"));
            assert_eq!(disk.syncs.load(SeqCst), 1);
            console.run(WRITE);
            assert_eq!(vmm.terminate().signal(), Some(libc::SIGTERM));
            assert_eq!(disk.syncs.load(SeqCst), 2);

            // Without -n the guest would flush by itself.
            fs::write("input", format!("{WRITE}; reboot -nf\n")).unwrap();
            let input = File::open("input").unwrap();
            let mut vmm = Vmm::start(disk, "no-kvmclock", input, Stdio::null());
            wait_until(|| vmm.0.try_wait().unwrap().is_some());
            assert_eq!(vmm.0.wait().unwrap().code(), Some(0));
            assert_eq!(disk.syncs.load(SeqCst), 3);
        });
    });
}

#[test]
fn a_stalled_disk_holds_up_only_the_requests_that_need_it() {
    const OTHERS: &str = r#"
        GET / => 200 Running
        GET /vm/config => 200 first
        PUT /actions {"action_type": "FlushMetrics"} => 204
        PATCH /drives/b {"drive_id": "b", "path_on_host": "second"} => 400 no drive
    "#;
    const LIMIT: &str = r#"PATCH /drives/a {"drive_id": "a", "rate_limiter": {}} => 204"#;
    on_host(intel().deadline(Duration::from_secs(300)), || {
        with_disk(|disk| {
            let api = Path::new("api");
            let (mut vmm, mut console) = Vmm::on_socket(disk, "");
            disk.must_stall.store(true, SeqCst);
            console.send(WRITE);
            wait_until(|| disk.has_stalled.load(SeqCst));
            play(api, LIMIT);

            thread::scope(|scope| {
                let new_path = format!("{NEW_PATH} => 400 first: it has not answered");
                scope.spawn(move || play(api, &new_path));
                scope.spawn(|| play(api, r#"PATCH /vm {"state": "Paused"} => 400 disks respond"#));
                thread::sleep(Duration::from_secs(1));
                let start = Instant::now();
                play(api, OTHERS);
                assert!(start.elapsed() < Duration::from_secs(1));
            });

            assert_eq!(vmm.terminate().signal(), Some(libc::SIGTERM));
            let log = fs::read_to_string("log").unwrap();
            let last_words = "Exiting: cannot sync the disk first: it has not answered";
            assert!(log.contains(last_words), "{log}");
        });
    });
}
