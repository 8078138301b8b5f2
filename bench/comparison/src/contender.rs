//! Who takes part, in which variants, and the command that each runs.

use std::env;

use crate::flags::{Condition, Contender, Flags, Op, name};

use crate::job::Job;
use crate::kit::Kit;
use crate::plan::{Case, Kind};

/// A raw stream's iteration covers this much, whatever its size.
pub const RAW_WINDOW: u64 = 8 << 20;
/// A chunk of balanced TCP: on a cable, enough to hide the system calls; on the fabric, 13 ms of the slow spine.
const FAST_CHUNK_KIB: u32 = 256;
const SLOW_CHUNK_KIB: u32 = 16;
/// Keeps glibc from giving temporary buffers back to the kernel, to be faulted in again by the next call.
const KEEP_MEMORY: [(&str, &str); 2] = [("MALLOC_MMAP_MAX_", "0"), ("MALLOC_TRIM_THRESHOLD_", "17179869184")];

/// One way to set a contender up.
#[derive(Clone, Default, PartialEq)]
pub struct Variant {
    pub name: String,
    arguments: String,
    /// Torch has threads, which wait for each other if they are held to one core. So none of its backends is pinned,
    /// unless its variant says so.
    pins_torch: bool,
}

fn variant(name: &str, arguments: &str) -> Variant {
    Variant { name: name.into(), arguments: arguments.into(), pins_torch: false }
}

pub fn is_braid(contender: Contender) -> bool {
    use Contender::*;
    matches!(
        contender,
        BraidAuto | BraidAttached | BraidXdp | BraidZeroCopy | BraidUdp | BraidTcp | BraidRdma | BraidTorch
    )
}

pub fn is_peer(contender: Contender) -> bool {
    matches!(contender, Contender::Tcp | Contender::Mpi | Contender::Gloo | Contender::Nccl)
}

pub fn uses_torch(contender: Contender) -> bool {
    matches!(contender, Contender::BraidTorch | Contender::Gloo | Contender::Nccl)
}

/// Whether the operation means anything to it on such a network.
pub fn takes_part(contender: Contender, op: Op, kind: Kind) -> bool {
    let is_fabric = matches!(kind, Kind::Fabric(_));
    match contender {
        _ if kind == Kind::Cloud && op == Op::Stream => matches!(contender, Contender::BraidAuto | Contender::Tcp),
        _ if op.trains() || kind == Kind::Cloud => uses_torch(contender),
        Contender::RawXdp | Contender::RawUdp => !is_fabric && matches!(op, Op::Pingpong | Op::Stream),
        Contender::BraidZeroCopy | Contender::BraidRdma => kind == Kind::Hosts,
        Contender::BraidAttached => !is_fabric,
        Contender::Memcpy => !is_fabric && op == Op::Stream,
        Contender::Mpi => op != Op::Stream,
        _ => !uses_torch(contender) || matches!(op, Op::Allreduce | Op::Alltoall),
    }
}

/// What runs only when asked for. A peer that keeps a flow on the slow spine needs five seconds an iteration, and four
/// ranks of torch need ten to start on two cores.
pub fn is_too_slow(contender: Contender, op: Op, kind: Kind, flags: &Flags) -> bool {
    let is_slow = match kind {
        Kind::Fabric(Condition::Slow) => uses_torch(contender) || contender == Contender::Mpi,
        Kind::Fabric(_) => uses_torch(contender) && !op.trains(),
        _ => false,
    };
    is_slow && !flags.thorough && !flags.only.contains(&contender)
}

/// Roughly what an iteration costs besides its bytes, barriers included, in microseconds.
pub fn overhead_us(contender: Contender, op: Op) -> f64 {
    match op {
        Op::Pingpong => 20.0,
        Op::Stream => 2.0,
        _ if uses_torch(contender) => 700.0,
        _ => 60.0,
    }
}

/// The likeliest winner comes first, since it sets how long the others' trials may take.
pub fn variants(contender: Contender, op: Op, kind: Kind, pinned: bool, flags: &Flags) -> Vec<Variant> {
    match contender {
        Contender::Tcp => tcp_variants(op, kind, flags.thorough),
        Contender::Mpi => mpi_variants(op, kind),
        Contender::Gloo if pinned && flags.thorough => {
            vec![variant("unpinned", ""), Variant { pins_torch: true, ..variant("pinned", "") }]
        }
        _ if pinned && uses_torch(contender) => vec![variant("unpinned", "")],
        _ => vec![Variant::default()],
    }
}

fn tcp_variants(op: Op, kind: Kind, thorough: bool) -> Vec<Variant> {
    let is_fabric = matches!(kind, Kind::Fabric(_) | Kind::Cloud);
    let mut variants = Vec::new();
    let counts = if is_fabric { [16, 8, 4, 2, 1] } else { [1, 2, 4, 8, 16] };
    for (sockets, balanced) in counts.into_iter().flat_map(|sockets| [(sockets, true), (sockets, false)]) {
        for (congestion, busy) in [("cubic", true), ("cubic", false), ("bbr", true), ("bbr", false)] {
            let is_likely = match (op, sockets) {
                (Op::Pingpong, _) => sockets == 1,
                _ if kind == Kind::Cloud => sockets == 16 && balanced && congestion == "bbr" && !busy,
                // Fewer flows collide less, and may miss a bad spine altogether.
                (_, 2..=8) if is_fabric => balanced && congestion == "cubic" && !busy,
                // Even stripes go at the slow spine's pace, and forwarding needs the cores that busy polling would take.
                _ if kind == Kind::Fabric(Condition::Slow) => sockets == 16 && balanced && !busy,
                _ if is_fabric => sockets == 16 && !busy,
                (_, 1) => true,
                _ => matches!(sockets, 4 | 16) && congestion == "cubic" && (busy || !balanced),
            };
            if (sockets == 1 && balanced) || !(is_likely || thorough) {
                continue;
            }
            let chunk = if is_fabric { SLOW_CHUNK_KIB } else { FAST_CHUNK_KIB };
            let (spread, balance) = match (sockets, balanced) {
                (1, _) => ("1 socket".into(), String::new()),
                (_, true) => (format!("{sockets} sockets, balanced"), format!("--balance {chunk}")),
                _ => (format!("{sockets} sockets, striped"), String::new()),
            };
            let (waiting, poll) = if busy { ("busy-polling", "--busy-poll") } else { ("blocking", "") };
            let arguments = format!("--sockets {sockets} --congestion {congestion} {balance} {poll}");
            variants.push(variant(&format!("{spread}, {congestion}, {waiting}"), &arguments));
        }
    }
    variants
}

/// The algorithms' numbers are those of `ompi_info --param coll tuned --level 9`.
fn mpi_variants(op: Op, kind: Kind) -> Vec<Variant> {
    let forced =
        |number: u8| format!("--mca coll_tuned_use_dynamic_rules 1 --mca coll_tuned_allreduce_algorithm {number}");
    let (default, many) = (variant("default", ""), "--mca btl_tcp_links 16");
    let segmented = forced(5) + " --mca coll_tuned_allreduce_algorithm_segmentsize 262144";
    let large_sends =
        "--mca btl_tcp_eager_limit 1048576 --mca btl_tcp_rndv_eager_limit 1048576 --mca btl_tcp_max_send_size 1048576";
    match (op, kind) {
        (Op::Allreduce, Kind::Fabric(_)) => {
            vec![variant("ring", &forced(4)), variant("ring, 16 sockets", &format!("{} {many}", forced(4))), default]
        }
        (Op::Allreduce, _) => vec![
            default,
            variant("recursive doubling", &forced(3)),
            variant("ring", &forced(4)),
            variant("ring, 1 MiB eager", &format!("{} {large_sends}", forced(4))),
            variant("segmented ring, 1 MiB eager", &format!("{segmented} {large_sends}")),
        ],
        (Op::Alltoall, _) => vec![default, variant("16 sockets", many)],
        _ => vec![default],
    }
}

/// What a job needs to know besides who runs it.
pub struct Setting<'a> {
    pub flags: &'a Flags,
    pub kit: &'a Kit,
    pub ifname: &'a str,
    pub op: Op,
    pub world: usize,
}

pub fn job(contender: Contender, variant: &Variant, cases: &[Case], setting: &Setting) -> Job {
    let Setting { flags, kit, ifname, world, .. } = *setting;
    let op = name(setting.op);
    let list = |field: fn(&Case) -> u64| cases.iter().map(|case| field(case).to_string()).collect::<Vec<_>>().join(",");
    let counts = format!(
        "--sizes {} --iters {} --warmup {} --json",
        list(|it| it.bytes),
        list(|it| it.iters),
        list(|it| it.warmup)
    );
    let triples = |prefix: &str| -> String {
        cases.iter().map(|Case { bytes, iters, warmup }| format!(" {prefix}{bytes}:{iters}:{warmup}")).collect()
    };
    let braid = |extra: &str| (vec![kit.path("braid")], format!("bench {op} {counts} {extra}"));
    let peers = |peer: &str| (vec![kit.path("braid-peers")], format!("{peer} {op} {counts} {}", variant.arguments));
    let torch = |backend: &str| {
        (
            vec![kit.python.clone(), kit.path(if setting.op.trains() { "training.py" } else { "collectives.py" })],
            format!("--backend {backend}{}", triples(&format!("{op}:"))),
        )
    };
    let (mut words, arguments) = match contender {
        Contender::BraidAuto | Contender::BraidAttached => braid(""),
        Contender::BraidZeroCopy => braid("--link xdp --zero-copy"),
        Contender::BraidRdma => braid("--link rdma"),
        Contender::BraidXdp => braid("--link xdp"),
        Contender::BraidUdp => braid("--link udp"),
        Contender::BraidTcp => braid("--link tcp"),
        Contender::RawXdp => braid("--link xdp --raw"),
        Contender::RawUdp => braid("--link udp --raw"),
        Contender::Tcp if kit.has("braid-peers") => peers("tcp"),
        Contender::Tcp => (vec![kit.path("braid")], peers("tcp-peer").1),
        Contender::Memcpy => peers("memcpy"),
        Contender::Mpi => (vec![kit.path("mpi-peer")], format!("{op}{}", triples(""))),
        Contender::BraidTorch => torch("braid"),
        Contender::Gloo => torch("gloo"),
        Contender::Nccl => torch("nccl"),
    };
    words.extend(arguments.split_whitespace().map(String::from));

    let mut variables = vec![("BRAID_IFNAME", ifname)];
    let (site, only_interface) = (kit.path("site"), format!("={ifname}"));
    match contender {
        Contender::BraidAttached | Contender::BraidXdp | Contender::BraidZeroCopy => {
            variables.extend([("BRAID_ATTACH", "1"), ("BRAID_QUEUES", "all")]);
        }
        Contender::BraidTorch if kit.has("site") => variables.push(("PYTHONPATH", &site)),
        Contender::Mpi => variables.extend(KEEP_MEMORY),
        Contender::Gloo => variables.extend(KEEP_MEMORY.into_iter().chain([("GLOO_SOCKET_IFNAME", ifname)])),
        Contender::Nccl => variables.extend([
            ("NCCL_NET", "Socket"),
            ("NCCL_NET_PLUGIN", "none"),
            ("NCCL_MNNVL_ENABLE", "0"),
            ("NCCL_SOCKET_IFNAME", &only_interface),
        ]),
        _ => {}
    }
    // Only a training step has real data. The patterns of the others would shrink to nothing.
    if contender == Contender::BraidTorch && !setting.op.trains() {
        variables.push(("BRAID_COMPRESS", "0"));
    }
    if uses_torch(contender) {
        variables.push(("TORCH_CPP_LOG_LEVEL", "ERROR"));
        // That speeds a step's computation too, so every backend must have it.
        variables.extend(KEEP_MEMORY.into_iter().filter(|_| setting.op.trains() && contender != Contender::Gloo));
        // Root must leave no bytecode among the user's files.
        variables.extend((flags.sudo || env::var_os("SUDO_UID").is_some()).then_some(("PYTHONDONTWRITEBYTECODE", "1")));
    }
    if is_braid(contender) {
        variables.extend(flags.env.iter().map(|(name, value)| (name.as_str(), value.as_str())));
    }
    let assignments = variables.into_iter().map(|(name, value)| format!("{name}={value}"));
    Job {
        words: ["env".into()].into_iter().chain(assignments).chain(words).collect(),
        world,
        mpirun: (contender == Contender::Mpi).then(|| variant.arguments.split_whitespace().map(String::from).collect()),
        may_pin: variant.pins_torch || !uses_torch(contender),
        ranks_by_leaf: is_peer(contender),
        takes_key: is_braid(contender),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thorough_run_tries_every_combination_of_tcp_settings() {
        let names: Vec<String> = tcp_variants(Op::Stream, Kind::Pair, true).into_iter().map(|it| it.name).collect();
        assert_eq!(names.len(), (1 + 4 * 2) * 2 * 2);
        assert!(names.contains(&"8 sockets, balanced, bbr, blocking".into()));
    }

    #[test]
    fn the_fabric_races_few_sockets_as_well_as_many() {
        for condition in [Condition::Healthy, Condition::Slow] {
            for op in [Op::Stream, Op::Allreduce, Op::Alltoall] {
                let variants = tcp_variants(op, Kind::Fabric(condition), false);
                for sockets in [2, 4, 8, 16] {
                    let name = format!("{sockets} sockets, balanced, cubic, blocking");
                    assert!(variants.iter().any(|it| it.name == name), "{name} is not tried");
                }
            }
        }
    }

    #[test]
    fn the_default_round_trip_is_raced_against_busy_polling() {
        assert!(tcp_variants(Op::Pingpong, Kind::Pair, false)[0].arguments.contains("--busy-poll"));
    }
}
