//! One call of the host's.

use std::fs::File;
use std::io;
use std::path::Path;

use crate::children::Children;
use crate::command::Job;
use crate::freshness::Freshness;
use crate::protocol::{Kind, VERSION, receive, send};
use crate::setup::{Setup, fields};
use crate::{disks, files};

/// What all calls share.
pub struct Guest {
    pub setup: Setup,
    pub children: Children,
    freshness: Freshness,
}

impl Guest {
    pub fn new(setup: Setup) -> Self {
        Self {
            setup,
            children: Children::default(),
            freshness: Freshness::default(),
        }
    }
}

pub fn answer(guest: &Guest, host: &File) -> io::Result<()> {
    send(host, Kind::Hello, &VERSION.to_le_bytes())?;
    let max_file_size = guest.setup.max_file_size;
    let mut job = Job::new(&guest.setup);
    loop {
        let (kind, payload) = receive(host)?;
        let (first, second) = fields(&payload);
        match kind {
            Kind::Refresh => guest.freshness.refresh(&payload)?,
            Kind::Directory => job.directory = Some(first),
            Kind::Variable => _ = job.environment.insert(first, second),
            Kind::UseSockets => job.uses_sockets = true,
            Kind::Argument => job.arguments.push(first),
            Kind::Output => {
                files::make_parent(&first);
                job.outputs.push(first);
            }
            Kind::MergeStderr => job.merges_stderr = true,
            Kind::Count | Kind::Sample => job.events.push((kind, payload)),
            Kind::Run => {
                job.run(guest, host)?;
                return (job.outputs.iter()).try_for_each(|path| {
                    let by_name = Path::new(path.file_name().unwrap_or_default());
                    let mut places = [path, by_name]
                        .map(|it| job.within_directory(it))
                        .into_iter();
                    let place = places.find(|it| it.exists()).unwrap_or_default();
                    files::get(host, &place, max_file_size)
                });
            }
            Kind::Launch => return job.launch(guest, host),
            Kind::Get => return files::get(host, &first, max_file_size),
            Kind::Put => return files::put(host, &first),
            Kind::Settle => {
                guest.children.kill_all();
                disks::settle();
                return send(host, Kind::Done, &[]);
            }
            Kind::Done => return send(host, Kind::Done, &[]),
            _ => return Err(io::ErrorKind::InvalidData.into()),
        }
    }
}
