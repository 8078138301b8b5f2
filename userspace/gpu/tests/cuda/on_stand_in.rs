//! A process loads one driver, so each test here runs this program again, with the stand-in first on its library path.

use std::env;
use std::path::Path;
use std::process::{Command, Output};
use std::thread;

use braid::Region;
use braid_collective::{DataType, ReduceOp};
use braid_gpu::{Gpu, Pipe, collective};

use crate::collectives::{CHUNK, on_ranks};
use crate::loopback::{channel, groups, until};
use crate::on_gpu::holding;

const IS_CHILD: &str = "STAND_IN_CUDA_CHILD";

/// Runs the tests that `filter` names, on a stand-in built with `flags`.
fn run(filter: &str, flags: &[&str], variables: &[(&str, &str)]) -> Output {
    let directory = tempfile::tempdir().unwrap();
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/gpu/stand-in");
    assert!(Command::new(script).arg(directory.path()).args(flags).status().unwrap().success());
    let mut child = Command::new(env::current_exe().unwrap());
    child
        .args([filter, "--nocapture", "--include-ignored"])
        .env("LD_LIBRARY_PATH", directory.path())
        .env(IS_CHILD, "1");
    child.envs(variables.iter().copied()).output().unwrap()
}

/// Returns what the tests printed.
fn assert_passed(output: &Output) -> String {
    let said = String::from_utf8_lossy(&output.stdout).into_owned() + &String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && !said.contains("ok. 0 passed"), "{said}");
    said
}

/// Runs `test` in a child of the calling test.
fn in_child(flags: &[&str], variables: &[(&str, &str)], test: impl FnOnce()) {
    if env::var_os(IS_CHILD).is_some() {
        test();
    } else {
        assert_passed(&run(thread::current().name().unwrap(), flags, variables));
    }
}

fn assert_unavailable(words: &[&str]) {
    for error in [Gpu::count().unwrap_err(), Gpu::open(0).unwrap_err(), Gpu::of_pointer(4096).unwrap_err()] {
        let error = error.to_string();
        assert!(
            error.starts_with("CUDA is not available: ") && words.iter().all(|word| error.contains(word)),
            "{error}"
        );
    }
}

#[test]
fn the_tests_for_a_gpu_keep_the_drivers_rules() {
    assert!(assert_passed(&run("on_gpu::", &[], &[])).contains("device: stand-in 0, not a GPU"));
}

#[test]
fn the_collectives_are_right_with_the_kernel_compiled_for_the_cpu() {
    assert_passed(&run("collectives::", &[], &[]));
}

#[test]
fn enqueued_collectives_need_no_call_to_the_driver_while_the_program_waits() {
    assert_passed(&run("streams::", &[], &[("STAND_IN_CUDA_EXCLUSIVE", "1")]));
}

#[test]
fn without_either_dependency_a_test_fails() {
    for (who, test, fault) in [
        ("1", "follows_the_kernels_before", "read the buffer too soon"),
        ("2", "the_kernels_after", "result was read too soon"),
    ] {
        // Whatever lacks a dependency may still come late by chance.
        let fails =
            |_| String::from_utf8_lossy(&run(test, &[], &[("STAND_IN_CUDA_FORGETS", who)]).stderr).contains(fault);
        assert!((0..5).any(fails), "{test}");
    }
}

#[test]
#[allow(unsafe_code)]
fn a_sum_of_two_ranks_crosses_to_the_host_once_each_way_and_the_gpu_adds_it() {
    in_child(&[], &[], || {
        let (gpu, len) = (Gpu::open(0).unwrap(), 2 * CHUNK);
        on_ranks(2, |_, on| {
            collective::all_reduce(on, &gpu.allocate(len).unwrap(), DataType::F32, ReduceOp::Sum).unwrap()
        });
        // SAFETY: the stand-in has these two counters, and nothing runs on it now.
        let count =
            |name: &str| unsafe { **cudarc::driver::sys::culib().get::<*const u64>(name.as_bytes()).unwrap() } as usize;
        assert_eq!([count("stand_in_crossed"), count("stand_in_computed")], [2 * 2 * len, len]);
    });
}

#[test]
fn a_context_that_dies_fails_every_rank_of_a_collective() {
    in_child(&[], &[("STAND_IN_CUDA_DIES_AFTER", "3")], || {
        let buffers = [0; 2].map(|_| Gpu::open(0).unwrap().allocate(2 * CHUNK).unwrap());
        for error in on_ranks(2, |rank, on| {
            collective::all_reduce(on, &buffers[rank], DataType::F32, ReduceOp::Sum).unwrap_err()
        }) {
            assert!(["CUDA error 719", "GPU is broken"].iter().any(|it| error.to_string().contains(it)), "{error}");
        }
    });
}

#[test]
fn the_committed_kernel_was_made_from_its_source_and_rounds_each_operation() {
    let kernel = Path::new(env!("CARGO_MANIFEST_DIR")).join("kernel");
    let digest = Command::new("sha256sum").arg("commands.c").current_dir(&kernel).output().unwrap().stdout;
    let ptx = std::fs::read_to_string(kernel.join("commands.ptx")).unwrap();
    assert!(digest.len() > 64 && ptx.contains(str::from_utf8(&digest).unwrap()), "run userspace/gpu/kernel/build");
    assert!(["fma.", ".ftz", ".approx", "add.f", "mul.f"].iter().all(|inexact| !ptx.contains(inexact)));
}

#[test]
fn only_a_watched_receive_keeps_flags_behind_their_data() {
    let watched = [("STAND_IN_CUDA_WATCHED", "1")];
    assert_passed(&run("on_gpu::a_watched_buffer", &[], &watched));
    let unwatched = run("on_gpu::what_is_written", &[], &watched);
    assert!(String::from_utf8_lossy(&unwatched.stderr).contains("a flag was copied along with its data"));
}

#[test]
fn without_a_driver_the_error_says_how_to_get_one() {
    // An empty file ends the loader's search, even where a real driver is installed.
    in_child(&["-fsyntax-only"], &[], || {
        let directory = env::var("LD_LIBRARY_PATH").unwrap();
        ["libcuda.so", "libcuda.so.1"]
            .iter()
            .for_each(|name| std::fs::write(Path::new(&directory).join(name), "").unwrap());
        assert_unavailable(&["libcuda.so.1", "install the driver"]);
    });
}

#[test]
fn a_driver_that_lacks_a_function_is_an_error_and_no_panic() {
    in_child(&["-DAN_OLD_DRIVER"], &[], || {
        assert_unavailable(&["cuThreadExchangeStreamCaptureMode", "install version"])
    });
}

#[test]
fn a_driver_with_no_device_says_where_to_look() {
    in_child(&[], &[("STAND_IN_CUDA_INIT", "100")], || assert_unavailable(&["CUDA error 100", "CUDA_VISIBLE_DEVICES"]));
}

#[test]
fn an_error_code_of_a_future_driver_is_reported_by_number() {
    in_child(&[], &[("STAND_IN_CUDA_INIT", "12345")], || assert_unavailable(&["CUDA error 12345 (unknown)"]));
}

#[test]
fn a_context_that_dies_fails_both_ends_of_a_message() {
    in_child(&[], &[("STAND_IN_CUDA_DIES_AFTER", "2")], || {
        let (gpu, groups) = (Gpu::open(0).unwrap(), groups(2));
        let [left, right] = [0, 1].map(|rank| Pipe::new(channel(&groups[rank], 0)));
        holding(&gpu, b"the first copy");
        let requests = [left.send(0, gpu.allocate(9 << 20).unwrap()), right.recv(0, Region::zeroed(9 << 20).unwrap())];
        until(|| requests[0].test() & requests[1].test());
        for error in requests.map(|request| request.wait().unwrap_err().to_string()) {
            assert!(error.contains("CUDA error 719") && error.contains("an earlier kernel may have failed"), "{error}");
        }
    });
}
