//! A guest that runs a shell.

use tallyvm_guest_tests::sh;

/// Makes `initrd`, a gzipped BusyBox whose init says "guest is up" and then runs a shell.
pub fn make_initrd() {
    sh(r#"set -e
        mkdir -p root/bin root/proc
        cp "$(which busybox)" root/bin
        for tool in sh mount poweroff reboot; do ln -s busybox root/bin/$tool; done
        printf '#!/bin/sh\nmount -t proc proc /proc\necho guest is up\nexec sh\n' > root/init
        chmod +x root/init
        cd root
        find . | busybox cpio -o -H newc 2> /dev/null | gzip -1 > ../initrd"#)
    .output();
}
