//! The plugin's types against NVIDIA's: every field's name, offset, size and type, and every function's arguments.
//!
//! gdb reads NVIDIA's side from debug information: the library's own, or that of a file which includes the header.

use std::any::type_name;
use std::fs;
use std::mem::offset_of;
use std::path::Path;
use std::process::Command;

use xtask::process::output_of;

use crate::abi::*;
use crate::nvidia;

#[derive(Debug, PartialEq)]
struct Field {
    /// In lower case, with no underscores.
    name: String,
    offset: usize,
    size: usize,
    /// How its value, or each of a function's arguments, is passed. Empty for what the plugin leaves null.
    kinds: Vec<&'static str>,
}

struct Layout {
    c_name: &'static str,
    size: usize,
    fields: Vec<Field>,
}

/// Pointers are alike, except those to the two widths of size.
fn kind(name: &str) -> &'static str {
    match name.trim() {
        "i32" | "int" | "ncclNetDeviceType" => "32 bits",
        "u64" | "usize" | "uint64_t" | "size_t" => "64 bits",
        "i16" | "int16_t" => "16 bits",
        "f32" | "float" => "float",
        "*mut i32" | "int *" => "pointer to 32 bits",
        "*mut usize" | "size_t *" => "pointer to 64 bits",
        "ncclDebugLogger_t" | "ncclProfilerCallback_t" => "pointer",
        name if name.contains(['*', '&']) => "pointer",
        name if name.contains("VDeviceProps") => "devices",
        name if name.starts_with("[i32;") || name == "int[]" => "list of 32 bits",
        name => panic!("{name} is a new kind of type"),
    }
}

fn plain(name: &str) -> String {
    name.rsplit('.').next().unwrap().trim().replace('_', "").to_lowercase()
}

fn rust_field<T, F>(name: &str, offset: usize, _: fn(&T) -> &F) -> Field {
    let text = type_name::<F>().replace(type_name::<Option<Logger>>(), "*logger");
    let kinds = match text.split_once("fn(") {
        _ if text == type_name::<Absent>() => Vec::new(),
        Some((_, arguments)) => {
            let arguments = arguments.strip_suffix(&format!(") -> {}", type_name::<Status>())).unwrap();
            // The only argument with parameters is the last, and they have commas of their own.
            arguments.split('<').next().unwrap().split(',').map(kind).collect()
        }
        None => vec![kind(&text)],
    };
    Field { name: plain(name), offset, size: size_of::<F>(), kinds }
}

macro_rules! layout {
    ($c_name:literal, $type:ty: $($($path:ident).+),+) => {
        Layout {
            c_name: $c_name,
            size: size_of::<$type>(),
            fields: vec![$(
                rust_field(stringify!($($path).+), offset_of!($type, $($path).+), |whole: &$type| &whole.$($path).+)
            ),+],
        }
    };
}

macro_rules! net {
    ($c_name:literal, $type:ty $(, $tail:ident)*) => {
        layout!($c_name, $type: name, init, devices, get_properties, listen, connect, accept, reg_mr, reg_mr_dma_buf,
            dereg_mr, isend, irecv, iflush, test, close_send, close_recv, close_listen, get_device_mr, irecv_consumed
            $(, tail.$tail)*)
    };
}

macro_rules! properties {
    ($c_name:literal, $type:ty $(, $tail:ident)*) => {
        layout!($c_name, $type: name, pci_path, guid, ptr_support, reg_is_global, force_flush, speed, port, latency,
            max_comms, max_recvs, net_device_type, net_device_version, v_props, max_p2p_bytes, max_coll_bytes
            $(, tail.$tail)*)
    };
}

fn version_8() -> Vec<Layout> {
    vec![
        net!("ncclNet_v8_t", NetV8),
        layout!("ncclNetProperties_v8_t", PropertiesV8: name, pci_path, guid, ptr_support, reg_is_global, speed, port,
            latency, max_comms, max_recvs, net_device_type, net_device_version),
    ]
}

fn later_versions() -> Vec<Layout> {
    vec![
        net!("ncclNet_v9_t", NetV9, make_v_device),
        net!("ncclNet_v10_t", NetV10, make_v_device),
        net!("ncclNet_v11_t", NetV11, make_v_device, finalize, set_net_attr),
        net!("ncclNet_v12_t", NetV12, make_v_device, finalize, set_net_attr),
        properties!("ncclNetProperties_v9_t", PropertiesV9),
        properties!("ncclNetProperties_v10_t", PropertiesV10),
        properties!("ncclNetProperties_v11_t", PropertiesV11, max_multi_request_size),
        properties!("ncclNetProperties_v12_t", PropertiesV12, max_multi_request_size, rail_id, plane_id),
        layout!("ncclNetVDeviceProps_v9_t", VDeviceProps<4>: ndevs, devs),
        layout!("ncclNetVDeviceProps_v10_t", VDeviceProps<4>: ndevs, devs),
        layout!("ncclNetVDeviceProps_v11_t", VDeviceProps<4>: ndevs, devs),
        layout!("ncclNetVDeviceProps_v12_t", VDeviceProps<8>: ndevs, devs),
        layout!("ncclNetCommConfig_v10_t", CommConfig: traffic_class),
        layout!("ncclNetCommConfig_v11_t", CommConfig: traffic_class),
        layout!("ncclNetCommConfig_v12_t", CommConfig: traffic_class),
    ]
}

/// Reads a line of `ptype /o`, such as `/*  16  |  8 */  ncclResult_t (*devices)(int *);`.
fn c_field(line: &str) -> Option<Field> {
    let (place, declaration) = line.strip_prefix("/*")?.strip_suffix(';')?.split_once("*/")?;
    let (offset, size) = place.split_once('|')?;
    let (name, kinds) = if let Some(function) = declaration.trim().strip_prefix("ncclResult_t (*") {
        let (name, arguments) = function.strip_suffix(')')?.split_once(")(")?;
        (name, arguments.split(',').map(kind).collect())
    } else {
        let (type_, name) = declaration.split_at(declaration.rfind([' ', '*'])? + 1);
        match name.split_once('[') {
            Some((name, _)) => (name, vec![kind(&format!("{}[]", type_.trim()))]),
            None => (name, vec![kind(type_)]),
        }
    };
    Some(Field { name: plain(name), offset: offset.trim().parse().ok()?, size: size.trim().parse().ok()?, kinds })
}

/// What each command printed.
fn ask_gdb(file: &Path, commands: impl Iterator<Item = String>) -> Vec<String> {
    let mut gdb = Command::new("gdb");
    gdb.args(["-nx", "-batch", "-iex", "set debuginfod enabled off"]).arg(file);
    commands.for_each(|command| _ = gdb.args(["-ex", &command, "-ex", "echo @"]));
    output_of(&mut gdb, "").unwrap().split_terminator('@').map(String::from).collect()
}

fn assert_layouts(file: &Path, layouts: Vec<Layout>) {
    let answers = ask_gdb(file, layouts.iter().map(|layout| format!("ptype /o {}", layout.c_name)));
    assert_eq!(answers.len(), layouts.len());
    for (Layout { c_name, size, fields }, answer) in layouts.into_iter().zip(answers) {
        let mut theirs: Vec<Field> = answer.lines().filter_map(c_field).collect();
        theirs.iter_mut().zip(&fields).filter(|(_, ours)| ours.kinds.is_empty()).for_each(|(it, _)| it.kinds.clear());
        assert_eq!(fields, theirs, "{c_name}:\n{answer}");
        let total = answer.split_once("total size (bytes):").and_then(|(_, rest)| rest.split_whitespace().next());
        assert_eq!(total, Some(&*size.to_string()), "{c_name}");
    }
}

#[test]
#[ignore = "needs gdb and NVIDIA's wheel"]
fn every_version_matches_the_types_in_nvidias_library() {
    let library = nvidia::library(nvidia::WITH_DEBUG_INFO);
    assert_layouts(&library, version_8().into_iter().chain(later_versions()).collect());

    let constants = [
        ("ncclSuccess", Status::Success as u64),
        ("ncclUnhandledCudaError", Status::UnhandledCudaError as u64),
        ("ncclSystemError", Status::SystemError as u64),
        ("ncclInternalError", Status::InternalError as u64),
        ("ncclInvalidArgument", Status::InvalidArgument as u64),
        ("ncclInvalidUsage", Status::InvalidUsage as u64),
        ("ncclRemoteError", Status::RemoteError as u64),
        ("sizeof(ncclResult_t)", size_of::<Status>() as u64),
        ("NCCL_LOG_WARN", LOG_WARN as u64),
        ("NCCL_LOG_INFO", LOG_INFO as u64),
        ("NCCL_INIT", SUBSYSTEM_INIT),
        ("NCCL_NET", SUBSYSTEM_NET),
        ("NCCL_NET_DEVICE_HOST", 0),
    ];
    let values = ask_gdb(&library, constants.iter().map(|(name, _)| format!("output (int) {name}")));
    assert_eq!(values, constants.map(|(_, value)| value.to_string()), "{constants:?}");
}

#[test]
#[ignore = "needs gdb and NVIDIA's wheel"]
fn version_8_matches_nvidias_header() {
    let (old, new) = (nvidia::wheel(nvidia::OLDEST), nvidia::wheel(nvidia::WITH_DEBUG_INFO));
    let scratch = tempfile::tempdir().unwrap();
    let source = format!(
        "#include <nccl_net.h>
         ncclNet_v8_t net;
         _Static_assert(NCCL_NET_HANDLE_MAXSIZE == {HANDLE_MAXSIZE} && NCCL_NET_MAX_REQUESTS == {MAX_REQUESTS}, \"\");
         _Static_assert(NCCL_PTR_HOST == {PTR_HOST} && NCCL_PTR_CUDA == {PTR_CUDA}, \"\");"
    );
    // The header includes others that are in no wheel, for types that are only ever pointers here.
    for (name, text) in [
        ("check.c", source.as_str()),
        ("cuda_runtime.h", "#include <stddef.h>\ntypedef void *cudaStream_t;"),
        ("cuda_fp16.h", ""),
        ("nccl_common.h", "typedef void (*ncclDebugLogger_t)(void);"),
    ] {
        fs::write(scratch.path().join(name), text).unwrap();
    }
    let mut cc = Command::new("cc");
    cc.current_dir(&scratch).args(["-g", "-c", "check.c", "-I."]).arg("-I").arg(old.join("include"));
    output_of(cc.arg("-idirafter").arg(new.join("include/nccl_device")), "").unwrap();
    assert_layouts(&scratch.path().join("check.o"), version_8());
}
