//! The seam between the guest's memory and the host's pages behind it.

use std::io;
use std::ops::Range;

use vm_memory::GuestRegionCollection;

use super::region::Region;
use crate::error::{Context, Result};

/// All of a guest's memory. Its clones are the same memory, and keep it mapped.
pub type GuestRam = GuestRegionCollection<Region>;

/// A kind of host memory. Devices and vCPUs do not know which kind they use.
pub trait Backend {
    /// Puts its pages behind a new region, which until then is private memory full of zeros.
    fn back(&self, region: &mut Region) -> io::Result<()>;
}

/// Private memory that starts as zeros.
pub struct Anonymous;

impl Backend for Anonymous {
    fn back(&self, region: &mut Region) -> io::Result<()> {
        // Most of a boot is page faults.
        region.use_huge_pages(true);
        Ok(())
    }
}

/// Makes a memory with a region for each range of the guest's physical addresses.
pub fn map(
    ranges: impl IntoIterator<Item = Range<u64>>,
    backend: &dyn Backend,
    tracks_dirty_pages: bool,
) -> Result<GuestRam> {
    const MAP: &str = "map the guest's memory";
    let mut regions = Vec::new();
    let mut file_offset = 0;
    for range in ranges {
        let mut region = Region::new(&range, file_offset, tracks_dirty_pages).context(MAP)?;
        backend.back(&mut region).context(MAP)?;
        regions.push(region);
        file_offset += range.end - range.start;
    }
    GuestRam::from_regions(regions)
        .map_err(io::Error::other)
        .context(MAP)
}
