//! Guest memory that another process can map too.
//!
//! Most hosts give a memfd no huge pages. Without them a start takes twice the instructions, and a
//! program meets more TLB misses than it would in private memory. So the memory is a file on a tmpfs
//! of our own, which does give them, and which is mounted nowhere.

use std::ffi::{CStr, c_int, c_void};
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::ptr;

use rustix::fs::{MemfdFlags, Mode, OFlags, memfd_create};
use rustix::io::Errno;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsconfig_set_string, fsmount,
    fsopen,
};
use rustix::process::{getegid, geteuid};

use super::backend::Backend;
use super::region::Region;
use crate::sys::signals::Deferred;

const HELPER_STACK: usize = 64 << 10;

/// It starts as zeros.
pub struct Shared;

impl Backend for Shared {
    fn back(&self, region: &mut Region) -> io::Result<()> {
        let file = file_on_own_tmpfs()
            .or_else(|_| in_user_namespace())
            .or_else(|_| memfd_create("guest-memory", MemfdFlags::CLOEXEC))?;
        let file = File::from(file);
        file.set_len(region.size() as u64)?;
        region.share(file)?;
        region.use_huge_pages(true);
        Ok(())
    }
}

/// It needs the right to mount. It allocates nothing.
fn file_on_own_tmpfs() -> Result<OwnedFd, Errno> {
    let context = fsopen(c"tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_set_string(&context, c"huge", c"advise")?;
    // No limit, in place of half the host's memory.
    fsconfig_set_string(&context, c"size", c"0")?;
    fsconfig_create(&context)?;
    let root = fsmount(
        &context,
        FsMountFlags::FSMOUNT_CLOEXEC,
        MountAttrFlags::empty(),
    )?;
    let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
    rustix::fs::openat(&root, c".", flags, Mode::RUSR | Mode::WUSR)
}

/// What the helper process is given, and gives back.
struct Helper {
    uid_map: String,
    gid_map: String,
    file: Result<OwnedFd, Errno>,
}

/// An ordinary user may mount in a user namespace, which only a new process can enter. That helper
/// shares our memory and descriptors, and this thread waits until it has exited.
fn in_user_namespace() -> Result<OwnedFd, Errno> {
    let identity = |id: u32| format!("{id} {id} 1");
    let mut helper = Helper {
        uid_map: identity(geteuid().as_raw()),
        gid_map: identity(getegid().as_raw()),
        file: Err(Errno::PERM),
    };
    let mut stack = vec![0_u128; HELPER_STACK / size_of::<u128>()];
    let top = stack.as_mut_ptr_range().end.cast();
    // With no signal for its exit, the caller's handler for `SIGCHLD` never hears of it.
    let flags = libc::CLONE_VM
        | libc::CLONE_VFORK
        | libc::CLONE_FILES
        | libc::CLONE_NEWUSER
        | libc::CLONE_NEWNS;
    let _deferred = Deferred::new();
    // SAFETY: the stack and `helper` outlive the process, during which this thread is suspended. It
    // runs no signal handler, takes no lock, and touches no other memory.
    unsafe {
        let pid = libc::clone(run_helper, top, flags, (&raw mut helper).cast());
        if pid > 0 {
            libc::waitpid(pid, ptr::null_mut(), libc::__WCLONE);
        }
    }
    helper.file
}

extern "C" fn run_helper(helper: *mut c_void) -> c_int {
    // SAFETY: it is the `Helper` of a thread that is suspended until we exit.
    let helper = unsafe { &mut *helper.cast::<Helper>() };
    helper.file = write(c"/proc/self/uid_map", &helper.uid_map)
        .and_then(|()| write(c"/proc/self/setgroups", "deny"))
        .and_then(|()| write(c"/proc/self/gid_map", &helper.gid_map))
        .and_then(|()| file_on_own_tmpfs());
    0
}

fn write(path: &CStr, text: &str) -> Result<(), Errno> {
    let file = rustix::fs::open(path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
    rustix::io::write(file, text.as_bytes()).map(drop)
}
