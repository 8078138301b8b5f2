//! Any bytes, as a control connection would read them from its socket, and the rendezvous from that.
#![cfg_attr(fuzzing, no_main)]

#[cfg(fuzzing)]
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    braid_control::exercise(bytes);
    braid_rendezvous::exercise(bytes);
});

#[cfg(not(fuzzing))]
fn main() -> Result<(), &'static str> {
    Err("this is a fuzz target; run: cargo +nightly fuzz run rendezvous")
}
