//! The requests that need a machine that has booted.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde_json::Value;
use tallyvm::Vm;
use tallyvm_api::model::{PartialDrive, PartialInterface, RateLimiter};
use tallyvm_api::{At, Fault, Reply, Settings, Update};

use super::reporter::Reporter;
use super::snapshots;
use super::translate::rate_limit;

/// Whether `update` may have to wait for the host's disk.
pub fn is_slow(update: &Update) -> bool {
    match update {
        Update::Pause | Update::CreateSnapshot(_) => true,
        Update::Drive(change) => change.path_on_host.is_some(),
        _ => false,
    }
}

/// The part of `update` that may have to, if it has one. Any thread can do it.
pub fn do_slow_part(vm: &Vm, update: &Update, own_files: &[PathBuf]) -> Result<(), Fault> {
    match update {
        Update::Pause => Ok(vm.pause()?),
        Update::CreateSnapshot(request) => snapshots::create(vm, request, own_files),
        Update::Drive(PartialDrive {
            drive_id,
            path_on_host: Some(path),
            ..
        }) => {
            if !vm
                .machine()
                .drives
                .iter()
                .any(|drive| drive.id == *drive_id)
            {
                return Err(no_drive(drive_id));
            }
            vm.update_drive_path(drive_id, path).at("path_on_host")
        }
        _ => Ok(()),
    }
}

/// Does the rest of an `update` that began at `start`, and keeps `settings` true to the machine.
pub fn complete(
    vm: &Vm,
    update: Update,
    start: Instant,
    settings: &mut Settings,
    reporter: &mut Reporter,
) -> Reply {
    match update {
        Update::Pause => reporter.note_duration(["pause_vm", "vmm_pause_vm"], start),
        Update::Resume => {
            vm.resume()?;
            reporter.note_duration(["resume_vm", "vmm_resume_vm"], start);
        }
        Update::CreateSnapshot(request) => {
            reporter.note_duration(snapshots::latency_names(&request), start);
        }
        Update::SendCtrlAltDel => vm.send_ctrl_alt_del()?,
        Update::FlushMetrics => reporter.flush(vm, settings)?,
        Update::Drive(change) => update_drive(vm, change, settings)?,
        Update::Interface(change) => update_interface(vm, &change, settings)?,
        Update::BalloonSize(change) => {
            let balloon = settings.balloon.as_mut().ok_or_else(no_balloon)?;
            vm.resize_balloon(change.amount_mib).at("amount_mib")?;
            balloon.amount_mib = change.amount_mib;
        }
        Update::BalloonInterval(change) => {
            let balloon = settings.balloon.as_mut().ok_or_else(no_balloon)?;
            let seconds = change.stats_polling_interval_s;
            // Statistics that are off may be told to stay so.
            if seconds != balloon.stats_polling_interval_s {
                vm.set_balloon_interval(Duration::from_secs(seconds.into()))
                    .at("stats_polling_interval_s")?;
                balloon.stats_polling_interval_s = seconds;
            }
        }
        Update::GetBalloonStatistics => return balloon_statistics(vm),
    }
    Ok(None)
}

pub fn no_balloon() -> Fault {
    Fault::new("this VM has no balloon; PUT one before boot")
}

fn no_drive(id: &str) -> Fault {
    Fault::new(format_args!("this VM has no drive {id:?}"))
}

fn balloon_statistics(vm: &Vm) -> Reply {
    let statistics = vm.balloon_statistics()?;
    let mut reply = Value::from_iter(statistics.guest);
    reply["target_pages"] = statistics.target_pages.into();
    reply["actual_pages"] = statistics.actual_pages.into();
    reply["target_mib"] = statistics.target_mib.into();
    reply["actual_mib"] = statistics.actual_mib.into();
    Ok(Some(reply))
}

fn update_drive(vm: &Vm, change: PartialDrive, settings: &mut Settings) -> Result<(), Fault> {
    let id = &change.drive_id;
    let drive = settings
        .drives
        .iter_mut()
        .find(|drive| drive.drive_id == *id)
        .ok_or_else(|| no_drive(id))?;
    if let Some(path) = change.path_on_host {
        drive.path_on_host = Some(path);
    }
    if change.rate_limiter.is_some() {
        vm.update_drive_limit(id, rate_limit(change.rate_limiter))?;
        RateLimiter::patch(&mut drive.rate_limiter, change.rate_limiter);
    }
    Ok(())
}

fn update_interface(
    vm: &Vm,
    change: &PartialInterface,
    settings: &mut Settings,
) -> Result<(), Fault> {
    let id = &change.iface_id;
    let rx = change.rx_rate_limiter;
    let tx = change.tx_rate_limiter;
    vm.update_interface_limits(id, rate_limit(rx), rate_limit(tx))?;
    for interface in settings
        .network_interfaces
        .iter_mut()
        .filter(|it| it.iface_id == *id)
    {
        RateLimiter::patch(&mut interface.rx_rate_limiter, rx);
        RateLimiter::patch(&mut interface.tx_rate_limiter, tx);
    }
    Ok(())
}
