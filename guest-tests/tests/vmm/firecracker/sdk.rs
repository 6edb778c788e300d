//! fctools, a client that was written for Firecracker, drives the command unchanged.

use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use fctools::extension::metrics::Metrics;
use fctools::process_spawner::DirectProcessSpawner;
use fctools::runtime::tokio::TokioRuntime;
use fctools::vm::api::{VmApi, VmApiError};
use fctools::vm::configuration::{InitMethod, VmConfiguration, VmConfigurationData};
use fctools::vm::models::*;
use fctools::vm::shutdown::{VmShutdownAction, VmShutdownMethod, VmShutdownOutcome};
use fctools::vmm::arguments::{VmmApiSocket, VmmArguments};
use fctools::vmm::executor::unrestricted::UnrestrictedVmmExecutor;
use fctools::vmm::installation::VmmInstallation;
use fctools::vmm::ownership::VmmOwnershipModel;
use fctools::vmm::resource::system::ResourceSystem;
use fctools::vmm::resource::{CreatedResourceType, MovedResourceType, Resource, ResourceType};
use tallyvm_guest_tests::{Image, on_host, sh};

use super::{PATIENCE, wait_until};
use crate::amd;
use crate::host_side::{make_root_disk, make_tap, with_e2fsprogs};
use crate::shell::make_initrd_that_signals;

type Vm = fctools::vm::Vm<UnrestrictedVmmExecutor, DirectProcessSpawner, TokioRuntime>;

const MAC: &str = "06:00:0a:00:00:02";

/// Writes a count and what it sees of its machine to its second disk, again and again.
const INIT: &str = r#"#!/bin/sh
busybox mount -t devtmpfs dev /dev
busybox mount -t proc proc /proc
busybox mount -t sysfs sys /sys
cd /sys/class
seen=$(echo $(busybox cat block/vda/ro net/eth0/address misc/hw_random/rng_current) /dev/vs*)
count=0
while count=$((count + 1)); do
    echo $count $seen | busybox dd of=/dev/vdb conv=sync,fsync 2> /dev/null
    busybox usleep 10000
done"#;

struct Files(ResourceSystem<DirectProcessSpawner, TokioRuntime>);

impl Files {
    fn new() -> Self {
        let owner = VmmOwnershipModel::Shared;
        Self(ResourceSystem::new(
            DirectProcessSpawner,
            TokioRuntime,
            owner,
        ))
    }

    fn add(&mut self, path: impl Into<PathBuf>, kind: ResourceType) -> Resource {
        self.0.create_resource(path, kind).unwrap()
    }

    fn input(&mut self, path: impl Into<PathBuf>) -> Resource {
        self.add(path, ResourceType::Moved(MovedResourceType::Copied))
    }

    fn output(&mut self, path: &str) -> Resource {
        self.add(path, ResourceType::Created(CreatedResourceType::File))
    }

    fn drive(&mut self, id: &str, path: &str, is_root: bool) -> Drive {
        Drive {
            drive_id: id.into(),
            is_root_device: is_root,
            cache_type: Some(DriveCacheType::Writeback),
            partuuid: None,
            is_read_only: Some(is_root),
            block: Some(self.input(path)),
            rate_limiter: None,
            io_engine: None,
            socket: None,
        }
    }

    /// A machine with a kernel, a log and metrics, and no device.
    fn machine(&mut self, kernel: impl Into<PathBuf>) -> VmConfigurationData {
        VmConfigurationData {
            boot_source: BootSource {
                kernel_image: self.input(kernel),
                boot_args: None,
                initrd: None,
            },
            machine_configuration: MachineConfiguration {
                vcpu_count: 1,
                mem_size_mib: 192,
                smt: Some(false),
                track_dirty_pages: Some(false),
                huge_pages: Some(HugePages::None),
            },
            logger_system: Some(LoggerSystem {
                logs: Some(self.output("log")),
                ..LoggerSystem::default()
            }),
            metrics_system: Some(MetricsSystem {
                metrics: self.output("metrics"),
            }),
            drives: Vec::new(),
            pmem_devices: Vec::new(),
            cpu_template: None,
            network_interfaces: Vec::new(),
            balloon_device: None,
            vsock_device: None,
            memory_hotplug_configuration: None,
            mmds_configuration: None,
            entropy_device: None,
        }
    }
}

fn block_on(work: impl Future<Output = ()>) {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().build().unwrap().block_on(work);
}

async fn start(files: Files, init_method: InitMethod, data: VmConfigurationData) -> Vm {
    let arguments = VmmArguments::new(VmmApiSocket::Enabled("api".into())).enable_boot_timer();
    let tallyvm = which::which("tallyvm").unwrap();
    let installation = VmmInstallation::new(tallyvm, PathBuf::new(), PathBuf::new());
    let configuration = VmConfiguration::New { init_method, data };
    let executor = UnrestrictedVmmExecutor::new(arguments);
    let mut vm = (Vm::prepare(executor, files.0, installation, configuration).await).unwrap();
    vm.start(PATIENCE).await.unwrap();
    vm
}

async fn stop(vm: &mut Vm, method: VmShutdownMethod) -> VmShutdownOutcome {
    let action = VmShutdownAction {
        graceful: method == VmShutdownMethod::CtrlAltDel,
        method,
        timeout: None,
    };
    vm.shutdown([action]).await.unwrap()
}

/// What [`INIT`] last wrote to `disk`.
fn report(disk: &str) -> Option<(u32, String)> {
    let text = fs::read_to_string(disk).unwrap();
    let (count, seen) = text.lines().next()?.split_once(' ')?;
    Some((count.parse().ok()?, seen.into()))
}

fn wait_for_reports(disk: &str, more: u32) {
    let count = || report(disk).map_or(0, |(count, _)| count);
    let goal = count() + more;
    wait_until(|| count() >= goal);
}

/// Sums a count over the lines of the metrics, each of which must fit the client's types.
fn total(count: fn(Metrics) -> u64) -> u64 {
    let text = fs::read_to_string("metrics").unwrap();
    let lines = text.lines().map(|line| serde_json::from_str(line).unwrap());
    lines.map(count).sum()
}

fn limiter(size: u64) -> Option<RateLimiter> {
    let bucket = TokenBucket {
        size,
        one_time_burst: None,
        refill_time: 100,
    };
    Some(RateLimiter {
        bandwidth: bucket.clone(),
        ops: bucket,
    })
}

fn add_devices(data: &mut VmConfigurationData, files: &mut Files) {
    // The root is the guest's first disk, though it comes last.
    data.drives = vec![
        files.drive("data", "first", false),
        files.drive("rootfs", "root.ext4", true),
    ];
    data.network_interfaces = vec![NetworkInterface {
        iface_id: "eth0".into(),
        host_dev_name: "tap0".into(),
        guest_mac: Some(MAC.into()),
        rx_rate_limiter: limiter(1 << 20),
        tx_rate_limiter: None,
    }];
    data.vsock_device = Some(VsockDevice {
        guest_cid: 7,
        uds: files.add("v.sock", ResourceType::Produced),
    });
    data.entropy_device = Some(EntropyDevice::default());
    data.balloon_device = Some(BalloonDevice {
        amount_mib: 1,
        deflate_on_oom: true,
        stats_polling_interval_s: Some(60),
        free_page_reporting: None,
    });
}

async fn pause_and_resume(vm: &mut Vm) {
    let start = Instant::now();
    wait_for_reports("first", 3);
    let time_for_three = start.elapsed();

    vm.pause().await.unwrap();
    let last = report("first");
    assert!(vm.get_info().await.unwrap().is_paused);
    thread::sleep(time_for_three);
    assert_eq!(report("first"), last);

    vm.resume().await.unwrap();
    assert!(!vm.get_info().await.unwrap().is_paused);
    wait_for_reports("first", 2);
}

async fn update_devices(vm: &mut Vm, second_disk: Resource) {
    let drive = UpdateDrive {
        drive_id: "data".into(),
        block: Some(second_disk),
        rate_limiter: limiter(1 << 20),
    };
    vm.update_drive(drive).await.unwrap();
    wait_for_reports("second", 1);

    let interface = UpdateNetworkInterface {
        iface_id: "eth0".into(),
        rx_rate_limiter: limiter(0),
        tx_rate_limiter: limiter(1000),
    };
    vm.update_network_interface(interface).await.unwrap();

    let interval = UpdateBalloonStatistics {
        stats_polling_interval_s: 1,
    };
    vm.update_balloon_statistics(interval).await.unwrap();
    let size = UpdateBalloonDevice { amount_mib: 3 };
    vm.update_balloon_device(size).await.unwrap();
    let balloon = vm.get_balloon_device().await.unwrap();
    assert_eq!(balloon.amount_mib, 3);
    assert_eq!(balloon.stats_polling_interval_s, Some(1));
    while vm.get_balloon_statistics().await.unwrap().actual_mib != 3 {
        thread::sleep(Duration::from_millis(20));
    }
    let statistics = vm.get_balloon_statistics().await.unwrap();
    assert!((128 << 20..192 << 20).contains(&statistics.total_memory.unwrap()));
}

#[test]
fn fctools_configures_boots_pauses_resumes_and_stops_a_vm() {
    on_host(with_e2fsprogs(amd()), || {
        fs::create_dir_all("root/sbin").unwrap();
        fs::write("root/sbin/init", INIT).unwrap();
        sh("chmod +x root/sbin/init; truncate -s 4096 first second").output();
        make_root_disk("");
        make_tap();
        block_on(async {
            let mut files = Files::new();
            let mut data = files.machine(env::var_os("TALLYVM_KERNEL").unwrap());
            add_devices(&mut data, &mut files);
            let machine = data.machine_configuration.clone();
            let second = files.input("second");
            let mut vm = start(files, InitMethod::ViaApiCalls, data).await;
            assert_eq!(vm.get_machine_configuration().await.unwrap(), machine);
            let refusal = vm.get_mmds_untyped().await;
            assert!(
                matches!(&refusal, Err(VmApiError::ReceivedErrorResponse { status_code, fault_message })
                    if *status_code == 400 && fault_message.contains("MMDS")),
                "{refusal:?}"
            );

            wait_for_reports("first", 1);
            let (_, seen) = report("first").unwrap();
            assert_eq!(seen, format!("1 {MAC} virtio_rng.0 /dev/vsock"));
            pause_and_resume(&mut vm).await;
            update_devices(&mut vm, second).await;

            vm.flush_metrics().await.unwrap();
            assert!(total(|line| line.block.flush_count) > 3);
            assert!(total(|line| line.entropy.entropy_bytes) > 0);
            assert_eq!(total(|line| line.patch_api_requests.network_count), 1);

            let outcome = stop(&mut vm, VmShutdownMethod::PauseThenKill).await;
            assert_eq!(outcome.exit_status.signal(), Some(libc::SIGKILL));
            vm.cleanup().await.unwrap();
        });
    });
}

/// The lab's own kernel has no keyboard driver.
#[test]
fn fctools_boots_debians_kernel_from_a_config_file_and_stops_it_gracefully() {
    on_host(amd().image(Image::Debian), || {
        make_initrd_that_signals([123, 123]);
        block_on(async {
            let mut files = Files::new();
            let mut data = files.machine(Image::Debian.path());
            data.boot_source.initrd = Some(files.input("initrd"));
            let method = InitMethod::ViaJsonConfiguration("vm.json".into());
            let mut vm = start(files, method, data).await;
            let log = || fs::read_to_string("log").unwrap();
            wait_until(|| log().contains("Guest-boot-time = "));

            let outcome = stop(&mut vm, VmShutdownMethod::CtrlAltDel).await;
            assert!(outcome.is_fully_graceful(), "{outcome:?}");
            assert!(
                log().ends_with("Exiting: the guest rebooted\n"),
                "{}",
                log()
            );
            assert_eq!(log().matches("Guest-boot-time").count(), 1);
            assert_eq!(total(|line| line.put_api_requests.actions_count), 1);
            vm.cleanup().await.unwrap();
        });
    });
}
