//! A container image of Debian runs as it would under Docker.

use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::{env, fs, process};

use tallyvm::{Command, Config, Vm, image};
use tallyvm_guest_tests::images::debian_image;
use tallyvm_guest_tests::pmu::meter::Reading;
use tallyvm_guest_tests::{Host, Ran, in_lab, on_host, sh};

use crate::amd;
use crate::c_programs::compile;
use crate::firecracker::wait_until;
use crate::library::{ask, snapshot_of};
use crate::settings::{SUMMING, user_instructions};
use crate::shell::sh_as_user;

const GREETING: &str = "hello yes app /home/app\n";

/// Runs `script` outside the lab, in a new directory and with the OCI archive as `$1`.
fn prepare(name: &str, script: &str) -> PathBuf {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    if !in_lab() {
        _ = fs::remove_dir_all(&directory);
        fs::create_dir(&directory).unwrap();
        let mut shell = process::Command::new("bash");
        shell
            .args(["-ec", script, "bash"])
            .arg(debian_image().oci_archive);
        Ran::of(shell.current_dir(&directory)).succeeds();
    }
    directory
}

#[test]
fn an_archive_gives_its_files_command_and_user_even_without_root() {
    let image = debian_image();
    let host = amd().lab_only().file(&image.oci_archive);
    on_host(host.file(&image.docker_archive), || {
        fs::copy(&image.oci_archive, "oci.tar").unwrap();
        fs::copy(&image.docker_archive, "docker.tar").unwrap();
        let run = |rest: &str| sh_as_user(&format!("tallyvm run --image {rest}"));
        run("docker.tar").gives(0, GREETING, "");

        let look = "id -G; cat owned /opt/link; ls /etc/issue*; stat -c %h /opt/link; ls /root
            echo changed > owned; cat note; echo $ENTERED > out/result";
        sh("echo copied > note").output();
        let ran = run(&format!("oci.tar --file note --out out/ -- sh -c '{look}'"));
        let denied = "ls: cannot open directory '/root': Permission denied\n";
        ran.gives(
            0,
            "1000 2000\nowned\nlinked\n/etc/issue.net\n2\ncopied\n",
            denied,
        );
        sh("cat out/result").gives(0, "yes\n", "");

        let flags = "--entrypoint '' --user root --workdir /opt --env GREETING=bye";
        let script = "echo $GREETING ${ENTERED-no} $HOME $PWD; cat /home/app/owned; mv /opt /moved";
        run(&format!("oci.tar {flags} -- sh -c '{script}'")).gives(
            0,
            "bye no /root /opt\nowned\n",
            "",
        );
        run("oci.tar --entrypoint absent").says(127, &["program not found"]);
        run("oci.tar:other").says(125, &["has no image", "test"]);

        assert_eq!(sh_as_user("tallyvm image list").output().lines().count(), 2);
        assert!(
            sh_as_user("tallyvm image prune")
                .output()
                .starts_with("removed 1 ")
        );
    });
}

#[test]
fn it_comes_from_a_registry_and_a_clone_of_its_snapshot_answers() {
    const PUSH: &str = r#"
        config() { echo "{version: 0.1, storage: {filesystem: {rootdirectory: $PWD}}, http: {addr: '127.0.0.1:$1'}}"; }
        config 5000 > lab.yml; config 0 > here.yml
        docker-registry serve here.yml > log 2>&1 & trap "kill $!" EXIT
        until address=$(grep -oP 'listening on \K[0-9.:]+' log); do kill -0 $!; sleep 0.1; done
        skopeo --insecure-policy copy --dest-tls-verify=false oci-archive:$1 docker://$address/debian:test"#;
    const REGISTRY: &str = "/usr/bin/docker-registry";
    let storage = prepare("registry", PUSH);
    on_host(amd().lab_only().file(REGISTRY).file(&storage), || {
        sh("ifconfig lo up").output();
        let mut registry = process::Command::new(REGISTRY);
        registry.arg("serve").arg(storage.join("lab.yml"));
        registry.stdout(process::Stdio::null());
        let mut registry = registry.stderr(process::Stdio::null()).spawn().unwrap();
        wait_until(|| TcpStream::connect("127.0.0.1:5000").is_ok());
        let reference = "127.0.0.1:5000/debian:test";
        sh(&format!("tallyvm run --image {reference}")).gives(0, GREETING, "");
        registry.kill().unwrap();
        registry.wait().unwrap();

        let cache = image::Cache::new(".cache/tallyvm/images");
        let image = cache.get(reference.as_ref(), &mut |_| panic!("it is cached"));
        let image = image.unwrap();
        let config = Config::builder(env::var_os("TALLYVM_KERNEL").unwrap());
        let config = config.memory_mib(96).image(&image).build().unwrap();
        let vm = Vm::builder(&config).start().unwrap();
        ask(&vm, "echo warm > state");
        let clone = Vm::restore(&snapshot_of(&vm)).start().unwrap();
        assert_eq!(ask(&clone, "cat state /opt/tagged"), "warm\ntagged");
        let output = clone.run(&Command::of_image(&image).unwrap()).unwrap();
        assert_eq!(output.stdout, GREETING.as_bytes());
    });
}

#[test]
fn a_cached_image_starts_as_quickly_at_ten_times_the_size_and_adds_to_no_count() {
    const ENLARGE: &str = r#"mkdir layout bulk; tar -xf $1 -C layout
        umoci insert --rootless --image layout:test "${PWD%/*}/summing-in-image" /summing
        head -c 70M /dev/zero | split -b 16K -a 4 - bulk/
        umoci insert --rootless --image layout:test --tag large "$PWD/bulk" /bulk; rm -r bulk"#;
    let program = compile("summing-in-image", SUMMING);
    let directory = prepare("sizes", ENLARGE);
    let reference = |tag| format!("{}/layout:{tag}", directory.display());
    let cache = image::Cache::new(directory.join("tallyvm/images"));
    let [small, large] = ["test", "large"].map(|tag| {
        let image = cache.get(reference(tag).as_ref(), &mut |_| assert!(!in_lab()));
        fs::metadata(image.unwrap().disk).unwrap().len()
    });
    assert!(large > 10 * small, "{small} {large}");

    let host = Host::patched().cpus(1).lab_only();
    on_host(host.file(&directory).file(&program), || {
        sh(&format!("ln -s {} .cache", directory.display())).output();
        let [_, small, large] = ["test", "test", "large"].map(|tag| {
            let run = format!("tallyvm run --image {} -- true", reference(tag));
            Reading::of(|| sh(&run).gives(0, "", "")).instructions
        });
        println!("simulated instructions: {small} for the small image, {large} for the large");
        assert!(large < small + small / 50);

        let copied_in = user_instructions(&format!("-- {}", program.display()));
        let in_image = user_instructions(&format!(
            "--image {} --entrypoint /summing",
            reference("test")
        ));
        assert!(
            (in_image / copied_in - 1.0).abs() < 0.001,
            "{in_image} {copied_in}"
        );
    });
}
