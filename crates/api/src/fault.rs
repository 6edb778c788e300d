//! Why a request or a config file is refused.

use std::fmt::{self, Display};

/// A refusal. It is shown as `key (line N): message`, with those parts that are known.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    /// The way to the value at fault, such as `drives[1].path_on_host`, or nothing.
    pub(crate) key: String,
    pub(crate) line: Option<usize>,
    message: String,
}

impl Fault {
    /// A fault of no key in particular.
    pub fn new(message: impl Display) -> Self {
        Self {
            key: String::new(),
            line: None,
            message: message.to_string(),
        }
    }

    /// Says that the value at fault is that of `key`, or lies within it.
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
    fn from(error: E) -> Self {
        match error.source() {
            Some(source) => Self::new(format_args!("{error}: {}", Self::from(source))),
            None => Self::new(error),
        }
    }
}

/// [`Fault::at`] for results.
pub trait At<T> {
    /// Blames a failure on `key`.
    fn at(self, key: &str) -> Result<T, Fault>;
}

impl<T, E: Into<Fault>> At<T> for Result<T, E> {
    fn at(self, key: &str) -> Result<T, Fault> {
        self.map_err(|error| error.into().at(key))
    }
}

/// What Firecracker has and tallyvm does not.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the messages explain them")]
pub enum Lack {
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

impl From<Lack> for Fault {
    fn from(lack: Lack) -> Self {
        let (feature, remedy) = match lack {
            Lack::CpuTemplates => ("CPU templates", "the guest gets the host's CPU features"),
            Lack::FreePageHinting => ("free page hinting", "use free_page_reporting"),
            Lack::Hotplug => (
                "device hotplug, which needs PCI",
                "configure devices before InstanceStart",
            ),
            Lack::Hugetlbfs => ("huge pages from hugetlbfs", "give \"Transparent\""),
            Lack::MemoryHotplug => ("memory hotplug", "boot with more memory and use a balloon"),
            Lack::Mmds => ("MMDS", "give the guest its metadata by vsock or on a drive"),
            Lack::Pci => ("PCI", "leave it out to get the same devices over MMIO"),
            Lack::Pmem => ("pmem", "use a drive"),
            Lack::SeccompFilter => (
                "custom seccomp filters",
                "use the built-in ones, or --no-seccomp",
            ),
            Lack::SerialRateLimit => (
                "a rate limit on the serial port",
                "send its output to a FIFO, and read that at your own pace",
            ),
            Lack::Uffd => (
                "userfaultfd",
                "give \"File\", which is also loaded on demand",
            ),
            Lack::VhostUser => ("vhost-user drives", "give path_on_host instead"),
        };
        Self::new(format_args!("tallyvm does not support {feature}; {remedy}"))
    }
}
