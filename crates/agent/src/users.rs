//! Finds the user who runs a program, as a container runtime does.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{fs, io};

use crate::ffi;
use crate::sys::check;

/// A user as the host names it.
#[derive(Clone)]
pub struct UserName {
    /// `USER[:GROUP]`, each a name or a number.
    pub name: String,
    /// The numbers of further groups, between commas. If there are none, `/etc/group` has them.
    pub groups: String,
}

#[derive(Debug, PartialEq)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    groups: Vec<u32>,
    pub home: String,
}

impl UserName {
    pub fn look_up(&self) -> io::Result<User> {
        let read = |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
        self.look_up_in(&read("/etc/passwd"), &read("/etc/group"))
    }

    fn look_up_in(&self, passwd: &str, group_file: &str) -> io::Result<User> {
        let (user, group) = self.name.split_once(':').unwrap_or((&self.name, ""));
        let account = find(passwd, user);
        let field = |index: usize| account.as_ref()?.get(index).copied();
        let uid = number_of(user, passwd).ok_or_else(|| unknown("user", user, "passwd"))?;
        let gid = if group.is_empty() {
            field(3).and_then(|gid| gid.parse().ok()).unwrap_or(0)
        } else {
            number_of(group, group_file).ok_or_else(|| unknown("group", group, "group"))?
        };
        let mut groups = Vec::from_iter(self.groups.split(',').flat_map(str::parse::<u32>));
        if group.is_empty()
            && let Some(name) = field(0)
        {
            groups.extend(groups_with_member(group_file, name));
        }
        let home = field(5).unwrap_or("/").into();
        Ok(User {
            uid,
            gid,
            groups,
            home,
        })
    }
}

impl User {
    /// Has the command's process become this user before it starts the program.
    pub fn apply_to(self, command: &mut Command) {
        let become_user = move || {
            // SAFETY: the pointer and the count describe the vector.
            check(unsafe { ffi::setgroups(self.groups.len(), self.groups.as_ptr()) })?;
            check(ffi::setgid(self.gid))?;
            check(ffi::setuid(self.uid))?;
            Ok(())
        };
        // SAFETY: the closure only makes system calls, which is safe after a fork.
        unsafe { command.pre_exec(become_user) };
    }
}

fn records(file: &str) -> impl Iterator<Item = Vec<&str>> {
    file.lines().map(|line| line.split(':').collect())
}

/// Both files have a name in the first field, and its number in the third.
fn find<'a>(file: &'a str, name_or_number: &str) -> Option<Vec<&'a str>> {
    let index = if name_or_number.parse::<u32>().is_ok() {
        2
    } else {
        0
    };
    records(file).find(|record| record.get(index) == Some(&name_or_number))
}

fn number_of(name_or_number: &str, file: &str) -> Option<u32> {
    let number = name_or_number.parse().ok();
    number.or_else(|| find(file, name_or_number)?.get(2)?.parse().ok())
}

fn groups_with_member(group_file: &str, user: &str) -> impl Iterator<Item = u32> {
    records(group_file).filter_map(move |record| {
        record.get(3)?.split(',').find(|member| *member == user)?;
        record[2].parse().ok()
    })
}

fn unknown(kind: &str, name: &str, file: &str) -> io::Error {
    io::Error::other(format!(
        "the guest's /etc/{file} has no {kind} {name:?}; name another, or give a number"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn look_up(name: &str, groups: &str) -> io::Result<(u32, u32, Vec<u32>, String)> {
        let passwd = "root:x:0:0::/root:/bin/sh\r\nbroken\napp:x:1000:100::/home/app:/bin/sh\n";
        let group_file = "users:x:100:\naudio:x:29:bob,app\r\nvideo:x:44:application\n";
        let name = UserName {
            name: name.into(),
            groups: groups.into(),
        };
        let user = name.look_up_in(passwd, group_file)?;
        Ok((user.uid, user.gid, user.groups, user.home))
    }

    #[test]
    fn names_and_numbers_mean_what_they_do_for_docker() {
        for (name, groups, expected) in [
            ("app", "", (1000, 100, vec![29], "/home/app".into())),
            ("1000", "", (1000, 100, vec![29], "/home/app".into())),
            ("app:video", "", (1000, 44, vec![], "/home/app".into())),
            ("7", "", (7, 0, vec![], "/".into())),
            ("7:8", "9,10", (7, 8, vec![9, 10], "/".into())),
        ] {
            assert_eq!(look_up(name, groups).unwrap(), expected, "{name}");
        }
        for (name, words) in [("bob", "no user \"bob\""), ("app:x", "no group \"x\"")] {
            assert!(look_up(name, "").unwrap_err().to_string().contains(words));
        }
    }
}
