//! A guest that runs a shell.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;

use tallyvm_guest_tests::{Ran, sh};

/// Makes `initrd`, a gzipped BusyBox whose init says "guest is up" and then runs a shell.
pub fn make_initrd() {
    make_initrd_with("echo guest is up\nexec sh");
}

/// Makes `initrd`, a gzipped BusyBox whose init mounts `/proc` and then runs `script`.
pub fn make_initrd_with(script: &str) {
    fs::create_dir_all("root").unwrap();
    let init = format!("#!/bin/sh\nmount -t proc proc /proc\n{script}\n");
    fs::write("root/init", init).unwrap();
    sh(r#"set -e
        mkdir -p root/bin root/proc
        cp "$(which busybox)" root/bin
        for tool in sh mount poweroff reboot; do ln -s busybox root/bin/$tool; done
        chmod +x root/init
        cd root
        find . | busybox cpio -o -H newc 2> /dev/null | gzip -1 > ../initrd"#)
    .output();
}

/// Makes `initrd`, whose init waits for the keyboard, writes `bytes` to the boot timer, and sleeps.
pub fn make_initrd_that_signals(bytes: [u8; 2]) {
    let [first, second] = bytes;
    make_initrd_with(&format!(
        "busybox mount -t devtmpfs dev /dev
        until busybox grep -q kbd /proc/bus/input/devices; do busybox sleep 0.1; done
        for byte in {first} {second}; do busybox devmem 0xc0000000 8 $byte; done
        busybox sleep 1000"
    ));
}

/// Makes `initrd`, whose init is `program`, a name on `PATH`, with its libraries.
pub fn make_initrd_of(program: &str) {
    sh(&format!(
        r#"set -e
        mkdir {program}.root
        cd {program}.root
        cp "$(which {program})" init
        for library in $(LD_TRACE_LOADED_OBJECTS=1 ./init | grep -o '/[^ ]*'); do
            mkdir -p ".${{library%/*}}"
            cp "$library" ".$library"
        done
        find . | busybox cpio -o -H newc 2> /dev/null > ../initrd"#
    ))
    .output();
}

/// An ordinary user, whom no `/etc/passwd` knows.
pub const USER: u32 = 1234;

/// Runs a script as [`USER`], who is given KVM and the working directory.
pub fn sh_as_user(script: &str) -> Ran {
    sh(&format!("chmod 666 /dev/kvm; chown -R {USER}:{USER} .")).output();
    Ran::of(Command::new("sh").args(["-c", script]).uid(USER).gid(USER))
}
