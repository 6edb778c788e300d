//! A guest's boot and its input and output, from the host's side. `bench-init` is the other.

use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tallyvm_guest_tests::sh;

use super::resident::Resident;
use super::table::{Figure, Unit};
use super::vmm::Vmm;
use crate::child::KillOnDrop;

pub const ROOT_DISK: &str = "/boot/root.ext4";
const MEMORY_MIB: u64 = 128;
const PATIENCE: Duration = Duration::from_secs(10);

struct Boot {
    name: &'static str,
    boot_args: Option<&'static str>,
    /// The key of that name in `machine-config`.
    huge_pages: &'static str,
    /// The host's policy for transparent huge pages.
    host_policy: &'static str,
}

const DEFAULTS: Boot = Boot {
    name: "defaults",
    boot_args: None,
    huge_pages: "None",
    host_policy: "madvise",
};

/// The first goes on to its input and output.
const BOOTS: [Boot; 5] = [
    DEFAULTS,
    Boot {
        name: "huge pages for both",
        huge_pages: "Transparent",
        ..DEFAULTS
    },
    Boot {
        name: "huge pages for neither",
        host_policy: "never",
        ..DEFAULTS
    },
    Boot {
        name: "quiet console",
        boot_args: Some("console=ttyS0 quiet reboot=k panic=1"),
        ..DEFAULTS
    },
    Boot {
        name: "full console",
        boot_args: Some("console=ttyS0 reboot=k panic=1"),
        ..DEFAULTS
    },
];

/// The host's end of the guest's network.
pub struct Network(UdpSocket);

/// A row, a number of operations, and their instructions and exits.
type Report = (String, u64, u64, u64);

impl Network {
    pub fn new() -> Result<Self> {
        sh("tunctl -t tap0 && ifconfig tap0 10.0.0.1").succeeds();
        let socket = UdpSocket::bind("10.0.0.1:7")?;
        socket.set_read_timeout(Some(PATIENCE))?;
        Ok(Self(socket))
    }

    /// Sends back the guest's datagrams until one is a report. The guest then waits for `resume`.
    pub fn next_report(&self) -> Result<(Report, SocketAddr)> {
        let mut buffer = [0; 1500];
        loop {
            let (length, guest) = self
                .0
                .recv_from(&mut buffer)
                .context("the guest is silent")?;
            let datagram = &buffer[..length];
            if datagram.starts_with(b"[") {
                return Ok((serde_json::from_slice(datagram)?, guest));
            }
            self.0.send_to(datagram, guest)?;
        }
    }

    pub fn resume(&self, guest: SocketAddr) -> Result<()> {
        self.0.send_to(&[], guest)?;
        Ok(())
    }
}

pub fn measure(vmm: &Vmm, network: &Network) -> Result<Vec<Figure>> {
    let mut figures = Vec::new();
    for (index, boot) in BOOTS.iter().enumerate() {
        let name = boot.name;
        prepare(boot)?;
        let (running, start) = vmm.start(&["--config-file", "config.json"])?;
        let ((_, _, instructions, exits), guest) = vmm.explain(network.next_report())?;
        let spent = [instructions - start.instructions, exits - start.exits];
        figures.extend(counts(&format!("start to guest init, {name}"), 1, spent));
        let memory = Resident::of(running.0.id(), MEMORY_MIB)?;
        let row = format!("the guest's, after boot, {name}");
        figures.push(Figure::new(Unit::Resident, &row, memory.guest as f64));
        if index == 0 {
            figures.extend(beside_the_guests(&memory, "after boot"));
            figures.extend(vmm.explain(work(running, network, guest))?);
        }
    }
    Ok(figures)
}

/// Returns once the guest has booted, and waits to be resumed.
pub fn boot_with_defaults(vmm: &Vmm, network: &Network) -> Result<(KillOnDrop, SocketAddr)> {
    prepare(&DEFAULTS)?;
    let (running, _) = vmm.start(&["--config-file", "config.json"])?;
    Ok((running, network.next_report()?.1))
}

/// Lets a guest that has booted go on to its end.
fn work(mut running: KillOnDrop, network: &Network, guest: SocketAddr) -> Result<Vec<Figure>> {
    let mut figures = Vec::new();
    loop {
        network.resume(guest)?;
        let ((row, operations, instructions, exits), _) = network.next_report()?;
        if row == "done" {
            break;
        }
        figures.extend(counts(&row, operations, [instructions, exits]));
    }
    let memory = Resident::of(running.0.id(), MEMORY_MIB)?;
    figures.extend(beside_the_guests(&memory, "after input and output"));
    network.resume(guest)?;
    let status = running.0.wait()?;
    ensure!(status.success(), "the guest's reboot ended in {status}");
    Ok(figures)
}

fn beside_the_guests(memory: &Resident, when: &str) -> [Figure; 2] {
    [
        (format!("beside the guest's, {when}"), memory.own),
        (format!("of that anonymous, {when}"), memory.own_anonymous),
    ]
    .map(|(row, kib)| Figure::new(Unit::Resident, &row, kib as f64))
}

fn counts(row: &str, operations: u64, [instructions, exits]: [u64; 2]) -> [Figure; 2] {
    [(Unit::Instructions, instructions), (Unit::Exits, exits)]
        .map(|(unit, count)| Figure::new(unit, row, count as f64 / operations as f64))
}

fn prepare(boot: &Boot) -> Result<()> {
    fs::write(
        "/sys/kernel/mm/transparent_hugepage/enabled",
        boot.host_policy,
    )?;
    fs::copy(ROOT_DISK, "root.ext4")?;
    fs::write("data", vec![0; 2 << 20])?;
    let drive = |id: &str, path: &str| {
        json!({
            "drive_id": id,
            "path_on_host": path,
            "is_root_device": id == "root",
            "is_read_only": false,
        })
    };
    let config = json!({
        "boot-source": {
            "kernel_image_path": env::var("TALLYVM_KERNEL")?,
            "boot_args": boot.boot_args,
        },
        "machine-config": {
            "vcpu_count": 1,
            "mem_size_mib": MEMORY_MIB,
            "huge_pages": boot.huge_pages,
        },
        "drives": [drive("root", "root.ext4"), drive("data", "data")],
        "network-interfaces": [
            { "iface_id": "eth0", "host_dev_name": "tap0", "guest_mac": "06:00:0a:00:00:02" },
        ],
    });
    Ok(fs::write("config.json", config.to_string())?)
}
