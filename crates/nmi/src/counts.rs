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
    /// Each total, under the name that it has among the vCPU's binary statistics.
    pub fn named_mut(&mut self) -> impl Iterator<Item = (&'static str, &mut u64)> {
        [
            ("nmi_direct_pmis", &mut self.direct_pmis),
            ("nmi_skids", &mut self.skids),
            ("nmi_replays", &mut self.replays),
            ("nmi_demotions", &mut self.demotions),
        ]
        .into_iter()
    }
}
