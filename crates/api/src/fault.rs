//! Why a request or a config file is refused.

use std::fmt::{self, Display};

/// Why a request or a config file was rejected. The API returns it as `fault_message`. It is
/// displayed as `key (line N): message`, without the key or the line if they are unknown.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    /// The path to the invalid value, such as `drives[1].path_on_host`. It may be empty.
    pub(crate) key: String,
    pub(crate) line: Option<usize>,
    message: String,
}

impl Fault {
    /// Makes a fault that names no key.
    pub fn new(message: impl Display) -> Self {
        Self {
            key: String::new(),
            line: None,
            message: message.to_string(),
        }
    }

    /// Puts `key` in front of the path to the invalid value. Call it from the innermost key
    /// outwards.
    pub fn at(mut self, key: &str) -> Self {
        self.key = match &*self.key {
            inner if inner.is_empty() || key.is_empty() => format!("{key}{inner}"),
            inner => format!("{key}.{inner}"),
        };
        self
    }

    pub(crate) fn on_line(mut self, line: usize) -> Self {
        self.line = Some(line);
        self
    }
}

impl Display for Fault {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&*self.key, self.line) {
            ("", None) => {}
            ("", Some(line)) => write!(formatter, "line {line}: ")?,
            (key, None) => write!(formatter, "{key}: ")?,
            (key, Some(line)) => write!(formatter, "{key} (line {line}): ")?,
        }
        formatter.write_str(&self.message)
    }
}

impl<E: std::error::Error> From<E> for Fault {
    /// Takes the error's message, and each of its causes that the message does not already quote.
    fn from(error: E) -> Self {
        let mut message = error.to_string();
        for cause in std::iter::successors(error.source(), |cause| cause.source()) {
            let cause = cause.to_string();
            if !message.contains(&cause) {
                message = format!("{message}: {cause}");
            }
        }
        Self::new(message)
    }
}

/// [`Fault::at`] for results.
pub trait At<T> {
    /// Converts an error to a [`Fault`] in the value of `key`.
    fn at(self, key: &str) -> Result<T, Fault>;
}

impl<T, E: Into<Fault>> At<T> for Result<T, E> {
    fn at(self, key: &str) -> Result<T, Fault> {
        self.map_err(|error| error.into().at(key))
    }
}

/// A feature of Firecracker that tallyvm does not support. Its [`Fault`] suggests an alternative.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the messages explain them")]
pub enum Unsupported {
    CpuTemplates,
    FreePageHinting,
    Hotplug,
    Hugetlbfs,
    MemoryHotplug,
    Mmds,
    Pci,
    Pmem,
    SeccompFilter,
    SerialRateLimit,
    Uffd,
    VhostUser,
}

impl From<Unsupported> for Fault {
    fn from(unsupported: Unsupported) -> Self {
        let (feature, remedy) = match unsupported {
            Unsupported::CpuTemplates => {
                ("CPU templates", "the guest gets the host's CPU features")
            }
            Unsupported::FreePageHinting => ("free page hinting", "use free_page_reporting"),
            Unsupported::Hotplug => (
                "device hotplug, which needs PCI",
                "configure devices before InstanceStart",
            ),
            Unsupported::Hugetlbfs => ("huge pages from hugetlbfs", "give \"Transparent\""),
            Unsupported::MemoryHotplug => {
                ("memory hotplug", "boot with more memory and use a balloon")
            }
            Unsupported::Mmds => ("MMDS", "give the guest its metadata by vsock or on a drive"),
            Unsupported::Pci => ("PCI", "leave it out to get the same devices over MMIO"),
            Unsupported::Pmem => ("pmem", "use a drive"),
            Unsupported::SeccompFilter => (
                "custom seccomp filters",
                "use the built-in ones, or --no-seccomp",
            ),
            Unsupported::SerialRateLimit => (
                "a rate limit on the serial port",
                "send its output to a FIFO, and read that at your own pace",
            ),
            Unsupported::Uffd => (
                "userfaultfd",
                "give \"File\", which is also loaded on demand",
            ),
            Unsupported::VhostUser => ("vhost-user drives", "give path_on_host instead"),
        };
        Self::new(format_args!("tallyvm does not support {feature}; {remedy}"))
    }
}
