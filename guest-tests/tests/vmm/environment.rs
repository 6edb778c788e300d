//! An ordinary program finds an ordinary Linux.

use std::path::{Path, PathBuf};
use std::process::Command;

use tallyvm_guest_tests::{Ran, in_lab, on_host, sh};

use crate::amd;
use crate::host_side::{assert_root_disk_is_clean, make_root_disk, with_e2fsprogs};

/// It prints a line for each thing that works.
const ORDINARY: &str = r#"
#include <dlfcn.h>
#include <netdb.h>
#include <pthread.h>
#include <pty.h>
#include <pwd.h>
#include <stdio.h>
#include <sys/resource.h>
#include <unistd.h>

static int talks_to(const char *name) {
    struct addrinfo hints = {.ai_family = AF_INET, .ai_socktype = SOCK_STREAM}, *at;
    if (getaddrinfo(name, "4000", &hints, &at)) return 0;
    int server = socket(AF_INET, SOCK_STREAM, 0), client = socket(AF_INET, SOCK_STREAM, 0);
    int works = !bind(server, at->ai_addr, at->ai_addrlen) && !listen(server, 1)
        && !connect(client, at->ai_addr, at->ai_addrlen);
    close(server);
    return works;
}

int main(void) {
    char name[64];
    int controller, terminal;
    struct rlimit files;
    setvbuf(stdout, NULL, _IONBF, 0);
    if (talks_to("localhost")) puts("localhost");
    if (!gethostname(name, sizeof name) && gethostbyname(name)) puts("own name");
    if (!openpty(&controller, &terminal, NULL, NULL, NULL)) puts("terminal");
    if (!getrlimit(RLIMIT_NOFILE, &files) && files.rlim_max >= 65536) puts("open files");
    if (tmpfile()) puts("tmp");
    if (dlopen("libplugin.so", RTLD_NOW)) puts("plugin");
    if (getpwuid(0)) puts("user");
    pthread_exit(NULL);
}"#;

const ON_ANY_ROOT: &str = "localhost\nown name\nterminal\nopen files\ntmp\nplugin\n";
const RUN_ORDINARY: &str = "--file plugins/libplugin.so -- ./ordinary";

/// Builds `ordinary` and its plugin, into an archive.
fn programs(directory: &str) -> PathBuf {
    let built = Path::new(env!("CARGO_TARGET_TMPDIR")).join(directory);
    if !in_lab() {
        let script = r#"set -e; mkdir -p "$0/plugins"; cd "$0"
            printf %s "$1" | cc -xc - -pthread -o ordinary
            cc -xc /dev/null -shared -o plugins/libplugin.so
            tar -cf all.tar ordinary plugins"#;
        Ran::of(
            Command::new("sh")
                .args(["-c", script])
                .arg(&built)
                .arg(ORDINARY),
        )
        .output();
    }
    built.join("all.tar")
}

#[test]
fn a_program_has_what_a_container_would_give_it() {
    let archive = programs("ordinary");
    on_host(amd().file(&archive), || {
        Ran::of(Command::new("tar").arg("-xf").arg(&archive)).output();
        sh(&format!("tallyvm run {RUN_ORDINARY}")).gives(0, &format!("{ON_ANY_ROOT}user\n"), "");
        sh(
            "tallyvm run -- sh -c 'stat -c %a /tmp /var/tmp /dev/shm; stat -f -c %T . /run; \
            grep -c devpts /etc/mtab'",
        )
        .gives(0, "1777\n1777\n1777\ntmpfs\ntmpfs\n1\n", "");
    });
}

#[test]
fn so_it_has_on_a_root_disk_whatever_that_lacks() {
    let archive = programs("ordinary-on-disk");
    on_host(with_e2fsprogs(amd()).file(&archive), || {
        Ran::of(Command::new("tar").arg("-xf").arg(&archive)).output();
        let run = |root, what| sh(&format!("tallyvm run --rootfs {root} {what}"));
        // No /etc and no /tmp.
        make_root_disk("");
        run("root.ext4,ro", RUN_ORDINARY).gives(0, ON_ANY_ROOT, "");
        let script = "-- sh -c 'touch /new /etc/new /bin/new 2>&1 | grep -c Read-only'";
        run("root.ext4,ro", script).gives(0, "3\n", "");
        run("root.ext4", RUN_ORDINARY).gives(0, ON_ANY_ROOT, "");
        assert_root_disk_is_clean();

        // What the disk has in these places stays in view.
        sh(
            "mkdir root/etc root/tmp root/run; echo old > root/tmp/old; rm root.ext4
            printf '10.0.0.9 other' > root/etc/hosts; rm root/bin/sh",
        )
        .output();
        make_root_disk("");
        let script =
            "-- sh -c 'echo new | tee /run/new > /tmp/new; cat /tmp/*; head -2 /etc/hosts'";
        run("root.ext4,ro", script).gives(0, "new\nold\n10.0.0.9 other\n127.0.0.1 localhost\n", "");
    });
}
