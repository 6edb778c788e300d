//! Where counts were taken. Those of another processor or kernel differ though the program does not.

use serde::Serialize;
use tallyvm::{Error, Result, Vm};

#[derive(Default, Serialize)]
pub struct Platform {
    pub processor: Option<String>,
    pub kernel: Option<String>,
}

impl Platform {
    /// As the guest sees it.
    pub fn of(vm: &Vm) -> Result<Self> {
        let read = |path| match vm.read_file(path) {
            Ok(bytes) => Ok(Some(String::from_utf8_lossy(&bytes).into_owned())),
            // The program may have unmounted it.
            Err(Error::GuestFile { .. }) => Ok(None),
            Err(error) => Err(error),
        };
        Ok(Self {
            processor: read("/proc/cpuinfo")?.as_deref().and_then(processor),
            kernel: read("/proc/version")?.map(|it| format!("{:.500}", it.trim())),
        })
    }
}

fn processor(cpuinfo: &str) -> Option<String> {
    let field = |wanted| {
        let mut fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
        Some(fields.find(|(name, _)| name.trim() == wanted)?.1.trim())
    };
    Some(format!(
        "{:.100} (family {:.8}, model {:.8})",
        field("model name")?,
        field("cpu family")?,
        field("model")?
    ))
}
