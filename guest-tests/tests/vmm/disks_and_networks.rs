//! Disks and networks, with Linux's own drivers.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixListener;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use tallyvm::{Config, Drive, Interface, Ipv4Settings, RateLimit, TokenBucket, Vm};
use tallyvm_guest_tests::{Host, NO_THROTTLING, on_host, sh};

use crate::amd;
use crate::conversation::Shell;
use crate::host_side::{assert_root_disk_is_clean, make_root_disk, make_tap, with_e2fsprogs};

fn random_bytes(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(6).fill(&mut bytes);
    bytes
}

/// Takes the data from a disk, through the host's vsock echo, to the root and to another disk,
/// and serves it until the host says that it is done.
const WORKLOAD: &str = "set -e
    vsock-peer call 5000 < /dev/vdb > /www/data
    dd if=/www/data of=/dev/vdc bs=64k conv=fsync status=none
    ifconfig eth0 10.0.0.2 netmask 255.255.255.0 up
    httpd -h /www
    echo serving $(md5sum < /dev/vdb) $(md5sum < /www/data)
    read done
    killall httpd";

const INIT: &str = "#!/bin/sh
    busybox mount -t proc proc /proc; mount -t sysfs sysfs /sys; mount -t devtmpfs dev /dev
    perf record -q -a -N -e instructions -c 100000 -o /perf.data sh /workload &&
        perf script -F comm -i /perf.data | sort | uniq -c
    mount -o remount,ro /
    poweroff -f";

#[test]
fn a_guest_on_a_root_disk_moves_data_every_way_while_perf_samples() {
    on_host(with_e2fsprogs(Host::patched()), || {
        let data = random_bytes(1 << 20);
        fs::write("source", &data).unwrap();
        sh("mkdir -p root/sbin root/www; truncate -s 1M copy").output();
        fs::write("root/workload", WORKLOAD).unwrap();
        fs::write("root/sbin/init", INIT).unwrap();
        sh("chmod +x root/sbin/init").output();
        make_root_disk("perf vsock-peer");
        make_tap();
        let listener = UnixListener::bind("vsock_5000").unwrap();
        thread::spawn(move || {
            let (guest, _) = listener.accept().unwrap();
            io::copy(&mut &guest, &mut &guest).unwrap();
        });

        let devices = "--rootfs root.ext4 --disk source,ro --disk copy --net tap0 --vsock vsock";
        let mut tallyvm = Command::new("tallyvm");
        tallyvm.args(["run", "--pmu-passthrough", "--cmdline", NO_THROTTLING]);
        tallyvm.args(devices.split(' '));
        let piped = tallyvm.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut tallyvm = piped.spawn().unwrap();
        let mut console = BufReader::new(tallyvm.stdout.take().unwrap());
        let mut line = String::new();
        console.read_line(&mut line).unwrap();
        let checksum = sh("md5sum < source").output().replace("  -\n", " -");
        assert_eq!(line, format!("serving {checksum} {checksum}\r\n"));

        let mut server = TcpStream::connect("10.0.0.2:80").unwrap();
        let mut reply = Vec::new();
        server.write_all(b"GET /data HTTP/1.0\r\n\r\n").unwrap();
        server.read_to_end(&mut reply).unwrap();
        assert!(reply.starts_with(b"HTTP/1.1 200 OK") && reply.ends_with(&data));
        assert!(fs::read("copy").unwrap() == data);

        writeln!(tallyvm.stdin.as_ref().unwrap()).unwrap();
        let samples = io::read_to_string(console).unwrap();
        assert!(tallyvm.wait().unwrap().success(), "{samples}");
        println!("{samples}");
        for program in ["vsock-peer", "dd", "httpd", "md5sum"] {
            let is_named = samples.split_whitespace().any(|word| word == program);
            assert!(is_named, "no sample in {program}: {samples}");
        }
        assert_root_disk_is_clean();
    });
}

#[test]
fn a_program_runs_on_a_root_disk() {
    on_host(with_e2fsprogs(amd()), || {
        make_root_disk("");
        // This shell is the disk's. It leaves its writes cached, and a file open.
        sh(
            "echo given > file; tallyvm run --rootfs root.ext4 --file file --out /tmp/out -- \
            sh -c 'readlink /proc/$$/exe; cp file /kept; cp file /tmp/out; sleep 999 > /log &'
            cat /tmp/out",
        )
        .gives(0, "/bin/busybox\ngiven\n", "");
        assert_root_disk_is_clean();

        // This perf is the host's, and the disk has no library for it.
        let script = "cat /kept /sys/block/vda/ro; echo more > /kept";
        let ran = sh(&format!(
            "tallyvm run --rootfs root.ext4,ro -- perf stat -e page-faults sh -c '{script}'"
        ));
        let errors = ["Read-only file system", "page-faults"];
        assert!(
            ran.stdout == "given\n1\n" && errors.iter().all(|words| ran.stderr.contains(words)),
            "{ran:#?}"
        );

        sh("tallyvm run --rootfs root.ext4 -- absent").says(127, &["absent: program not found"]);
        sh("truncate -s 1M blank; tallyvm run --rootfs blank -- true")
            .says(125, &["cannot mount the root disk", "ext4"]);

        let power_cut = "tallyvm run --rootfs root.ext4 -- sh -c 'poweroff -f' 2> /dev/null";
        sh(&format!(
            "{power_cut}; tallyvm run --rootfs root.ext4,ro -- true"
        ))
        .says(125, &["not unmounted cleanly", "fsck"]);
    });
}

#[test]
fn a_disk_with_no_room_on_the_host_gives_the_guest_an_io_error() {
    on_host(amd(), || {
        let ran = sh("mkdir small; mount -t tmpfs -o size=64k tmpfs small
            truncate -s 4M small/full limited; ulimit -f 2048
            tallyvm run --disk small/full --disk limited --net new0 -- sh -c '
                for place in vda \"vdb seek=3\"; do dd if=/dev/zero bs=1M count=1 conv=fsync of=/dev/$place; done
                head -c 512 /dev/vda | wc -c'");
        assert_eq!((ran.code, &*ran.stdout), (Some(0), "512\n"), "{ran:#?}");
        for words in [
            "tallyvm: there was no new0",
            "/dev/vda: Input/output error",
            "/dev/vdb: Input/output error",
            "tallyvm: the disk small/full failed",
            "No space left on device",
            "tallyvm: the disk limited failed",
            "File too large",
        ] {
            assert!(ran.stderr.contains(words), "{words}: {ran:#?}");
        }
    });
}

#[test]
fn a_running_guests_disk_and_network_are_changed() {
    on_host(amd(), || {
        make_tap();
        fs::write("disk", [b'a'; 4096]).unwrap();
        let mut interface = Interface::new("net", "tap0");
        let mut ipv4 = Ipv4Settings::new([10, 0, 0, 2].into(), 24);
        ipv4.gateway = Some([10, 0, 0, 1].into());
        (interface.ipv4, interface.mtu) = (Some(ipv4), Some(1400));
        interface.mac = Some([6, 0, 0, 0, 0, 2].into());
        let config = Config::builder(env::var_os("TALLYVM_KERNEL").unwrap())
            .program("sh")
            .drive(Drive::new("data", "disk"))
            .interface(interface);
        let config = config.build().unwrap();
        let vm = Vm::builder(&config).sandbox(true).start().unwrap();
        let rival = Vm::builder(&config).start().unwrap_err().to_string();
        assert!(rival.contains("stop the VM that has it"), "{rival}");

        Shell::talk(&vm, |shell| {
            the_disk_is_replaced(shell, &vm);
            frames_are_offloaded_and_limited(shell, &vm);
        });
    });
}

/// A limit of so many operations every 20 ms.
fn operations(count: u64) -> RateLimit {
    let mut limit = RateLimit::default();
    limit.operations = Some(TokenBucket::new(count, Duration::from_millis(20)));
    limit
}

fn the_disk_is_replaced(shell: &mut Shell, vm: &Vm) {
    let identity =
        "echo $(cat /sys/block/vda/serial) $(cat /sys/block/vda/size) $(head -c1 /dev/vda)";
    assert_eq!(shell.ask(identity), "data 8 a");
    vm.update_drive_path("data", "absent").unwrap_err();
    assert_eq!(shell.ask(identity), "data 8 a");

    fs::write("larger", [b'b'; 65536]).unwrap();
    vm.update_drive_path("data", "larger").unwrap();
    shell.ask("while grep -qx 8 /sys/block/vda/size; do :; done; echo");
    assert_eq!(shell.ask(identity), "data 128 b");

    vm.update_drive_limit("data", operations(1)).unwrap();
    let read = "dd if=/dev/vda bs=4k iflag=direct status=none | wc -c";
    assert_eq!(shell.ask(read), "65536");
    assert_ne!(vm.drive_statistics("data").unwrap().throttled, 0);
}

fn frames_are_offloaded_and_limited(shell: &mut Shell, vm: &Vm) {
    let link = shell.ask("cd /sys/class/net; echo $(cat eth0/address eth0/mtu lo/flags); cd");
    assert_eq!(link, "06:00:00:00:00:02 1400 0x9");

    // The guest reaches this address only by its gateway.
    sh("ifconfig tap0:1 10.9.9.9 netmask 255.255.255.0").output();
    let listener = TcpListener::bind("10.9.9.9:7").unwrap();
    thread::spawn(move || {
        for guest in listener.incoming().map(Result::unwrap) {
            let mut data = Vec::new();
            (&guest).read_to_end(&mut data).unwrap();
            (&guest).write_all(&data).unwrap();
        }
    });
    let mut echo = |bytes: u64| {
        let script = format!("head -c {bytes} /bin/sh > f; nc 10.9.9.9 7 < f | cmp f; echo $?");
        assert_eq!(shell.ask(&script), "0");
        let statistics = vm.interface_statistics("net").unwrap();
        [statistics.received, statistics.transmitted]
    };
    for traffic in echo(1 << 20) {
        // Acknowledgements and all, the mean frame is larger than the MTU.
        assert!(traffic.bytes > 1500 * traffic.packets, "{traffic:?}");
        assert_eq!((traffic.malformed, traffic.throttled), (0, 0));
    }
    let limit = operations(1);
    vm.update_interface_limits("net", limit, limit).unwrap();
    for traffic in echo(20_000) {
        assert_ne!(traffic.throttled, 0);
    }
}
