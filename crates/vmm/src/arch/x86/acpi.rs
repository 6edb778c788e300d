//! The tables that describe the machine.

use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{AccessSize, AddressSpace, GAS};
use acpi_tables::madt::{
    EnabledStatus, IoApic, LocalInterruptController, MADT, ProcessorLocalApic,
};
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::xsdt::XSDT;
use acpi_tables::{Aml, aml};

use super::layout;
use super::slot::MmioSlot;
use crate::config::{Chipset, Machine};

const OEM: [u8; 6] = *b"TALLY ";
const TABLE: [u8; 8] = *b"TALLYVM ";
const REVISION: u32 = 1;
const NO_VGA: u16 = 1 << 2;
const NO_CMOS_CLOCK: u16 = 1 << 5;

/// All the tables, to be placed at [`layout::ACPI_TABLES`]. The root pointer comes first.
pub fn tables(machine: &Machine, virtio: &[MmioSlot]) -> Vec<u8> {
    let mut bytes = vec![0; Rsdp::len()];
    let mut append = |table: &dyn Aml| {
        bytes.resize(bytes.len().next_multiple_of(16), 0);
        let address = layout::ACPI_TABLES + bytes.len() as u64;
        table.to_aml_bytes(&mut bytes);
        address
    };
    let dsdt = append(&dsdt(machine.has_keyboard, virtio));
    let mut xsdt = XSDT::new(OEM, TABLE, REVISION);
    xsdt.add_entry(append(&fadt(dsdt, machine.chipset)));
    xsdt.add_entry(append(&madt(machine.cpu_count())));

    let mut root = Vec::new();
    Rsdp::new(OEM, append(&xsdt)).to_aml_bytes(&mut root);
    bytes[..root.len()].copy_from_slice(&root);
    bytes
}

fn fadt(dsdt: u64, chipset: Chipset) -> impl Aml {
    let port = |port: u16| {
        GAS::new(
            AddressSpace::SystemIo,
            8,
            0,
            AccessSize::ByteAccess,
            port.into(),
        )
    };
    let mut fadt = FADTBuilder::new(OEM, TABLE, REVISION)
        .dsdt_64(dsdt)
        .flag(Flags::ResetRegSup)
        // These two say that the buttons are not fixed hardware.
        .flag(Flags::PwrButton)
        .flag(Flags::SlpButton);
    // A PC's clock is only for reading the time at boot, which Linux does whatever this says.
    fadt.iapc_boot_arch = (NO_VGA | NO_CMOS_CLOCK).into();
    fadt.reset_reg = port(layout::RESET_PORT);
    fadt.reset_value = layout::RESET_COMMAND;
    match chipset {
        Chipset::Reduced => {
            fadt = fadt.flag(Flags::HwReducedAcpi);
            fadt.sleep_control_reg = port(layout::SLEEP_PORT);
            fadt.sleep_status_reg = port(layout::SLEEP_PORT);
        }
        Chipset::Pc => {
            fadt.sci_int = layout::SCI_IRQ.into();
            // The status register, and then the enable register.
            fadt.pm1a_evt_blk = u32::from(layout::PM1_STATUS_PORT).into();
            fadt.pm1_evt_len = 4;
            fadt.pm1a_cnt_blk = u32::from(layout::PM1_CONTROL_PORT).into();
            fadt.pm1_cnt_len = 2;
            fadt.century = layout::RTC_CENTURY;
        }
    }
    fadt.finalize()
}

fn madt(cpus: u8) -> MADT {
    let local_apic = LocalInterruptController::Address(layout::LOCAL_APIC);
    let mut madt = MADT::new(OEM, TABLE, REVISION, local_apic);
    for id in 0..cpus {
        madt.add_structure(ProcessorLocalApic::new(id, id, EnabledStatus::Enabled));
    }
    madt.add_structure(IoApic::new(0, layout::IO_APIC, 0));
    madt
}

fn dsdt(has_keyboard: bool, virtio: &[MmioSlot]) -> Sdt {
    let mut body = Vec::new();
    let power_off = aml::Package::new(vec![&layout::SLEEP_TYPE_OFF, &aml::ZERO]);
    aml::Name::new("_S5_".into(), &power_off).to_aml_bytes(&mut body);

    let mut device = |name: &str, id: &dyn Aml, unit: usize, registers: &[&dyn Aml], irq: u32| {
        let edge_interrupt = aml::Interrupt::new(true, true, false, false, irq);
        let resources = aml::ResourceTemplate::new([registers, &[&edge_interrupt]].concat());
        aml::Device::new(
            format!("\\_SB_.{name}").as_str().into(),
            vec![
                &aml::Name::new("_HID".into(), id),
                &aml::Name::new("_UID".into(), &unit),
                &aml::Name::new("_CRS".into(), &resources),
            ],
        )
        .to_aml_bytes(&mut body);
    };
    let ports = aml::IO::new(
        layout::SERIAL_PORT,
        layout::SERIAL_PORT,
        1,
        layout::SERIAL_PORTS,
    );
    device(
        "COM1",
        &aml::EISAName::new("PNP0501"),
        0,
        &[&ports],
        layout::SERIAL_IRQ,
    );
    if has_keyboard {
        let [data, command] = [layout::KEYBOARD_DATA_PORT, layout::KEYBOARD_COMMAND_PORT]
            .map(|port| aml::IO::new(port, port, 1, 1));
        let id = aml::EISAName::new("PNP0303");
        device("KBD_", &id, 0, &[&data, &command], layout::KEYBOARD_IRQ);
    }
    for (unit, slot) in virtio.iter().enumerate() {
        let registers = aml::Memory32Fixed::new(true, slot.address, layout::VIRTIO_SIZE);
        device(
            &format!("V{unit:03}"),
            &"LNRO0005",
            unit,
            &[&registers],
            slot.irq,
        );
    }

    generation_id(&mut body);

    let mut dsdt = Sdt::new(*b"DSDT", 36, 2, OEM, TABLE, REVISION);
    dsdt.append_slice(&body);
    dsdt
}

/// Microsoft's VM generation ID, and the event device that announces a new one. Linux then reseeds.
fn generation_id(body: &mut Vec<u8>) {
    const CHANGED: u8 = 0x80;
    let path = "\\_SB_.VGEN";
    let address = layout::GENERATION_ID;
    aml::Device::new(
        path.into(),
        vec![
            &aml::Name::new("_HID".into(), &"VMGENCTR"),
            &aml::Name::new("_CID".into(), &"VM_Gen_Counter"),
            &aml::Name::new(
                "ADDR".into(),
                &aml::Package::new(vec![&address, &aml::ZERO]),
            ),
        ],
    )
    .to_aml_bytes(body);

    let interrupt = aml::Interrupt::new(true, true, false, false, layout::GENERATION_IRQ);
    let path = aml::Path::new(path);
    let notify = aml::Notify::new(&path, &CHANGED);
    aml::Device::new(
        "\\_SB_.GED_".into(),
        vec![
            &aml::Name::new("_HID".into(), &"ACPI0013"),
            &aml::Name::new("_CRS".into(), &aml::ResourceTemplate::new(vec![&interrupt])),
            &aml::Method::new("_EVT".into(), 1, true, vec![&notify]),
        ],
    )
    .to_aml_bytes(body);
}
