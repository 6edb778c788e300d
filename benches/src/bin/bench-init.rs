//! The guest's init in the comparison with Firecracker. It reports to the host in UDP datagrams,
//! and after each waits for an answer.
//!
//! The runner compiles this file by itself, as a static program that starts at `read_meter_first`.

use std::arch::{asm, global_asm};
use std::fs::File;
use std::net::UdpSocket;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{io, thread, time};

/// The meter's instructions and exits.
const COUNTERS: [u32; 2] = [0x7ab0_0004, 0x7ab0_0000];
const O_DIRECT: i32 = 0o40000;
const REQUESTS: u64 = 256;
const DATAGRAMS: u64 = 512;
/// Time for the work that a boot leaves behind.
const SETTLING: time::Duration = time::Duration::from_millis(300);

static AT_ENTRY: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];

// The C library's start-up costs exits, and is no part of the boot.
global_asm!(
    ".globl read_meter_first",
    "read_meter_first:",
    "mov ecx, {instructions}",
    "rdpmc",
    "mov [rip + {at_entry}], eax",
    "mov [rip + {at_entry} + 4], edx",
    "mov ecx, {exits}",
    "rdpmc",
    "mov [rip + {at_entry} + 8], eax",
    "mov [rip + {at_entry} + 12], edx",
    "xor edx, edx",
    "jmp _start",
    instructions = const COUNTERS[0],
    exits = const COUNTERS[1],
    at_entry = sym AT_ENTRY,
);

fn meter() -> [u64; 2] {
    COUNTERS.map(|counter| {
        let (low, high): (u32, u32);
        // SAFETY: RDPMC writes only the two registers named, or faults.
        unsafe { asm!("rdpmc", in("ecx") counter, out("eax") low, out("edx") high) };
        u64::from(high) << 32 | u64::from(low)
    })
}

struct Host(UdpSocket);

impl Host {
    fn report(
        &self,
        row: &str,
        operations: u64,
        [instructions, exits]: [u64; 2],
    ) -> io::Result<()> {
        let report = format!(r#"["{row}", {operations}, {instructions}, {exits}]"#);
        self.0.send(report.as_bytes())?;
        self.0.recv(&mut [])?;
        Ok(())
    }

    /// Reports on a second run of `work`, which thus meets no page that is new to the host.
    fn measure(
        &self,
        row: &str,
        operations: u64,
        mut work: impl FnMut() -> io::Result<()>,
    ) -> io::Result<()> {
        work()?;
        let start = meter();
        work()?;
        let end = meter();
        self.report(row, operations, [end[0] - start[0], end[1] - start[1]])
    }

    fn echo(&self, datagram: &[u8], copies: u64) -> io::Result<()> {
        for _ in 0..copies {
            self.0.send(datagram)?;
        }
        for _ in 0..copies {
            assert_eq!(self.0.recv(&mut [0; 1500])?, datagram.len());
        }
        Ok(())
    }
}

fn measure_disk(host: &Host) -> io::Result<()> {
    #[repr(align(4096))]
    struct Buffer([u8; 64 << 10]);
    let mut buffer = Buffer([1; _]);
    let mut options = File::options();
    let disk = options
        .read(true)
        .write(true)
        .custom_flags(O_DIRECT)
        .open("/dev/vdb")?;
    for kib in [4, 64] {
        let block = &mut buffer.0[..kib << 10];
        let offsets = || (0..REQUESTS).map(|request| (request % 32 * kib as u64) << 10);
        host.measure(&format!("a block write of {kib} KiB"), REQUESTS, || {
            offsets().try_for_each(|offset| disk.write_all_at(block, offset))
        })?;
        block.fill(0);
        host.measure(&format!("a block read of {kib} KiB"), REQUESTS, || {
            offsets().try_for_each(|offset| disk.read_exact_at(block, offset))
        })?;
        assert!(block.iter().all(|&byte| byte == 1));
    }
    Ok(())
}

fn measure_network(host: &Host) -> io::Result<()> {
    for (size, burst) in [(64, 1), (1400, 1), (1400, 32)] {
        let datagram = vec![0; size];
        let row = format!("a packet of {size} bytes, {burst} at a time");
        host.measure(&row, 2 * DATAGRAMS, || {
            (0..DATAGRAMS / burst).try_for_each(|_| host.echo(&datagram, burst))
        })?;
    }
    Ok(())
}

fn busybox(command: &str) -> io::Result<()> {
    let status = Command::new("/busybox").args(command.split(' ')).status()?;
    assert!(status.success(), "{command}: {status}");
    Ok(())
}

fn main() -> io::Result<()> {
    busybox("mount -t devtmpfs dev /dev")?;
    busybox("ifconfig eth0 10.0.0.2")?;
    let host = Host(UdpSocket::bind("10.0.0.2:7")?);
    host.0.connect("10.0.0.1:7")?;
    thread::sleep(SETTLING);
    let at_entry = AT_ENTRY.each_ref().map(|it| it.load(Ordering::Relaxed));
    host.report("booted", 1, at_entry)?;
    measure_disk(&host)?;
    measure_network(&host)?;
    host.report("done", 1, meter())?;
    busybox("reboot -f")
}
