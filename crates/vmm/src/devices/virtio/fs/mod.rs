//! The file system device (virtio 1.2, section 5.11). A `virtiofsd` process serves its queues, and
//! all that is done here is to hand them over by the vhost-user protocol.

mod server;

use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use vhost::vhost_user::Frontend;
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use virtio_bindings::virtio_ids::VIRTIO_ID_FS;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use virtio_queue::{Queue, QueueT};
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

use super::{Attacher, BackendEvents, Device, DriverFault, Next, padded};
use crate::config::{Machine, Share};
use crate::devices::event;
use crate::error::{Context, Result};
use crate::memory::GuestRam;
use crate::runtime::Lifecycle;
use crate::sandbox::Role;
use server::Server;

/// One for urgent requests, and one for the rest.
const QUEUES: usize = 2;
const REQUEST_QUEUES: u32 = 1;
const TAG_SIZE: usize = 36;
const MAKE_SOCKET: &str = "make the file server's socket";

pub fn attach(machine: &Machine, attacher: &mut Attacher<'_>) -> Result<()> {
    for (index, share) in machine.shares.iter().enumerate() {
        let tag = Share::tag(index);
        let (listener, connection) = server::connected_listener().context(MAKE_SOCKET)?;
        let servers_connection = connection.try_clone().context(MAKE_SOCKET)?;
        let program = machine.virtiofsd.clone();
        let share = share.clone();
        let start = move || {
            let server = Server::start(&program, &share, listener, servers_connection)?;
            Ok(move |lifecycle: &Lifecycle| server.supervise(lifecycle))
        };
        let name = format!("virtiofsd{index}");
        attacher
            .threads()
            .spawn_prepared(name, Role::FileServer, start)?;
        let device = FsDevice::new(&tag, connection)?;
        attacher.add(&tag, &tag, Role::Share, device)?;
    }
    Ok(())
}

impl From<vhost::Error> for DriverFault {
    /// If it is the server that has failed, its supervisor ends the machine.
    fn from(_: vhost::Error) -> Self {
        Self
    }
}

struct FsDevice {
    tag: [u8; TAG_SIZE],
    frontend: Frontend,
    events: BackendEvents,
    /// The driver's features, from when it is ready until the server has its queues.
    pending_features: Option<u64>,
    is_served: bool,
}

impl FsDevice {
    fn new(tag: &str, connection: UnixStream) -> Result<Self> {
        Ok(Self {
            tag: padded(tag),
            frontend: Frontend::from_stream(connection, QUEUES as u64),
            events: BackendEvents {
                kicks: (0..QUEUES).map(|_| event::new()).collect::<Result<_>>()?,
                call: event::new()?,
            },
            pending_features: None,
            is_served: false,
        })
    }

    /// The server is first spoken to here, so that it starts while the guest boots.
    fn hand_over(
        &mut self,
        features: u64,
        queues: &[Queue],
        memory: &GuestRam,
    ) -> Result<(), DriverFault> {
        if !queues.iter().all(|queue| queue.is_valid(memory)) {
            return Err(DriverFault);
        }
        if self.is_served {
            // This is the request that stops a queue.
            for index in 0..QUEUES {
                self.frontend.get_vring_base(index)?;
            }
        } else {
            self.frontend.set_owner()?;
            self.frontend.get_features()?;
            self.frontend.set_mem_table(&memory_table(memory)?)?;
            self.is_served = true;
        }
        self.frontend.set_features(features)?;
        for (index, (queue, kick)) in queues.iter().zip(&self.events.kicks).enumerate() {
            self.frontend.set_vring_num(index, queue.size())?;
            self.frontend
                .set_vring_addr(index, &rings(queue, memory)?)?;
            self.frontend.set_vring_base(index, 0)?;
            self.frontend.set_vring_call(index, &self.events.call)?;
            self.frontend.set_vring_kick(index, kick)?;
        }
        Ok(())
    }
}

fn memory_table(memory: &GuestRam) -> Result<Vec<VhostUserMemoryRegionInfo>, DriverFault> {
    let mut table = Vec::new();
    for region in memory.iter() {
        table.push(VhostUserMemoryRegionInfo {
            guest_phys_addr: region.start_addr().0,
            memory_size: region.len(),
            userspace_addr: region.as_ptr().addr() as u64,
            mmap_offset: 0,
            mmap_handle: region.shared_file().ok_or(DriverFault)?.as_raw_fd(),
        });
    }
    Ok(table)
}

/// The protocol gives a queue's parts by their addresses in this process.
fn rings(queue: &Queue, memory: &GuestRam) -> Result<VringConfigData, DriverFault> {
    let ours = |address| {
        let pointer = memory.get_host_address(GuestAddress(address));
        pointer.map(|it| it.addr() as u64)
    };
    Ok(VringConfigData {
        queue_max_size: queue.max_size(),
        queue_size: queue.size(),
        desc_table_addr: ours(queue.desc_table())?,
        used_ring_addr: ours(queue.used_ring())?,
        avail_ring_addr: ours(queue.avail_ring())?,
        ..VringConfigData::default()
    })
}

impl Device for FsDevice {
    fn id(&self) -> u32 {
        VIRTIO_ID_FS
    }

    fn queue_count(&self) -> usize {
        QUEUES
    }

    fn features(&self) -> u64 {
        1 << VIRTIO_RING_F_EVENT_IDX | 1 << VIRTIO_RING_F_INDIRECT_DESC
    }

    fn config_space(&self) -> Vec<u8> {
        [&self.tag[..], &REQUEST_QUEUES.to_le_bytes()].concat()
    }

    fn activate(&mut self, features: u64) -> Result<(), DriverFault> {
        self.pending_features = Some(features);
        Ok(())
    }

    fn backend_events(&self) -> Option<&BackendEvents> {
        Some(&self.events)
    }

    fn process(
        &mut self,
        queues: &mut [Queue],
        memory: &GuestRam,
        _host_ready: bool,
    ) -> Result<Next, DriverFault> {
        if let Some(features) = self.pending_features.take() {
            self.hand_over(features, queues, memory)?;
        }
        Ok(Next::Idle)
    }

    fn reset(&mut self) {
        self.pending_features = None;
    }
}
