//! NCCL's calls: pointers become references and objects here, and errors and panics become codes.
//!
//! # Safety
//! Every function relies on NCCL's side of the interface. A pointer is valid for its type or null. An object is one
//! that the matching call gave out and that has not been closed. One thread at a time posts and tests on a comm, though
//! another may register memory meanwhile. A buffer is left alone until its request is done, its memory is deregistered
//! or its comm is closed.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{array, ptr, slice};

use crate::abi::GROUP_MAX;
use crate::abi::{CommConfig, HANDLE_MAXSIZE, OPTIONAL_RECV_COMPLETION, Opaque, Out, Status};
use crate::comm::{Comm, Direction, Request};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::handle::Handle;
use crate::listener;
use crate::listener::Listener;
use crate::memory::{self, Memory};
use crate::process::{self, Lease};
use crate::wire::Buffer;

/// Runs one call. NCCL reports only the code, so the cause goes to its log.
pub fn guard(call: impl FnOnce() -> Result<()>) -> Status {
    let report = |error: Error| {
        tracing::error!("{error}");
        error.status
    };
    catch_unwind(AssertUnwindSafe(|| call().map_or_else(report, |()| Status::Success))).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        let message = format!("the plugin panicked: {}; please report this", text.unwrap_or("no message"));
        report(Error::new(Status::InternalError, message))
    })
}

fn null_argument() -> Error {
    Error::new(Status::InvalidArgument, "NCCL passed a null pointer")
}

/// Where a call's result goes.
pub unsafe fn place<'a, T>(pointer: *mut T) -> Result<&'a mut T> {
    // SAFETY: it is valid or null, and NCCL does not use it during the call.
    unsafe { pointer.as_mut() }.ok_or_else(null_argument)
}

/// Hands an object to NCCL; null tells it to call again.
pub fn give<T>(object: Option<T>) -> Opaque {
    object.map_or(ptr::null_mut(), |object| Box::into_raw(Box::new(object)).cast())
}

unsafe fn borrow<'a, T>(object: Opaque) -> Result<&'a T> {
    // SAFETY: it is a live `T` or null.
    unsafe { object.cast::<T>().as_ref() }.ok_or_else(null_argument)
}

unsafe fn list<'a, T>(first: *mut T, count: usize) -> Result<&'a [T]> {
    // SAFETY: `count` items are there.
    (!first.is_null()).then(|| unsafe { slice::from_raw_parts(first, count) }).ok_or_else(null_argument)
}

pub unsafe extern "C" fn close<T>(object: Opaque) -> Status {
    guard(|| {
        // SAFETY: `give` made it from a `T`, and NCCL has finished with it.
        drop((!object.is_null()).then(|| unsafe { Box::from_raw(object.cast::<T>()) }));
        Ok(())
    })
}

pub unsafe extern "C" fn devices(count: *mut c_int) -> Status {
    // SAFETY: see the module.
    guard(|| unsafe { place(count) }.map(|count| *count = process::device_count() as c_int))
}

pub unsafe extern "C" fn get_properties<Props: From<&'static Device>>(dev: c_int, properties: *mut Props) -> Status {
    guard(|| {
        let properties = ptr::NonNull::new(properties).ok_or_else(null_argument)?;
        // SAFETY: it has room for this version's properties, and may be uninitialised.
        unsafe { properties.write(process::device(dev)?.into()) };
        Ok(())
    })
}

pub unsafe extern "C" fn listen(dev: c_int, handle: Opaque, listener: Out) -> Status {
    // SAFETY: the same contract.
    unsafe { listen_in(ptr::null_mut(), dev, handle, listener) }
}

pub unsafe extern "C" fn listen_in(context: Opaque, dev: c_int, handle: Opaque, listener: Out) -> Status {
    guard(|| {
        let lease = Lease::take()?;
        process::device(dev)?;
        // SAFETY: see the module.
        let (handle, listener) = unsafe { (place(handle.cast::<[u8; HANDLE_MAXSIZE]>())?, place(listener)?) };
        let new = Listener::new(lease, context.addr(), dev as usize)?;
        *handle = new.handle().encode()?;
        *listener = give(Some(new));
        Ok(())
    })
}

pub unsafe extern "C" fn connect(dev: c_int, handle: Opaque, comm: Out, _offload: Out) -> Status {
    // SAFETY: the same contract.
    unsafe { connect_in(ptr::null_mut(), dev, None, handle, comm) }
}

pub unsafe fn connect_in(
    context: Opaque,
    dev: c_int,
    config: Option<&CommConfig>,
    handle: Opaque,
    comm: Out,
) -> Status {
    guard(|| {
        // SAFETY: see the module.
        let (handle, comm) = unsafe { (borrow(handle)?, place(comm)?) };
        // NCCL closes whatever is here after an error.
        *comm = ptr::null_mut();
        let (handle, lease) = (Handle::decode(handle)?, Lease::take()?);
        process::device(dev)?;
        config.map_or(Ok(()), |config| lease.set_traffic_class(config.traffic_class))?;
        *comm = give(
            listener::connect(&lease, context.addr(), dev as usize, &handle)?.map(|wire| Comm::sending(wire, lease)),
        );
        Ok(())
    })
}

pub unsafe extern "C" fn accept(listener: Opaque, comm: Out, _offload: Out) -> Status {
    guard(|| {
        // SAFETY: see the module.
        let (listener, comm) = unsafe { (borrow::<Listener>(listener)?, place(comm)?) };
        *comm = ptr::null_mut();
        if let Some(wire) = listener.accept()? {
            *comm = give(Some(Comm::receiving(wire, Lease::take()?)));
        }
        Ok(())
    })
}

pub unsafe extern "C" fn reg_mr(comm: Opaque, data: Opaque, size: usize, kind: c_int, memory: Out) -> Status {
    guard(|| {
        // SAFETY: see the module.
        let (comm, memory) = unsafe { (borrow::<Comm>(comm)?, place(memory)?) };
        // SAFETY: NCCL frees nothing that is registered.
        *memory = give(Some(unsafe { Memory::register(comm.wire(), comm.takes_cuda(), data, size, kind) }?));
        Ok(())
    })
}

pub unsafe extern "C" fn dereg_mr(_comm: Opaque, memory: Opaque) -> Status {
    // SAFETY: the same contract.
    unsafe { close::<Memory>(memory) }
}

unsafe fn buffer(data: Opaque, size: impl TryInto<usize>, memory: Opaque) -> Result<Buffer> {
    let size = size.try_into().map_err(|_| Error::new(Status::InvalidArgument, "NCCL passed a negative size"))?;
    // SAFETY: `memory` is a live registration or null, and the buffer is the request's as the module says.
    unsafe { memory::buffer(memory.cast::<Memory>().as_ref(), data, size) }
}

fn lend(request: Option<&Request>) -> Opaque {
    request.map_or(ptr::null_mut(), |request| ptr::from_ref(request).cast_mut().cast())
}

pub unsafe extern "C" fn isend<Size: TryInto<usize>>(
    comm: Opaque,
    data: Opaque,
    size: Size,
    tag: c_int,
    memory: Opaque,
    request: Out,
) -> Status {
    guard(|| {
        // SAFETY: see the module.
        let (comm, request) = unsafe { (borrow::<Comm>(comm)?, place(request)?) };
        *request = ptr::null_mut();
        // SAFETY: see the module.
        let buffer = unsafe { buffer(data, size, memory) }?;
        *request = lend(comm.post(Direction::Send, [(tag, buffer)], false)?);
        Ok(())
    })
}

/// NCCL offers to do without a lone receive's completion just when the GPU watches the buffer, as in LL and LL128. So any other
/// can be copied at full speed, or written by the NIC. But the offers can be turned off, so one must have been seen.
fn may_be_watched(offer: Opaque, count: c_int) -> bool {
    static MAKES_OFFERS: AtomicBool = AtomicBool::new(false);
    let is_offered = offer.addr() == OPTIONAL_RECV_COMPLETION;
    if is_offered {
        MAKES_OFFERS.store(true, Relaxed);
    }
    is_offered || count > 1 || !MAKES_OFFERS.load(Relaxed)
}

pub unsafe extern "C" fn irecv<Size: TryInto<usize> + Copy>(
    comm: Opaque,
    count: c_int,
    data: Out,
    sizes: *mut Size,
    tags: *mut c_int,
    memories: Out,
    request: Out,
) -> Status {
    guard(|| {
        // SAFETY: see the module.
        let (comm, request) = unsafe { (borrow::<Comm>(comm)?, place(request)?) };
        let may_be_watched = may_be_watched(std::mem::take(request), count);
        let count = usize::try_from(count).ok().filter(|count| (1..=GROUP_MAX).contains(count)).ok_or_else(|| {
            Error::new(Status::InvalidArgument, format!("a receive groups 1 to {GROUP_MAX} buffers, not {count}"))
        })?;
        // SAFETY: each list has `count` items.
        let (data, sizes, tags, memories) =
            unsafe { (list(data, count)?, list(sizes, count)?, list(tags, count)?, list(memories, count).ok()) };
        // Every buffer is checked before any is posted.
        let mut group: [_; GROUP_MAX] = array::from_fn(|_| None);
        for (i, part) in group.iter_mut().enumerate().take(count) {
            let memory = memories.map_or(ptr::null_mut(), |memories| memories[i]);
            // SAFETY: see the module.
            *part = Some((tags[i], unsafe { buffer(data[i], sizes[i], memory) }?));
        }
        *request = lend(comm.post(Direction::Receive, group.into_iter().flatten(), may_be_watched)?);
        Ok(())
    })
}

/// A receive is done only when its bytes are visible to the GPU, so there is never anything to wait for.
pub unsafe extern "C" fn iflush(_: Opaque, _: c_int, _: Out, _: *mut c_int, _: Out, request: Out) -> Status {
    // SAFETY: see the module.
    guard(|| unsafe { place(request) }.map(|request| *request = ptr::null_mut()))
}

pub unsafe extern "C" fn test(request: Opaque, done: *mut c_int, sizes: *mut c_int) -> Status {
    guard(|| {
        // SAFETY: see the module.
        let (request, done) = unsafe { (borrow::<Request>(request)?, place(done)?) };
        *done = 0;
        let report = |i: usize, len: usize| {
            if !sizes.is_null() {
                // SAFETY: NCCL has room for a size for each buffer of the request.
                unsafe { sizes.add(i).write(len.try_into().unwrap_or(c_int::MAX)) };
            }
        };
        *done = request.test(report)?.into();
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_receive_is_taken_for_unwatched_only_once_nccl_has_shown_that_it_would_say() {
        let (offer, none) = (ptr::without_provenance_mut(OPTIONAL_RECV_COMPLETION), ptr::null_mut());
        let calls = [(none, 1), (offer, 1), (none, 1), (none, 2)];
        assert_eq!(calls.map(|(offer, count)| may_be_watched(offer, count)), [true, true, false, true]);
    }

    #[test]
    fn a_panic_becomes_an_error_code() {
        assert_eq!(guard(|| panic!("a fault")), Status::InternalError);
    }
}
