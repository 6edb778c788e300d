//! Firecracker's flags, config file and API, up to where KVM would be opened.

#![cfg(feature = "cli")]
#![allow(clippy::expect_used, clippy::unwrap_used)]

mod client;

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use rustix::fs::{OFlags, fcntl_getfl};
use rustix::process::{Pid, Signal};
use tempfile::TempDir;

use client::{play, send};

/// The command, in a directory of its own that holds `file`.
fn tallyvm(flags: &str) -> (Command, TempDir) {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("file"), [0; 4096]).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_tallyvm"));
    command.current_dir(&directory).args(["--api-sock", "api"]);
    command.args(flags.split_whitespace()).stdin(Stdio::null());
    (command, directory)
}

/// A process that serves the API. Nobody reads its output beyond the first line.
struct Served {
    child: Child,
    socket: PathBuf,
    directory: TempDir,
}

impl Served {
    fn new(flags: &str) -> Self {
        let (mut command, directory) = tallyvm(flags);
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let greeting = BufReader::new(child.stdout.as_mut().unwrap())
            .lines()
            .next();
        assert!(
            greeting
                .unwrap()
                .unwrap()
                .contains(":main] Running tallyvm")
        );
        Self {
            child,
            socket: directory.path().join("api"),
            directory,
        }
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

#[track_caller]
fn refuses(mut command: Command, code: i32, words: &str) {
    let output = command.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(message.contains(words), "{message}");
    assert_eq!(output.status.code(), Some(code), "{message}");
}

/// Firecracker gives each of these requests the same status.
#[test]
fn requests_before_boot_follow_firecrackers_rules() {
    let jailers = "--id vm-1 --start-time-us 1 --start-time-cpu-us 2 --parent-cpu-time-us 3";
    let mut served = Served::new(jailers);
    play(&served.socket, include_str!("before-boot.txt"));

    let log = fs::read_to_string(served.directory.path().join("log")).unwrap();
    assert!(
        log.contains("[vm-1:main:ERROR] PATCH /vm: ") && !log.contains("GET /:"),
        "{log}"
    );
    rustix::process::kill_process(Pid::from_child(&served.child), Signal::TERM).unwrap();
    assert_eq!(served.child.wait().unwrap().signal(), Some(libc::SIGTERM));
}

#[test]
fn what_we_lack_is_refused_by_name() {
    let served = Served::new("");
    let script = r#"
        GET /mmds => 400 not support MMDS
        PUT /mmds/config {"network_interfaces": []} => 400 not support MMDS
        PUT /pmem/a {"id": "a", "path_on_host": "file"} => 400 not support pmem
        PUT /hotplug/memory {"total_size_mib": 128} => 400 not support memory hotplug
        PUT /cpu-config {} => 400 not support CPU templates
        PATCH /machine-config {"cpu_template": "T2"} => 400 not support CPU templates
        PATCH /machine-config {"huge_pages": "2M"} => 400 not support huge pages from hugetlbfs
        PUT /snapshot/load {"snapshot_path": "file", "mem_backend": {"backend_type": "Uffd", "backend_path": "s"}} => 400 not support userfaultfd
        DELETE /drives/a => 400 PCI
        PUT /drives/a {"drive_id": "a", "is_root_device": false, "socket": "s"} => 400 vhost-user
        PUT /serial {"rate_limiter": {"size": 1, "refill_time": 1}} => 400 rate limit
        PUT /balloon {"amount_mib": 0, "deflate_on_oom": true, "free_page_hinting": true} => 400 hinting
        PATCH /balloon/hinting/stop => 400 not support free page hinting
    "#;
    play(&served.socket, script);
    for (flags, words) in [
        ("--enable-pci", "--enable-pci: tallyvm does not support PCI"),
        ("--metadata file", "MMDS"),
        ("--mmds-size-limit 1", "MMDS"),
        ("--seccomp-filter file", "custom seccomp filters"),
        ("--no-api", "--config-file"),
        ("--id a_b", "hyphens"),
    ] {
        let (command, _directory) = tallyvm(flags);
        refuses(command, 153, words);
    }
}

#[test]
fn the_pmu_is_set_whole_or_not_at_all() {
    let script = r#"
        GET /pmu => 200 {"lbr":false,"mode":"none"}
        PUT /pmu {"mode": "pmu-passthrough", "counters": {"gp": 2}, "deny": ["cycles"]} => 204
        PUT /pmu {"mode": "on"} => 400 expected one of `none`, `pmu`, `pmu-passthrough`
        PUT /pmu {"mode": "pmu", "nmi_policy": "always"} => 400 nmi_policy: it needs the mode
        PUT /pmu {"mode": "pmu", "allow": ["cycles", "cycles:u"]} => 400 allow[1]: expected
        PUT /pmu {"mode": "pmu", "allow": [], "deny": []} => 400 not both
        PUT /pmu {"mode": "pmu", "msrs": ["counters"]} => 400 use "mode": "pmu-passthrough", or drop "msrs"
        PUT /pmu {"mode": "none", "lbr": true} => 400 add "mode": "pmu" or
        PUT /pmu {"mode": "pmu", "counters": {"gp": 1}} => 400 ask for "gp": 2 or more
        GET /vm/config => 200 "gp":2},"deny":["cycles"],"lbr":false,"mode":"pmu-passthrough"}
    "#;
    play(&Served::new("").socket, script);
}

#[test]
fn the_size_limit_is_the_flags_and_an_unread_log_holds_nothing_up() {
    let served = Served::new("--http-api-max-payload-size 10");
    let script = "PUT /serial {        } => 204\nPUT /serial {         } => 400 limit of 10";
    play(&served.socket, script);
    // Each is logged, in about 2 KiB. A pipe holds 64.
    for _ in 0..100 {
        assert_eq!(send(&served.socket, &format!("GET /{:04000}", 0)).0, 400);
    }
}

#[test]
fn standard_output_keeps_its_mode_and_may_be_left_unread() {
    let pipe = || {
        let (reader, writer) = io::pipe().unwrap();
        [OwnedFd::from(reader), writer.into()]
    };
    let socket = || <[_; 2]>::from(UnixStream::pair().unwrap()).map(OwnedFd::from);
    for (ends, is_nonblocking) in [
        (pipe(), false),
        (pipe(), true),
        (socket(), false),
        (socket(), true),
    ] {
        let [reader, writer] = ends;
        rustix::io::ioctl_fionbio(&writer, is_nonblocking).unwrap();
        let (mut command, directory) = tallyvm("");
        let served = Served {
            child: command.stdout(writer.try_clone().unwrap()).spawn().unwrap(),
            socket: directory.path().join("api"),
            directory,
        };
        let mut lines = BufReader::new(File::from(reader))
            .lines()
            .map(Result::unwrap);
        assert!(lines.next().unwrap().contains("Running tallyvm"));
        let mode = fcntl_getfl(&writer).unwrap();
        assert_eq!(mode.contains(OFlags::NONBLOCK), is_nonblocking);

        // Short lines that fit in a pipe, and then far more than does.
        for number in 0..400 {
            send(&served.socket, &format!("GET /{number}"));
        }
        for _ in 0..400 {
            assert_eq!(send(&served.socket, &format!("GET /{:04000}", 0)).0, 400);
        }
        for (number, line) in (0..400).zip(lines) {
            assert!(line.ends_with(&format!("GET /{number}")), "{line}");
        }
    }
}

#[test]
fn a_wrong_config_file_is_answered_with_the_key_and_the_line() {
    let text = r#"{
        "machine-config": {
            "mem_size_mib": 128,
            "vcpu_count": 2
        },
        "drives": [{"drive_id": "a", "is_root_device": true, "path_on_host": "file"}, {
            "drive_id": "b", "is_root_device": false,
            "path_on_host": "./file"
        }],
        "pmu": {"mode": "pmu", "deny": [
            "cycles"]},
        "boot-source": {
            "kernel_image_path": "file"}
    }"#;
    for (right, wrong, words) in [
        (
            ": 2",
            ": \"2\"",
            "machine-config.vcpu_count (line 4): invalid type",
        ),
        (
            ": 2",
            ": 0",
            "machine-config.vcpu_count (line 4): a guest has 1 to 32",
        ),
        (
            "./file",
            "absent",
            "drives[1].path_on_host (line 8): cannot",
        ),
        (
            "./file",
            r"\new\u001b",
            r"drives[1].path_on_host (line 8): cannot open the disk \new\u{1b}: ",
        ),
        ("false", "true", "drives[1] (line 6): "),
        (
            r#""mode": "pmu""#,
            r#""mode": "none""#,
            r#"pmu (line 10): a counter subset, an event filter and last branch records need a PMU; add "mode""#,
        ),
        ("cycles", "cycles:u", "pmu.deny[0] (line 11): expected"),
        (
            "",
            "",
            "boot-source.kernel_image_path (line 13): cannot boot file",
        ),
    ] {
        let (command, directory) = tallyvm("--config-file vm.json --no-api");
        let text = format!(
            "\u{feff}{}",
            text.replace(right, wrong).replace('\n', "\r\n")
        );
        fs::write(directory.path().join("vm.json"), text).unwrap();
        refuses(command, 1, &format!("tallyvm: vm.json: {words}"));
    }
}

#[test]
fn a_socket_that_exists_is_left_alone() {
    let (command, directory) = tallyvm("");
    fs::write(directory.path().join("api"), "another's").unwrap();
    refuses(command, 1, "remove it if no VM is using it");
    assert_eq!(
        fs::read(directory.path().join("api")).unwrap(),
        b"another's"
    );
}

#[test]
fn under_firecrackers_name_it_gives_firecrackers_version() {
    for (name, start) in [
        ("/bin/firecracker", "Firecracker v1."),
        ("tallyvm", "tallyvm "),
    ] {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tallyvm"));
        let output = command.arg0(name).arg("--version").output().unwrap();
        assert!(output.stdout.starts_with(start.as_bytes()), "{output:?}");
    }
}
