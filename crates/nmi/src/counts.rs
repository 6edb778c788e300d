//! What KVM counts about NMI passthrough.

/// One vCPU's totals since it was created. All stay 0 in a VM without NMI passthrough.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// PMIs that reached the guest without an exit.
    pub direct_pmis: u64,
    /// The guest's PMIs that landed in the host after an exit, and were given back.
    pub skids: u64,
    /// The host's NMIs that KVM replayed, because the guest took them or would have.
    pub replays: u64,
    /// Times that the guest kept NMIs blocked for so long that KVM made them exit again.
    pub demotions: u64,
}

impl Counts {
    /// Gathers the totals with `read`, which gives one of a vCPU's binary statistics by KVM's
    /// name for it.
    pub fn from_statistics<E>(mut read: impl FnMut(&str) -> Result<u64, E>) -> Result<Self, E> {
        Ok(Self {
            direct_pmis: read("nmi_direct_pmis")?,
            skids: read("nmi_skids")?,
            replays: read("nmi_replays")?,
            demotions: read("nmi_demotions")?,
        })
    }
}
