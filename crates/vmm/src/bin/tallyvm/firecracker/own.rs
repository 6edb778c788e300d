//! The requests about the meter, spinning, the emulator filter and Prometheus.

use serde_json::{Value, json, to_value};
use tallyvm::pmu::Metered;
use tallyvm::{EmulatorFilter, EmulatorRefusal, Machine, Vm};
use tallyvm_api::{Fault, FilterMode, OwnCall, OwnSettings, Reply, Settings};

use super::totals;

pub fn answer(call: OwnCall, vm: Option<&Vm>, settings: &mut Settings) -> Reply {
    let own = &mut settings.own;
    match (call, vm) {
        (OwnCall::GetEmulatorFilter, _) => {
            let refusals = vm.map(Vm::emulator_refusals).unwrap_or_default();
            let refusals = Value::from_iter(refusals.iter().map(describe));
            return Ok(Some(
                json!({ "mode": own.emulator_filter.mode, "refusals": refusals }),
            ));
        }
        (OwnCall::GetMeter, _) => {
            let mut reply = to_value(own.meter)?;
            let metered = vm.map(Vm::metered).transpose()?.flatten();
            for (name, count) in metered.into_iter().flat_map(Metered::named) {
                reply[name] = count.into();
            }
            return Ok(Some(reply));
        }
        (OwnCall::GetMetrics, Some(vm)) => {
            let mut totals = totals::of(vm, settings)?;
            totals::add_metered(&mut totals, vm.metered()?);
            return Ok(Some(Value::String(totals.prometheus())));
        }
        (OwnCall::GetMetrics, None) => {
            return Err(Fault::new(
                "there is nothing to count before the microVM starts; send InstanceStart first",
            ));
        }
        (OwnCall::GetSpinBoost, _) => return Ok(Some(to_value(own.spin_boost)?)),
        (_, Some(_)) => {
            return Err(Fault::new(
                "this is not supported after starting the microVM; send it before InstanceStart",
            ));
        }
        (OwnCall::SetEmulatorFilter(filter), None) => own.emulator_filter = filter,
        (OwnCall::SetMeter(meter), None) => own.meter = meter,
        (OwnCall::SetSpinBoost(boost), None) => own.spin_boost = boost,
    }
    Ok(None)
}

fn describe(refusal: &EmulatorRefusal) -> Value {
    json!({
        "instruction": refusal.instruction,
        "bytes": hex::encode(&refusal.bytes),
        "address": format!("{:#x}", refusal.address),
        "context": refusal.context.to_string(),
        "is_in_kernel": refusal.is_in_kernel,
    })
}

/// What a client would have sent to get this machine.
pub fn of(machine: &Machine) -> OwnSettings {
    let mut own = OwnSettings::default();
    own.meter.enabled = machine.pmu.meter;
    own.spin_boost.ipi = machine.spin_boost.ipi;
    own.spin_boost.relaxed = machine.spin_boost.relaxed;
    own.spin_boost.deboost = machine.spin_boost.deboost;
    own.emulator_filter.mode = match machine.emulator_filter {
        EmulatorFilter::Count => FilterMode::Count,
        EmulatorFilter::Enforce => FilterMode::Enforce,
        _ => FilterMode::Off,
    };
    own
}
