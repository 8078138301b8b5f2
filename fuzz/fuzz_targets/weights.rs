//! Any bytes, as a subscriber or a compressed collective would read them: a manifest, a delta or coded planes.
#![cfg_attr(fuzzing, no_main)]

#[cfg(fuzzing)]
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| braid_weights::fuzz(bytes));

#[cfg(not(fuzzing))]
fn main() -> Result<(), &'static str> {
    Err("this is a fuzz target; run: cargo +nightly fuzz run weights")
}
