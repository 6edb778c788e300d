//! The requests about what the host counts of the guest.

use serde_json::{Value, json};
use tallyvm::Vm;
use tallyvm::pmu::Metered;
use tallyvm_api::{Fault, MeterCall, Reply, Settings};

use super::totals;

pub fn answer(call: MeterCall, vm: Option<&Vm>, settings: &mut Settings) -> Reply {
    match (call, vm) {
        (MeterCall::Set(meter), None) => {
            settings.meter = meter.enabled.then_some(meter);
            Ok(None)
        }
        (MeterCall::Set(_), Some(_)) => Err(Fault::new(
            "this is not supported after starting the microVM; send it before InstanceStart",
        )),
        (MeterCall::Read, _) => {
            let mut reply = json!({ "enabled": settings.meter.is_some() });
            let metered = vm.map(Vm::metered).transpose()?.flatten();
            for (name, count) in metered.into_iter().flat_map(Metered::named) {
                reply[name] = count.into();
            }
            Ok(Some(reply))
        }
        (MeterCall::Scrape, Some(vm)) => {
            let mut totals = totals::of(vm, settings)?;
            totals::add_metered(&mut totals, vm.metered()?);
            Ok(Some(Value::String(totals.prometheus())))
        }
        (MeterCall::Scrape, None) => Err(Fault::new(
            "there is nothing to count before the microVM starts; send InstanceStart first",
        )),
    }
}
