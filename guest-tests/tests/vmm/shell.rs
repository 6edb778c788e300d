//! A guest that runs a shell.

use std::fs;

use tallyvm_guest_tests::sh;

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
