//! The way out of the simulator: its parallel port, which unlike a UART takes no simulated time.

use std::arch::asm;
use std::io;
use std::sync::mpsc::Receiver;

use tallyvm_lab_init::Message;

const DATA: u16 = 0x378;
const CONTROL: u16 = DATA + 2;
const STROBE: u8 = 0x01;
/// Selected, and not held in reset.
const READY: u8 = 0x0c;

/// Writes each message to the port, until all senders are gone.
///
/// This needs a thread of its own. Children inherit a thread's right to use I/O ports, and it
/// makes their context switches and VM exits dearer.
pub fn send_all(messages: Receiver<Message>) -> io::Result<()> {
    // SAFETY: The call touches no memory.
    if unsafe { libc::ioperm(DATA.into(), 3, 1) } != 0 {
        return Err(io::Error::last_os_error());
    }
    write(CONTROL, READY);
    for byte in messages.into_iter().flat_map(|message| message.encode()) {
        write(DATA, byte);
        write(CONTROL, READY | STROBE);
        write(CONTROL, READY);
    }
    Ok(())
}

fn write(port: u16, value: u8) {
    // SAFETY: The parallel port has no access to memory, and no kernel driver uses it.
    unsafe { asm!("out dx, al", in("dx") port, in("al") value, options(nomem, nostack)) };
}
