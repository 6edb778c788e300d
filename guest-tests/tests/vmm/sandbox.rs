//! The command confines itself, and works where Firecracker's jailer would put it.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal};
use tallyvm_guest_tests::pmu::workload::LONG_LOOP_BRANCHES;
use tallyvm_guest_tests::{Host, Ran, on_host, sh};

use crate::amd;
use crate::library::{ask, script, shell_guest, status_field};
use crate::shell::{USER, make_initrd_of};

/// The names of the process's threads, each of which must be confined or not.
fn threads(process: &Child, are_confined: bool) -> Vec<String> {
    let tasks = fs::read_dir(format!("/proc/{}/task", process.id())).unwrap();
    let mut names = Vec::from_iter(tasks.map(|task| {
        let id = task.unwrap().file_name().into_string().unwrap();
        let [name, filter, privileges] =
            ["Name:", "Seccomp:", "NoNewPrivs:"].map(|field| status_field(&id, field));
        let expected = if are_confined { ("2", "1") } else { ("0", "0") };
        assert_eq!((&*filter, &*privileges), expected, "{name}");
        name
    }));
    // KVM's own worker, which never leaves the kernel.
    names.retain(|name| !name.starts_with("kvm-"));
    names.sort();
    names
}

#[test]
fn every_thread_of_run_is_confined_unless_told_otherwise() {
    on_host(amd(), || {
        for flags in [&[][..], &["--no-seccomp"]] {
            let mut command = Command::new("tallyvm");
            command.args(["run", "--vsock", "v.sock,cid=9"]).args(flags);
            command.args(["--", "cat"]);
            let mut run = command
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .unwrap();
            run.stdin.as_ref().unwrap().write_all(b"?").unwrap();
            run.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
            let names = threads(&run, flags.is_empty());
            assert_eq!(names, ["tallyvm", "vcpu0", "vsock", "work"]);
            UnixStream::connect("v.sock").unwrap();
            assert!(run.wait().unwrap().success());
        }
    });
}

#[test]
fn the_thread_that_follows_a_spawned_command_is_confined() {
    on_host(amd(), || {
        let config = shell_guest().build().unwrap();
        let vm = tallyvm::Vm::builder(&config).sandbox(true).start().unwrap();
        ask(&vm, "mkfifo gate");
        let command = script("cat gate > result").output("result");
        let running = vm.spawn(&command).unwrap();
        ask(&vm, "until test -e result; do :; done");
        let thread = sh("grep -lx command /proc/$PPID/task/*/comm | cut -d/ -f5").output();
        assert_eq!(status_field(thread.trim(), "Seccomp:"), "2");
        ask(&vm, "echo through > gate");
        assert!(running.wait().unwrap().status.success());
        assert_eq!(fs::read_to_string("result").unwrap(), "through\n");
    });
}

/// As `ip tuntap add tap0 mode tap user USER`, which BusyBox cannot do.
fn make_users_tap() {
    let tun = fs::File::open("/dev/net/tun").unwrap();
    // SAFETY: zeros are a valid request, which outlives the one call that is given a pointer.
    unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name[..4].copy_from_slice(&b"tap0".map(u8::cast_signed));
        request.ifr_ifru.ifru_flags = libc::IFF_TAP.try_into().unwrap();
        let fd = tun.as_raw_fd();
        assert_eq!(libc::ioctl(fd, libc::TUNSETIFF, &raw mut request), 0);
        assert_eq!(libc::ioctl(fd, libc::TUNSETOWNER, u64::from(USER)), 0);
        assert_eq!(libc::ioctl(fd, libc::TUNSETPERSIST, 1_u64), 0);
    }
}

/// Holds what the jailer would put there, and a guest that counts branches.
fn make_jail() {
    let config = serde_json::json!({
        "boot-source": {
            "kernel_image_path": "vmlinux",
            "initrd_path": "initrd",
            "boot_args": "console=ttyS0 quiet",
        },
        "drives": [{"drive_id": "disk", "path_on_host": "disk", "is_root_device": false}],
        "network-interfaces": [{"iface_id": "eth0", "host_dev_name": "tap0"}],
        "machine-config": {"vcpu_count": 1, "mem_size_mib": 128},
        "vsock": {"guest_cid": 3, "uds_path": "/run/v.sock"},
        "entropy": {},
        "balloon": {"amount_mib": 1, "deflate_on_oom": true, "stats_polling_interval_s": 1},
        "pmu": {"mode": "pmu-passthrough"},
    });
    make_initrd_of("branch-count");
    fs::create_dir_all("jail/dev/net").unwrap();
    fs::write("jail/config.json", config.to_string()).unwrap();
    sh(&format!(
        r#"set -e
        mkdir jail/run
        mknod jail/dev/kvm c 10 232
        mknod jail/dev/net/tun c 10 200
        ln "$(which tallyvm)" jail/firecracker
        ln "$TALLYVM_KERNEL" jail/vmlinux
        truncate -s 1M jail/disk
        mv initrd jail
        chown {USER}:{USER} jail jail/run jail/dev/kvm jail/dev/net/tun jail/disk"#
    ))
    .output();
}

fn jailed(arguments: &str) -> Command {
    let mut command = Command::new("/firecracker");
    command.args(arguments.split(' ')).env_clear();
    let enter = || {
        rustix::process::chroot("jail")?;
        std::env::set_current_dir("/")?;
        // SAFETY: no pointer is passed but an empty list. `Command::uid` would act too early.
        let has_failed = unsafe {
            libc::setgroups(0, std::ptr::null()) | libc::setgid(USER) | libc::setuid(USER) != 0
        };
        (!has_failed)
            .then_some(())
            .ok_or_else(std::io::Error::last_os_error)
    };
    // SAFETY: the closure only makes system calls.
    unsafe { command.pre_exec(enter) };
    command
}

#[test]
fn an_ordinary_user_gets_passthrough_in_an_empty_chroot() {
    on_host(Host::patched().lab_only(), || {
        make_jail();
        make_users_tap();
        let mut command = jailed(
            "--id jailed --start-time-us 1000 --start-time-cpu-us 0 --parent-cpu-time-us 100 \
             --config-file config.json",
        );
        let mut vmm = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut console = BufReader::new(vmm.stdout.take().unwrap()).lines();
        let count = console.find_map(|line| line.unwrap().trim().parse::<u64>().ok());
        assert!(
            count.unwrap().abs_diff(LONG_LOOP_BRANCHES) < 100,
            "{count:?}"
        );

        assert_eq!(status_field(vmm.id(), "Uid:"), "1234\t1234\t1234\t1234");
        assert_eq!(status_field(vmm.id(), "CapEff:"), "0".repeat(16));
        let names = threads(&vmm, true).join(" ");
        assert_eq!(
            names,
            "balloon block0 console entropy firecracker net0 vcpu0 vsock"
        );
        UnixStream::connect("jail/run/firecracker.socket").unwrap();
        rustix::process::kill_process(Pid::from_child(&vmm), Signal::TERM).unwrap();
        vmm.wait().unwrap();

        // Only sysfs says on which CPUs NMI passthrough works.
        let nmis = || {
            Ran::of(&mut jailed(
                "run --kernel vmlinux --nmi-passthrough --timeout 1ms",
            ))
        };
        nmis().says(125, &["/sys/module/kvm/parameters"]);
        sh("set -e; p=/sys/module/kvm/parameters; mkdir -p jail$p; mount -o bind $p jail$p")
            .output();
        nmis().says(124, &["timed out"]);
    });
}
