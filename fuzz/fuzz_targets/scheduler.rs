//! Any bytes, as the scheduler or an endpoint would read them from the other.
#![cfg_attr(fuzzing, no_main)]

#[cfg(fuzzing)]
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    braid_sched_client::message::exercise(bytes);
});

#[cfg(not(fuzzing))]
fn main() -> Result<(), &'static str> {
    Err("this is a fuzz target; run: cargo +nightly fuzz run scheduler")
}
