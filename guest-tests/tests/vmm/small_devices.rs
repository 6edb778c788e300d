//! vsock, entropy and the balloon, with Linux's own drivers and in the sandbox.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, Instant};
use std::{env, thread};

use tallyvm::{Balloon, BalloonStatistics, Config, Entropy, TokenBucket, Vm, Vsock};
use tallyvm_guest_tests::on_host;

use crate::conversation::Shell;
use crate::intel;
use crate::library::status_field;

#[test]
fn linux_uses_vsock_entropy_and_the_balloon() {
    on_host(intel(), || {
        let mut vsock = Vsock::new("v.sock");
        vsock.guest_cid = 1234;
        let mut entropy = Entropy::default();
        // Far less than even a simulated guest can read, so that it has to wait.
        entropy.limit.bytes = Some(TokenBucket::new(512, Duration::from_secs(1)));
        let mut balloon = Balloon::default();
        balloon.target_mib = 2;
        balloon.statistics_interval = Some(Duration::from_millis(100));
        balloon.free_page_reporting = true;
        let [busybox, peer] = ["busybox", "vsock-peer"].map(|name| which::which(name).unwrap());
        let config = Config::builder(env::var_os("TALLYVM_KERNEL").unwrap())
            .program("sh")
            .file(busybox)
            .file(peer)
            .memory_mib(128)
            .vsock(vsock)
            .entropy(entropy)
            .balloon(balloon);
        let config = config.build().unwrap();
        let vm = Vm::builder(&config).sandbox(true).start().unwrap();

        Shell::talk(&vm, |shell| {
            the_guest_calls(shell);
            the_host_calls(shell);
            random_bytes_come(shell, &vm);
            memory_goes_back(shell, &vm);
            // Of all the connections only the agent's is left.
            let vsock = vm.vsock_statistics().unwrap();
            assert_eq!((vsock.connections_opened, vsock.connections_closed), (7, 6));
        });
    });
}

fn the_guest_calls(shell: &mut Shell) {
    let listener = UnixListener::bind("v.sock_5000").unwrap();
    let echo = thread::spawn(move || {
        let (guest, _) = listener.accept().unwrap();
        io::copy(&mut &guest, &mut &guest).unwrap()
    });
    let round_trip = "vsock-peer call 5000 < busybox | cmp - busybox; echo $?";
    assert_eq!(shell.ask(round_trip), "0");
    assert!(echo.join().unwrap() > 1 << 20);
    let refusal = shell.ask("vsock-peer call 5001");
    assert!(refusal.contains("Connection reset by peer"), "{refusal}");
}

fn the_host_calls(shell: &mut Shell) {
    let call = |port| {
        let mut socket = BufReader::new(UnixStream::connect("v.sock").unwrap());
        writeln!(socket.get_mut(), "CONNECT {port}").unwrap();
        let mut answer = String::new();
        socket.read_line(&mut answer).unwrap();
        (socket, answer)
    };
    assert_eq!(call(52).1, "");
    assert_eq!(shell.ask("vsock-peer echo 52 &"), "listening");
    thread::scope(|scope| {
        for seed in 0..4 {
            let (mut socket, answer) = call(52);
            assert!(answer.starts_with("OK "), "{answer}");
            let mut sent = vec![0; 400_000];
            let mut echoed = Vec::new();
            fastrand::Rng::with_seed(seed).fill(&mut sent);
            let mut writer = socket.get_ref().try_clone().unwrap();
            let data = sent.clone();
            scope.spawn(move || {
                writer.write_all(&data).unwrap();
                writer.shutdown(Shutdown::Write).unwrap();
            });
            scope.spawn(move || {
                socket.read_to_end(&mut echoed).unwrap();
                assert!(echoed == sent);
            });
        }
    });
}

fn random_bytes_come(shell: &mut Shell, vm: &Vm) {
    let source = shell.ask("cat /sys/class/misc/hw_random/rng_current");
    assert_eq!(source, "virtio_rng.0");
    let distinct = "dd if=/dev/hwrng bs=16 count=256 2> /dev/null | od -An -v | sort -u | wc -l";
    let start = Instant::now();
    assert_eq!(shell.ask(distinct), "256");
    // Eight buckets' worth, less the full one at the start and what the guest had in hand.
    assert!(start.elapsed() >= Duration::from_secs(6));
    let given = vm.entropy_statistics().unwrap();
    assert!(given.bytes >= 4096 && given.throttled > 0, "{given:?}");
}

fn memory_goes_back(shell: &mut Shell, vm: &Vm) {
    let resident_mib = || {
        let kib = status_field("self", "RssAnon:");
        kib.trim_end_matches(" kB").parse::<u64>().unwrap() >> 10
    };
    let wait_for = |holds: &dyn Fn(BalloonStatistics) -> bool| {
        let is_met = (0..3000).any(|_| {
            thread::sleep(Duration::from_millis(10));
            holds(vm.balloon_statistics().unwrap())
        });
        assert!(is_met, "{:?}", vm.balloon_statistics());
    };
    // It takes most of the free memory, so that the balloon cannot make do with untouched pages.
    // It measures while the file exists, because a report of free pages may follow at once.
    let mut touch = || {
        let fill = "dd if=/dev/zero of=large bs=1M count=64 2> /dev/null; echo $?";
        assert_eq!(shell.ask(fill), "0");
        let touched = resident_mib();
        assert_eq!(shell.ask("rm large; echo $?"), "0");
        touched
    };
    wait_for(&|balloon| balloon.actual_mib == 2);

    // Linux reports free pages two seconds after they fall free.
    let touched = touch();
    wait_for(&|_| resident_mib() + 24 < touched);

    let touched = touch();
    let total_mib = |balloon: BalloonStatistics| balloon.guest["total_memory"] >> 20;
    let before = total_mib(vm.balloon_statistics().unwrap());
    vm.resize_balloon(66).unwrap();
    wait_for(&|balloon| balloon.actual_mib == 66 && total_mib(balloon) == before - 64);
    assert!(
        resident_mib() + 24 < touched,
        "{} of {touched}",
        resident_mib()
    );
    vm.resize_balloon(2).unwrap();
    wait_for(&|balloon| balloon.actual_pages == 512 && total_mib(balloon) == before);
    assert_eq!(shell.ask("cmp busybox /proc/self/exe; echo $?"), "0");
}
