//! The block device (virtio 1.2, section 5.2). It serves one request at a time, in order, straight
//! between the guest's memory and the host's file.

mod disk;
#[cfg(any(test, feature = "fuzzing"))]
pub mod exercise;
mod shared;
mod statistics;

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, mem};

use rustix::io::Errno;
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use virtio_queue::{Queue, QueueOwnedT, QueueT};

pub use disk::Disk;
pub use shared::{Shared, stalled};
pub use statistics::DriveStatistics;

use super::chain::{Chain, Span};
use super::{Attacher, Device, DriverFault, Next, QUEUE_SIZE, VirtioCore, has_feature, padded};
use crate::config::{Cache, Drive, Machine};
use crate::error::Result;
use crate::memory::GuestRam;
use crate::sandbox::Role;

/// A request's header and status take a descriptor each.
const MAX_SEGMENTS: u32 = QUEUE_SIZE as u32 - 2;
const MAX_SEGMENT_SIZE: u32 = 256 << 10;
/// What those allow. It bounds how long one request can hold up a pause.
const MAX_REQUEST_SIZE: u64 = MAX_SEGMENTS as u64 * MAX_SEGMENT_SIZE as u64;
/// After this much, the guest hears of what is done before more is begun.
const BYTES_PER_TURN: u64 = 1 << 20;

/// How the machine's owner reaches a drive.
pub struct DriveHandle {
    pub core: Arc<VirtioCore<Block>>,
    pub shared: Arc<Shared>,
}

/// The name of the drive with this ID.
pub fn name(id: &str) -> String {
    format!("drive:{id}")
}

pub fn attach(machine: &Machine, attacher: &mut Attacher<'_>) -> Result<()> {
    for (index, drive) in machine.drives.iter().enumerate() {
        let name = name(&drive.id);
        let block = Block::new(drive, Disk::open(&drive.path, drive.read_only)?);
        let shared = block.shared();
        let core = attacher.add(&name, &format!("block{index}"), Role::Block, block)?;
        attacher.set_handle(&name, DriveHandle { core, shared });
    }
    Ok(())
}

pub struct Block {
    chain: Chain,
    server: Server,
}

/// All but the room for a request's buffers, which stays borrowed while it is served.
struct Server {
    disk: Disk,
    serial: [u8; VIRTIO_BLK_ID_BYTES as usize],
    is_read_only: bool,
    offers_flush: bool,
    /// A driver that has declined to flush counts on each write being stable.
    writes_through: bool,
    shared: Arc<Shared>,
}

/// Why a request was not carried out.
enum Refusal {
    Unsupported,
    Invalid,
    Host(Errno),
    Throttled(Instant),
}

impl From<Errno> for Refusal {
    fn from(error: Errno) -> Self {
        Self::Host(error)
    }
}

impl Block {
    pub fn new(drive: &Drive, disk: Disk) -> Self {
        Self {
            chain: Chain::default(),
            server: Server {
                disk,
                serial: padded(&drive.id),
                is_read_only: drive.read_only,
                offers_flush: drive.cache == Cache::Writeback,
                writes_through: false,
                shared: Arc::new(Shared::new(drive)),
            },
        }
    }

    pub fn shared(&self) -> Arc<Shared> {
        Arc::clone(&self.server.shared)
    }
}

/// Swaps a drive's file between two requests, and then syncs the old one while the guest goes on.
/// Returns false, with nothing changed, if a request outlasts `patience`.
pub fn replace_disk(core: &VirtioCore<Block>, disk: Disk, patience: Duration) -> bool {
    let swap = |block: &mut Block| (mem::replace(&mut block.server.disk, disk), block.shared());
    let Some((mut old, shared)) = core.update_within(patience, swap) else {
        return false;
    };
    shared.statistics().updates += 1;
    shared.retire(&mut old);
    true
}

impl Server {
    /// Returns how many bytes it gave the guest.
    fn serve<'a>(
        &mut self,
        mut from_guest: Span<'a>,
        mut to_guest: Span<'a>,
    ) -> Result<usize, Refusal> {
        let mut header = [0; 16];
        from_guest.read(&mut header).or(Err(Refusal::Invalid))?;
        let [a, b, c, d, _, _, _, _, sector @ ..] = header;
        let kind = u32::from_le_bytes([a, b, c, d]);
        let sector = u64::from_le_bytes(sector);
        let taken = from_guest.len();
        let given = to_guest.len();
        match kind {
            VIRTIO_BLK_T_IN if taken == 0 => {
                let offset = self.admit_transfer(sector, given as u64)?;
                self.disk.read(to_guest, offset)?;
                let mut statistics = self.shared.statistics();
                statistics.reads += 1;
                statistics.read_bytes += given as u64;
                Ok(given)
            }
            VIRTIO_BLK_T_OUT if given == 0 && !self.is_read_only => {
                let offset = self.admit_transfer(sector, taken as u64)?;
                self.disk.write(from_guest, offset)?;
                if self.writes_through {
                    self.disk.flush()?;
                }
                let mut statistics = self.shared.statistics();
                statistics.writes += 1;
                statistics.written_bytes += taken as u64;
                Ok(0)
            }
            VIRTIO_BLK_T_IN | VIRTIO_BLK_T_OUT => Err(Refusal::Invalid),
            VIRTIO_BLK_T_FLUSH => {
                self.shared.admit(0).map_err(Refusal::Throttled)?;
                self.disk.flush()?;
                self.shared.statistics().flushes += 1;
                Ok(0)
            }
            VIRTIO_BLK_T_GET_ID => {
                to_guest.write(&self.serial).or(Err(Refusal::Invalid))?;
                Ok(self.serial.len())
            }
            _ => Err(Refusal::Unsupported),
        }
    }

    /// Returns its offset in the file.
    fn admit_transfer(&mut self, sector: u64, length: u64) -> Result<i64, Refusal> {
        let offset = self
            .disk
            .locate(sector, length)
            .filter(|_| length <= MAX_REQUEST_SIZE);
        let offset = offset.ok_or(Refusal::Invalid)?;
        self.shared.admit(length).map_err(Refusal::Throttled)?;
        Ok(offset)
    }

    /// Grows with the time spent on the host's disk, where a sync or a failure is a whole turn.
    fn effort(&self) -> u64 {
        let done = self.shared.statistics();
        let syncs = done.flushes + if self.writes_through { done.writes } else { 0 };
        let slow = (syncs + done.host_errors).wrapping_mul(BYTES_PER_TURN);
        (done.read_bytes + done.written_bytes).wrapping_add(slow)
    }
}

impl Device for Block {
    fn id(&self) -> u32 {
        VIRTIO_ID_BLOCK
    }

    fn queue_count(&self) -> usize {
        1
    }

    fn features(&self) -> u64 {
        1 << VIRTIO_RING_F_EVENT_IDX
            | 1 << VIRTIO_BLK_F_SIZE_MAX
            | 1 << VIRTIO_BLK_F_SEG_MAX
            | u64::from(self.server.is_read_only) << VIRTIO_BLK_F_RO
            | u64::from(self.server.offers_flush) << VIRTIO_BLK_F_FLUSH
    }

    fn config_space(&self) -> Vec<u8> {
        let limits = [MAX_SEGMENT_SIZE, MAX_SEGMENTS].map(u32::to_le_bytes);
        [
            &self.server.disk.sectors.to_le_bytes(),
            limits.as_flattened(),
        ]
        .concat()
    }

    fn activate(&mut self, features: u64) -> Result<(), DriverFault> {
        self.server.writes_through =
            self.server.offers_flush && !has_feature(features, VIRTIO_BLK_F_FLUSH);
        Ok(())
    }

    fn process(
        &mut self,
        queues: &mut [Queue],
        memory: &GuestRam,
        _host_ready: bool,
    ) -> Result<Next, DriverFault> {
        let ([queue], server) = (queues, &mut self.server) else {
            return Err(DriverFault);
        };
        let effort_before = server.effort();
        for _ in 0..QUEUE_SIZE {
            let Some(mut request) = self.chain.pop(queue, memory)? else {
                return Ok(Next::Idle);
            };
            let status_byte = request.writable.take_last()?;
            let (status, given) = match server.serve(request.readable, request.writable) {
                Ok(given) => (VIRTIO_BLK_S_OK, given),
                Err(Refusal::Unsupported) => {
                    server.shared.statistics().invalid_requests += 1;
                    (VIRTIO_BLK_S_UNSUPP, 0)
                }
                Err(Refusal::Invalid) => {
                    server.shared.statistics().invalid_requests += 1;
                    (VIRTIO_BLK_S_IOERR, 0)
                }
                Err(Refusal::Host(error)) => {
                    server.shared.count_host_error(error);
                    (VIRTIO_BLK_S_IOERR, 0)
                }
                Err(Refusal::Throttled(until)) => {
                    server.shared.statistics().throttled += 1;
                    queue.go_to_previous_position();
                    return Ok(Next::At(until));
                }
            };
            status_byte.copy_from(&status.to_le_bytes());
            let written = u32::try_from(given + 1).or(Err(DriverFault))?;
            queue.add_used(memory, request.head, written)?;
            if server.effort().wrapping_sub(effort_before) >= BYTES_PER_TURN {
                break;
            }
        }
        Ok(Next::Now)
    }

    fn reset(&mut self) {}

    fn flush(&mut self) -> io::Result<()> {
        if !self.server.is_read_only {
            self.server.disk.flush()?;
        }
        Ok(())
    }

    fn close(&mut self) {
        self.server.shared.close(&mut self.server.disk);
    }
}

#[cfg(test)]
mod tests;
