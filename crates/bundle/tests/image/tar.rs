//! Writes tar streams entry by entry, including those that no tool would.

#[derive(Clone, Default)]
pub struct Tar(pub Vec<u8>);

impl Tar {
    /// `fields` are further parts of the header, by their offsets.
    pub fn header(mut self, kind: u8, path: &str, size: usize, fields: &[(usize, &[u8])]) -> Self {
        let mut header = [0; 512];
        let size = format!("{size:011o}");
        let usual = [
            (0, path.as_bytes()),
            (100, b"0000644"),
            (124, size.as_bytes()),
            (148, b"        "),
            (156, &[kind]),
            (257, b"ustar\x0000"),
        ];
        for (offset, field) in usual.iter().chain(fields) {
            header[*offset..][..field.len()].copy_from_slice(field);
        }
        let sum: u32 = header.iter().copied().map(u32::from).sum();
        header[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
        self.0.extend(header);
        self
    }

    fn data(mut self, data: &[u8]) -> Self {
        self.0.extend(data);
        self.0.resize(self.0.len().next_multiple_of(512), 0);
        self
    }

    pub fn file(self, path: &str, data: impl AsRef<[u8]>) -> Self {
        let data = data.as_ref();
        self.header(b'0', path, data.len(), &[]).data(data)
    }

    pub fn directory(self, path: &str) -> Self {
        self.header(b'5', path, 0, &[(100, b"0000750")])
    }

    pub fn symlink(self, path: &str, target: &str) -> Self {
        self.header(b'2', path, 0, &[(157, target.as_bytes())])
    }

    pub fn hard_link(self, path: &str, target: &str) -> Self {
        self.header(b'1', path, 0, &[(157, target.as_bytes())])
    }

    /// Records for the next entry.
    pub fn pax(self, records: &[(&str, &[u8])]) -> Self {
        let mut data = Vec::new();
        for (key, value) in records {
            let rest = key.len() + value.len() + 3;
            let length = (rest..).find(|length| rest + length.to_string().len() == *length);
            data.extend(format!("{} {key}=", length.unwrap()).bytes());
            data.extend(*value);
            data.push(b'\n');
        }
        self.header(b'x', "pax", data.len(), &[]).data(&data)
    }
}
