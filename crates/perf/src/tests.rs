//! Tests of whole profiles, which are put together record by record.

use std::convert::Infallible;

use perf::{PERF_CONTEXT_KERNEL as KERNEL, PERF_CONTEXT_USER as USER};
use perf_event_open_sys::bindings as perf;

use crate::flame_graph::{Processes, Stacks};
use crate::profile::Profile;
use crate::{fuzzing, records};

const PARENT: u64 = 7;
const CHILD: u64 = 8;

fn record(kind: u32, words: &[u64], text: &str, trailer: &[u64]) -> Vec<u8> {
    let mut body = Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes()));
    if !text.is_empty() {
        body.extend(text.bytes());
        body.resize((body.len() + 1).next_multiple_of(8), 0);
    }
    body.extend(trailer.iter().flat_map(|word| word.to_le_bytes()));
    let misc = u64::from(perf::PERF_RECORD_MISC_COMM_EXEC);
    let header = u64::from(kind) | misc << 32 | (8 + body.len() as u64) << 48;
    [&header.to_le_bytes(), &body[..]].concat()
}

fn sample(period: u64, stack: &[u64]) -> Vec<u8> {
    let words = [0, CHILD, 4, period, stack.len() as u64];
    record(perf::PERF_RECORD_SAMPLE, &words, "", stack)
}

fn map(start: u64, size: u64, path: &str) -> Vec<u8> {
    let words = [PARENT, start, size, 0];
    record(perf::PERF_RECORD_MMAP, &words, path, &[PARENT, 2])
}

/// The child's records arrive ahead of what explains them, as another CPU's can.
fn profile_of(name: &str, records: &[Vec<u8>]) -> Profile {
    let mut profile = Profile::new(&[], usize::MAX);
    profile.extend(&records.concat());
    profile.extend(&record(
        perf::PERF_RECORD_COMM,
        &[PARENT],
        name,
        &[PARENT, 1],
    ));
    let fork = [PARENT << 32 | CHILD, 0, 3];
    profile.extend(&record(perf::PERF_RECORD_FORK, &fork, "", &[PARENT, 3]));
    profile
}

fn ordinary_profile(name: &str) -> Profile {
    let function = 0xffff_ffff_8100_0010;
    let stack = [KERNEL, function, function, USER, 0x1000, 0x9000];
    profile_of(
        name,
        &[sample(500, &stack), map(0x1000, 0x1000, "/lib/a.so")],
    )
}

fn stacks(profile: &Profile) -> Stacks {
    let kallsyms = b"ffffffff81000000 T caller\nffffffff81000010 T callee\n";
    profile
        .stacks::<Infallible>(|_| Ok(kallsyms.into()))
        .unwrap()
}

fn lines(profile: &Profile) -> Vec<String> {
    stacks(profile).lines().collect()
}

fn flame_graph(profile: &Profile, title: &str) -> String {
    let mut svg = Vec::new();
    stacks(profile).write_flame_graph(title, &mut svg).unwrap();
    String::from_utf8(svg).unwrap()
}

#[test]
fn a_child_has_its_parents_name_and_files() {
    let profile = ordinary_profile("sh");
    assert_eq!(
        lines(&profile),
        ["sh;[unknown];[a.so];caller_[k];callee_[k] 500"]
    );
    assert!(!flame_graph(&profile, "").contains("Incomplete"));
}

#[test]
fn names_and_titles_stay_text() {
    let svg = flame_graph(&ordinary_profile("<b>;\n&"), "<i>\x01");
    assert!(svg.contains("&lt;b&gt;??&amp; (500 events") && svg.contains("&lt;i&gt;"));
    assert!(!svg.contains("<b>") && !svg.contains("<i>") && !svg.contains('\x01'));
}

#[test]
fn damaged_records_do_no_harm() {
    let mut random = fastrand::Rng::with_seed(7);
    for _ in 0..300 {
        let mut profile = ordinary_profile("sh");
        let place = random.usize(..profile.records.len());
        profile.records[place] = random.u8(..);
        fuzzing::profile(&profile);
    }
}

#[test]
fn an_unknown_record_is_skipped_and_a_damaged_one_is_reported() {
    let good = || sample(1, &[USER, 1]);
    let unknown = profile_of("sh", &[good(), record(50, &[1, 2], "", &[]), good()]);
    assert_eq!((unknown.samples(), unknown.is_truncated()), (2, false));

    let misshapen = record(perf::PERF_RECORD_SAMPLE, &[0], "", &[]);
    let damaged = profile_of("sh", &[good(), misshapen, good()]);
    assert_eq!((damaged.samples(), damaged.is_truncated()), (2, true));

    let mut cut = ordinary_profile("sh");
    cut.extend(&good()[..20]);
    assert_eq!((cut.samples(), cut.is_truncated()), (1, true));
}

#[test]
fn a_mapping_keeps_what_a_later_one_does_not_cover() {
    let old = map(0x1000, 0x4000, "/old");
    for (new, expected) in [
        (map(0x1000, 0x1000, "/new"), "[old];[old];[new]"),
        (map(0x2000, 0x1000, "/new"), "[old];[new];[old]"),
        (map(0x0000, 0x3000, "/new"), "[old];[new];[new]"),
    ] {
        let stack = [USER, 0x1800, 0x2800, 0x4800];
        let profile = profile_of("sh", &[sample(1, &stack), old.clone(), new]);
        assert_eq!(lines(&profile), [format!("sh;{expected} 1")]);

        let mut processes = Processes::default();
        for record in profile.sorted_records() {
            processes.update(&record.kind);
        }
        assert_eq!(processes.locate(8, 0x4800), Some((&b"/old"[..], 0x3800)));
    }
}

#[test]
fn a_users_frame_is_never_the_kernels_whatever_its_address() {
    let stack = [USER, 0x1000, 0xffff_ffff_8100_0011, KERNEL];
    let profile = profile_of("sh", &[sample(1, &stack), map(0x1000, 1, "/a")]);
    assert_eq!(lines(&profile), ["sh;[unknown];[unknown];[a] 1"]);
}

#[test]
fn a_long_period_keeps_its_weight() {
    let profile = profile_of("sh", &[sample(1 << 40, &[])]);
    assert_eq!(lines(&profile), [format!("sh {}", 1_u64 << 40)]);
}

#[test]
fn a_stack_is_whole_up_to_the_kernels_limit_and_marked_there() {
    let deep = |depth| sample(1, &[vec![USER], vec![1; depth]].concat());
    let mut profile = profile_of("sh", &[deep(299), deep(300)]);
    profile.set_max_stack(300);
    let frames = |depth| ";[unknown]".repeat(depth);
    let cut = format!("sh;[truncated]{} 1", frames(300));
    assert_eq!(lines(&profile), [cut, format!("sh{} 1", frames(299))]);
    assert_eq!(profile.cut_stacks(), 1);
}

#[test]
fn losses_and_throttling_reach_the_flame_graph_and_perf() {
    let throttle = record(perf::PERF_RECORD_THROTTLE, &[4, 0, 0], "", &[CHILD, 4]);
    let mut profile = profile_of("sh", &[sample(1, &[]), records::lost(3, 4), throttle]);
    profile.set_lost(10);
    assert_eq!((profile.lost(), profile.throttles()), (10, 1));
    let words = "Incomplete: 10 samples were lost, sampling was throttled";
    assert!(flame_graph(&profile, "").contains(words));

    let mut file = Vec::new();
    profile.write_perf_data(&mut file).unwrap();
    assert!(file.ends_with(&records::lost(7, 4)));
}

#[test]
fn a_file_that_cannot_be_read_gives_the_readers_error() {
    let result = ordinary_profile("sh").stacks(|path| Err(path.to_owned()));
    assert_eq!(result.unwrap_err().as_os_str(), "/proc/kallsyms");
}
