//! Loading libibverbs.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_uint};
use std::sync::LazyLock;

use super::abi::*;
use crate::RdmaError;

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)+) => {
        pub struct Library {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)+
            /// Since rdma-core 34.
            pub ibv_reg_dmabuf_mr: Option<unsafe extern "C" fn(Opaque, u64, usize, u64, c_int, c_int) -> *mut ibv_mr>,
            _loaded: libloading::Library,
        }

        fn load() -> Result<Library, libloading::Error> {
            // SAFETY: the library's initialisers have no preconditions. Each signature is the header's, and the pointers
            // live in the same structure as the library, which is never unloaded.
            unsafe {
                let loaded = libloading::Library::new("libibverbs.so.1")?;
                Ok(Library {
                    $($name: *loaded.get(stringify!($name).as_bytes())?,)+
                    ibv_reg_dmabuf_mr: loaded.get(b"ibv_reg_dmabuf_mr").map(|symbol| *symbol).ok(),
                    _loaded: loaded,
                })
            }
        }
    };
}

functions! {
    ibv_fork_init() -> c_int;
    ibv_get_device_list(*mut c_int) -> *mut Opaque;
    ibv_free_device_list(*mut Opaque);
    ibv_get_device_name(Opaque) -> *const c_char;
    ibv_open_device(Opaque) -> Opaque;
    ibv_close_device(Opaque) -> c_int;
    ibv_query_port(Opaque, u8, *mut ibv_port_attr) -> c_int;
    ibv_get_async_event(Opaque, *mut ibv_async_event) -> c_int;
    ibv_ack_async_event(*mut ibv_async_event);
    ibv_alloc_pd(Opaque) -> Opaque;
    ibv_dealloc_pd(Opaque) -> c_int;
    // Since rdma-core 28. Unlike `ibv_reg_mr`, it drops the optional flags that the kernel lacks.
    ibv_reg_mr_iova2(Opaque, Opaque, usize, u64, c_uint) -> *mut ibv_mr;
    ibv_dereg_mr(Opaque) -> c_int;
    ibv_create_comp_channel(Opaque) -> Opaque;
    ibv_destroy_comp_channel(Opaque) -> c_int;
    ibv_create_cq(Opaque, c_int, Opaque, Opaque, c_int) -> Opaque;
    ibv_destroy_cq(Opaque) -> c_int;
    ibv_get_cq_event(Opaque, *mut Opaque, *mut Opaque) -> c_int;
    ibv_ack_cq_events(Opaque, c_uint);
    ibv_create_srq(Opaque, *mut ibv_srq_init_attr) -> Opaque;
    ibv_destroy_srq(Opaque) -> c_int;
    ibv_create_qp(Opaque, *mut ibv_qp_init_attr) -> Opaque;
    ibv_modify_qp(Opaque, *mut ibv_qp_attr, c_int) -> c_int;
    ibv_destroy_qp(Opaque) -> c_int;
    ibv_create_ah(Opaque, *mut ibv_ah_attr) -> Opaque;
    ibv_destroy_ah(Opaque) -> c_int;
    ibv_wc_status_str(u32) -> *const c_char;
}

pub fn library() -> Result<&'static Library, RdmaError> {
    static LIBRARY: LazyLock<Result<Library, String>> = LazyLock::new(|| load().map_err(|cause| cause.to_string()));
    LIBRARY.as_ref().map_err(|cause| RdmaError::Library(format!("cannot load libibverbs ({cause})")))
}
