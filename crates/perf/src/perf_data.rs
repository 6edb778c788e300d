//! The `perf.data` file format.

use std::io::{self, Write};

const MAGIC: &[u8] = b"PERFILE2";
const HEADER_SIZE: usize = 104;
/// The offset and size of an event's IDs. A file with only one event needs none.
const NO_IDS: [u8; 16] = [0; 16];

/// Writes a file for one event, given its `perf_event_attr` and its records.
pub fn write(mut to: impl Write, attributes: &[u8], records: &[&[u8]]) -> io::Result<()> {
    let event_size = attributes.len() + NO_IDS.len();
    let data_size: usize = records.iter().map(|record| record.len()).sum();

    let mut start = Vec::from(MAGIC);
    start.extend(HEADER_SIZE.to_le_bytes());
    start.extend(event_size.to_le_bytes());
    start.extend(section(HEADER_SIZE, event_size));
    start.extend(section(HEADER_SIZE + event_size, data_size));
    // The rest of the header announces optional sections, and there are none.
    start.resize(HEADER_SIZE, 0);
    start.extend(attributes);
    start.extend(NO_IDS);

    to.write_all(&start)?;
    for record in records {
        to.write_all(record)?;
    }
    to.flush()
}

/// Encodes a `perf_file_section`.
fn section(offset: usize, size: usize) -> Vec<u8> {
    [offset, size].map(usize::to_le_bytes).concat()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_header_locates_the_event_and_the_records() {
        let mut file = Vec::new();
        super::write(&mut file, &[1; 8], &[&[2; 8], &[3; 8]]).unwrap();
        let fields = [104_u64, 24, 104, 24, 128, 16]
            .map(u64::to_le_bytes)
            .concat();
        let header = [&b"PERFILE2"[..], &fields, &[0; 48]].concat();
        assert_eq!(
            file,
            [&header[..], &[1; 8], &[0; 16], &[2; 8], &[3; 8]].concat()
        );
    }
}
