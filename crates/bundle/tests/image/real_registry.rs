//! Pulls from Debian's `docker-registry` on loopback.

use std::fs::{self, File};
use std::process::{Child, Command};
use std::time::Duration;
use std::{env, thread};

use serde_json::{Value, json};

use crate::work::{Work, prints, pull_if_child};

struct Server {
    process: Child,
    address: String,
}

impl Server {
    fn start(work: &Work, mut config: Value) -> Self {
        config["version"] = "0.1".into();
        config["storage"] = json!({ "filesystem": { "rootdirectory": work.path("storage") } });
        config["http"]["addr"] = "127.0.0.1:0".into();
        fs::write(work.path("registry.yml"), config.to_string()).unwrap();
        let log = File::create(work.path("registry.log")).unwrap();
        let process = Command::new("docker-registry")
            .args(["serve", "registry.yml"])
            .current_dir(work.path(""))
            .env_clear()
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .spawn()
            .unwrap();
        let mut server = Self {
            process,
            address: String::new(),
        };
        loop {
            let log = fs::read_to_string(work.path("registry.log")).unwrap();
            if let Some((_, rest)) = log.split_once("listening on ") {
                server.address = rest.split(['"', ',']).next().unwrap().into();
                return server;
            }
            assert!(server.process.try_wait().unwrap().is_none(), "{log}");
            thread::sleep(Duration::from_millis(20));
        }
    }

    fn push(&self, work: &Work, tag: &str, flags: &str) {
        work.sh(&format!(
            "skopeo --insecure-policy copy --dest-tls-verify=false {flags} oci:oci:v1 docker://{}/app:{tag}",
            self.address
        ));
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

#[test]
fn tags_and_digests_are_pulled_and_then_need_no_registry() {
    let work = Work::with_umoci_image();
    let expected = fs::read(work.get("oci").unwrap().disk).unwrap();
    let server = Server::start(&work, json!({}));
    server.push(&work, "oci", "--digestfile digest");
    server.push(&work, "docker", "--format v2s2");
    let app = format!("{}/app", server.address);
    let get = |version: &str| {
        work.cache
            .get(format!("{app}{version}").as_ref(), &mut |_| {})
    };
    let pull = || work.cache.pull(format!("{app}:oci").as_ref(), &mut |_| {});

    let digest = format!("@{}", work.sh("cat digest"));
    for version in [&digest, ":docker", ":oci"] {
        work.cache.prune(Duration::ZERO).unwrap();
        assert!(
            fs::read(get(version).unwrap().disk).unwrap() == expected,
            "{version}"
        );
    }
    assert_eq!(work.cache.list().unwrap()[0].names, [format!("{app}:oci")]);
    work.refuses(get(""), &["has no image latest", "choose from docker, oci"]);
    work.refuses(get("/other"), &["app/other has no image", "check the name"]);

    work.sh("umoci config --image oci:v1 --config.user moved");
    server.push(&work, "oci", "");
    assert_eq!(get(":oci").unwrap().user.unwrap(), "app:staff");
    assert_eq!(pull().unwrap().user.unwrap(), "moved");
    drop(server);
    assert_eq!(get(":oci").unwrap().user.unwrap(), "moved");
}

#[test]
fn a_login_and_a_certificate_are_taken_from_the_environment() {
    if pull_if_child() {
        return;
    }
    let work = Work::with_umoci_image();
    work.sh(r#"htpasswd -Bbc -C4 htpasswd tester 'made:up'
        openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test \
            -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE -keyout key -out certificate
        mkdir bin
        printf '#!/bin/sh\ncat >asked\necho %s\n' \''{"Username":"tester","Secret":"made:up"}'\' >bin/docker-credential-test
        chmod +x bin/*"#);
    let config = json!({
        "auth": { "htpasswd": { "realm": "test", "path": "htpasswd" } },
        "http": { "tls": { "certificate": "certificate", "key": "key" } },
    });
    let server = Server::start(&work, config);
    server.push(&work, "v1", "--dest-creds tester:made:up");
    let address = &server.address;
    let mut pull = work.child(&format!("{address}/app:v1"));
    prints(&mut pull, "invalid peer certificate");

    pull.env("SSL_CERT_FILE", work.path("certificate"));
    prints(&mut pull, "denies access to app without a login;");
    work.set_docker_config(
        &json!({ "auths": { address: { "username": "tester", "password": "wrong" } } }),
    );
    prints(&mut pull, "denies access to app with the stored login");
    work.sh(&format!(
        "rm docker/config.json
        skopeo login --tls-verify=false --authfile docker/config.json -u tester -p made:up {address}"
    ));
    prints(&mut pull, "pulled sha256:");

    work.set_docker_config(&json!({ "credsStore": "test" }));
    prints(&mut pull, "credential helper");
    pull.env(
        "PATH",
        format!(
            "{}:{}",
            work.path("bin").display(),
            env::var("PATH").unwrap()
        ),
    );
    prints(&mut pull, "pulled sha256:");
    assert_eq!(&work.sh("cat asked"), address);
}
