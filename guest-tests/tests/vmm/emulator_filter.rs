//! The filter for KVM's emulator, through each of its interfaces. Its selftest has the other contexts.

use std::arch::global_asm;
use std::fs;
use std::path::Path;

use serde_json::json;
use tallyvm::{Config, EmulatorContext, EmulatorFilter, Vm};
use tallyvm_guest_tests::pmu::meter::RDPMC_INSTRUCTIONS;
use tallyvm_guest_tests::{Host, Ran, on_host, sh};

use crate::elf::kernel_between;
use crate::firecracker::client::{play, send};
use crate::hosts::{check_refused, doctor_json};
use crate::library::{ask, shell_guest, snapshot_of, start};
use crate::snapshots::sampling::restore_in_new_process;

const READS: u32 = 1000;
const REFUSED: [&str; 3] = ["`add` (83 03 02)", "kernel mode", "\"MMIO\""];

// Both use the I/O APIC's index register, print a number in octal, and reset the machine.
global_asm!(
    r#"
    .macro find_register
        mov rax, cr3
        mov rax, [rax]
        and rax, -4096
        mov ebx, 0xc0000083
        mov [rax + 24], rbx
        mov ebx, 0xfec00000
    .endm
    .macro print_esi_and_end
        mov dx, 0x3f8
        mov cl, 27
    3:  mov eax, esi
        shr eax, cl
        and al, 7
        add al, '0'
        out dx, al
        sub cl, 3
        jns 3b
        mov al, 0xfe
        out 0x64, al
        hlt
    .endm

    .pushsection .rodata
    .globl adder, reader, reader_end
    adder:
        find_register
        mov dword ptr [rbx], 1
        add dword ptr [rbx], 2
        mov esi, [rbx]
        print_esi_and_end
    reader:
        find_register
        mov eax, [rbx]
        mov ecx, {instructions}
        rdpmc
        mov esi, eax
        mov edi, {reads}
    2:  mov eax, [rbx]
        dec edi
        jnz 2b
        rdpmc
        sub esi, eax
        neg esi
        print_esi_and_end
    reader_end:
    .popsection
    "#,
    instructions = const RDPMC_INSTRUCTIONS,
    reads = const READS,
);

// SAFETY: they are the labels above, of which only the addresses are used.
unsafe extern "C" {
    static adder: u8;
    static reader: u8;
    static reader_end: u8;
}

fn write_kernels() {
    // SAFETY: the labels enclose constant bytes.
    let kernels = unsafe {
        [
            kernel_between(&raw const adder, &raw const reader),
            kernel_between(&raw const reader, &raw const reader_end),
        ]
    };
    fs::write("adder", &kernels[0]).unwrap();
    fs::write("reader", &kernels[1]).unwrap();
}

fn boot(kernel: &str, mode: &str) -> Ran {
    sh(&format!(
        "tallyvm run --kernel {kernel} --memory 64 --emulator-filter {mode}"
    ))
}

fn printed(ran: &Ran) -> u32 {
    u32::from_str_radix(&ran.stdout, 8).unwrap_or_else(|_| panic!("{ran:#?}"))
}

#[test]
fn arithmetic_on_a_device_register_works_until_the_filter_enforces() {
    on_host(Host::patched().cpus(1), || {
        write_kernels();
        let unfiltered = boot("adder", "off");
        assert_eq!(printed(&unfiltered), 3);
        assert_eq!(unfiltered.stderr, "tallyvm: the guest rebooted\n");
        let counted = boot("adder", "count --stats");
        assert_eq!(printed(&counted), 3);
        for words in REFUSED
            .iter()
            .chain(&["would refuse", "emulator_refusals=1"])
        {
            assert!(counted.stderr.contains(words), "{counted:#?}");
        }
        assert_eq!(boot("adder", "enforce").says(125, &REFUSED).stdout, "");

        let config = json!({
            "boot-source": { "kernel_image_path": "adder" },
            "emulator-filter": { "mode": "enforce" },
        });
        fs::write("vm.json", config.to_string()).unwrap();
        let ran = sh("tallyvm --no-api --config-file vm.json 2>&1");
        let is_named = REFUSED.iter().all(|it| ran.stdout.contains(it));
        assert!(is_named && ran.code != Some(0), "{ran:#?}");
    });
}

#[test]
fn a_refusal_ends_only_its_own_guest() {
    on_host(Host::patched().cpus(1), || {
        write_kernels();
        let neighbour = start(shell_guest().emulator_filter(EmulatorFilter::Enforce));
        let guest = Config::builder("adder").boot_args("").memory_mib(4);
        let vm = start(guest.emulator_filter(EmulatorFilter::Enforce));
        vm.wait().unwrap_err();
        let [refusal] = &vm.emulator_refusals()[..] else {
            panic!("{:?}", vm.emulator_refusals());
        };
        assert_eq!(refusal.instruction, "add");
        assert_eq!(refusal.context, EmulatorContext::Mmio);
        assert_eq!(ask(&neighbour, "echo alive"), "alive");
        assert_eq!(neighbour.emulator_refusals(), []);
    });
}

#[test]
fn a_snapshot_remembers_it() {
    on_host(Host::patched().cpus(1), || {
        assert_eq!(
            doctor_json()["features"]["emulator-filter"]["available"],
            true
        );
        let vm = start(shell_guest().emulator_filter(EmulatorFilter::Enforce));
        ask(&vm, "true");
        let clone = Vm::restore(&snapshot_of(&vm)).start().unwrap();
        assert_eq!(clone.machine().emulator_filter, EmulatorFilter::Enforce);

        let mut process = restore_in_new_process("api", r#""resume_vm": true"#);
        let api = Path::new("api");
        let expected = json!({ "mode": "enforce", "refusals": [] });
        assert_eq!(send(api, "GET /emulator-filter"), (200, expected));
        play(
            api,
            r#"PUT /emulator-filter {"mode": "off"} => 400 after starting"#,
        );
        process.kill().unwrap();
        process.wait().unwrap();
    });
}

#[test]
fn it_adds_at_most_three_percent_to_an_access_that_kvm_handles_itself() {
    let per_read = |mode| {
        write_kernels();
        printed(&boot("reader", mode)) / READS
    };
    let stock = on_host(Host::mediated().cpus(1).lab_only(), || per_read("off"));
    let [off, enforcing] = on_host(Host::patched().cpus(1).lab_only(), || {
        ["off", "enforce"].map(per_read)
    });
    println!("simulated: instructions for a read: stock {stock}, off {off}, enforcing {enforcing}");
    assert!(stock > 1000 && enforcing > off);
    assert!(enforcing * 100 <= stock.min(off) * 103);
}

#[test]
fn a_host_that_cannot_filter_says_why() {
    on_host(crate::intel(), || {
        check_refused("--emulator-filter count", &["`emulator-filter`"]);
        assert_eq!(
            doctor_json()["features"]["emulator-filter"]["available"],
            false
        );
    });
    let restricted = Host::patched().host_args("kvm_intel.unrestricted_guest=0");
    on_host(restricted.cpus(1), || {
        check_refused("--emulator-filter enforce", &["unrestricted_guest"]);
    });
}
