use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;

use braid::Region;
use braid_gpu::{DeviceRegion, Gpu, Pipe, Pump, Request};

use crate::application::{Application, current_context};
use crate::loopback::{channel, groups, noise, until};

const LENGTHS: [usize; 6] = [1, 127, 4096, 256 << 10, (1 << 20) + 13, 20 << 20];

/// One test at a time, since freeing device memory waits for another test's spinning stream.
pub fn gpu() -> (Gpu, Application, MutexGuard<'static, ()>) {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    (Gpu::open(0).unwrap(), Application::on(0), turn)
}

pub fn holding(gpu: &Gpu, bytes: &[u8]) -> DeviceRegion {
    let region = gpu.allocate(bytes.len()).unwrap();
    region.write(bytes).unwrap();
    region
}

fn finish<const N: usize>(requests: [Request; N]) -> [usize; N] {
    until(|| requests.iter().filter(|request| !request.test()).count() == 0);
    requests.map(|request| request.wait().unwrap().len)
}

#[test]
#[ignore = "needs a GPU"]
fn what_is_written_is_in_device_memory_and_reads_back() {
    let (gpu, application, _turn) = gpu();
    println!("device: {}", Gpu::names().unwrap()[0]);
    for len in LENGTHS {
        let bytes = noise(len as u64, len);
        let region = gpu.allocate(len + 3).unwrap().slice(3..len + 3);
        region.write(&bytes).unwrap();
        assert!(application.read(&region) == bytes && *region.read().unwrap() == *bytes, "{len} bytes are wrong");
    }
    assert!(gpu.allocate(0).unwrap().read().unwrap().is_empty());
}

#[test]
#[ignore = "needs a GPU"]
fn messages_pass_between_device_buffers_in_the_background() {
    let (gpu, application, _turn) = gpu();
    let groups = groups(2);
    let pumps = [0, 1].map(|rank| Pump::start(groups[rank].clone()).unwrap());
    let [left, right] = [0, 1].map(|rank| pumps[rank].pipe(channel(&groups[rank], 0)));
    let messages = LENGTHS.map(|len| noise(len as u64, len));
    let ends = messages.each_ref().map(|bytes| (holding(&gpu, bytes), gpu.allocate(bytes.len() + 100).unwrap()));
    let requests = ends.each_ref().map(|(from, to)| (left.send(0, from.clone()), right.recv(0, to.clone())));
    for (((send, recv), (_, to)), bytes) in requests.into_iter().zip(&ends).zip(&messages).rev() {
        assert_eq!([recv.wait().unwrap().len, send.wait().unwrap().len], [bytes.len(); 2]);
        assert!(application.read(to)[..bytes.len()] == *bytes);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_busy_stream_holds_back_its_own_buffers_and_no_others() {
    let (gpu, application, _turn) = gpu();
    let groups = groups(2);
    let [left, right] = [0, 1].map(|rank| Pipe::new(channel(&groups[rank], 0)));
    let (early, late) = (noise(1, 3 << 20), noise(2, 3 << 20));
    for stream in [&application, &application.on_the_default_stream()] {
        let [source, destination, other] = [0; 3].map(|_| holding(&gpu, &early));
        let spinning = stream.spin();
        let held = [left.send(0, stream.hand_over(&source).unwrap()), right.recv(0, destination.clone())];
        finish([left.send(1, destination.slice(0..1 << 20)), right.recv(1, other.clone())]);
        assert!(held.iter().all(|request| !request.test()));
        source.write(&late).unwrap();
        drop(spinning);
        finish(held);
        assert!(application.read(&destination) == late);
    }
}

/// A line whose flag was in one reading must be whole in the next.
#[test]
#[ignore = "needs a GPU"]
fn a_watched_buffer_never_shows_a_flag_before_its_line() {
    let (gpu, application, _turn) = gpu();
    let groups = groups(2);
    let [left, right] = [0, 1].map(|rank| Pipe::new(channel(&groups[rank], 0)));
    let buffer = gpu.allocate((600 << 10) + 64).unwrap();
    for round in 0..20u8 {
        let send = left.send(0, Region::copy_of(&vec![round; buffer.len()]).unwrap());
        let recv = right.recv_watched(0, buffer.clone(), |_, _| unreachable!("it is for host memory"));
        let mut before = application.read(&buffer);
        until(|| {
            let (done, now) = (send.test() & recv.test(), application.read(&buffer));
            let flagged =
                before.chunks_exact(128).zip(now.chunks_exact(128)).filter(|(line, _)| line[120..].contains(&round));
            // The first round only replaces whatever was there.
            assert!(round == 0 || flagged.into_iter().all(|(_, line)| line[..120] == [round; 120]));
            before = now;
            done
        });
        assert!(before.iter().all(|&byte| byte == round));
        finish([send, recv]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_capturing_stream_is_refused_and_other_copies_leave_the_capture_alone() {
    let (gpu, application, _turn) = gpu();
    let region = holding(&gpu, b"data");
    application.capture(|| {
        assert!(application.hand_over(&region).unwrap_err().to_string().contains("CUDA graph"));
        thread::scope(|scope| scope.spawn(|| assert_eq!(&*region.read().unwrap(), b"data")).join().unwrap());
    });
}

#[test]
#[ignore = "needs a GPU"]
fn memory_names_its_gpu_and_threads_keep_their_own_contexts() {
    let (_, application, _turn) = gpu();
    let last = Gpu::count().unwrap() - 1;
    let region = holding(&Gpu::open(last).unwrap(), b"data");
    assert_eq!(current_context(), application.context);
    let without_a_context = || {
        assert_eq!(Gpu::of_pointer(region.address() + 1).unwrap().ordinal(), last);
        assert_eq!(&*region.read().unwrap(), b"data");
        assert!(current_context().is_null());
    };
    thread::scope(|scope| scope.spawn(without_a_context).join().unwrap());
}

#[test]
#[ignore = "needs a GPU"]
fn impossible_requests_are_errors_and_the_gpu_goes_on() {
    let (gpu, _application, _turn) = gpu();
    let on_the_host = Box::new(0u8);
    for (error, fix) in [
        (Gpu::open(1000).unwrap_err(), "there is no GPU 1000"),
        (gpu.allocate(1 << 44).unwrap_err(), "free some GPU memory"),
        (Gpu::of_pointer(&raw const *on_the_host as u64).unwrap_err(), "allocated device memory"),
    ] {
        assert!(error.to_string().contains(fix), "{error}");
    }
    assert_eq!(&*holding(&gpu, b"data").read().unwrap(), b"data");
}
