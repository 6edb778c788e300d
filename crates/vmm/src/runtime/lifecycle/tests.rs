use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;

use super::*;
use crate::runtime::Threads;
use crate::sandbox::Role;

const PATIENCE: Duration = Duration::from_secs(60);

#[test]
fn no_work_is_done_between_a_pause_and_its_resumption() {
    let steps = Arc::new(AtomicU64::new(0));
    let mut threads = Threads::new(false).unwrap();
    let counter = Arc::clone(&steps);
    let worker = move |lifecycle: &Lifecycle| {
        while let Some(_working) = lifecycle.work() {
            counter.fetch_add(1, SeqCst);
            thread::sleep(Duration::from_micros(200));
            counter.fetch_add(1, SeqCst);
        }
        Ok(())
    };
    threads
        .spawn("worker".into(), Role::Console, worker)
        .unwrap();
    for _ in 0..20 {
        assert!(threads.lifecycle.pause(PATIENCE));
        let at_rest = steps.load(SeqCst);
        assert_eq!(at_rest % 2, 0, "paused in the middle of the work");
        thread::sleep(Duration::from_millis(1));
        assert_eq!(steps.load(SeqCst), at_rest);
        threads.lifecycle.resume();
        while steps.load(SeqCst) == at_rest {
            thread::yield_now();
        }
    }
    // Dropping the threads must end a paused machine too.
    assert!(threads.lifecycle.pause(PATIENCE));
}

#[test]
fn a_pause_that_a_stuck_thread_holds_up_is_called_off() {
    let lifecycle = Lifecycle::new().unwrap();
    let _stuck = lifecycle.work();
    assert!(!lifecycle.pause(Duration::from_millis(1)));
    assert!(!lifecycle.is_paused());
}

fn await_phase(lifecycle: &Lifecycle, phase: Phase) {
    while lock(&lifecycle.activity).phase != phase {
        thread::yield_now();
    }
}

#[test]
fn the_last_pause_or_resumption_during_a_snapshot_holds_after_it() {
    let lifecycle = Lifecycle::new().unwrap();
    drop(lifecycle.begin_saving(PATIENCE).unwrap());
    assert!(!lifecycle.is_paused());

    let saving = lifecycle.begin_saving(PATIENCE).unwrap();
    assert!(lifecycle.pause(Duration::ZERO));
    drop(saving);
    assert!(lifecycle.is_paused());

    let saving = lifecycle.begin_saving(PATIENCE).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| lifecycle.resume());
        await_phase(&lifecycle, Phase::Saving { runs_on: true });
        assert!(lifecycle.is_paused());
        drop(saving);
    });
    assert!(!lifecycle.is_paused());
}

#[test]
fn a_pause_that_gives_up_takes_nothing_from_a_patient_one() {
    let lifecycle = Lifecycle::new().unwrap();
    let stuck = lifecycle.work();
    thread::scope(|scope| {
        let patient = scope.spawn(|| lifecycle.pause(PATIENCE));
        while !lifecycle.is_paused() {
            thread::yield_now();
        }
        scope.spawn(|| lifecycle.pause(Duration::ZERO));
        thread::sleep(Duration::from_millis(20));
        assert!(!patient.is_finished(), "paused with a thread at work");
        drop(stuck);
        assert!(patient.join().unwrap());
    });
    assert!(lifecycle.is_paused());
}

#[test]
fn each_snapshot_gets_its_answer_whoever_pauses_and_resumes() {
    let lifecycle = Lifecycle::new().unwrap();
    let (states, answers) = std::sync::mpsc::channel();
    let steps = AtomicU64::new(0);
    let vcpu = || {
        let mut answered = 0;
        let send_state = || states.send(steps.load(SeqCst)).unwrap();
        while let Some(_working) = lifecycle.work_or_answer(&mut answered, send_state) {
            steps.fetch_add(1, SeqCst);
            thread::yield_now();
        }
    };
    let meddler = || {
        while !lifecycle.has_ended() {
            lifecycle.pause(Duration::ZERO);
            lifecycle.resume();
            thread::yield_now();
        }
    };
    thread::scope(|scope| {
        scope.spawn(vcpu);
        scope.spawn(meddler);
        let are_sound = (0..200).all(|_| {
            let saving = lifecycle.begin_saving(PATIENCE).unwrap();
            let at_rest = steps.load(SeqCst);
            saving.request_vcpu_states();
            answers.recv_timeout(PATIENCE) == Ok(at_rest) && steps.load(SeqCst) == at_rest
        });
        lifecycle.end(Ok(Exit::Stopped));
        assert!(are_sound);
    });
}
