//! Each driver's advice, on hosts described as they come.

use braid_link::{Moderation, XdpFeatures};

use super::*;
use crate::facts::*;
use crate::finding::command_line;

const COPY_ONLY: XdpFeatures = drivers::UNKNOWN.presumed;
const FULL: XdpFeatures = XdpFeatures { zero_copy: true, multi_buffer: true, ..COPY_ONLY };

/// A host with nothing wrong outside its NIC, which uses all of its eight queues and has braid's program.
fn host(driver: &str, mtu: usize, change: impl FnOnce(&mut Nic)) -> Facts {
    let (driver, driver_version) = driver.split_once(' ').unwrap_or((driver, "6.8.0"));
    let mut nic = Nic {
        name: "eth0".into(),
        device: "eth0".into(),
        mtu,
        device_mtu: mtu,
        ethernet: true,
        driver: driver.into(),
        driver_version: driver_version.into(),
        queues: Queues { receive: 8, transmit: 8, most: 8, combined: true, taken: 0 },
        abilities: Some(COPY_ONLY),
        kernel_has_multi_buffer: true,
        program: Some(Program::Braid),
        ..Nic::default()
    };
    change(&mut nic);
    Facts {
        hostname: "node".into(),
        kernel: "6.8.0-31-generic".into(),
        cloud: None,
        nic: Ok(nic),
        job: Intent { link: LinkChoice::Auto, zero_copy: false, attach: false, engines: 1, paths: 256, ports: None },
        rights: Rights {
            may_attach: true,
            may_share: true,
            locked_bytes_per_queue: 6 << 20,
            open_files: 1024,
            ..Rights::default()
        },
        receive_buffer: Some(Sysctl { value: 8 << 20, read_only: false }),
        tracked_flows: None,
        gpus: Gpus { usable: Ok(Vec::new()), installed: 0 },
        rdma: Err(braid::RdmaError::NoDevice),
    }
}

fn fixes(facts: &Facts) -> Vec<String> {
    judge(facts).iter().filter_map(|finding| finding.fix.as_deref().map(command_line)).collect()
}

/// The commands that warnings and failures advise for the NIC, none of which `--fix` may run.
#[track_caller]
fn changes(facts: &Facts) -> Vec<String> {
    assert!(fixes(facts).iter().all(|fix| fix.starts_with("sysctl -w ")), "{:?}", fixes(facts));
    let advice = judge(facts).into_iter().filter(|finding| finding.status > Status::Note).flat_map(|it| it.advice);
    let commands = advice.filter_map(|advice| Some(advice.rsplit_once(": ")?.1.to_owned()));
    commands.filter(|command| command.starts_with("ethtool ") || command.starts_with("ip ")).collect()
}

/// Checks that `check` has this status, and says or advises `text`.
#[track_caller]
fn assert_finds(facts: &Facts, check: Check, status: Status, text: &str) {
    let findings = judge(facts);
    let says =
        |finding: &Finding| finding.summary.contains(text) || finding.advice.iter().any(|advice| advice.contains(text));
    assert!(
        findings.iter().any(|finding| (finding.check, finding.status) == (check, status) && says(finding)),
        "{findings:#?}"
    );
}

#[test]
fn the_kernels_ena_needs_half_its_queues_and_a_smaller_mtu() {
    for abilities in [None, Some(XdpFeatures::default())] {
        let facts = host("ena", 9001, |nic| nic.abilities = abilities);
        assert_eq!(changes(&facts), ["ethtool -L eth0 combined 4", "ip link set dev eth0 mtu 3498"]);
        assert_finds(&facts, Check::Link, Status::Note, "barred by: queues, mtu");
        assert_finds(&facts, Check::ZeroCopy, Status::Note, "2.13");
    }
    let fixed = host("ena", 3498, |nic| (nic.queues.receive, nic.queues.transmit) = (4, 4));
    assert!(judge(&fixed).iter().all(|finding| finding.status <= Status::Note));
    assert_finds(&fixed, Check::Link, Status::Ok, "xdp");
}

#[test]
fn amazons_ena_needs_less_with_each_release() {
    let masked = |nic: &mut Nic| nic.abilities = Some(XdpFeatures::default());
    assert_eq!(changes(&host("ena 2.13.3g", 9001, masked)).len(), 2);
    assert_eq!(changes(&host("ena 2.14.0g", 9001, masked)), ["ethtool -L eth0 combined 4"]);
    let mut newest = host("ena 2.17.0g", 9001, |nic| nic.abilities = Some(FULL));
    assert_eq!(changes(&newest), [""; 0]);
    newest.job.zero_copy = true;
    assert_eq!(changes(&newest), ["ip link set dev eth0 mtu 3498"]);
    assert_finds(&newest, Check::Mtu, Status::Failure, "zero-copy");
}

#[test]
fn ec2s_counters_name_the_allowance_that_was_exceeded() {
    let counting = |counters: &[(&str, u64)]| {
        host("ena 2.17.0g", 3498, |nic| {
            nic.counters = counters.iter().map(|&(name, count)| (name.into(), count)).collect()
        })
    };
    let facts = counting(&[("pps_allowance_exceeded", 12), ("conntrack_allowance_available", 9000)]);
    assert_finds(&facts, Check::Allowances, Status::Warning, "packets a second has held back 12");
    assert_finds(&facts, Check::Allowances, Status::Warning, "track 9000 more flows");
    let clear = counting(&[("conntrack_allowance_exceeded", 0), ("conntrack_allowance_available", 1 << 20)]);
    assert_finds(&clear, Check::Allowances, Status::Ok, "held back no packet");
}

#[test]
fn gvnic_needs_separate_halved_queues_no_merging_and_a_small_mtu() {
    let as_it_comes = |nic: &mut Nic| (nic.queues.combined, nic.offloads) = (false, vec!["rx-gro-hw".into()]);
    let mut facts = host("gve 1.0.0", 8896, as_it_comes);
    assert_eq!(
        changes(&facts),
        ["ethtool -K eth0 rx-gro-hw off", "ethtool -L eth0 rx 4 tx 4", "ip link set dev eth0 mtu 2032"]
    );
    facts.nic.as_mut().unwrap().abilities = Some(XdpFeatures::default());
    assert_eq!(changes(&facts), [""; 0], "nothing helps a queue format without XDP");
    assert_finds(&facts, Check::Driver, Status::Warning, "queue formats");
    let tiny = host("gve", 1460, |nic| nic.queues = Queues { receive: 1, transmit: 1, most: 1, ..Queues::default() });
    assert_finds(&tiny, Check::Queues, Status::Warning, "larger VM");
}

#[test]
fn azure_needs_lro_off_and_takes_its_mtu_from_the_virtual_function() {
    let azure = |lower: Option<&str>| Facts {
        cloud: Some(Cloud::Azure),
        ..host("hv_netvsc", 3900, |nic| {
            (nic.offloads, nic.lower_driver) = (vec!["rx-lro".into()], lower.map(String::from))
        })
    };
    assert_eq!(changes(&azure(Some("mlx5_core"))), ["ethtool -K eth0 lro off", "ip link set dev eth0 mtu 3498"]);
    assert_eq!(changes(&azure(Some("mana")))[1], "ip link set dev eth0 mtu 3506");
    assert_eq!(changes(&host("mana", 9000, |_| ())), ["ip link set dev eth0 mtu 3506"]);
    assert_finds(&azure(None), Check::Driver, Status::Warning, "--accelerated-networking true");
}

#[test]
fn virtio_needs_a_hypervisor_that_lets_offloads_go_and_multi_buffer_for_jumbo_frames() {
    let virtio = |features| host("virtio_net 1.0.0", 1500, |nic| nic.virtio_features = Some(features));
    assert_finds(&virtio(0b1000_0010), Check::Driver, Status::Warning, "ctrl_guest_offloads=on");
    assert_finds(&Facts { cloud: Some(Cloud::Gcp), ..virtio(0b10) }, Check::Driver, Status::Warning, "GVNIC");
    assert_finds(&virtio(0b1000_0110), Check::Link, Status::Ok, "xdp");
    let old_kernel = host("virtio_net", 9000, |nic| (nic.abilities, nic.kernel_has_multi_buffer) = (None, false));
    assert_eq!(changes(&old_kernel), ["ip link set dev eth0 mtu 3506"]);
}

#[test]
fn zero_copy_follows_the_drivers_limit_on_pieces_and_virtios_need_of_dma() {
    let asking = |driver, mtu, pieces, virtio_features| {
        let abilities = Some(XdpFeatures { zero_copy_pieces: pieces, ..FULL });
        let mut facts = host(driver, mtu, |nic| (nic.abilities, nic.virtio_features) = (abilities, virtio_features));
        facts.job.zero_copy = true;
        facts
    };
    assert_finds(&asking("a_new_one", 9000, 8, None), Check::Link, Status::Ok, "xdp");
    assert_finds(&asking("a_new_one", 9000, 1, None), Check::Mtu, Status::Failure, "zero-copy");
    assert_finds(&asking("virtio_net", 1500, 1, Some(1 << 33)), Check::Link, Status::Ok, "xdp");
    assert_finds(&asking("virtio_net", 1500, 1, Some(0)), Check::ZeroCopy, Status::Failure, "iommu_platform=on");
}

#[test]
fn interrupt_moderation_is_reported_with_the_command_that_ends_it() {
    let with =
        |micros, adaptive| host("ena 2.17.0g", 3498, |nic| nic.moderation = Some(Moderation { micros, adaptive }));
    assert_finds(&with(20, false), Check::Interrupts, Status::Note, "up to 20 µs");
    assert_finds(&with(20, false), Check::Interrupts, Status::Note, "ethtool -C eth0 rx-usecs 0");
    assert_finds(&with(0, true), Check::Interrupts, Status::Note, "ethtool -C eth0 adaptive-rx off rx-usecs 0");
    assert_finds(&with(0, false), Check::Interrupts, Status::Ok, "off");
}

#[test]
fn mlx5_hides_its_abilities_while_it_merges_packets() {
    let facts = host("mlx5_core", 9000, |nic| {
        (nic.abilities, nic.offloads) = (Some(XdpFeatures::default()), vec!["rx-lro".into()])
    });
    assert_eq!(changes(&facts), ["ethtool -K eth0 lro off"]);
    assert_finds(&facts, Check::ZeroCopy, Status::Note, "BRAID_ZERO_COPY=1");
}

#[test]
fn auto_attaches_no_program_where_that_may_interrupt_traffic_and_the_doctor_says_how_to() {
    let bare = |driver| host(driver, 1500, |nic| (nic.program, nic.queues.most) = (None, 16));
    for driver in ["ena", "mana", "hv_netvsc", "gve", "virtio_net", "mlx5_core", "ice", "bnxt_en", "a_new_one"] {
        let mut facts = bare(driver);
        assert_finds(&facts, Check::Program, Status::Warning, "sudo braid xdp attach --ifname eth0");
        assert_finds(&facts, Check::Link, Status::Note, "udp, since xdp is barred by: program");
        assert_eq!(fixes(&facts), [""; 0]);
        let asking: [fn(&mut Facts); 3] =
            [|it| it.job.link = LinkChoice::Xdp, |it| it.job.attach = true, |it| it.rights.agent = Agent::Serves];
        for ask in asking {
            facts = bare(driver);
            ask(&mut facts);
            assert_finds(&facts, Check::Link, Status::Ok, "xdp");
        }
    }
    assert_finds(&bare("veth"), Check::Program, Status::Note, "BRAID_ATTACH=1");
    assert_finds(&bare("veth"), Check::Link, Status::Note, "udp");
    let accelerated = host("hv_netvsc", 1500, |nic| (nic.program, nic.lower_driver) = (None, Some("mana".into())));
    assert_finds(&accelerated, Check::Program, Status::Note, "little gain");
    assert_finds(&accelerated, Check::Link, Status::Note, "udp");
}

#[test]
fn a_program_that_cannot_be_read_is_not_called_anothers() {
    let mut facts = host("mana", 1500, |nic| nic.program = Some(Program::Unknown { id: 7 }));
    (facts.rights.may_attach, facts.rights.may_share) = (false, false);
    assert_finds(&facts, Check::Program, Status::Warning, "only root can tell");
    facts.rights.agent = Agent::Serves;
    assert_finds(&facts, Check::Link, Status::Ok, "xdp");
}

#[test]
fn what_bars_xdp_fails_only_a_job_that_asks_for_it() {
    let mut facts =
        host("mlx5_core", 3498, |nic| nic.program = Some(Program::Foreign { id: 7, name: "cil_xdp".into() }));
    assert_finds(&facts, Check::Program, Status::Warning, "program 7 (cil_xdp)");
    assert_eq!(fixes(&facts), [""; 0]);
    facts.job.link = LinkChoice::Xdp;
    assert_finds(&facts, Check::Link, Status::Failure, "barred by: program");
    facts.job.link = LinkChoice::Udp;
    assert!(judge(&facts).iter().all(|finding| finding.status <= Status::Note));
}

#[test]
fn eight_ranks_need_queues_locked_memory_ports_and_flows_for_each() {
    let mut facts =
        host("mlx5_core", 3498, |nic| (nic.queues.receive, nic.queues.transmit, nic.queues.most) = (2, 2, 63));
    (facts.job.engines, facts.job.ports, facts.rights.lockable_bytes) = (8, Some(4), Some(8 << 20));
    facts.tracked_flows = Some((100, Sysctl { value: 262_144, read_only: false }));
    assert_eq!(changes(&facts), ["ethtool -L eth0 combined 8"]);
    assert_eq!(fixes(&facts), ["sysctl -w net.netfilter.nf_conntrack_max=524288"]);
    assert_finds(&facts, Check::Memlock, Status::Warning, "need 49152");
    assert_finds(&facts, Check::Ports, Status::Failure, "listen on 16");
}

#[test]
fn the_agent_stands_in_for_privileges_and_locked_memory() {
    let mut facts = host("mlx5_core", 3498, |_| ());
    (facts.rights.may_attach, facts.rights.lockable_bytes) = (false, Some(64 << 10));
    assert_finds(&facts, Check::Link, Status::Note, "barred by: privileges, memlock");
    facts.rights.agent = Agent::Serves;
    assert_finds(&facts, Check::Link, Status::Ok, "xdp");
}

#[test]
fn of_two_nics_each_gets_its_own_fixes_and_the_host_is_judged_once() {
    let second = host("mana", 9000, |nic| (nic.name, nic.device) = ("eth1".into(), "eth1".into()));
    let findings = judge_all(&[host("mana", 3506, |_| ()), second]);
    let about =
        |check| findings.iter().filter(move |finding| finding.check == check).map(|finding| &finding.summary[..4]);
    assert!(about(Check::Mtu).eq(["eth0", "eth1"]) && about(Check::Kernel).eq(["Linu"]), "{findings:#?}");
}

#[test]
fn a_sysctl_is_fixed_only_where_it_can_be_set() {
    let with =
        |read_only| Facts { receive_buffer: Some(Sysctl { value: 212_992, read_only }), ..host("veth", 3498, |_| ()) };
    assert_eq!((fixes(&with(false)), fixes(&with(true))), (vec!["sysctl -w net.core.rmem_max=8388608".into()], vec![]));
    assert_finds(&with(true), Check::Buffers, Status::Warning, "on the host");
}

#[test]
fn devices_that_braid_cannot_use_are_named() {
    let mut facts = host("veth", 1000, |nic| nic.name = "a;b".into());
    facts.gpus = Gpus { usable: Err("no libcuda".into()), installed: 8 };
    (facts.rdma, facts.kernel) = (Err(braid::RdmaError::NoGid { port: "mlx5_0:1".into() }), "5.4.0".into());
    assert_finds(&facts, Check::Gpu, Status::Warning, "8 installed, and CUDA has none: no libcuda");
    assert_finds(&facts, Check::Rdma, Status::Warning, "mlx5_0:1 has no RoCE v2 GID");
    assert_finds(&facts, Check::Kernel, Status::Warning, "5.9");
    assert_eq!(changes(&facts), ["ip link set dev 'a;b' mtu 1500"]);
    facts.job.link = LinkChoice::Rdma;
    assert_finds(&facts, Check::Rdma, Status::Failure, "give its interface an IP address");
    facts.rdma = Ok("mlx5_0:1".into());
    assert_finds(&facts, Check::Rdma, Status::Ok, "mlx5_0:1; used for each peer");
}
