//! A share gives the guest one directory, and nothing else of the host.

use std::fs;
use std::os::unix::fs::MetadataExt;

use tallyvm::Share;
use tallyvm_guest_tests::{Ran, on_host, sh};

use crate::amd;
use crate::library::{ask, shell_guest, start};
use crate::shell::{USER, sh_as_user};

/// The guest's root tries each way out, and gets around its own kernel's refusal to write.
const TRY_TO_LEAVE: &str = r#"tallyvm run --share rw:/rw --share ro:/ro,ro -- sh -c '
    exec 2> /dev/null
    cat /rw/inside /ro/inside /rw/near
    cat /rw/absolute /rw/relative /rw/../secret /rw/sub/../../secret
    echo made > /rw/made; mkdir /rw/directory; ln -s ../secret /rw/link; echo x > /rw/link
    mknod /rw/device b 1 0
    mount -o remount,rw /ro && echo remounted
    echo x > /ro/inside; echo x > /ro/new; rm /ro/inside; chmod 777 /ro/inside; mkdir /ro/new
    true'"#;

fn check_confinement(run: fn(&str) -> Ran, owner: u32) {
    sh(r#"set -e; rm -rf rw ro; mkdir -p rw/sub ro
        echo secret > secret; echo rw > rw/inside; echo ro > ro/inside; ln -s inside rw/near
        ln -s "$PWD/secret" rw/absolute; ln -s ../secret rw/relative"#)
    .output();
    run(TRY_TO_LEAVE).gives(0, "rw\nro\nrw\nremounted\n", "");
    sh("cat secret rw/made ro/inside; ls ro; stat -c %a ro/inside; test ! -e rw/device").gives(
        0,
        "secret\nmade\nro\ninside\n644\n",
        "",
    );
    for path in ["rw/made", "rw/directory"] {
        assert_eq!(fs::metadata(path).unwrap().uid(), owner, "{path}");
    }
    sh("pidof virtiofsd").gives(1, "", "");

    let while_running = "(read line; grep ShmemHugePages /proc/meminfo; killall tallyvm)";
    let huge = run(&format!(
        "tallyvm run --share rw -- sh -c 'echo; sleep 1000' | {while_running}"
    ))
    .stdout;
    assert!(
        huge.ends_with(" kB\n") && !huge.ends_with(" 0 kB\n"),
        "{huge}"
    );
}

#[test]
fn links_and_dots_lead_nowhere_and_read_only_holds_with_or_without_root() {
    on_host(amd().lab_only(), || {
        check_confinement(sh, 0);
        check_confinement(sh_as_user, USER);
    });
}

#[test]
fn a_link_that_the_guest_makes_does_not_redirect_our_outputs() {
    on_host(amd(), || {
        let plant = "ln -s ../precious base.json; mkdir tree; ln -s ../../precious tree/file";
        sh("mkdir shared; echo kept > precious").output();
        let stat = |flags| sh(&format!("cd shared; tallyvm stat -e page-faults {flags}"));
        stat(format!("--save base.json --share . -- sh -c '{plant}'")).succeeds();
        sh("cat precious; test ! -L shared/base.json").gives(0, "kept\n", "");
        for (flags, words) in [
            ("--share . --save tree/base.json", "could redirect"),
            ("--share tree --save tree/file", "could redirect"),
            ("--share . --out new", "it is in the share"),
            ("--out tree --out tree/file", "copied back whole"),
        ] {
            stat(format!("{flags} -- true")).says(125, &[words]);
        }

        // The guest's own `tree` has a file where the host's has that link.
        let replace = "tallyvm run --out tree -- sh -c 'echo new > tree/file'";
        sh(&format!("cd shared; {replace}; cat ../precious tree/file")).gives(0, "kept\nnew\n", "");
    });
}

#[test]
fn a_server_that_is_absent_or_dies_is_named() {
    on_host(amd().lab_only(), || {
        sh(r#"mkfifo up
            tallyvm run --share . -- sh -c 'echo; sleep 1000' > up & read line < up
            killall -KILL virtiofsd; wait $!"#)
        .says(125, &["the file server for /work has died"]);
        sh("PATH=/absent $(which tallyvm) run --share . -- /bin/true")
            .says(125, &["virtiofsd", "package"]);
        sh("tallyvm run --share absent -- true").says(125, &["cannot share absent"]);
        sh("touch file; tallyvm run --share . --file file -- true").says(125, &["would hide"]);
        sh("echo 0 > /proc/sys/user/max_user_namespaces").output();
        sh_as_user("tallyvm run --share . -- sleep 1000").says(125, &["user namespaces"]);

        // Nothing is left of a server when tallyvm is killed.
        sh(
            r#"tallyvm run --share . -- sh -c 'echo; sleep 1000' > up & read line < up
            kill -KILL $!; while pidof virtiofsd > /dev/null; do sleep 0.1; done"#,
        )
        .succeeds();
    });
}

#[test]
fn it_is_live_and_refuses_snapshots() {
    on_host(amd(), || {
        fs::create_dir("data").unwrap();
        let vm = start(shell_guest().share(Share::new("data")));
        ask(&vm, "echo guest > data/file");
        assert_eq!(fs::read_to_string("data/file").unwrap(), "guest\n");
        fs::write("data/other", "host").unwrap();
        assert_eq!(ask(&vm, "cat data/other"), "host");

        // The shell's name for the working directory is not the one that the guest uses.
        sh(r#"ln -s data link; cd link; tallyvm run --share "$PWD" -- cp file other"#).output();
        assert_eq!(fs::read_to_string("data/other").unwrap(), "guest\n");

        let refusal = vm.snapshot("state", "memory").unwrap_err().to_string();
        assert!(
            refusal.contains("shares /work/data cannot be saved"),
            "{refusal}"
        );
        assert_eq!(ask(&vm, "ls data"), "file\nother");
    });
}

#[test]
fn a_directory_can_be_the_root() {
    on_host(amd(), || {
        sh("mkdir -p root/bin; cp /bin/busybox root/bin/sh; echo own > root/marker").output();
        sh("tallyvm run --rootfs root -- sh -c 'cat /marker; echo new > /made'; cat root/made")
            .gives(0, "own\nnew\n", "");
        let write = "echo x > /tmp/scratch && ! touch /refused 2> /dev/null && pwd";
        sh(&format!(
            "tallyvm run --rootfs root,ro --workdir /bin -- sh -c '{write}'"
        ))
        .gives(0, "/bin\n", "");
        sh("tallyvm run --rootfs root").says(125, &["only of a program"]);
    });
}
