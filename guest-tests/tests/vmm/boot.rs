//! The machine that Linux finds.

use tallyvm_guest_tests::{Image, on_host, sh};

use crate::shell::make_initrd;
use crate::{amd, intel};

/// Boots `count` vCPUs, and checks Linux's view of each and that it has no complaint.
fn check_topology(count: u32, cmdline: &str) {
    let output = sh(&format!(
        r#"tallyvm run --cpus {count} --cmdline '{cmdline}' -- sh -c '
            cd /sys/devices/system/cpu
            for n in $(seq 0 {last}); do
                echo $(cd cpu$n/topology; cat physical_package_id core_id thread_siblings_list package_cpus_list)
            done
            echo $(grep "^initial apicid" /proc/cpuinfo | cut -d: -f2)
            grep -m 1 "^model name" /proc/cpuinfo
            echo ---; dmesg'"#,
        last = count - 1
    ))
    .output();
    let (topology, log) = output.split_once("---\n").unwrap();

    let all = if count == 1 {
        "0".into()
    } else {
        format!("0-{}", count - 1)
    };
    let mut expected: Vec<_> = (0..count).map(|n| format!("0 {n} {n} {all}")).collect();
    expected.push(Vec::from_iter((0..count).map(|n| n.to_string())).join(" "));
    let model_name = sh("grep -m 1 '^model name' /proc/cpuinfo").output();
    expected.push(model_name.trim_end().into());
    assert_eq!(Vec::from_iter(topology.lines()), expected);

    assert_eq!(
        log.contains("x2apic enabled"),
        cmdline != "nox2apic",
        "{log}"
    );
    for complaint in [
        "unchecked MSR",
        "Firmware Bug",
        "WARNING",
        "ACPI Error",
        "ACPI BIOS",
    ] {
        assert!(!log.contains(complaint), "{log}");
    }
}

#[test]
fn topology_on_amd() {
    on_host(amd(), || {
        for (count, cmdline) in [(1, ""), (2, "nox2apic")] {
            check_topology(count, cmdline);
        }
    });
}

#[test]
fn topology_on_intel() {
    on_host(intel(), || {
        for (count, cmdline) in [(2, "nox2apic"), (3, ""), (32, "")] {
            check_topology(count, cmdline);
        }
    });
}

#[test]
fn memory_spans_the_hole_and_the_initrd_survives() {
    on_host(amd(), || {
        make_initrd();
        for size in [3330, 4096, 8192] {
            let output = sh(&format!(
                "tallyvm run --memory {size} --initrd initrd -- cat /init /proc/meminfo"
            ))
            .output();
            assert!(output.contains("guest is up"), "{output}");
            let mut words = output
                .split_whitespace()
                .skip_while(|&word| word != "MemTotal:");
            let total = words.nth(1).unwrap().parse::<u64>().unwrap() >> 10;
            assert!(
                (size * 97 / 100..size).contains(&total),
                "{total} of {size}"
            );
        }
    });
}

#[test]
fn the_format_is_told_by_content_and_the_memory_asked_for_is_enough() {
    on_host(amd().image(Image::BzImage), || {
        std::fs::copy(Image::BzImage.path(), "vmlinux").unwrap();
        sh("cp $TALLYVM_KERNEL bzImage; head -c 30000000 /dev/zero > big; echo end >> big")
            .output();
        for kernel in ["vmlinux", "bzImage"] {
            let run = |memory: &str| {
                sh(&format!(
                    "tallyvm run --kernel {kernel} --memory {memory} --file big -- tail -c 4 big"
                ))
            };
            let message = run("64M").says(125, &["too little"]).stderr;
            run(message.split_whitespace().nth_back(1).unwrap()).gives(0, "end\n", "");

            sh(&format!(
                "head -c 1000000 {kernel} > short; tallyvm run --kernel short"
            ))
            .says(125, &["truncated"]);
        }
    });
}

#[test]
fn the_console_takes_input_and_every_way_out_ends_the_vm() {
    on_host(intel(), || {
        make_initrd();
        let type_in = |keys: &str, cmdline: &str| {
            sh(&format!(
                "echo '{keys}' | tallyvm run --cpus 2 --initrd initrd --cmdline '{cmdline}'"
            ))
        };
        // Typed before the guest has booted, and longer than the UART's buffer.
        let keys = format!("x={}; echo ${{#x}} bytes; poweroff -f", "x".repeat(300));
        let console = type_in(&keys, "").output();
        assert!(console.contains("300 bytes"), "{console}");

        type_in("reboot -f", "").says(0, &["rebooted"]);
        type_in("reboot -f", "reboot=t").says(125, &["triple fault"]);
        let console = type_in("exit", "").says(125, &["panicked"]).stdout;
        assert!(console.contains("Attempted to kill init"), "{console}");
    });
}

#[test]
fn debians_kernel_boots() {
    on_host(amd().image(Image::Debian), || {
        make_initrd();
        let run = format!("tallyvm run --kernel {}", Image::Debian.path().display());
        let keys = "busybox cat /proc/version; poweroff -f";
        let console = sh(&format!("echo '{keys}' | {run} --initrd initrd")).output();
        assert!(console.contains("debian-kernel@"), "{console}");
        // Its vsock is a module.
        sh(&format!("{run} -- true")).says(125, &["CONFIG_VIRTIO_VSOCKETS, built in"]);
    });
}

#[test]
fn without_a_kernel_named_the_distributions_runs_a_program_with_its_modules() {
    on_host(amd().image(Image::DebianInstalled).lab_only(), || {
        let run = "unset TALLYVM_KERNEL; truncate -s 1M disk; tallyvm run --disk disk --net tap0 -- \
            sh -c 'cat /proc/version /proc/modules; ls /dev/vda /sys/class/net/eth0'";
        sh(run).says(125, &["no kernel to boot", "--kernel"]);
        let archive = Image::DebianInstalled.path();
        sh(&format!("tar -xf {} -C /", archive.display())).succeeds();
        let output = sh(run).succeeds();
        for words in ["debian-kernel@", "vmw_vsock_virtio_transport "] {
            assert!(output.contains(words), "{output}");
        }
    });
}
