//! What stands behind a guest's disks and networks. Only for hosts in the lab.

use tallyvm_guest_tests::{Host, sh};

pub fn with_e2fsprogs(host: Host) -> Host {
    host.file("/sbin/mke2fs").file("/sbin/e2fsck").lab_only()
}

/// Makes `root.ext4` from the directory `root`, BusyBox, and `programs` with their libraries.
pub fn make_root_disk(programs: &str) {
    sh(&format!(
        "set -e
        mkdir -p root/bin root/dev root/proc root/sys
        cp /bin/busybox root/bin
        ln -s busybox root/bin/sh
        for program in {programs}; do
            cp $(which $program) root/bin
            for library in $(LD_TRACE_LOADED_OBJECTS=1 $program | grep -o '/[^ ]*'); do
                mkdir -p root$(dirname $library)
                cp $library root$library
            done
        done
        /sbin/mke2fs -q -t ext4 -b 4096 -d root root.ext4 48M"
    ))
    .succeeds();
}

pub fn assert_root_disk_is_clean() {
    let report = sh("/sbin/e2fsck -fn root.ext4").succeeds();
    assert!(!report.contains("journal"), "{report}");
}

/// Makes `tap0`, on which the host is 10.0.0.1.
pub fn make_tap() {
    sh("tunctl -t tap0 && ifconfig tap0 10.0.0.1 netmask 255.255.255.0 up").output();
}
