//! The flags for what a program finds around it: files, variables, a user and a terminal.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use clap::Args;
use clap::builder::{OsStringValueParser, TypedValueParser};
use tallyvm::{Command, ConfigBuilder, Share, TerminalSize};

use crate::devices::split_access;

#[derive(Args)]
pub struct Environment {
    /// Let the program see all of the host's files, and keep your environment, user and directory.
    /// Only what it writes in the working directory lasts. Use it for code that you trust
    #[arg(long, requires = "program", conflicts_with = "rootfs")]
    pub host_fs: bool,
    /// Share a host directory with the guest, by default at the same path. Add ,ro to make it
    /// read-only
    #[arg(long, value_name = "DIR[:GUEST_DIR][,ro]", requires = "workload")]
    #[arg(value_parser = OsStringValueParser::new().map(share))]
    share: Vec<Share>,
    /// Set a variable for the program. Without a value, it gets the one that it has here
    #[arg(long, value_name = "NAME[=VALUE]", requires = "workload")]
    #[arg(value_parser = OsStringValueParser::new().try_map(variable))]
    env: Vec<(OsString, Option<OsString>)>,
    /// Run the program as this user of the guest's, given by name or number
    #[arg(long, value_name = "USER[:GROUP]", requires = "workload")]
    user: Option<String>,
    /// The program's working directory in the guest
    #[arg(long, value_name = "DIR", requires = "workload")]
    workdir: Option<PathBuf>,
    /// Give the program a terminal. Ctrl-C then goes to the program, and Ctrl-] to tallyvm
    #[arg(short, long, requires = "workload")]
    pub tty: bool,
}

impl Environment {
    /// Whether the program's working directory is our own, live.
    pub fn keeps_working_directory(&self) -> bool {
        let is_shared = || env::current_dir().is_ok_and(|it| it.parent().is_some());
        self.host_fs && self.workdir.is_none() && is_shared()
    }

    pub fn add_to_config(&self, config: ConfigBuilder) -> ConfigBuilder {
        let shares = self.share.iter().cloned();
        let config = shares.fold(config.host_fs(self.host_fs), ConfigBuilder::share);
        self.workdir
            .iter()
            .fold(config, |config, path| config.working_directory(path))
    }

    pub fn add_to_command(&self, mut command: Command, size: TerminalSize) -> Command {
        if self.tty {
            command = command.terminal(size);
            // Otherwise the guest might lack the description of our own kind of terminal.
            if !self.host_fs {
                command = command.env("TERM", "xterm");
            }
        }
        if let Some(user) = &self.user {
            command = command.user(user);
        }
        for (name, value) in &self.env {
            if let Some(value) = value.clone().or_else(|| env::var_os(name)) {
                command = command.env(name, value);
            }
        }
        command
    }
}

/// Only a colon before a slash starts the guest's path, so that other colons can be in names.
fn share(text: OsString) -> Share {
    let (paths, is_read_only) = split_access(&text);
    let bytes = paths.as_bytes();
    let colon = bytes.windows(2).rposition(|pair| pair == b":/");
    let mut share = Share::new(OsStr::from_bytes(&bytes[..colon.unwrap_or(bytes.len())]));
    share.guest_path = colon.map(|colon| OsStr::from_bytes(&bytes[colon + 1..]).into());
    share.read_only = is_read_only;
    share
}

fn variable(text: OsString) -> Result<(OsString, Option<OsString>), &'static str> {
    let mut parts = text.as_bytes().splitn(2, |&byte| byte == b'=');
    let name = parts.next().filter(|name| !name.is_empty());
    let name = OsStr::from_bytes(name.ok_or("expected a variable's name")?);
    let value = parts.next().map(|value| OsStr::from_bytes(value).into());
    Ok((name.into(), value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_has_a_guest_path_only_after_a_colon_and_a_slash() {
        for (text, directory, guest_path, is_read_only) in [
            ("a", "a", None, false),
            ("12:30,ro", "12:30", None, true),
            ("a,b:/c:d,ro", "a,b", Some("/c:d"), true),
            (".:/", ".", Some("/"), false),
        ] {
            let mut expected = Share::new(directory);
            expected.guest_path = guest_path.map(PathBuf::from);
            expected.read_only = is_read_only;
            assert_eq!(share(text.into()), expected);
        }
    }

    #[test]
    fn a_value_may_be_empty_or_hold_an_equals_sign() {
        for (text, value) in [("A", None), ("A=", Some("")), ("A=b=c", Some("b=c"))] {
            let expected = ("A".into(), value.map(OsString::from));
            assert_eq!(variable(text.into()), Ok(expected));
        }
        variable("=b".into()).unwrap_err();
    }
}
