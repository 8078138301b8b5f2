//! Reports as text.

use std::fmt;

use crate::report::{Report, WorkloadReport};

/// Reports on one scenario side by side: a table for each workload, with a row for each policy.
pub fn table(reports: &[Report]) -> String {
    let Some(first) = reports.first() else { return String::new() };
    let mut text = format!("Simulated: {} hosts, seed {}\n", first.hosts, first.seed);
    for (index, workload) in first.workloads.iter().enumerate() {
        let results: Vec<_> =
            reports.iter().filter_map(|report| Some((report, report.workloads.get(index)?))).collect();
        let (flows, line) = (workload.flows, time(Some(workload.line_us)));
        text += &format!("\n{}: {flows} flow{}, line time {line}\n", workload.name, if flows == 1 { "" } else { "s" });
        text += &columns(results.iter().map(|(report, workload)| workload_row(report, workload)));
        if let [(_, workload)] = results[..] {
            text += &details(workload);
        }
    }
    text + "\nnetwork\n" + &columns(reports.iter().map(network_row))
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&table(std::slice::from_ref(self)))
    }
}

/// Each cell with its column's heading.
type Row = Vec<(&'static str, String)>;

const ABSENT: &str = "-";

fn workload_row(report: &Report, workload: &WorkloadReport) -> Row {
    vec![
        ("cc", report.cc.clone()),
        ("lb", report.lb.clone()),
        ("p50", time(workload.p50_us)),
        ("p99", time(workload.p99_us)),
        ("slowest", time(workload.slowest_us)),
        ("lone", time(workload.lone_us)),
        ("/lone", ratio(workload.slowest_to_lone)),
        ("/line", ratio(workload.slowest_to_line)),
        ("goodput", rate(workload.goodput_gbit)),
        ("pause", time(Some(workload.longest_pause_us))),
        ("slowdown", ratio(workload.bystander_slowdown)),
        ("unfinished", if workload.unfinished == 0 { ABSENT.into() } else { workload.unfinished.to_string() }),
    ]
}

fn network_row(report: &Report) -> Row {
    vec![
        ("cc", report.cc.clone()),
        ("lb", report.lb.clone()),
        ("retransmitted", format!("{:.2}%", 100.0 * report.retransmitted)),
        ("queue drops", report.queue_drops.to_string()),
        ("fault drops", report.fault_drops.to_string()),
        ("marks", report.marks.to_string()),
        ("deepest queue", format!("{:.1} KiB", report.deepest_queue_bytes as f64 / 1024.0)),
    ]
}

fn details(workload: &WorkloadReport) -> String {
    let mut text = String::new();
    for flow in workload.per_flow.iter().filter(|_| workload.flows > 1) {
        text += &format!("  host {} to {}: {}, {}\n", flow.from, flow.to, time(flow.time_us), rate(flow.goodput_gbit));
    }
    if !workload.timeline_gbit.is_empty() {
        let figures: Vec<_> = workload.timeline_gbit.iter().map(|gbit| format!("{:.0}", gbit * 1e3)).collect();
        text += &format!("  Mb/s by interval: {}\n", figures.join(" "));
    }
    text
}

/// Aligns the rows under their headings, and leaves out a column that has nothing in it.
fn columns(rows: impl Iterator<Item = Row>) -> String {
    let rows: Vec<Row> = rows.collect();
    let filled = |row: &Row| {
        let has_figures = |column: &usize| rows.iter().any(|row| row[*column].1 != ABSENT);
        (0..row.len())
            .filter(has_figures)
            .map(|column| (row[column].0.to_owned(), row[column].1.clone()))
            .unzip::<_, _, Vec<String>, Vec<String>>()
    };
    let lines = rows.first().map(|first| filled(first).0).into_iter().chain(rows.iter().map(|row| filled(row).1));
    braid_text::table(lines, 0..usize::MAX).iter().map(|line| format!("  {line}\n")).collect()
}

fn time(micros: Option<f64>) -> String {
    match micros {
        None => ABSENT.into(),
        Some(micros @ ..1e4) => format!("{micros:.1} us"),
        Some(micros @ ..1e6) => format!("{:.1} ms", micros / 1e3),
        Some(micros) => format!("{:.3} s", micros / 1e6),
    }
}

fn ratio(ratio: Option<f64>) -> String {
    ratio.map_or(ABSENT.into(), |ratio| format!("{ratio:.3}"))
}

fn rate(gbit: f64) -> String {
    if gbit < 1.0 { format!("{:.1} Mb/s", gbit * 1e3) } else { format!("{gbit:.2} Gb/s") }
}
