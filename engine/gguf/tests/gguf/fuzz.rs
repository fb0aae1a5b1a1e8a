#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use brim_gguf::Value;
use fastrand::Rng;

use crate::file::*;

thread_local! {
    static LARGEST_ALLOCATION: Cell<usize> = const { Cell::new(0) };
}

struct Watching;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Watching {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LARGEST_ALLOCATION.set(LARGEST_ALLOCATION.get().max(layout.size()));
        // SAFETY: as above.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Watching = Watching;

fn originals() -> [Vec<u8>; 2] {
    [byte_level("llama-bpe"), sentence_piece()].map(|file| {
        file.with("general.alignment", number(32))
            .with("nested", list([list([text("a")]), list([float(1.0)])]))
            .tensor("first", &[32, 2], 8, 0)
            .tensor("second", &[32], 0, 96)
            .bytes()
    })
}

fn damage(bytes: &mut Vec<u8>, random: &mut Rng) {
    let at = random.usize(..bytes.len() - 8);
    match random.u8(..5) {
        0 => bytes[at] ^= 1 << random.u8(..8),
        1 => bytes[at] = random.u8(..14),
        2 => {
            let any_size = random.u64(..) >> random.u8(..64);
            bytes[at..at + 8].copy_from_slice(&any_size.to_le_bytes());
        }
        3 => bytes.insert(at, random.u8(..)),
        _ => bytes.truncate(at + 9),
    }
}

#[test]
fn a_damaged_header_causes_no_panic_and_no_huge_allocation() {
    let (originals, mut random, mut accepted) = (originals(), Rng::with_seed(1), 0);
    for case in 0..50_000 {
        let mut bytes = originals[case % 2].clone();
        for _ in 0..random.usize(1..4) {
            damage(&mut bytes, &mut random);
        }
        LARGEST_ALLOCATION.set(0);
        accepted += usize::from(parse(&bytes).is_ok());
        // The reader's buffer, or a list with an item for each byte.
        let (largest, most) = (LARGEST_ALLOCATION.get(), size_of::<Value>() * bytes.len());
        assert!(largest <= most.max(64 << 10), "case {case}: {largest}");
    }
    assert!((100..49_000).contains(&accepted), "{accepted}");
}

#[test]
fn a_damaged_tokenizer_is_refused_or_works() {
    let (originals, mut random, mut loaded) = (originals(), Rng::with_seed(2), 0);
    for case in 0..2000 {
        let mut bytes = originals[case % 2].clone();
        damage(&mut bytes, &mut random);
        if parse(&bytes).is_ok()
            && let Ok(tokenizer) = brim_text::Tokenizer::load(saved(&bytes).path())
        {
            let tokens = tokenizer.encode("<s>abc  ab 11111é語", true, 100, "prompt");
            tokenizer.decode(&tokens.unwrap());
            loaded += 1;
        }
    }
    assert!(loaded > 20, "{loaded}");
}
