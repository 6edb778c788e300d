//! The simulator's counts of instructions by address, summed by function.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

/// Where the simulator leaves its counts, in its directory.
const COUNTS: &str = "profile";

/// Writes the profile of the run in `directory` to `destination`. `host` and `guest` are the
/// kernels' symbol tables.
pub fn save(directory: &Path, host: &Path, guest: &Path, destination: &Path) -> Result<()> {
    let counts = fs::read_to_string(directory.join(COUNTS))
        .context("the command marked nothing to profile; it must call meter::profiled")?;
    let read = |path: &Path| {
        fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
    };
    let host = read(host)?;
    let guest = read(guest)?;
    let profile = by_function(&counts, &host, &guest).context("the simulator's profile is cut")?;
    fs::write(destination, profile)
        .with_context(|| format!("cannot write {}", destination.display()))
}

/// A line for each function, the costliest first. The maps are the kernels' `System.map`.
fn by_function(counts: &str, host_map: &str, guest_map: &str) -> Option<String> {
    let [host, guest] = [host_map, guest_map].map(symbols);
    let mut sums = BTreeMap::<_, u64>::new();
    for line in counts.lines() {
        let (side, address, count) = three_words(line)?;
        let address = u64::from_str_radix(address, 16).ok()?;
        let symbols = if side == "guest" { &guest } else { &host };
        let function = match symbols.range(..=address).next_back() {
            _ if address.cast_signed() >= 0 => "[user mode]",
            // The kernel's last symbol ends it.
            Some((_, name)) if symbols.range(address..).next().is_some() => name,
            _ => "[module]",
        };
        *sums.entry((side, function)).or_default() += count.parse::<u64>().ok()?;
    }
    let mut sums = Vec::from_iter(sums);
    sums.sort_by_key(|(_, count)| Reverse(*count));
    let line = |((side, function), count)| format!("{count:12} {side:5} {function}\n");
    Some(sums.into_iter().map(line).collect())
}

fn symbols(map: &str) -> BTreeMap<u64, &str> {
    let entries = map.lines().filter_map(three_words);
    let symbol = |(address, _, name)| Some((u64::from_str_radix(address, 16).ok()?, name));
    entries.filter_map(symbol).collect()
}

fn three_words(line: &str) -> Option<(&str, &str, &str)> {
    let mut words = line.split_whitespace();
    Some((words.next()?, words.next()?, words.next()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_side_has_its_own_functions() {
        let host = "ffffffff81000000 T first\nffffffff81000010 t second\nffffffff82000000 B _end\n";
        let guest = "ffffffff81000000 T only\nffffffff82000000 B _end\n";
        let counts = "host ffffffff81000000 1\nhost ffffffff8100000f 2\nhost ffffffff81000010 4\n\
            guest ffffffff81000010 8\nguest 401000 16\nhost ffffffffa0000000 32\n";
        let profile = by_function(counts, host, guest).unwrap();
        assert_eq!(
            Vec::from_iter(profile.lines().map(str::trim)),
            [
                "32 host  [module]",
                "16 guest [user mode]",
                "8 guest only",
                "4 host  second",
                "3 host  first"
            ]
        );
    }
}
