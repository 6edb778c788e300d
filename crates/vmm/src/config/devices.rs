//! The checks that concern a machine's devices together.

use std::collections::BTreeSet;
use std::fmt::Display;

use super::{Drive, Interface};
use crate::error::{Result, invalid};

/// Each needs an interrupt of its own.
pub const MAX_VIRTIO_DEVICES: usize = 19;

pub fn check_count(count: usize) -> Result<()> {
    if count > MAX_VIRTIO_DEVICES {
        return invalid(format!(
            "a machine has room for {MAX_VIRTIO_DEVICES} virtio devices, not {count}; remove some"
        ));
    }
    Ok(())
}

/// Roots come first in `drives`.
pub fn check_drives(drives: &[Drive], has_program: bool) -> Result<()> {
    if let [first, second @ Drive { root: true, .. }, ..] = drives {
        return invalid(format!(
            "the drives {:?} and {:?} are both the root; choose one",
            first.id, second.id
        ));
    }
    if has_program
        && drives
            .iter()
            .any(|drive| drive.root && drive.partuuid.is_some())
    {
        return invalid("a program's root must be a whole disk; leave out the partition".into());
    }
    distinct("drives", "ID", drives.iter().map(|drive| &drive.id))
}

pub fn check_interfaces(interfaces: &[Interface], has_program: bool) -> Result<()> {
    let all = || interfaces.iter();
    distinct("interfaces", "tap", all().map(|interface| &interface.tap))?;
    distinct("interfaces", "ID", all().map(|interface| &interface.id))?;
    distinct(
        "interfaces",
        "MAC address",
        all().filter_map(|interface| interface.mac),
    )?;
    if !has_program && all().any(|interface| interface.ipv4.is_some()) {
        return invalid(
            "only a guest that runs a program can be given an IP address; have \
              this one set its own, or pass Linux an ip= argument"
                .into(),
        );
    }
    all().try_for_each(Interface::check)
}

fn distinct<T: Copy + Ord + Display>(
    owners: &str,
    property: &str,
    mut values: impl Iterator<Item = T>,
) -> Result<()> {
    let mut seen = BTreeSet::new();
    match values.find(|&value| !seen.insert(value)) {
        Some(value) => invalid(format!(
            "two {owners} have the {property} {:?}; give each its own",
            value.to_string()
        )),
        None => Ok(()),
    }
}
