//! A small container image of real Debian, made by Debian's own tools.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use tallyvm_lab::{Cache, Key};

use crate::shell::Ran;

/// One image in two formats. Its tag is `test` in the first, and `debian:test` in the second.
#[derive(Debug, Clone)]
pub struct DebianImage {
    /// An OCI archive, with layers compressed by gzip.
    pub oci_archive: PathBuf,
    /// An archive as `docker save` wrote them before Docker 25, with plain layers.
    pub docker_archive: PathBuf,
}

/// It needs no root, because tar is told the owners.
const RECIPE: &str = r#"
programs='cat|chmod|cp|dd|echo|env|false|head|id|ln|ls|mkdir|mv|pwd|readlink|rm|sleep|stat|touch|true|uname|wc'
{
    dpkg --listfiles base-files dash libc6 libacl1 libattr1 libpcre2-8-0 libselinux1
    dpkg --listfiles coreutils | grep -E "/bin/($programs)\$"
} | sed -nE 's,^/(bin|sbin|lib|lib64)/,/usr/\1/,; s,^/,,p' |
    grep -vE '^\.$|^root$|^usr/share/|/gconv|/libmvec|/libnss_|/libnsl' | LC_ALL=C sort -u >base.list
tar -cf base.tar -C / --owner=0 --group=0 --numeric-owner --no-recursion --ignore-failed-read -T base.list

mkdir -p app/etc app/home/app app/opt app/root
printf '%s\n' root:x:0:0:root:/root:/bin/sh app:x:1000:1000:app:/home/app:/bin/sh >app/etc/passwd
printf '%s\n' root:x:0: app:x:1000: extra:x:2000:app >app/etc/group
touch app/etc/.wh.issue
echo linked >app/opt/original
ln app/opt/original app/opt/link
echo tagged >app/opt/tagged
echo owned >app/home/app/owned
chmod -R u=rwX,go=rX app
chmod 700 app/root
chmod 600 app/home/app/owned
add() {
    owner=$1
    shift
    tar -rf app.tar -C app --format=pax --mtime=@1700000000 --no-recursion --numeric-owner \
        --owner="$owner" --group="$owner" "$@"
}
add 0 etc etc/passwd etc/group etc/.wh.issue home opt opt/original opt/link root
add 0 --pax-option=SCHILY.xattr.user.colour:=blue opt/tagged
add 1000 home/app home/app/owned

umoci init --layout layout
umoci new --image layout:test
umoci raw add-layer --image layout:test base.tar
umoci raw add-layer --image layout:test app.tar
umoci config --image layout:test --config.user app --config.workingdir /home/app \
    --config.env PATH=/usr/bin:/bin --config.env GREETING=hello \
    --config.entrypoint /usr/bin/env --config.entrypoint ENTERED=yes \
    --config.cmd sh --config.cmd -c --config.cmd 'echo $GREETING $ENTERED $(id -un) $(pwd)'
skopeo --insecure-policy copy oci:layout:test oci-archive:oci.tar:test
skopeo --insecure-policy copy oci:layout:test docker-archive:docker.tar:debian:test
rm -r app app.tar base.list base.tar layout
"#;

/// Returns the image, which is built once and kept in the target directory. Call this before
/// [`on_host`](crate::on_host), and give the archives that the test needs to
/// [`Host::file`](crate::Host::file); the test's second run then gets the same paths.
///
/// The first layer has this machine's own files of `base-files`, `dash`, `libc6`, `libacl1`,
/// `libattr1`, `libpcre2-8-0` and `libselinux1`, without `/usr/share`, character sets, `libmvec` and
/// name service libraries. Of `coreutils` it has `cat`, `chmod`, `cp`, `dd`, `echo`, `env`, `false`,
/// `head`, `id`, `ln`, `ls`, `mkdir`, `mv`, `pwd`, `readlink`, `rm`, `sleep`, `stat`, `touch`,
/// `true`, `uname` and `wc`. `/bin`, `/sbin`, `/lib` and `/lib64` are links into `/usr`.
///
/// The second layer has these, each with the time 1700000000:
///
/// | path | what it is |
/// |---|---|
/// | `/etc/issue` | A whiteout. `/etc/issue.net` stays |
/// | `/etc/passwd` | `root`, and `app` with user and group 1000 and the home `/home/app` |
/// | `/etc/group` | `root`, `app`, and `extra` (2000), of which `app` is a member |
/// | `/opt/original`, `/opt/link` | Hard links to one file, with the line `linked` |
/// | `/opt/tagged` | The line `tagged`, with the attribute `user.colour=blue` |
/// | `/root` | An empty directory with mode 700 |
/// | `/home/app`, `/home/app/owned` | Owned by `app`. The file has mode 600 and the line `owned` |
///
/// The user is `app`, the directory is `/home/app`, and the environment is `PATH=/usr/bin:/bin` and
/// `GREETING=hello`. The entrypoint is `/usr/bin/env ENTERED=yes`, so any command can follow it. The
/// default command is a shell that prints `hello yes app /home/app`.
///
/// # Panics
///
/// If the image cannot be built, as when `umoci` or `skopeo` is missing. `.ci/run` installs them.
pub fn debian_image() -> DebianImage {
    // Unlike the lab's cache, the executable has the same path in both runs of a test.
    let executable = env::current_exe().expect("the test's executable has a path");
    let cache = Cache::open(&executable.with_file_name("test-images"));
    let directory = cache.and_then(|cache| {
        cache.entry("debian", &Key::default().with(RECIPE), |directory| {
            let mut shell = Command::new("bash");
            shell.args(["-euo", "pipefail", "-c", RECIPE]);
            Ran::of(shell.current_dir(directory)).succeeds();
            Ok(())
        })
    });
    let directory = directory.expect("the target directory can keep the image");
    DebianImage {
        oci_archive: directory.join("oci.tar"),
        docker_archive: directory.join("docker.tar"),
    }
}
