//! The flags of `tallyvm run` for disks, networks and vsock.

use std::error::Error;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;

use clap::Args;
use clap::builder::{OsStringValueParser, TypedValueParser};
use rustix::net::netdevice::name_to_index;
use tallyvm::{ConfigBuilder, Drive, Interface, Ipv4Settings, Share, Vm, Vsock};

#[derive(Args)]
pub struct Devices {
    /// The disk image or the directory that holds the root file system. Add ,ro to make it read-only
    #[arg(long, value_name = "PATH[,ro]", value_parser = OsStringValueParser::new().map(image))]
    rootfs: Option<Image>,
    /// Add a disk image. Disks appear as /dev/vda, /dev/vdb and so on, with the root disk first
    #[arg(long, value_name = "PATH[,ro]", value_parser = OsStringValueParser::new().map(image))]
    disk: Vec<Image>,
    /// Add a network interface that uses this tap device. Interfaces appear as eth0, eth1 and so
    /// on. The options are mac= and mtu=, and when you run a program, also ip=ADDRESS/PREFIX and
    /// gateway=
    #[arg(long, value_name = "TAP[,OPTIONS]", value_parser = interface)]
    net: Vec<Interface>,
    /// Connect the guest's vsock to Unix sockets, as Firecracker does. The host connects to PATH,
    /// and the guest's connections go to PATH_PORT
    #[arg(long, value_name = "PATH[,cid=N]", value_parser = vsock)]
    vsock: Option<Vsock>,
}

#[derive(Clone, Debug, PartialEq)]
struct Image {
    path: PathBuf,
    is_read_only: bool,
    is_directory: bool,
}

impl Devices {
    pub fn add_to(&self, config: ConfigBuilder) -> ConfigBuilder {
        let config = self.drives().fold(config, ConfigBuilder::drive);
        let config = self
            .root_share()
            .into_iter()
            .fold(config, ConfigBuilder::share);
        let config = self
            .vsock
            .iter()
            .cloned()
            .fold(config, ConfigBuilder::vsock);
        self.net
            .iter()
            .cloned()
            .fold(config, ConfigBuilder::interface)
    }

    /// A notice for each tap that does not exist, which starting the VM will make if it may.
    pub fn new_taps(&self) -> Vec<String> {
        let exists =
            |name| UnixDatagram::unbound().is_ok_and(|socket| name_to_index(socket, name).is_ok());
        let taps = self.net.iter().map(|interface| interface.tap.as_str());
        let notice = |tap| {
            format!("there was no {tap}, so this VM has made it; it is down, with no address")
        };
        taps.filter(|&tap| !exists(tap)).map(notice).collect()
    }

    /// A notice for each disk that has failed. A guest that writes in the background may never
    /// have told anyone.
    pub fn failed_disks(&self, vm: &Vm) -> impl Iterator<Item = String> {
        self.drives().filter_map(|drive| {
            let statistics = vm.drive_statistics(&drive.id).ok()?;
            let cause = io::Error::from_raw_os_error(statistics.last_host_error?);
            Some(format!(
                "the disk {} failed {} of the guest's requests: {cause}; check its contents",
                drive.path.display(),
                statistics.host_errors
            ))
        })
    }

    pub fn has_root(&self) -> bool {
        self.rootfs.is_some()
    }

    pub fn root_share(&self) -> Option<Share> {
        let root = self.rootfs.as_ref().filter(|root| root.is_directory)?;
        let mut share = Share::new(&root.path);
        share.guest_path = Some("/".into());
        share.read_only = root.is_read_only;
        Some(share)
    }

    pub fn drives(&self) -> impl Iterator<Item = Drive> {
        let root = self
            .rootfs
            .iter()
            .filter(|image| !image.is_directory)
            .map(|image| ("rootfs".into(), image, true));
        let others = (0..).zip(&self.disk);
        let others = others.map(|(index, image)| (format!("disk{index}"), image, false));
        root.chain(others).map(|(id, image, is_root)| {
            let mut drive = Drive::new(id, &image.path);
            drive.read_only = image.is_read_only;
            drive.root = is_root;
            drive
        })
    }
}

/// Takes `,ro` or `,rw` off the end, and says whether it was `,ro`. Any other comma stays.
pub fn split_access(text: &OsStr) -> (&OsStr, bool) {
    let text = text.as_bytes();
    let read_only = text.strip_suffix(b",ro");
    let rest = read_only.or(text.strip_suffix(b",rw")).unwrap_or(text);
    (OsStr::from_bytes(rest), read_only.is_some())
}

fn image(text: OsString) -> Image {
    let (path, is_read_only) = split_access(&text);
    let path = PathBuf::from(path);
    Image {
        is_directory: path.is_dir(),
        path,
        is_read_only,
    }
}

fn interface(text: &str) -> Result<Interface, Box<dyn Error + Send + Sync>> {
    let mut parts = text.split(',');
    let tap = parts.next().unwrap_or_default();
    let mut interface = Interface::new(tap, tap);
    let mut gateway = None;
    for option in parts {
        match option.split_once('=') {
            Some(("mac", value)) => interface.mac = Some(value.parse()?),
            Some(("mtu", value)) => {
                interface.mtu = Some(value.parse().or(Err("expected an MTU from 68 to 65535"))?);
            }
            Some(("ip", value)) => {
                let settings = address_and_prefix(value);
                interface.ipv4 = Some(settings.ok_or("expected an address such as 10.0.0.2/24")?);
            }
            Some(("gateway", value)) => gateway = Some(value.parse()?),
            _ => {
                return Err(format!("expected mac=, mtu=, ip= or gateway=, not {option:?}").into());
            }
        }
    }
    match (&mut interface.ipv4, gateway) {
        (Some(settings), _) => settings.gateway = gateway,
        (None, Some(_)) => return Err("gateway= needs ip=".into()),
        (None, None) => {}
    }
    Ok(interface)
}

fn address_and_prefix(text: &str) -> Option<Ipv4Settings> {
    let (address, prefix) = text.split_once('/')?;
    let address = address.parse().ok()?;
    let prefix = prefix.parse().ok()?;
    Some(Ipv4Settings::new(address, prefix))
}

fn vsock(text: &str) -> Result<Vsock, &'static str> {
    let Some((path, cid)) = text.rsplit_once(",cid=") else {
        return Ok(Vsock::new(text));
    };
    let mut vsock = Vsock::new(path);
    vsock.guest_cid = cid.parse().or(Err("expected a number after cid="))?;
    Ok(vsock)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_last_ro_or_rw_is_not_part_of_the_path() {
        for (text, path, is_read_only) in [
            ("a,b", "a,b", false),
            ("a,b,ro", "a,b", true),
            ("a,ro,rw", "a,ro", false),
        ] {
            assert_eq!(split_access(text.as_ref()), (path.as_ref(), is_read_only));
        }
    }
}
