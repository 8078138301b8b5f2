//! The default policy when pauses spoil its samples, or make packets seem lost.

use std::time::Duration;

use braid_sim::policy::{Builtin, Feedback, Lane, PathId, Paths, Permit, Policy};
use braid_sim::{Report, run_with};

/// The goodput of a host's link in the lab fabric, in Gb/s.
const LINK: f64 = 0.392;

/// The default policy, told of each acknowledgement only after `distort` has changed it.
struct Distorted(Builtin, fn(&Lane, &mut Feedback));

impl Policy for Distorted {
    fn chunk_size(&mut self, lane: &Lane) -> Permit {
        self.0.chunk_size(lane)
    }

    fn choose_path(&mut self, paths: &mut Paths) -> PathId {
        self.0.choose_path(paths)
    }

    fn on_ack(&mut self, lane: &Lane, feedback: &Feedback) {
        let mut feedback = feedback.clone();
        self.1(lane, &mut feedback);
        self.0.on_ack(lane, &feedback);
    }
}

/// One stream between two hosts of a leaf, so that its only queue is the receiver's link's.
fn stream(delay: &str, fault: &str, distort: fn(&Lane, &mut Feedback)) -> Report {
    let scenario = format!(
        r#"
        version = 1
        network = {{ leaves = 2, spines = 1, hosts_per_leaf = 2 }}
        links = {{ rate = "400Mb/s", delay = "{delay}", queue = "256KiB", mtu = 3498 }}
        hosts = {{ nic_rate = "10Gb/s" }}
        workload = [{{ kind = "flows", from = 0, to = 1, size = "4MiB", messages = 12, in_flight = 1 }}]
        fault = [{fault}]
        "#
    );
    run_with(&scenario.parse().unwrap(), move || Distorted(Builtin::default(), distort)).unwrap()
}

fn spoil_samples(_: &Lane, feedback: &mut Feedback) {
    feedback.samples.iter_mut().for_each(|sample| sample.noisy = true);
}

fn shorten_samples(feedback: &mut Feedback) {
    feedback.samples.iter_mut().for_each(|sample| sample.rtt = Duration::from_micros(100));
}

#[test]
fn a_full_queue_is_not_taken_for_a_policer_without_clean_samples() {
    let report = stream("5us", "", |lane, feedback| {
        // Until the pauses begin no queue shows, so the window outgrows it.
        if lane.sent < 600 << 10 {
            shorten_samples(feedback);
        } else {
            spoil_samples(lane, feedback);
        }
    });
    assert!(report.workloads[0].goodput_gbit > 0.95 * LINK && report.retransmitted < 0.01, "{report}");
}

#[test]
fn random_loss_and_pauses_are_not_taken_for_a_full_queue() {
    let report = stream("250us", "{ kind = 'lossy', at = 'leaf 0', loss = '2%' }", |lane, feedback| {
        spoil_samples(lane, feedback);
        // The links' delay stands for pauses, which the first samples escape.
        if lane.sent < 100 << 10 {
            shorten_samples(feedback);
        }
    });
    assert!(report.workloads[0].goodput_gbit > 0.9 * LINK, "{report}");
}

#[test]
fn one_round_trips_losses_are_not_taken_for_a_policer() {
    let outage = |n| format!("{{ kind = 'dead', at = 'host 1', from = '{n}00ms', until = '{n}01ms' }},");
    let report = stream("5us", &(1..10).map(outage).collect::<String>(), spoil_samples);
    assert!(report.workloads[0].goodput_gbit > 0.96 * LINK, "{report}");
}
