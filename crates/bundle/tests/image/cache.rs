//! The cache under repeated, parallel and interrupted use.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::symlink;
use std::process::Stdio;
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, SystemTime};

use tallyvm_bundle::image::Cache;

use crate::erofs::{read, summary};
use crate::layout::{Layout, noise};
use crate::tar::Tar;
use crate::work::{Work, child_reference};

fn bytes_read_by_this_thread() -> u64 {
    let statistics = fs::read_to_string("/proc/thread-self/io").unwrap();
    statistics
        .split_whitespace()
        .nth(1)
        .unwrap()
        .parse()
        .unwrap()
}

#[test]
fn a_second_get_reads_next_to_nothing() {
    let work = Work::new();
    Layout::new(&work).image(&[noise(1 << 20)]);
    work.sh("tar -cf image.tar -C layout .; gzip -k image.tar");
    for name in ["layout", "image.tar", "image.tar.gz"] {
        let first = work.get(name).unwrap();
        let before = bytes_read_by_this_thread();
        let second = work
            .cache
            .get(work.path(name).as_os_str(), &mut |_| panic!("it is cached"));
        assert!(bytes_read_by_this_thread() - before < 4096);
        assert_eq!(second.unwrap(), first);
    }
    let entries = work.cache.list().unwrap();
    assert_eq!(entries.len(), 1);
    assert_eq!(entries[0].names.len(), 3);
    assert!(entries[0].size > 1 << 20);
}

#[test]
fn a_rewritten_archive_is_read_again() {
    let work = Work::new();
    for name in ["a", "b"] {
        work.sh("rm -rf layout");
        Layout::new(&work).image(&[Tar::default().file(name, "")]);
        work.sh("tar -cf image.tar -C layout .; touch -d @1 image.tar");
        assert_eq!(summary(&work.get("image.tar").unwrap()), format!("{name}="));
    }
    let entries = work.cache.list().unwrap();
    assert_eq!(entries.iter().flat_map(|entry| &entry.names).count(), 1);
}

#[test]
fn of_parallel_runs_one_builds() {
    let work = Work::new();
    let parts = Layout::new(&work).image(&[noise(1 << 20)]);
    work.sh("tar -czf image.tgz -C layout .");
    let start = Barrier::new(8);
    let get = |name| {
        let mut reports = Vec::new();
        start.wait();
        let image = work.cache.get(work.path(name).as_os_str(), &mut |report| {
            reports.push(report)
        });
        assert_eq!(read(&image.unwrap())["noise"].data.len(), 1 << 20);
        reports
    };
    let mut reports: Vec<_> = thread::scope(|scope| {
        let names = ["layout", "image.tgz"].repeat(4).into_iter();
        let threads: Vec<_> = names.map(|name| scope.spawn(move || get(name))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    });
    reports.retain(|reports| !reports.is_empty());
    assert_eq!(reports.len(), 1);
    assert!(reports[0].is_sorted_by_key(|report| report.done));
    let last = reports[0].last().unwrap();
    assert_eq!(last.done, last.total);
    assert_eq!(last.total, parts.layers[0]["size"]);
    assert_eq!(work.leftovers(), 0);
}

#[test]
fn a_killed_run_leaves_the_cache_usable() {
    if let Some(reference) = child_reference() {
        _ = Cache::new("cache").get(reference.as_ref(), &mut |progress| {
            if progress.done > progress.total / 2 {
                println!("halfway");
                // The parent kills this process, or closes the pipe if it fails.
                _ = std::io::stdin().read_line(&mut String::new());
            }
        });
        return;
    }
    let work = Work::new();
    Layout::new(&work).image(&[noise(1 << 20)]);
    let kill_halfway = || {
        let mut child = work.child("./layout");
        let mut child = child
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().ends_with("halfway")));
        work.cache.prune(Duration::ZERO).unwrap();
        assert_eq!(work.leftovers(), 1, "a prune spares work in progress");
        child.kill().unwrap();
        child.wait().unwrap();
        assert_eq!(work.cache.list().unwrap(), []);
    };
    kill_halfway();
    work.cache.prune(Duration::MAX).unwrap();
    assert_eq!(work.leftovers(), 0);
    kill_halfway();
    assert_eq!(
        read(&work.get("layout").unwrap())["noise"].data.len(),
        1 << 20
    );
    assert_eq!(work.leftovers(), 0);
}

#[test]
fn a_full_disk_gives_one_message_and_leaves_the_cache_usable() {
    let work = Work::new();
    let parts = Layout::new(&work).image(&[noise(1 << 20)]);
    let partial = work
        .path("cache/partial")
        .join(&parts.config["digest"].as_str().unwrap()[7..]);
    for file in ["disk.erofs", "settings.json"] {
        // Writes to this device fail as they do on a full disk.
        fs::create_dir_all(&partial).unwrap();
        symlink("/dev/full", partial.join(file)).unwrap();
        work.refuses(work.get("layout"), &["no room for the image in", "prune"]);
    }
    assert!(read(&work.get("layout").unwrap()).contains_key("noise"));
}

#[test]
fn a_prune_removes_what_has_lain_unused() {
    let work = Work::new();
    assert_eq!(work.cache.prune(Duration::ZERO).unwrap(), []);
    assert!(!work.path("cache").exists());
    let day = Duration::from_secs(24 * 60 * 60);
    let images = ["old", "used"].map(|name| {
        Layout::new(&work).image(&[Tar::default().file(name, "")]);
        let image = work.get("layout").unwrap();
        let directory = File::open(image.disk.parent().unwrap()).unwrap();
        directory.set_modified(SystemTime::now() - 2 * day).unwrap();
        image
    });
    let written = || images[1].disk.metadata().unwrap().modified().unwrap();
    let before = written();
    work.get("layout").unwrap();
    assert_eq!(written(), before, "a use leaves the disk as it is");
    fs::write(work.path("cache/ready/notes"), "someone's own").unwrap();

    for (unused_for, image) in [day, Duration::ZERO].into_iter().zip(&images) {
        let removed = work.cache.prune(unused_for).unwrap();
        assert_eq!(removed.len(), 1);
        assert_eq!(removed[0].id, image.id);
        assert!(!image.disk.exists());
    }
    assert_eq!(work.sh("find cache -type f"), "cache/ready/notes\n");
}

#[test]
fn an_image_whose_disk_was_deleted_is_made_again() {
    let work = Work::new();
    Layout::new(&work).image(&[Tar::default().file("a", "")]);
    fs::remove_file(work.get("layout").unwrap().disk).unwrap();
    assert_eq!(summary(&work.get("layout").unwrap()), "a=");
}
