//! Any bytes, as staging would read them from a peer: an offer, a request or a reply.
#![cfg_attr(fuzzing, no_main)]

#[cfg(fuzzing)]
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| braid_stage::fuzz(bytes));

#[cfg(not(fuzzing))]
fn main() -> Result<(), &'static str> {
    Err("this is a fuzz target; run: cargo +nightly fuzz run stage")
}
