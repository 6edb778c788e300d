//! The size of a program's terminal.

/// The size of a command's [terminal](crate::Command::terminal), in characters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TerminalSize {
    /// Its height.
    pub rows: u16,
    /// Its width.
    pub columns: u16,
}

impl Default for TerminalSize {
    /// 24 rows of 80 columns.
    fn default() -> Self {
        Self {
            rows: 24,
            columns: 80,
        }
    }
}

impl TerminalSize {
    /// The payload of its frame.
    pub(super) fn to_bytes(self) -> [u8; 4] {
        (u32::from(self.columns) << 16 | u32::from(self.rows)).to_le_bytes()
    }
}
