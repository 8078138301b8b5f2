//! The code that calls the CUDA driver. A test with `on_gpu` in its path needs a GPU; `on_stand_in` runs those tests and more on a stand-in for
//! the driver, which proves nothing about a real one.

mod application;
mod collectives;
mod loopback;
mod on_gpu;
mod on_stand_in;
mod streams;
