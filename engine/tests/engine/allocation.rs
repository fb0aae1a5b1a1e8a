#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use brim_engine::InstructionSet;
use brim_step::*;

use crate::rig::*;

/// By every thread of the process.
static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
/// The bytes of the largest of them.
pub static LARGEST: AtomicUsize = AtomicUsize::new(0);
const ALONE: &str = "BRIM_TEST_RUNS_ALONE";

struct Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        LARGEST.fetch_max(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Other tests allocate, so a test runs again in a process of its own. True in that process.
pub fn runs_alone(test: &str) -> bool {
    let is_alone = std::env::var_os(ALONE).is_some();
    if !is_alone {
        let mut again = std::process::Command::new(std::env::current_exe().unwrap());
        again.args(["--exact", test]);
        let printed = String::from_utf8(again.env(ALONE, "1").output().unwrap().stdout).unwrap();
        assert!(printed.contains(" 1 passed"), "{printed}");
    }
    is_alone
}

#[test]
fn a_step_allocates_nothing() {
    if !runs_alone("allocation::a_step_allocates_nothing") {
        return;
    }
    let three_threads = options(cpu(InstructionSet::widest(), 3));
    let mut engine = brim_engine::load(&folder("bf16-tied"), &three_threads).unwrap();
    let mut step = Step::default();
    step.push(0, &[7; 40], &[0, 1, 2], Some(SCORED));
    step.push(
        0,
        &[9],
        &[3],
        Some(Sampling {
            temperature: 1.0,
            top_k: 30,
            top_p: 0.9,
            ..SCORED
        }),
    );
    let mut result = StepResult::default();
    result.sampled.reserve(2);

    assert!(ALLOCATIONS.load(Relaxed) > 0);
    // The counters' thread allocates too, a few times a second, so one of several runs must have none.
    let allocations_in_many_steps = || {
        let before = ALLOCATIONS.load(Relaxed);
        (0..100).for_each(|_| engine.run(&step, &mut result).unwrap());
        ALLOCATIONS.load(Relaxed) - before
    };
    assert_eq!(
        std::iter::repeat_with(allocations_in_many_steps)
            .take(10)
            .min(),
        Some(0)
    );
}
