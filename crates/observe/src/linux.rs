//! What is known of Linux: its system calls, and how it starts a program.

use memchr::memmem;
use syscalls::x86_64::Sysno;

use crate::paging::{AddressSpace, PAGE};

/// A first thread's stack lies in the last 16 GiB of user memory, or a little below.
const STACKS: std::ops::Range<u64> = 0x7ffb_0000_0000..0x7fff_ffff_f000;
/// How far above a stack pointer the stack's top is looked for.
const MAX_STACK_PAGES: usize = 512;
const MAX_PATH: usize = 256;
/// A program that starts itself again gives this path, which says nothing.
const OWN_PATH: &str = "/proc/self/exe";
/// How far below the stack's top its first argument is looked for.
const MAX_ARGUMENT_PAGES: u64 = 8;
/// Linux refuses more.
const MAX_VECTORS: u64 = 1024;
/// Linux moves no more in one call.
const MAX_TRANSFER: u64 = 0x7fff_f000;

const ARCH_SET_FS: u64 = 0x1002;
const PR_SET_NAME: u64 = 15;
const CLONE_VM: u64 = 0x100;
const CLONE_THREAD: u64 = 0x1_0000;

/// What a system call means for the tables.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Effect {
    None,
    /// It may make an address space, in the place of one that has ended.
    NewAddressSpace,
    NewThread,
    /// It makes a child that runs in its parent's address space until it starts a program or exits.
    LendAddressSpace,
    SetFsBase(u64),
    /// With the address of the name.
    SetName(u64),
    EndThread,
    EndProcess,
    Read(Transfer),
    Write(Transfer),
    Copy {
        from: Transfer,
        to: Transfer,
    },
}

/// What a call asks for. It may get less.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Transfer {
    pub descriptor: u32,
    /// It is `None` if it is in a page that is not in memory.
    pub bytes: Option<u64>,
}

impl Effect {
    /// Whether a thread may come, go or get other registers by it.
    pub fn changes_threads(self) -> bool {
        matches!(
            self,
            Self::NewAddressSpace
                | Self::NewThread
                | Self::LendAddressSpace
                | Self::SetFsBase(_)
                | Self::EndThread
                | Self::EndProcess
        )
    }
}

/// The numbers of the system calls that cannot be [recorded late](crate::Observer::record_late).
/// They have arguments in memory, or change which processes and threads there are.
pub fn urgent_syscalls() -> impl Iterator<Item = u32> {
    use Sysno::*;
    let reads = [readv, preadv, preadv2, recvmsg];
    let writes = [writev, pwritev, pwritev2, sendmsg];
    let starts = [fork, vfork, clone, clone3, execve, execveat];
    let others = [arch_prctl, prctl, exit, exit_group];
    let all = reads.into_iter().chain(writes).chain(starts).chain(others);
    all.map(|call| call.id().cast_unsigned())
}

/// Linux ignores the upper half of a number or a descriptor.
#[expect(clippy::cast_possible_truncation, reason = "as Linux does")]
pub fn lower_half(register: u64) -> u32 {
    register as u32
}

fn syscall(number: u32) -> Option<Sysno> {
    Sysno::new(number.try_into().ok()?)
}

pub fn name(number: u32) -> Option<&'static str> {
    syscall(number).map(|it| it.name())
}

pub fn effect(space: &AddressSpace<'_>, number: u32, arguments: &[u64; 6]) -> Effect {
    use Sysno::*;
    let [first, second, third, fourth, fifth, _] = *arguments;
    let transfer = |descriptor, bytes: Option<u64>| Transfer {
        descriptor: lower_half(descriptor),
        bytes: bytes.map(|bytes| bytes.min(MAX_TRANSFER)),
    };
    let copy = |from, to, bytes| Effect::Copy {
        from: transfer(from, Some(bytes)),
        to: transfer(to, Some(bytes)),
    };
    let vectors = || vector_bytes(space, second, third);
    let message = || {
        let [_, _, address, count] = space.read_words(second)?;
        vector_bytes(space, address, count)
    };
    let Some(call) = syscall(number) else {
        return Effect::None;
    };
    match call {
        read | pread64 | recvfrom => Effect::Read(transfer(first, Some(third))),
        readv | preadv | preadv2 => Effect::Read(transfer(first, vectors())),
        recvmsg => Effect::Read(transfer(first, message())),
        write | pwrite64 | sendto => Effect::Write(transfer(first, Some(third))),
        writev | pwritev | pwritev2 => Effect::Write(transfer(first, vectors())),
        sendmsg => Effect::Write(transfer(first, message())),
        sendfile => copy(second, first, fourth),
        splice | copy_file_range => copy(first, third, fifth),

        fork | execve | execveat => Effect::NewAddressSpace,
        vfork => Effect::LendAddressSpace,
        clone => effect_of_clone(first),
        clone3 => effect_of_clone(space.read_words(first).map_or(0, |[flags]| flags)),
        arch_prctl if first == ARCH_SET_FS => Effect::SetFsBase(second),
        prctl if first == PR_SET_NAME => Effect::SetName(second),
        exit => Effect::EndThread,
        exit_group => Effect::EndProcess,
        _ => Effect::None,
    }
}

fn effect_of_clone(flags: u64) -> Effect {
    if flags & CLONE_THREAD != 0 {
        Effect::NewThread
    } else if flags & CLONE_VM != 0 {
        Effect::LendAddressSpace
    } else {
        Effect::NewAddressSpace
    }
}

/// The sum of the lengths in an array of `struct iovec`.
fn vector_bytes(space: &AddressSpace<'_>, address: u64, count: u64) -> Option<u64> {
    if count > MAX_VECTORS {
        return Some(0);
    }
    let mut vectors = vec![[[0; 8]; 2]; count.try_into().ok()?];
    space.read(address, vectors.as_flattened_mut().as_flattened_mut())?;
    let lengths = vectors
        .iter()
        .map(|[_, length]| u64::from_le_bytes(*length));
    Some(lengths.fold(0, u64::saturating_add))
}

/// What a process was started as.
#[derive(Debug)]
pub struct Program {
    /// What was given to `execve`.
    pub path: String,
    pub name: String,
}

/// The program of the `execve` from which this address space descends. Linux leaves the path at the
/// very top of the first thread's stack, under a word of zeroes.
///
/// The call itself is no help: it is made in another address space, perhaps before anybody watched.
pub fn program(space: &AddressSpace<'_>, stack_pointer: u64) -> Option<Program> {
    if !STACKS.contains(&stack_pointer) {
        return None;
    }
    let page_ends = (stack_pointer / PAGE + 1..=STACKS.end / PAGE).map(|page| page * PAGE);
    let tops = page_ends.take(MAX_STACK_PAGES);
    let mut tops = tops.filter(|&top| space.translate(top).is_none());
    let (top, path) = tops.find_map(|top| Some((top, path_under(space, top)?)))?;
    let argument = (path == OWN_PATH).then(|| first_argument(space, top));
    let name = argument.flatten().unwrap_or_else(|| path.clone());
    let name = name.rsplit('/').next()?.to_owned();
    Some(Program { path, name })
}

/// The same for a process whose stack pointer is not known.
pub fn program_of_any_thread(space: &AddressSpace<'_>) -> Option<Program> {
    program(space, space.last_page_up_to(STACKS.end - 1)?)
}

/// Below the arguments Linux leaves a gap of random size, and then the platform's name.
fn first_argument(space: &AddressSpace<'_>, top: u64) -> Option<String> {
    const PLATFORM_AND_GAP: &[u8] = b"x86_64\0\0";
    let mut bytes = Vec::new();
    for page in (1..=MAX_ARGUMENT_PAGES).rev() {
        // A page of the gap may never have been touched.
        let mut content = [0; 4096];
        space.read(top - page * PAGE, &mut content);
        bytes.extend(content);
    }
    let gap = memmem::rfind(&bytes, PLATFORM_AND_GAP)? + PLATFORM_AND_GAP.len();
    let argument = bytes[gap..]
        .split(|&byte| byte == 0)
        .find(|it| !it.is_empty())?;
    Some(printable(&argument[..argument.len().min(MAX_PATH)]))
}

fn path_under(space: &AddressSpace<'_>, top: u64) -> Option<String> {
    let mut bytes = [0; MAX_PATH];
    space.read(top - MAX_PATH as u64, &mut bytes)?;
    // The path's own zero, and then the word.
    let text = bytes.strip_suffix(&[0; 9])?;
    let path = text.rsplit(|&byte| byte == 0).next()?;
    if path.is_empty() {
        return None;
    }
    let start = if path.len() == text.len() { "…" } else { "" };
    Some(format!("{start}{}", printable(path)))
}

/// The name that `prctl` has been given. Linux keeps 15 bytes.
pub fn thread_name(space: &AddressSpace<'_>, address: u64) -> Option<String> {
    let mut name = Vec::new();
    for offset in 0..15 {
        let mut byte = [0];
        space.read(address.wrapping_add(offset), &mut byte)?;
        if byte == [0] {
            break;
        }
        name.extend(byte);
    }
    Some(printable(&name))
}

pub fn printable(bytes: &[u8]) -> String {
    let show = |character: char| match character {
        '\'' | '"' => character.to_string(),
        _ => character.escape_debug().to_string(),
    };
    String::from_utf8_lossy(bytes).chars().map(show).collect()
}
