//! The default policies on the shipped scenarios. Time here is simulated, so no test depends on the machine's speed.

use braid_sim::policy::{Balancing, Builtin, Congestion, Feedback, Lane, PathId, Paths, Permit, Policy};
use braid_sim::{Report, Scenario, run, run_with};

/// The goodput of one spine of the lab fabric, in Gb/s.
const SPINE: f64 = 0.098;

fn scenario(name: &str) -> Scenario {
    Scenario::load(format!("{}/scenarios/{name}.toml", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn finished(name: &str) -> Report {
    let report = run(&scenario(name)).unwrap();
    assert!(report.workloads.iter().all(|workload| workload.unfinished == 0), "{report}");
    report
}

fn assert_goodput(name: &str, least: f64, capacity: f64) -> Report {
    let report = finished(name);
    assert!((least * capacity..=1.02 * capacity).contains(&report.workloads[0].goodput_gbit), "{report}");
    report
}

fn mean(figures: &[f64]) -> f64 {
    figures.iter().sum::<f64>() / figures.len() as f64
}

#[test]
fn a_stream_fills_a_healthy_fabric() {
    assert_goodput("lab-healthy", 0.90, 4.0 * SPINE);
}

#[test]
fn a_stream_fills_many_thin_spines_whose_passing_queues_look_like_bad_links() {
    for (spines, least) in [(16, 0.92), (32, 0.90)] {
        let text = include_str!("../scenarios/lab-healthy.toml")
            .replace("spines = 4", &format!("spines = {spines}"))
            .replace("100Mb/s", "25Mb/s")
            .replace("400Mb/s", &format!("{}Mb/s", spines * 25));
        let report = run(&text.parse().unwrap()).unwrap();
        let share = report.workloads[0].goodput_gbit / (f64::from(spines) * SPINE / 4.0);
        assert!((least..1.02).contains(&share), "{spines} spines: {share}");
    }
}

/// The long haul at a slower rate, with its timeline's mean after the first second as a share of what packets can carry.
fn across_regions(changes: &[(&str, &str)]) -> (Report, Vec<f64>) {
    let slower = [("25Gb/s", "300Mb/s"), ("\"4MiB", "\"256KiB"), ("9000", "1500"), ("64MiB", "4MiB"), ("160", "40")];
    let change = |text: String, (from, to): &(&str, &str)| {
        assert!(text.contains(from), "{from}");
        text.replace(from, to)
    };
    let report = run(&slower
        .iter()
        .chain(changes)
        .fold(include_str!("../scenarios/long-haul.toml").into(), change)
        .parse()
        .unwrap())
    .unwrap();
    let shares = report.workloads.iter().map(|it| mean(&it.timeline_gbit[4..16]) / 0.2805).collect();
    (report, shares)
}

#[test]
fn a_long_route_is_full_after_a_second_whatever_its_length_queue_loss_and_class() {
    for (change, least) in [
        (("17.5ms", "0.25ms"), 0.97),
        (("17.5ms", "2.5ms"), 0.97),
        (("17.5ms", "25ms"), 0.96),
        (("0.01%", "0.1%"), 0.97),
        (("0.01%", "5%"), 0.88),
        (("0.01%", "15%"), 0.5),
        (("256KiB", "48KiB"), 0.93),
        (("256KiB", "4MiB"), 0.96),
        (("name =", "class = 'background'\nname ="), 0.75),
    ] {
        let (report, shares) = across_regions(&[change]);
        assert!((least..1.02).contains(&shares[0]), "{change:?}: {shares:?}\n{report}");
    }
}

#[test]
fn a_long_route_is_filled_at_25_gigabits() {
    let text = include_str!("../scenarios/long-haul.toml").replace("messages = 160", "messages = 70");
    let report = run(&text.parse().unwrap()).unwrap();
    assert!(mean(&report.workloads[0].timeline_gbit[4..7]) > 0.9 * 25.0, "{report}");
}

#[test]
fn a_burst_over_a_long_route_starts_at_the_rate_of_the_last() {
    let total = |count: &str| {
        let text =
            include_str!("../scenarios/bursts-far.toml").replace("[0, 1, 2, 3]", "0").replace("[2, 3, 0, 1]", "2");
        run(&text.replace("messages = 20", count).parse().unwrap()).unwrap().workloads[0].slowest_us.unwrap()
    };
    let each = (total("messages = 12") - total("messages = 4")) / 8.0;
    // The pause, the wire's time and one round trip.
    assert!((1.0..1.08).contains(&(each / (200e3 + 142.9e3 + 60e3))), "{each}");
}

#[test]
fn two_ends_that_both_send_keep_both_ways_of_a_long_route_full() {
    let both_ways = [("from = 0", "from = [0, 1]"), ("to = 1", "to = [1, 0]"), ("in_flight = 32", "pause = '2ms'")];
    let short = [("17.5ms", "0.25ms"), ("0.01%", "0%"), ("delay = \"5us\"", "delay = '5us'\nburst = '32KiB'")];
    let (report, _) = across_regions(&[&both_ways[..], &short, &[("300Mb/s", "150Mb/s")]].concat());
    // The pause, the wire's time and one round trip.
    let share = 40.0 * (2e3 + 239.2e3 + 1e3) / report.workloads[0].slowest_us.unwrap();
    assert!((0.975..1.0).contains(&share), "{share}\n{report}");
}

#[test]
fn cubic_keeps_a_third_of_a_long_route_and_leaves_a_quarter() {
    for (delay, queue) in [("0.25ms", "256KiB"), ("2.5ms", "256KiB"), ("2.5ms", "2MiB"), ("15ms", "256KiB")] {
        let text = include_str!("../scenarios/beside-tcp.toml").replace("15ms", delay).replace("256KiB", queue);
        let report = run(&text.replace("[run]", "[run]\ntime_limit = '20s'").parse().unwrap()).unwrap();
        let [cubic, stream] = [0, 1].map(|at| mean(&report.workloads[at].timeline_gbit[4..10]) / 0.2805);
        assert!(cubic > 1.0 / 3.0 && stream > 0.25 && cubic + stream > 0.97, "{delay}, {queue}: {cubic}, {stream}");
    }
}

#[test]
fn a_slow_spine_does_not_set_the_pace() {
    assert_goodput("lab-slow-spine", 0.85, 3.1 * SPINE);
}

#[test]
fn new_lanes_waste_little_on_finding_every_path_of_a_slow_spine() {
    let (network, _) = include_str!("../scenarios/lab-slow-spine.toml").split_once("[[workload]]").unwrap();
    let work = "[[workload]]\nkind = 'all-to-all'\nsize = '1MiB'\nmessages = 7";
    let fault = "[[fault]]\nkind = 'slow'\nat = 'spine 0'\nrate = '10Mb/s'";
    let mut scenario: Scenario = format!("{network}{work}\n{fault}").parse().unwrap();
    let slowest = [1, 2, 3, 4].map(|seed| {
        scenario.seed = seed;
        run(&scenario).unwrap().workloads[0].slowest_us.unwrap()
    });
    // Four flows cross the spines each way.
    let wire_us = f64::from(4 * 7 * (8 << 20)) / (3.1 * SPINE * 1e3);
    assert!(wire_us / mean(&slowest) > 0.83, "{slowest:?} against {wire_us}");
}

#[test]
fn random_loss_costs_little() {
    assert_goodput("lab-loss-1", 0.85, 4.0 * SPINE);
    assert_goodput("lab-loss-5", 0.65, 4.0 * SPINE);
}

#[test]
fn random_loss_is_not_taken_for_a_slow_link() {
    let mut scenario = scenario("lab-loss-5");
    let goodputs = [1, 2, 3, 4].map(|seed| {
        scenario.seed = seed;
        run(&scenario).unwrap().workloads[0].goodput_gbit
    });
    assert!(mean(&goodputs) > 0.885 * 4.0 * SPINE, "{goodputs:?}");
}

#[test]
fn a_dead_spine_is_avoided_at_once_and_used_again_when_it_heals() {
    let report = finished("lab-dead-spine");
    let stream = &report.workloads[0];
    assert!(stream.longest_pause_us < 100_000.0, "{report}");
    // Intervals are half a second, and the spine is dead from 1 s to 3 s.
    assert!((0.85 * 3.0 * SPINE..3.1 * SPINE).contains(&mean(&stream.timeline_gbit[2..6])), "{report}");
    assert!(stream.timeline_gbit[9] > 3.4 * SPINE, "{report}");
}

#[test]
fn seven_senders_fill_one_receiver_with_few_repeats() {
    let report = assert_goodput("lab-incast", 0.85, 4.0 * SPINE);
    assert!(report.retransmitted < 0.02, "{report}");
}

#[test]
fn the_incast_holds_with_shallow_and_deep_queues() {
    let text = include_str!("../scenarios/lab-incast.toml");
    assert!(text.contains("256KiB"));
    for queue in ["64KiB", "2MiB"] {
        let report = run(&text.replace("256KiB", queue).parse().unwrap()).unwrap();
        assert!(report.workloads[0].goodput_gbit > 0.85 * 4.0 * SPINE && report.retransmitted < 0.02, "{report}");
    }
}

#[test]
fn a_job_that_starts_second_gets_its_share() {
    let report = finished("lab-two-jobs");
    let [first, second] = [0, 1].map(|job| mean(&report.workloads[job].timeline_gbit[2..10]));
    assert!((0.4..=0.6).contains(&(first / (first + second))), "{report}");
}

#[test]
fn a_policer_is_filled_with_few_repeats() {
    let report = assert_goodput("lab-policer", 0.80, 0.150);
    assert!(report.retransmitted < 0.10, "{report}");
}

#[test]
fn the_slowest_of_1024_flows_is_close_to_a_lone_one() {
    let report = finished("permutation-1024");
    assert!(report.workloads[0].slowest_to_lone.unwrap() <= 1.15, "{report}");
}

#[test]
fn fifteen_senders_finish_close_to_the_receivers_line_time() {
    let report = finished("incast-15");
    assert!((1.0..=1.1).contains(&report.workloads[0].slowest_to_line.unwrap()), "{report}");
    assert!(report.workloads[0].bystander_slowdown.is_none() && report.workloads[1].bystander_slowdown.is_some());
}

#[test]
fn collectives_finish_over_a_flapping_link_and_never_beat_the_wire() {
    let report = finished("collectives");
    assert!(report.fault_drops > 0, "{report}");
    assert!(report.workloads.iter().all(|workload| workload.slowest_to_line.unwrap() > 1.0), "{report}");
}

#[test]
fn one_seed_gives_one_result_and_another_seed_another() {
    let mut scenario = scenario("incast-15");
    for &cc in Congestion::ALL {
        (scenario.cc, scenario.seed) = (cc, 1);
        let first = run(&scenario).unwrap();
        assert_eq!(first, run(&scenario).unwrap());
        assert_eq!(first.marks > 0, cc == Congestion::Dctcp);
        scenario.seed = 2;
        assert_ne!(first.workloads, run(&scenario).unwrap().workloads);
    }
}

#[test]
fn a_single_path_gets_one_spine() {
    let mut scenario = scenario("lab-healthy");
    scenario.lb = Balancing::Single;
    let report = run(&scenario).unwrap();
    assert!((0.9 * SPINE..1.02 * SPINE).contains(&report.workloads[0].goodput_gbit), "{report}");
}

/// Sends one packet a round trip.
struct StopAndWait(Builtin);

impl Policy for StopAndWait {
    fn chunk_size(&mut self, lane: &Lane) -> Permit {
        if lane.in_flight == 0 { Permit::Send(lane.packet) } else { Permit::Blocked }
    }

    fn choose_path(&mut self, paths: &mut Paths) -> PathId {
        self.0.choose_path(paths)
    }

    fn on_ack(&mut self, _: &Lane, _: &Feedback) {}
}

#[test]
fn an_outside_policy_decides_the_result() {
    let scenario = r#"
        version = 1
        network = { leaves = 2, spines = 2, hosts_per_leaf = 1 }
        links = { rate = "1Tb/s", delay = "100us", queue = "1MB" }
        workload = [{ kind = "flows", from = 0, to = 1, size = 140800 }]
    "#;
    let report = run_with(&scenario.parse().unwrap(), || StopAndWait(Builtin::default())).unwrap();
    // A hundred packets of 1,408 bytes, each crossing four links there and four back.
    assert!((80_000.0..80_100.0).contains(&report.workloads[0].slowest_us.unwrap()), "{report}");
    assert_eq!(report.cc, "custom");
}
