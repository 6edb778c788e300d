//! What a request asks for.

use crate::Method::{Delete, Get, Patch, Put};
use crate::json::parse_body;
use crate::model::*;
use crate::{At, Fault, Request, Setting, Unsupported};

/// A parsed request. The variants group the requests by when they are allowed.
#[derive(Clone, Debug, PartialEq)]
pub enum Call {
    /// Reads something. This is allowed at any time.
    Get(Query),
    /// Changes a setting. This is allowed only before boot.
    Set(Setting),
    /// Boots the VM (`InstanceStart`). This is allowed only before boot.
    Start,
    /// Restores a snapshot instead of booting.
    Load(LoadSnapshot),
    /// Acts on the VM. This is allowed only after boot.
    Update(Update),
}

/// A request that reads something, and is allowed at any time.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "each is named for its route")]
pub enum Query {
    Balloon,
    Config,
    Instance,
    Machine,
    Pmu,
    Version,
}

/// A request that is allowed only after the VM has booted.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs, reason = "each is named for its route or action")]
pub enum Update {
    BalloonInterval(BalloonInterval),
    BalloonSize(BalloonSize),
    CreateSnapshot(CreateSnapshot),
    Drive(PartialDrive),
    FlushMetrics,
    GetBalloonStatistics,
    Interface(PartialInterface),
    Pause,
    Resume,
    SendCtrlAltDel,
}

impl Call {
    /// Routes `request` and parses its body.
    pub fn parse(request: &Request) -> Result<Self, Fault> {
        let method = request.method;
        let body = &*request.body;
        let steps = Vec::from_iter(request.steps());
        if let Some(unsupported) = unsupported_feature(&steps) {
            return Err(unsupported.into());
        }
        if matches!(method, Get | Delete) && !body.is_empty() {
            return Err(Fault::new(format_args!("a {method} request has no body")));
        }
        Ok(match (method, &steps[..]) {
            (Get, []) => Self::Get(Query::Instance),
            (Get, ["balloon"]) => Self::Get(Query::Balloon),
            (Get, ["balloon", "statistics"]) => Self::Update(Update::GetBalloonStatistics),
            (Get, ["machine-config"]) => Self::Get(Query::Machine),
            (Get, ["pmu"]) => Self::Get(Query::Pmu),
            (Get, ["version"]) => Self::Get(Query::Version),
            (Get, ["vm", "config"]) => Self::Get(Query::Config),

            (Put, ["actions"]) => match parse_body::<Action>(body)?.action_type {
                ActionType::FlushMetrics => Self::Update(Update::FlushMetrics),
                ActionType::InstanceStart => Self::Start,
                ActionType::SendCtrlAltDel => Self::Update(Update::SendCtrlAltDel),
            },
            (Put, ["balloon"]) => Self::Set(Setting::Balloon(parse_body(body)?)),
            (Put, ["boot-source"]) => Self::Set(Setting::BootSource(parse_body(body)?)),
            (Put, ["drives", id]) => {
                let drive: Drive = parse_body(body)?;
                check_id(id, &drive.drive_id).at("drive_id")?;
                Self::Set(Setting::Drive(drive))
            }
            (Put, ["entropy"]) => Self::Set(Setting::Entropy(parse_body(body)?)),
            (Put, ["logger"]) => Self::Set(Setting::Logger(parse_body(body)?)),
            (Put, ["machine-config"]) => Self::Set(Setting::Machine(parse_body(body)?)),
            (Put, ["metrics"]) => Self::Set(Setting::Metrics(parse_body(body)?)),
            (Put, ["network-interfaces", id]) => {
                let interface: Interface = parse_body(body)?;
                check_id(id, &interface.iface_id).at("iface_id")?;
                Self::Set(Setting::Interface(interface))
            }
            (Put, ["pmu"]) => Self::Set(Setting::Pmu(parse_body(body)?)),
            (Put, ["serial"]) => Self::Set(Setting::Serial(parse_body(body)?)),
            (Put, ["snapshot", "create"]) => {
                Self::Update(Update::CreateSnapshot(parse_body(body)?))
            }
            (Put, ["snapshot", "load"]) => Self::Load(parse_body(body)?),
            (Put, ["vsock"]) => Self::Set(Setting::Vsock(parse_body(body)?)),

            (Patch, ["balloon"]) => Self::Update(Update::BalloonSize(parse_body(body)?)),
            (Patch, ["balloon", "statistics"]) => {
                Self::Update(Update::BalloonInterval(parse_body(body)?))
            }
            (Patch, ["drives", id]) => {
                let drive: PartialDrive = parse_body(body)?;
                check_id(id, &drive.drive_id).at("drive_id")?;
                if drive.path_on_host.is_none() && drive.rate_limiter.is_none() {
                    return Err(Fault::new("give path_on_host, rate_limiter or both"));
                }
                Self::Update(Update::Drive(drive))
            }
            (Patch, ["machine-config"]) => match parse_body(body)? {
                change if change == PartialMachine::default() => {
                    return Err(Fault::new("give at least one key to change"));
                }
                change => Self::Set(Setting::PartialMachine(change)),
            },
            (Patch, ["network-interfaces", id]) => {
                let interface: PartialInterface = parse_body(body)?;
                check_id(id, &interface.iface_id).at("iface_id")?;
                Self::Update(Update::Interface(interface))
            }
            (Patch, ["vm"]) => Self::Update(match parse_body::<StateChange>(body)?.state {
                State::Paused => Update::Pause,
                State::Resumed => Update::Resume,
            }),

            (Delete, ["drives" | "network-interfaces", _]) => {
                return Err(Unsupported::Hotplug.into());
            }
            _ => {
                let path = &request.path;
                return Err(Fault::new(format_args!(
                    "there is no route {method} {path}"
                )));
            }
        })
    }
}

fn unsupported_feature(steps: &[&str]) -> Option<Unsupported> {
    Some(match steps {
        ["balloon", "hinting", ..] => Unsupported::FreePageHinting,
        ["cpu-config", ..] => Unsupported::CpuTemplates,
        ["hotplug", "memory", ..] => Unsupported::MemoryHotplug,
        ["mmds", ..] => Unsupported::Mmds,
        ["pmem", ..] => Unsupported::Pmem,
        _ => return None,
    })
}

fn check_id(in_path: &str, in_body: &str) -> Result<(), Fault> {
    if !in_path.chars().all(|c| c == '_' || c.is_alphanumeric()) {
        return Err(Fault::new("an ID has only letters, digits and underscores"));
    }
    if in_path != in_body {
        return Err(Fault::new(format_args!(
            "the path says {in_path:?} and the body {in_body:?}; make them the same"
        )));
    }
    Ok(())
}
