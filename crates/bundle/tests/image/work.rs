//! A test's directory, with a cache in it.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs, thread};

use tallyvm_bundle::image::{Cache, Error, Image};
use tempfile::TempDir;

const CHILD_REFERENCE: &str = "TALLYVM_TEST_REFERENCE";

/// Makes the layout `oci`, whose image `v1` has two layers, as a user of umoci would.
const UMOCI_IMAGE: &str = r#"
umoci init --layout oci
umoci new --image oci:v1
umoci unpack --rootless --image oci:v1 one
(
    cd one/rootfs
    mkdir -p etc usr/bin gone/deep many
    seq 30000 >usr/bin/big
    head -c 4096 usr/bin/big >usr/bin/block
    touch etc/empty gone/deep/file etc/old "$(printf 'caf\351')" "etc/$(printf %0255d 0)"
    for number in $(seq 300); do echo "$number" >"many/file-with-a-long-name-$number"; done
    chmod 4755 usr/bin/big
    ln usr/bin/big usr/bin/hard
    ln -s usr/bin bin
    mkfifo fifo
)
umoci repack --image oci:v1 one
umoci unpack --rootless --image oci:v1 two
rm -r two/rootfs/gone two/rootfs/etc/old
echo new >two/rootfs/etc/empty
umoci repack --image oci:v1 two
umoci config --image oci:v1 --config.user app:staff --config.workingdir /srv --config.env A=b=c \
    --config.env EMPTY= --config.entrypoint /bin/big --config.cmd one --config.cmd 'two words'
"#;

pub struct Work {
    directory: TempDir,
    pub cache: Cache,
}

impl Work {
    pub fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        Self {
            cache: Cache::new(directory.path().join("cache")),
            directory,
        }
    }

    pub fn with_umoci_image() -> Self {
        let work = Self::new();
        work.sh(UMOCI_IMAGE);
        work
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let output = Command::new("bash")
            .args(["-euo", "pipefail", "-c", script])
            .current_dir(&self.directory)
            .env("REGISTRY_AUTH_FILE", self.path("skopeo-logins.json"))
            .output()
            .unwrap();
        let stdout = String::from_utf8_lossy(&output.stdout);
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{script}\n{stdout}{stderr}");
        stdout.into()
    }

    /// Gets an image by its path in this directory.
    pub fn get(&self, name: &str) -> Result<Image, Error> {
        self.cache.get(self.path(name).as_os_str(), &mut |_| {})
    }

    pub fn leftovers(&self) -> usize {
        let partial = fs::read_dir(self.path("cache/partial"));
        partial.into_iter().flatten().count()
    }

    /// The result is an error with one line that has all of `words`, and nothing is left behind.
    #[track_caller]
    pub fn refuses(&self, result: Result<Image, Error>, words: &[&str]) {
        let message = result.unwrap_err().to_string();
        assert!(words.iter().all(|word| message.contains(word)), "{message}");
        assert!(!message.contains(char::is_control), "{message:?}");
        assert_eq!(self.leftovers(), 0);
    }

    /// A command that runs this test again, in which [`child_reference`] returns `reference`. Its
    /// Docker configuration is in the directory `docker`.
    pub fn child(&self, reference: &str) -> Command {
        let mut command = Command::new(env::current_exe().unwrap());
        command
            .args(["--exact", thread::current().name().unwrap(), "--nocapture"])
            .current_dir(&self.directory)
            .env(CHILD_REFERENCE, reference)
            .env("DOCKER_CONFIG", self.path("docker"));
        command
    }

    pub fn set_docker_config(&self, config: &serde_json::Value) {
        fs::create_dir_all(self.path("docker")).unwrap();
        fs::write(self.path("docker/config.json"), config.to_string()).unwrap();
    }
}

pub fn child_reference() -> Option<String> {
    env::var(CHILD_REFERENCE).ok()
}

/// In a child, pulls its reference, prints the result and returns true. Logins and certificates
/// come from the environment, which a test cannot change in its own process.
pub fn pull_if_child() -> bool {
    let Some(reference) = child_reference() else {
        return false;
    };
    let threads = || fs::read_dir("/proc/self/task").unwrap().count();
    let before = threads();
    match Cache::new("cache").pull(reference.as_ref(), &mut |_| {}) {
        Ok(image) => println!("pulled {}", image.id),
        Err(error) => println!("{error}"),
    }
    assert_eq!(threads(), before);
    true
}

#[track_caller]
pub fn prints(child: &mut Command, text: &str) {
    let output = child.output().unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    assert!(
        output.status.success() && stdout.contains(text),
        "{output:?}"
    );
}
