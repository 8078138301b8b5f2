//! A process loads one driver, so each test here runs this program again, with the stand-in first on its library path.

use std::env;
use std::path::Path;
use std::process::{Command, Output};
use std::thread;

use braid::Region;
use braid_gpu::{Gpu, Pipe};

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
