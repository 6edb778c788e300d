//! Loading a snapshot, which each monitor has taken of the same guest.

use anyhow::Result;
use tallyvm_guest_tests::pmu::meter::Reading;

use super::api::{connect, request, urgently};
use super::guest::{self, Network};
use super::table::Figure;
use super::vmm::Vmm;

const FILES: &str = r#"{"snapshot_path": "state", "mem_file_path": "memory"}"#;

pub fn measure(vmm: &Vmm, network: &Network) -> Result<Vec<Figure>> {
    let (original, guest) = guest::boot_with_defaults(vmm, network)?;
    request(connect()?, "PATCH /vm", r#"{"state": "Paused"}"#)?;
    request(connect()?, "PUT /snapshot/create", FILES)?;
    drop(original);

    urgently(|| {
        let (_clone, start) = vmm.start(&[])?;
        // So that none of the start is left.
        request(connect()?, "GET /", "")?;
        let socket = connect()?;
        let asked = Reading::now();
        let loaded = request(socket, "PUT /snapshot/load", FILES)?;

        // It counts only if the clone works.
        request(connect()?, "PATCH /vm", r#"{"state": "Resumed"}"#)?;
        network.resume(guest)?;
        network.next_report()?;
        Ok(vec![
            Figure::instructions("loading a snapshot", loaded - asked),
            Figure::instructions("start to a loaded snapshot", loaded - start),
        ])
    })
}
